"""Sweeps in this process."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fl_robust.errors import InputError
from simulations.cli import app
from simulations.report import write_run_report
from simulations.storage.files import locked
from simulations.sweep import SweepFolder, checks, default_folder, preview_sweep, run_sweep
from tests.simulations.runs import results, run, table, words
from tests.simulations.sweep.sweeps import grid, snapshot, statuses, sweep


def test_a_cell_is_the_run_that_it_would_be_alone(tmp_path):
    rows, _ = sweep(tmp_path / "s", aggregator=["median", "krum"], partition=["iid", "sorted"])
    alone = run(tmp_path / "alone", aggregator="krum", partition="sorted")
    assert results(tmp_path / "s/runs" / rows[3]["run"]) == results(tmp_path / "alone")
    written = table(tmp_path / "s/results.csv")
    assert list(written[3])[:3] == ["aggregator", "partition", "status"]
    assert float(written[3]["test_accuracy"]) == alone["test_accuracy"]
    assert written[3]["model_sha256"] == alone["model_sha256"]
    assert SweepFolder(tmp_path / "s").rows() == rows


def test_data_is_loaded_once_a_seed_and_whole_seeds_come_first(tmp_path, monkeypatch):
    loads, load = [], checks.load_data
    monkeypatch.setattr(checks, "load_data", lambda e, **k: loads.append(e.seed) or load(e, **k))
    monkeypatch.setattr("simulations.experiment.plan.load_data", None)
    _, done = sweep(tmp_path, partition=["iid", "sorted"], seed=[0, 1])
    assert loads == [0, 1]
    assert done == [("iid", 0), ("sorted", 0), ("iid", 1), ("sorted", 1)]


def test_only_new_work_is_done(tmp_path):
    sweep(tmp_path, attack=["sf"])
    assert sweep(tmp_path, attack=["sf", "ipm"])[1] == [("ipm",)]
    assert sweep(tmp_path, attack=["sf", "ipm"])[1] == []
    assert sweep(tmp_path, attack=["sf"], lr=[0.1, 0.2])[1] == [("sf", 0.2)]


def test_raising_rounds_continues_and_lowering_is_refused(tmp_path):
    (row,), _ = sweep(tmp_path / "s", ["rounds=7"], seed=[0])
    folder = tmp_path / "s/runs" / row["run"]
    write_run_report(folder)
    told = []
    run_sweep(grid(seed=[0]), tmp_path / "s", on_progress=told.append)
    run(tmp_path / "alone")
    assert results(folder) == results(tmp_path / "alone")
    assert "12 rounds" in (folder / "report.html").read_text()
    assert (told[0].done, told[-1].done, told[-1].total, told[-1].share) == (0, 1, 1, 1)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="Raise rounds"):
        sweep(tmp_path / "s", ["rounds=3"], seed=[0])
    assert snapshot(tmp_path) == before


def test_a_finished_sweep_imports_neither_torch_nor_ray(tmp_path):
    rows, _ = sweep(tmp_path, aggregator=["median", "bulyan"])
    assert statuses(rows) == ["completed", "impossible"]
    arguments = ["sweep", *words(aggregator="[median,bulyan]"), "--out", tmp_path, "--no-report"]
    code = (
        "import sys; from simulations.cli import app; app(standalone_mode=False);"
        "assert not {'torch', 'ray'} & sys.modules.keys()"
    )
    ran = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "1 completed, 1 impossible" in ran.stdout


def test_failed_impossible_and_diverged_cells_stop_no_other(tmp_path, faulty):
    lists = {"aggregator": ["raises", "bulyan", "mean"], "also": {"aggregator": "mean", "lr": 1e38}}
    rows, _ = sweep(tmp_path, fixed={"plugins": [str(faulty)]}, **lists)
    assert statuses(rows) == ["failed", "impossible", "completed", "diverged"]
    written = table(tmp_path / "results.csv")
    assert "=boom" in written[0]["reason"] and "needs 11 clients" in written[1]["reason"]
    assert written[0]["test_accuracy"] == ""
    assert sweep(tmp_path, fixed={"plugins": [str(faulty)]}, **lists)[1] == [("raises", 0.1)]


def test_a_failed_run_can_be_tried_again_with_mended_code(tmp_path):
    net = tmp_path / "net.py"
    code = "from torch import nn\nclass Net(nn.Linear):\n def forward(self, x):\n  {}\n"
    code += "  return super().forward(x.flatten(1))\ndef build(): return Net(64, 10)"
    net.write_text(code.format("assert len(x) < 9 or not self.training"))
    lists = {"model": ["logreg", f"{net}:build"]}
    assert statuses(sweep(tmp_path / "s", **lists)[0]) == ["completed", "failed"]
    net.write_text(code.format("pass"))
    for name in [n for n, m in sys.modules.items() if getattr(m, "__file__", "") == str(net)]:
        del sys.modules[name]  # as a new command would start
    assert statuses(sweep(tmp_path / "s", **lists)[0]) == ["completed", "completed"]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"aggregator": ["median", "medain"]}, "Did you mean 'median'"),
        ({"attack": ["sf", "alie(zz=1)"]}, "Did you mean 'z'"),
        ({"partition": ["iid", "dirichlett"]}, "Did you mean 'dirichlet'"),
        ({"model": ["logreg", "mpl"]}, "mpl"),
        ({"data": ["digits", "gone.csv"]}, "no file or folder"),
        ({"seed": [0, 1], "aggregator": ["bulyan"]}, "needs 11 clients"),
        ({"seed": [0, 1], "fixed": {"device": "cuda:99"}}, "CUDA GPUs"),
    ],
)
def test_a_mistake_fails_before_anything_is_written(tmp_path, lists, message):
    with pytest.raises(InputError, match=message):
        sweep(tmp_path / "s", **lists)
    assert not (tmp_path / "s").exists()


def test_a_preview_writes_nothing(tmp_path):
    sweep(tmp_path, aggregator=["median"])
    before = snapshot(tmp_path)
    rows = preview_sweep(grid(aggregator=["median", "krum", "bulyan"]), tmp_path)
    assert statuses(rows) == ["completed", "pending", "impossible"]
    assert snapshot(tmp_path) == before


def test_a_narrower_grid_loses_no_run(tmp_path):
    rows, _ = sweep(tmp_path, seed=[0, 1])
    first = table(tmp_path / "results.csv")
    sweep(tmp_path, ["seed=2"], seed=[0, 1])
    assert table(tmp_path / "earlier.csv") == first
    again, done = sweep(tmp_path, seed=[0, 1, 2])
    assert again[:2] == rows and not done and not (tmp_path / "earlier.csv").exists()


def test_a_folder_that_is_not_this_sweeps_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep(None, seed=[0])
    run(tmp_path / "run")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/results.csv").write_text("my own")
    before = snapshot(tmp_path)
    for out, overrides, message in [
        ("runs/sweep", ["lr=0.5"], "its lr is 0.1, not 0.5"),
        ("runs/sweep", ["attack=[sf,ipm]"], "another sweep, over seed"),
        ("run", [], "no sweep wrote"),
        ("mine", [], "no sweep wrote"),
    ]:
        with pytest.raises(InputError, match=message):
            sweep(out, overrides, seed=[0])
    with locked(tmp_path / "runs/sweep"), pytest.raises(InputError, match="Another command"):
        sweep(None, seed=[0, 1])
    assert snapshot(tmp_path) == before
    assert default_folder(grid(seed=[5])).name == "sweep"
    assert default_folder(grid(["lr=0.5"], seed=[0])).name == "sweep-2"


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="newer fl-robust"):
        sweep(tmp_path, seed=[0])


def test_results_of_changed_data_are_not_mixed(tmp_path):
    file = tmp_path / "rows.csv"
    text = "a,y\n" + "".join(f"{i},{i % 2}\n" for i in range(99))
    fixed = {"data": str(file), "target": "y", "partition": "iid"}
    file.write_text(text)
    sweep(tmp_path / "s", fixed=fixed, seed=[0])
    file.write_text(text + "\n")
    assert sweep(tmp_path / "s", fixed=fixed, seed=[0])[1] == []
    file.write_text(text + "5,1\n")
    for seeds in ([0], [1]):
        with pytest.raises(InputError, match=r"rows\.csv has changed"):
            sweep(tmp_path / "s", fixed=fixed, seed=seeds)


def test_the_command_lists_runs_and_reports(tmp_path, faulty):
    keys = words(aggregator="[median,raises]", workers=1, plugins=faulty)
    arguments = ["sweep", *keys, "--out", str(tmp_path / "s")]
    dry = CliRunner().invoke(app, [*arguments, "--dry-run"])
    assert "would run  aggregator=median" in dry.output and not (tmp_path / "s").exists()
    ran = CliRunner().invoke(app, arguments)
    assert ran.exit_code == 1 and "1 completed, 1 failed" in ran.output
    assert "median is the only defence ranked" in ran.output
    assert (tmp_path / "s/report.html").exists()
