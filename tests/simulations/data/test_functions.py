import numpy as np
import pytest
import torch

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.loading import load_data
from simulations.data.preprocessing import Scaling

SOURCE = """
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

x, y = torch.arange(24.0).reshape(12, 2), torch.arange(12) % 2 * 3
whole = TensorDataset(x, y)
a, b, test = (Subset(whole, rows) for rows in (range(4), range(4, 10), range(10, 12)))

class Stream(IterableDataset):
    def __iter__(self):
        return iter(a)

def load(seed):
    return {}
"""


@pytest.fixture
def returning(tmp_path):
    def load(expression, **more):
        (tmp_path / "own.py").write_text(SOURCE.format(expression))
        return load_data(DataSettings(data=f"{tmp_path}/own.py:load", **more))

    return load


@pytest.mark.parametrize(
    "expression",
    [
        "whole",
        "x, y",
        "x.numpy(), y.numpy()",
        "list(whole)",
        "DataLoader(whole, batch_size=5, shuffle=True)",
        "[{'pixels': row, 'label': int(label)} for row, label in whole]",
    ],
)
def test_one_data_set_is_taken_as_it_is(returning, expression):
    data = returning(expression, test_fraction=0)
    assert data.x_train.flatten().tolist() == list(range(24))
    assert (data.y_train.tolist(), data.classes, data.sites) == ([0, 3] * 6, 4, None)


@pytest.mark.parametrize(
    ("expression", "sites"),
    [
        ("a + b, test", None),
        ("{'train': (x[:10], y[:10]), 'test': test}", None),
        ("[Stream(), b], test", ("0", "1")),
        ("[DataLoader(whole, sampler=[3, 1, 0, 2]), b], test", ("0", "1")),
        ("[(a, [whole[10]]), (b, [whole[11]])]", ("0", "1")),
        ("{'Oslo': a, 'Lima': b}, test", ("Oslo", "Lima")),
    ],
)
def test_a_test_set_and_clients(returning, expression, sites):
    data = returning(expression)
    assert torch.cat([data.x_train, data.x_test]).flatten().tolist() == list(range(24))
    assert (len(data.x_test), data.sites) == (2, sites)
    assert sites is None or data.site_train.tolist() == [0] * 4 + [1] * 6


def test_images_are_scaled_and_token_indices_are_kept(returning, tmp_path):
    images = returning("[(Image.new('RGB', (5, 4), (255, 0, 0)), i % 2) for i in range(9)]")
    assert images.x_train.shape[1:] == (3, 4, 5)
    assert images.x_train.mean(dim=(0, 2, 3)).tolist() == [1, 0, 0]
    (tmp_path / "tokens.py").write_text(SOURCE.format("x.long(), y"))
    assert load_data(DataSettings(data=f"{tmp_path}/tokens.py:load")).x_train.dtype == torch.int64


def test_random_draws_follow_the_seed(returning):
    one, again, other = (
        returning("torch.rand(12, 2), y", seed=s, test_fraction=0) for s in (1, 1, 2)
    )
    assert one.fingerprint == again.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("None", "NoneType, not a data set"),
        ("a, b, test", "tuple of 3"),
        ("TensorDataset(x, x, y)", "not an .input, target. pair"),
        ("[a, Subset(whole, [])]", "client 1"),
        ("[(torch.ones(i + 1), i) for i in range(3)]", "sample 1 has shape"),
        ("[{'a': 1, 'b': 2, 'label': 0}]", "Set features"),
        ("missing_name", r"own\.py, line 15: NameError"),
    ],
)
def test_what_is_no_data_set_is_refused(returning, expression, message):
    with pytest.raises(InputError, match=message):
        returning(expression)


def test_fractions_are_no_token_indices():
    tokens = Scaling(shape=(2,), indices=True)
    assert tokens.apply(np.array([[1.0, 7.0]]), torch.float32).tolist() == [[1, 7]]
    with pytest.raises(InputError, match="was int64 in training"):
        tokens.apply(np.array([[1.0, 7.5]]), torch.float32)
