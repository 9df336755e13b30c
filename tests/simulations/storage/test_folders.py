"""The checks that every kind of folder makes, and the statuses that a sweep reads."""

import json

import pytest
from typer.testing import CliRunner

from fl_robust import InputError
from simulations.cli import app
from simulations.config import Experiment
from simulations.diagnose.folder import check_owner
from simulations.storage.files import write_json
from tests.simulations.runs import table, words
from tests.simulations.sweep.sweeps import snapshot, statuses, sweep

RECORDS = {"run": "summary.json", "sweep": "sweep.json", "diagnose": "diagnosis.json"}


@pytest.mark.parametrize("command", RECORDS)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 99}', "newer fl-robust"),
        ('{"format": 1}', "is not the record of"),
        ("[1]", "is not the record of"),
        ("mine", "is not the record of"),
    ],
)
def test_a_newer_or_foreign_record_is_refused_untouched(tmp_path, command, text, message):
    (tmp_path / RECORDS[command]).write_text(text)
    before, keys = snapshot(tmp_path), words(seed="[0,1]" if command == "sweep" else 0)
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, [command, *keys, "--out", str(tmp_path)], catch_exceptions=False)
    assert snapshot(tmp_path) == before


def test_a_diagnosis_names_the_key_in_which_it_differs(tmp_path):
    write_json(tmp_path / "diagnosis.json", {"format": 1, "experiment": Experiment().identity()})
    check_owner(tmp_path, Experiment(workers=3))
    with pytest.raises(InputError, match="another diagnosis: its server_samples is 0, not 5"):
        check_owner(tmp_path, Experiment(server_samples=5))


def edit_summary(folder, **entries):
    (file,) = folder.glob("runs/*/summary.json")
    write_json(file, json.loads(file.read_text()) | entries)


@pytest.mark.parametrize("rounds", [7, 12])  # a callback may also stop a run in its last round
def test_a_sweep_resumes_a_stopped_run(tmp_path, rounds):
    (whole,), _ = sweep(tmp_path / "whole", seed=[0])
    sweep(tmp_path / "s", [f"rounds={rounds}"], seed=[0])
    edit_summary(tmp_path / "s", status="stopped")
    rows, done = sweep(tmp_path / "s", seed=[0])
    assert done == [(0,)] and statuses(rows) == ["completed"]
    assert rows[0]["model_sha256"] == whole["model_sha256"]


def test_declared_metrics_are_columns_and_their_list_is_not(tmp_path):
    sweep(tmp_path, seed=[0])
    edit_summary(tmp_path, metrics=[{"name": "test_f1", "label": "F1"}], test_f1=0.5)
    sweep(tmp_path, seed=[0])
    (row,) = table(tmp_path / "results.csv")
    assert row["test_f1"] == "0.5" and "metrics" not in row
