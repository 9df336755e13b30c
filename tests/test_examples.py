"""The examples run, and what they claim of Flower apps holds."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from PIL import Image
from sklearn.datasets import load_digits

from clients import byzantine_mod
from simulations.engines.local import LocalGrid
from simulations.plugins.loading import seeded
from simulations.runner import run_experiment
from simulations.storage.experiment_file import load_experiment
from strategies import RobustFedAvg
from tests.superlink import flwr_run

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed_accuracy(output):
    return float(re.search(r"Test accuracy: ([\d.]+)", output)[1])


@pytest.mark.parametrize(("more", "low", "high"), [({}, 0.88, 1), ({"aggregator": "mean"}, 0, 0.3)])
def test_the_flower_app_needs_its_defence(monkeypatch, capsys, more, low, high):
    monkeypatch.syspath_prepend(EXAMPLES / "flower_app")
    from digits_app import client_app, server_app

    project = tomllib.loads((EXAMPLES / "flower_app/pyproject.toml").read_text())
    context = Context(0, 0, {}, RecordDict(), project["tool"]["flwr"]["app"]["config"] | more)
    with seeded(0):
        server_app.app(LocalGrid(client_app.app, 10), context)
    assert low <= printed_accuracy(capsys.readouterr().out) <= high


@pytest.mark.slow
def test_the_flower_app_under_flwr_run(tmp_path):
    output = flwr_run(EXAMPLES / "flower_app", tmp_path, "--federation-config", "num-supernodes=10")
    assert "Test accuracy" in output, output
    assert printed_accuracy(output) > 0.8


@pytest.mark.slow
def test_the_flower_app_does_without_the_simulations_package():
    code = "import sys, digits_app.client_app, digits_app.server_app; "
    code += "sys.exit('simulations' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=EXAMPLES / "flower_app", check=True)


def test_the_own_model_example(tmp_path):
    experiment = load_experiment(EXAMPLES / "own_model/experiment.toml")
    summary = run_experiment(experiment, tmp_path, report=False)
    assert summary["test_metric"] > summary["test_accuracy"] > 0.85


@pytest.mark.slow
def test_the_flower_datasets_example_on_a_local_data_set(tmp_path):
    if not find_spec("flwr_datasets"):
        pytest.skip("flwr-datasets is not installed: it is in the test extra")
    digits = load_digits()
    for i, (image, label) in enumerate(zip(digits.images[:500], digits.target, strict=False)):
        folder = tmp_path / "digits" / ("train" if i < 400 else "test") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).save(folder / f"{i}.png")
    example = EXAMPLES / "flower_datasets"
    data = f"data={example}/partitions.py:load(dataset='{tmp_path}/digits', clients=5)"
    command = [Path(sys.executable).with_name("fl-robust"), "run", example / "experiment.toml"]
    command += [data, "byzantine=1", "model=logreg", "--out", tmp_path / "run"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    subprocess.run(command, env=os.environ | offline, check=True, timeout=120)
    assert json.loads((tmp_path / "run/summary.json").read_text())["test_accuracy"] > 0.8


def stepping_app(step, mods):
    """A ClientApp with no framework, whose training is `step` on each array."""
    app = ClientApp()

    @app.train(mods=mods)
    def train(message, context):
        arrays = {
            k: Array(np.asarray(step(v.numpy()))) for k, v in message.content["arrays"].items()
        }
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"w": ArrayRecord(arrays), "m": metrics}), reply_to=message)

    return app


def trained(app, arrays, rounds):
    strategy = RobustFedAvg(f=2, fraction_evaluate=0, seed=0)
    with seeded(0):
        result = strategy.start(LocalGrid(app, 9), arrays, num_rounds=rounds)
    assert not strategy.incidents
    return {name: array.numpy() for name, array in result.arrays.items()}


def test_plain_arrays_of_any_type_and_order_are_defended():
    start = [np.zeros((2, 3), order="F"), np.zeros(4, np.float16), np.zeros((), np.int32)]
    app = stepping_app(lambda x: x + 1, [byzantine_mod("ipm(epsilon=100)", nodes=[0, 5])])
    for before, after in zip(start, trained(app, ArrayRecord(start), 3).values(), strict=True):
        assert after.dtype == before.dtype
        np.testing.assert_allclose(after, before + 3, rtol=1e-3)


def test_local_differential_privacy_under_attack():
    privacy = LocalDpMod(clipping_norm=2, sensitivity=0.01, epsilon=1, delta=1e-5)
    app = stepping_app(lambda x: (x + 1) / 2, [byzantine_mod("sf", nodes=[0, 1]), privacy])
    (weights,) = trained(app, ArrayRecord([np.zeros(50, np.float32)]), 15).values()
    assert 0 < np.abs(weights - 1).max() < 0.2


def test_privacy_noise_never_makes_a_variance_negative():
    app = stepping_app(lambda x: x + 1, [LocalDpMod(100, sensitivity=5, epsilon=1, delta=1e-5)])
    state = trained(app, ArrayRecord(torch.nn.BatchNorm1d(50).state_dict()), 2)
    assert state["running_var"].min() >= 0
