import json

import numpy as np
import pytest
import torch

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.loading import load_data
from simulations.data.newrows import predictions, prepare

RNG = np.random.default_rng(0)
X, Y = RNG.normal(5, 3, size=(50, 4)), np.arange(50) % 3


@pytest.fixture
def npz(tmp_path):
    def load(arrays, **more):
        np.savez(tmp_path / "set.npz", **arrays)
        return load_data(DataSettings(data=str(tmp_path / "set.npz"), **more))

    return load


def test_scaling_is_fitted_on_the_training_rows_and_repeats_on_new_ones(npz):
    data = npz({"X_train": X, "y_train": Y, "X_test": X + 100, "y_test": Y})
    expected = (X + 100 - X.mean(axis=0)) / X.std(axis=0)
    np.testing.assert_allclose(data.x_test, expected, rtol=1e-6)
    assert torch.equal(prepare(X + 100, json.loads(json.dumps(data.preprocessing))), data.x_test)


def test_a_large_offset_and_a_constant_feature_survive_scaling(npz):
    x = np.column_stack([1.7e12 + np.arange(50), np.full(50, 0.1)])
    data = npz({"x": x, "y": Y}, test_fraction=0)
    assert len(data.x_train[:, 0].unique()) == 50
    assert data.x_train[:, 1].abs().max() < 1e-9


@pytest.mark.parametrize("shape", [(9, 8, 3), (3, 9, 8), (9, 8)])
def test_images_become_nchw_from_0_to_1(npz, shape):
    x = RNG.integers(256, size=(50, *shape), dtype=np.uint8)
    data = npz({"x": x, "y": Y}, standardize=False, test_fraction=0)
    expected = x.transpose(0, 3, 1, 2) if shape[-1] == 3 else x.reshape(50, -1, 9, 8)
    np.testing.assert_allclose(data.x_train, expected / 255, rtol=1e-6)
    assert torch.equal(prepare(x, data.preprocessing), data.x_train)


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (Y * 2 - 1, ("-1", "1", "3")),
        (Y[:, None].astype(float), ("0", "1", "2")),
        (np.eye(3)[Y], ("0", "1", "2")),
        (np.array(["A", "a", "b"])[Y], ("A", "a", "b")),
    ],
)
def test_labels_become_indices(npz, y, names):
    data = npz({"x": X, "y": y}, test_fraction=0)
    assert (data.class_names, data.y_train.tolist()) == (names, Y.tolist())


@pytest.mark.parametrize("y", [X[:, 0] * 1e5, np.arange(50) * 1000])
def test_a_regression_target_is_scaled_and_can_be_restored(npz, y):
    data = npz({"x": X, "y": y}, test_fraction=0, dtype="float64")
    assert data.classes is None
    assert data.y_train.std(correction=0).item() == pytest.approx(1)
    np.testing.assert_allclose(predictions(data.y_train, data.preprocessing), y, atol=1e-6)


def test_samples_and_test_rows_never_overlap_and_a_rare_class_always_trains(npz):
    arrays = {"x": np.arange(50.0), "y": np.r_[9, Y[1:]]}
    for seed in range(10):
        whole = npz(arrays, standardize=False, test_fraction=0.5, seed=seed)
        assert sorted(torch.cat([whole.x_train, whole.x_test]).flatten().tolist()) == [*range(50)]
        assert (len(whole.x_test), whole.x_train[0].item()) == (25, 0)
        part = npz(arrays, standardize=False, test_fraction=0.5, seed=seed, data_fraction=0.2)
        assert torch.equal(part.x_test, whole.x_test)
        assert torch.isin(part.x_train, whole.x_train).tolist() == [[True]] * 5


@pytest.mark.parametrize(
    ("arrays", "more", "message"),
    [
        ({"a": X, "b": Y}, {}, "holds a, b"),
        ({"x": X, "y": Y[1:]}, {}, "one target each"),
        ({"x": X, "y": X}, {}, "4 targets"),
        ({"x": X, "y": Y.astype(object)}, {}, "plain arrays"),
        ({"x": X * np.where(Y == 2, np.nan, 1)[:, None], "y": Y}, {}, "sample 2"),
        ({"x": X, "y": Y * 0}, {}, "nothing to learn"),
        ({"x": X, "y": Y}, {"samples": 41}, "only 40"),
        ({"x": X, "y": Y}, {"features": 5}, "numbered 1 to 4"),
        ({"x": X, "y": Y}, {"max_data_gb": 1e-6}, "raise max_data_gb"),
        ({"x": X * 1e6, "y": Y}, {"dtype": "float16", "standardize": False}, "too large"),
    ],
)
def test_bad_arrays_are_refused(npz, arrays, more, message):
    with pytest.raises(InputError, match=message):
        npz(arrays, **more)


def test_libsvm_with_a_narrower_test_file(tmp_path):
    (tmp_path / "train").write_text("+1 1:0.5 3:-1 # a note\n-1 2:1\n")
    (tmp_path / "test").write_text("-1 1:0.25\n")
    data = load_data(DataSettings(data=str(tmp_path / "train"), test_data=str(tmp_path / "test")))
    assert (data.x_train.tolist(), data.y_train.tolist()) == ([[0.5, 0, -1], [0, 1, 0]], [1, 0])
    assert (data.x_test.tolist(), data.y_test.tolist()) == ([[0.25, 0, 0]], [0])


def test_seven_points_of_mg_keep_their_values(shared_data):
    path = shared_data / "mg_scale"
    more = {"samples": 7, "test_fraction": 0, "dtype": "float64", "features": 2}
    data = load_data(DataSettings(data=str(path), **more))
    rows = [line.split() for line in path.read_text().splitlines()]
    points = {(float(row[0]), float(row[2].partition(":")[2])) for row in rows}
    assert (data.x_train.shape, len(data.x_test), data.classes) == ((7, 1), 0, None)
    assert set(zip(data.y_train.tolist(), data.x_train[:, 0].tolist(), strict=True)) <= points


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wide", "1 2000000000:1\n0 1:1\n", "max_data_gb"),
        ("table.txt", "a,b\n1,2\n", "set target"),
        ("set.npz", "no archive", "numpy.savez"),
        ("book.xlsx", "", "as .csv"),
        ("minst", None, "Did you mean 'mnist'"),
    ],
)
def test_other_files_are_refused(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load_data(DataSettings(data=str(tmp_path / name)))
