import json
import signal

import pytest
import torch

from simulations.runner import run_experiment
from simulations.storage.experiment_file import load_experiment
from tests.simulations.deploy.hospitals import model_in
from tests.simulations.deploy.programs import commands, needs_haproxy, until
from tests.simulations.runs import alive, table

pytestmark = [pytest.mark.slow, needs_haproxy]

EXPERIMENT = """
model = "net.py:build"
clients = 3
byzantine = 1
attack = "bf"
algorithm = "fedavg"
local_steps = 5
rounds = 3
eval_every = 1
device = "cpu"
"""
NET = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 10))
"""
ONE_NODE = ["clients=1", "byzantine=0", "attack=none", "model=logreg", "eval_every=1"]


def test_the_simulated_file_gives_the_simulated_model(tmp_path):
    file, out, simulated = tmp_path / "run.toml", tmp_path / "out", tmp_path / "simulated"
    file.write_text(EXPERIMENT)
    (tmp_path / "net.py").write_text(NET)
    with commands(tmp_path) as start:
        local = start("local", file, "--out", out)
        run_experiment(load_experiment(file), simulated, report=False)
        local.wait_for("round 1/3")
        children = local.descendants()
        assert local.status() == 0, local.output
        assert len(children) == 2 + 2 * 3 and not alive(children)
    torch.testing.assert_close(model_in(out), model_in(simulated))
    assert {f.name for f in simulated.iterdir()} | {"report.html"} <= {
        f.name for f in out.iterdir()
    }
    for ours, theirs in zip(*(table(f / "metrics.csv") for f in (out, simulated)), strict=True):
        assert float(ours["train_loss"]) == pytest.approx(float(theirs["train_loss"]), rel=1e-4)
    assert (out / "clients.csv").read_text() == (simulated / "clients.csv").read_text()


def test_ctrl_c_stops_everything(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    with commands(tmp_path) as start:
        local = start("local", *ONE_NODE, "--out", tmp_path / "out", TMPDIR=str(temporary))
        local.wait_for("round 0/")
        children = local.descendants()
        local.process.send_signal(signal.SIGINT)
        assert local.status() == 130
        assert len(children) == 4 and not alive(children)
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["status"] == "unfinished"
    assert not list(temporary.rglob("*.key"))


def test_a_failure_stops_everything_and_shows_in_the_status(tmp_path):
    with commands(tmp_path) as start:
        local = start("local", *ONE_NODE, "--out", tmp_path / "out")
        until(lambda: len(local.descendants()) >= 3 or local.process.poll() is not None)
        children = local.descendants()
        until(lambda: any("node" in child.cmdline() for child in children))
        next(child for child in children if "node" in child.cmdline()).kill()
        assert local.status() == 1
        assert "The node of client 0 ended" in local.output and not alive(children)
