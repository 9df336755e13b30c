"""The roles of keys, and the keys that name the user's code."""

import tomllib
from pathlib import Path

import pytest

from fl_robust import InputError
from simulations.config import ROLES, CodeFile, DataSettings, Experiment
from simulations.storage.experiment_file import load_experiment
from simulations.storage.fingerprints import fingerprint
from simulations.sweep import Sweep, load_sweep
from simulations.sweep.checks import data_key

FORMATS = Path(__file__).parents[1] / "formats"


def test_lists_of_keys_follow_from_the_roles_in_field_order():
    assert Experiment.keys_with("placement") == (
        *("data_dir", "max_data_gb", "checkpoint_seconds"),
        *("engine", "workers", "ray_address", "device"),
    )
    assert DataSettings.keys_with("placement") == ("data_dir", "max_data_gb")
    assert Experiment(local_steps=3).pick("fedavg") == (3, 1.0, 0.0)
    assert all(Experiment.keys_with(role) for role in ROLES)
    with pytest.raises(InputError, match="Did you mean 'tuning'"):
        Experiment.keys_with("tunning")


def test_a_new_key_is_in_the_identity_only_when_it_is_set():
    """A key that breaks this needs the role `added`."""
    (stored,) = FORMATS.glob("sweep-1/runs/*/experiment.toml")
    first_keys = tomllib.loads(stored.read_text()).keys()
    assert {k for k, v in Experiment().identity().items() if v is not None} <= first_keys
    assert len(Experiment().identity()) == 47
    assert Experiment(server_samples=5).identity()["server_samples"] == 5
    assert len(Sweep.of({"sweep": {"server_samples": [0, 5]}}).cells) == 2


def test_each_code_file_comes_with_its_key(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text(
        'strategy = "s.py:Mine"\nmods = "m.py:a(x=1, y=[2, 3]), m.py:b"\nmetrics = ["f.py:f1"]\n'
        'model = "net.py:build"\nplugins = "rule.py"\ndata = "d.py:load"'
    )
    assert load_experiment(file).code_files() == [
        CodeFile("plugins", tmp_path / "rule.py", None),
        CodeFile("model", tmp_path / "net.py", "build"),
        CodeFile("metrics", tmp_path / "f.py", "f1"),
        CodeFile("strategy", tmp_path / "s.py", "Mine"),
        CodeFile("mods", tmp_path / "m.py", "a(x=1, y=[2, 3])"),
        CodeFile("mods", tmp_path / "m.py", "b"),
    ]


@pytest.mark.parametrize("key", ["mods", "metrics"])
@pytest.mark.parametrize("form", ["{}, {}", "[{},{}]", "['{}', '{}']"])
def test_a_flat_list_of_references_is_one_value(key, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    word = f"{key}={form.format('a.py:f(x=1, y=2)', 'b.py:g')}"
    both = (f"{tmp_path}/a.py:f(x=1, y=2)", f"{tmp_path}/b.py:g")
    assert getattr(load_experiment(None, [word]), key) == both
    (cell,) = load_sweep(None, [word, "seed=[0,0]"]).cells
    assert getattr(cell.experiment, key) == both
    cells = load_sweep(None, [f"{key}=[[], [b.py:g]]"]).cells
    assert [getattr(cell.experiment, key) for cell in cells] == [(), both[1:]]


@pytest.mark.parametrize("key", ["strategy", "mods", "metrics"])
def test_the_files_of_each_code_key_are_fingerprinted(key, tmp_path):
    (file := tmp_path / "own.py").write_text("own = 1")
    experiment = Experiment.of({key: f"{file}:own"})
    before = fingerprint(experiment, "data").values()
    assert data_key(experiment) == data_key(Experiment())
    file.write_text("own = 2")
    assert fingerprint(experiment, "data").change_since(before) == "own.py"
