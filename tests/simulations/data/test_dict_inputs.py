"""Samples whose inputs are a dict of tensors, from the user's function to new rows."""

import json

import pytest
import torch

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.loading import load_data
from simulations.data.newrows import prepare
from simulations.data.prepared import load_shard, save_shard
from simulations.data.preprocessing import read_preprocessing
from simulations.data.splitter import Splitter

SOURCE = """
import torch
from PIL import Image
from torch.utils.data import DataLoader, StackDataset, Subset

ids, y = torch.arange(24, dtype=torch.int32).view(12, 2), torch.arange(12) % 2
x = dict(mask=ids > 4, ids=ids, age=torch.arange(12.0))
whole = StackDataset(StackDataset(**x), y)
rows = StackDataset(**x, label=y, note=["text"] * 12)

def load():
    return {}
"""
IDS = torch.arange(24, dtype=torch.int32).view(12, 2)
X = {"mask": IDS > 4, "ids": IDS, "age": torch.arange(12.0)}


@pytest.fixture
def returning(tmp_path):
    def load(expression, **more):
        (tmp_path / "own.py").write_text(SOURCE.format(expression))
        keys = {"data": f"{tmp_path}/own.py:load", "test_fraction": 0}
        return load_data(DataSettings(**keys | more))

    return load


@pytest.mark.parametrize(
    ("expression", "keys"),
    [
        ("whole", {}),
        ("x, y", {}),
        ("{k: v.numpy() for k, v in x.items()}, y.numpy()", {}),
        ("DataLoader(whole, batch_size=5, shuffle=True)", {}),
        ("[whole[0], *((dict(reversed(a.items())), b) for a, b in list(whole)[1:])]", {}),
        ("[{'inputs': a, 'label': b} for a, b in whole]", {}),
        ("rows", {"features": "mask,ids,age"}),
        ("[Subset(whole, range(4)), ({k: x[k][4:] for k in sorted(x)}, y[4:])]", {}),
    ],
)
def test_every_form_gives_the_same_tensors_with_their_types(returning, expression, keys):
    data = returning(expression, **keys)
    torch.testing.assert_close(data.x_train.tensors, X, rtol=0, atol=0)
    assert list(data.x_train.tensors) == list(X) and data.y_train.tolist() == [0, 1] * 6


def test_only_floats_follow_dtype_and_standardize(returning):
    data = returning("x, y", dtype="float64", standardize=True)
    age = X["age"].double()
    expected = X | {"age": (age - age.mean()) / age.std(correction=0)}
    torch.testing.assert_close(data.x_train.tensors, expected)
    torch.testing.assert_close(prepare(X, data.preprocessing, dtype="float64"), expected)


def test_an_image_among_the_inputs_is_scaled_as_it_is_alone(returning):
    data = returning("[({'img': Image.new('RGB', (5, 4), 'red'), 'n': 1}, i) for i in (0, 1)]")
    assert data.x_train.tensors["img"].mean(dim=(0, 2, 3)).tolist() == [1, 0, 0]


def test_the_test_split_keeps_each_samples_tensors_together(returning):
    data = returning("whole", test_fraction=0.5)
    for x, y in (data.x_train, data.y_train), (data.x_test, data.y_test):
        age = x.tensors["age"].long()
        assert len(x) == 6 and x.tensors["ids"].equal(IDS[age]) and y.equal(age % 2)


def test_the_fingerprint_covers_every_key_and_value(returning):
    changes = [
        "x",
        "x | {'age': x['age'] + 1}",
        "x | {'mask': ids > 5}",
        "{'b': ids}",
        "{'a': ids}",
    ]
    prints = [returning(f"{change}, y").fingerprint for change in changes]
    assert len(set(prints)) == len(changes) and returning("x, y").fingerprint == prints[0]


def test_a_saved_preprocessing_is_applied_and_checked(returning, tmp_path):
    fitted = returning("x, y", standardize=True)
    (saved := tmp_path / "saved.json").write_text(json.dumps(fitted.preprocessing))
    again = returning("x, y", standardize=True, preprocessing=str(saved))
    assert again.fingerprint == fitted.fingerprint
    with pytest.raises(InputError, match="these samples have one tensor"):
        returning("ids, y", preprocessing=str(saved))
    fitted.preprocessing["inputs"]["age"]["mean"] = [0, 1]
    with pytest.raises(InputError, match="do not fit"):
        read_preprocessing(fitted.preprocessing)


def test_a_shard_keeps_the_order_of_the_keys(returning, tmp_path):
    data = returning("x, y")
    save_shard(tmp_path / "shard", data.x_train[2:5], data.y_train[2:5])
    loaded = load_shard(tmp_path / "shard", read_preprocessing(data.preprocessing))
    torch.testing.assert_close(loaded.x_train.tensors, data.x_train[2:5].tensors)
    assert list(loaded.x_train.tensors) == list(X) and loaded.y_train.tolist() == [0, 1, 0]


def test_a_split_that_a_model_wrote_to_is_made_again(returning):
    data, splitter = returning("x, y"), Splitter()
    first = splitter(data, DataSettings(), 2)
    assert splitter(data, DataSettings(), 2) is first
    first[0].x_train[:3].tensors["age"].zero_()
    assert splitter(data, DataSettings(), 2) is not first


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x | {'age': x['age'][1:]}, y", r"one row per sample.*'age': \(11,\)"),
        ("{}, y", "one row per sample"),
        ("{0: ids}, y", "text keys"),
        ("x | {'name': ['a'] * 12}, y", "must be numbers"),
        ("x | {'more': {'ids': ids}}, y", "must be numbers"),
        ("x | {'age': 1 / x['age']}, y", "input 'age' of sample 0"),
        ("[({'ids': ids[:i]}, i) for i in (1, 2)]", r"sample 1 has shape \{'ids': \(2, 2\)"),
        ("[({key: 1}, 0) for key in 'ab']", r"sample 1 has shape \{'b'"),
        ("[whole, (ids, y)]", "Clients' samples have the shapes"),
        ("whole, (ids, y)", "The test samples have shape"),
        ("[(a, {'y': b}) for a, b in whole]", "the targets numbers or text"),
        ("rows", "several for a model that takes a dict"),
    ],
)
def test_inputs_that_make_no_batch_are_refused(returning, expression, message):
    with pytest.raises(InputError, match=message):
        returning(expression)


def test_features_do_not_pick_among_the_inputs_of_a_pair(returning):
    with pytest.raises(InputError, match="features has no effect"):
        returning("whole", features="ids")


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (IDS, "have one tensor"),
        ({"ids": IDS}, "inputs mask, ids, age, but these samples have ids"),
        (X | {"ids": IDS[:, :1]}, r"shape \(1,\)"),
        (X | {"ids": IDS / 7}, "was int32 in training"),
        (X | {"age": 1 / X["age"]}, "NaN or too large"),
    ],
)
def test_new_rows_of_another_form_are_refused(returning, samples, message):
    with pytest.raises(InputError, match=message):
        prepare(samples, returning("x, y").preprocessing)
