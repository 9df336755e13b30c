"""Folders as each format wrote them. They are never regenerated: later releases must open them."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fl_robust import InputError
from simulations.data.newrows import load_model
from simulations.runner import run_experiment
from simulations.storage.experiment_file import load_experiment
from simulations.sweep import load_sweep, run_sweep
from tests.simulations.deploy.hospitals import write_tables
from tests.simulations.runs import table

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize("stored", sorted(FORMATS.glob("run-*")), ids=lambda p: p.name)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_stored_run_is_reported_and_goes_on(stored, newline, tmp_path):
    old, new = shutil.copytree(stored, tmp_path / "old"), tmp_path / "new"
    keys = (old / "experiment.toml").read_text()  # a run stores the whole path of its code
    (old / "experiment.toml").write_text(keys.replace('"net.py', f'"{old}/net.py'))
    for file in old.glob("*.csv"):
        file.write_bytes(file.read_bytes().replace(b"\n", newline))
    assert run_experiment(load_experiment(old / "experiment.toml"), old)["rounds"] == 7
    assert "centered_clipping" in (old / "report.html").read_text()
    longer = load_experiment(old / "experiment.toml", ["rounds=12"])
    for folder in (old, new):
        run_experiment(longer, folder, report=False)
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (old, new)))
    assert table(old / "metrics.csv")[:2] == table(stored / "metrics.csv")[:2]
    assert table(old / "incidents.csv") == table(new / "incidents.csv")


@pytest.mark.parametrize("stored", sorted(FORMATS.glob("sweep-*")), ids=lambda p: p.name)
def test_a_stored_sweep_is_reported_and_grows(stored, tmp_path):
    old = shutil.copytree(stored, tmp_path / "old")
    rows = run_sweep(load_sweep(FORMATS / "sweep.toml", ["seed=[0,1]"]), old, report=True)
    assert sorted(row["status"] for row in rows) == ["completed"] * 2 + ["impossible"] * 2
    (summary,) = stored.glob("runs/*/summary.json")
    assert (old / summary.relative_to(stored)).read_bytes() == summary.read_bytes()
    assert "median" in (old / "ranking.csv").read_text()


def test_a_stored_run_goes_on_with_or_without_a_key_that_was_ignored(tmp_path):
    old = shutil.copytree(FORMATS / "run-1", tmp_path / "old")
    file = old / "experiment.toml"
    file.write_text(f'target = "y"\n{file.read_text()}')
    assert load_model(old) is not None
    with pytest.raises(InputError, match="target has no effect"):
        run_experiment(load_experiment(file), tmp_path / "new")
    assert run_experiment(load_experiment(file, ["rounds=8"]), old)["rounds"] == 8
    assert run_experiment(load_experiment(file, ["target=", "rounds=9"]), old)["rounds"] == 9


def test_a_sweep_shares_a_key_only_with_data_that_uses_it(tmp_path, caplog):
    write_tables(tmp_path / "sites")
    (tmp_path / "sites/more.xls").touch()
    keys = ["target=outcome", "rounds=1", "workers=1", "byzantine=1", "model=logreg"]
    with pytest.raises(InputError, match="target has no effect"):
        run_sweep(load_sweep(None, [*keys, "seed=[0,1]"]), tmp_path / "one")
    rows = run_sweep(load_sweep(None, [*keys, f"data=[digits,{tmp_path}/sites]"]), tmp_path / "two")
    assert [row["status"] for row in rows] == ["completed"] * 2 and "more.xls" in caplog.text
