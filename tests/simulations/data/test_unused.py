"""Each key, with each kind of data, takes effect or is refused."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.loading import load_data
from simulations.data.unused import UnusedKey, check_shared, unused_keys
from simulations.reproduce import find

FUNCTIONS = """
import numpy as np
x, y = np.arange(80.0).reshape(40, 2), np.arange(40) % 2
def pairs(): return [(x, y), (x + 1, y)]
def rows(): return [{"1": a, "label": b, "2": int(a[0] > 9)} for a, b in zip(x, y)]
def splits(data_dir): return {"train": (x, y), "test": (x, y), "val": (x, y)}
"""
SOURCES = {
    "digits": {},
    "t.csv": {"target": "y"},
    "t.parquet": {"target": "y"},
    "t.xlsx": {"target": "y"},
    "set.npz": {},
    "lines": {},
    "images": {},
    "own.py:pairs": {},
    "own.py:rows": {"ignore": "2"},
}
CHANGES = {
    "data_dir": "elsewhere",
    "data_fraction": 0.5,
    "samples": 7,
    "test_fraction": 0.5,
    "test_data": "missing",
    "max_data_gb": 1e-9,
    "partition": "column('2')",
    "task": "regression",
    "target": "2",
    "features": "2",
    "ignore": "1",
    "categorical": "1",
    "missing": "3",
    "encoding": "utf-16",
    "separator": ";",
    "image_size": 3,
    "preprocessing": "missing",
    "dtype": "float64",
    "seed": 1,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sources"), np.random.default_rng(0)
    rows = pd.DataFrame({"1": np.arange(40) % 7, "2": np.arange(40) % 3, "y": np.arange(40) % 2})
    rows.to_csv(folder / "t.csv", index=False)
    rows.to_excel(folder / "t.xlsx", index=False)
    rows.to_parquet(folder / "t.parquet")
    np.savez(folder / "set.npz", x=rows[["1", "2"]], y=rows.y)
    (folder / "lines").write_text("".join(f"{y} 1:{a} 2:{b}\n" for a, b, y in rows.to_numpy()))
    for i in range(20):
        (folder / f"images/{i % 2}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(4, 4), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{i % 2}/{i}.png")
    (folder / "own.py").write_text(FUNCTIONS)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def settings(data, **keys):
    return DataSettings(data=data, **SOURCES.get(data, {}) | keys)


def result(data):
    return data.fingerprint, data.preprocessing, data.sites, data.x_train.dtype


def test_every_key_is_tried_here_or_belongs_to_a_later_step():
    later = {"data", "augment", "model", "loss", "metric", "metrics"}
    tried = {*CHANGES, "standardize", "decimal", "distinct"}
    assert DataSettings.model_fields.keys() == later | tried


@pytest.mark.parametrize("data", SOURCES)
def test_a_key_changes_the_data_or_is_refused(data):
    plain = result(load_data(settings(data)))
    changes = CHANGES | {"standardize": data.startswith("own")}
    if not data.startswith("t."):  # In tables these settle only what would be refused.
        changes |= {"decimal": ","} | ({"distinct": "a"} if data == "digits" else {})
    if not data.startswith("own"):  # It describes the machine, so a script may always pass it.
        assert result(load_data(settings(data, data_dir=changes.pop("data_dir")))) == plain
    if data == "own.py:rows":
        changes["features"] = "label"
    for key, value in changes.items():
        changed = settings(data, **{key: value})
        try:
            assert result(load_data(changed)) != plain, key
        except UnusedKey as error:
            assert str(error).startswith(key) and key in unused_keys(changed)
            shared = load_data(changed, shared=[key])
            assert (result(shared), list(shared.unused)) == (plain, [key])
        except InputError:
            pass


@pytest.mark.parametrize("data", ["digits", "mnist", "set.npz", "images", "own.py:pairs"])
def test_target_is_refused_where_there_is_no_column_to_name(data):
    with pytest.raises(InputError, match=r"target has no effect on .* with target=$"):
        load_data(settings(data, target="y"))


def test_a_function_may_take_data_dir_and_its_spare_split_is_named():
    data = load_data(settings("own.py:splits", data_dir="here"))
    assert data.left_out[0].startswith("the function's val: left out")
    with pytest.raises(InputError, match="data_dir has no effect"):
        load_data(settings("own.py:splits(data_dir='there')", data_dir="here"))


@pytest.mark.parametrize(
    ("data", "key", "fitted", "other"),
    [
        ("t.csv", "features", "1", "2"),
        ("t.csv", "ignore", "1", "2"),
        ("t.csv", "categorical", "1", "2"),
        ("t.csv", "task", "regression", "classification"),
        ("t.csv", "standardize", False, True),
        ("set.npz", "features", "1", "2"),
        ("set.npz", "ignore", "1", "2"),
        ("set.npz", "standardize", True, False),
        ("images", "image_size", 3, 4),
    ],
)
def test_a_preprocessing_overrules_no_key(tmp_path, data, key, fitted, other):
    first, saved = load_data(settings(data, **{key: fitted})), tmp_path / "preprocessing.json"
    saved.write_text(json.dumps(first.preprocessing))
    again = load_data(settings(data, preprocessing=str(saved), **{key: fitted}))
    assert again.fingerprint == first.fingerprint
    with pytest.raises(InputError, match=f"{key} disagrees with the preprocessing"):
        load_data(settings(data, preprocessing=str(saved), **{key: other}))


def test_a_shared_key_needs_one_data_set_that_uses_it():
    def check(*all_settings):
        check_shared(
            (own, load_data(own, DataSettings.model_fields).unused) for own in all_settings
        )

    check(*(settings(data, target="y") for data in ("digits", "t.csv", "own.py:pairs")))
    check(*(settings(data, data_dir="here") for data in ("digits", "own.py:splits")))
    for other in settings("set.npz", target="z"), settings("t.csv"):
        with pytest.raises(InputError, match="target has no effect on digits"):
            check(settings("digits", target="z"), other)


def test_the_preset_that_needs_no_files_takes_data_dir_like_the_others():
    assert load_data(find("allouah-theorem-1").sweep(["data_dir=data"]).cells[0].experiment).sites


def test_telling_the_unused_keys_loads_nothing_heavy():
    code = "import sys, simulations.data.unused; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
