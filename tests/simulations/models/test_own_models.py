"""Users' models, losses and metrics, through whole runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from simulations.config import Experiment
from simulations.data.loading import load_data
from simulations.models import build_model
from simulations.plugins.loading import load_object
from simulations.runner import run_experiment

NETS = """
import torch
from torch import nn

from layers import hidden


def batch_norm():
    return nn.Sequential(*hidden(), nn.BatchNorm1d(32), nn.Linear(32, 10))


def dropout():
    return nn.Sequential(*hidden(), nn.Dropout(0.3), nn.Linear(32, 10))


def half():
    return batch_norm().half()


def weight_norm():
    return nn.Sequential(*hidden(), nn.utils.weight_norm(nn.Linear(32, 10)))


def spectral_norm():
    inner = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))
    return nn.Sequential(*hidden(), inner, nn.Linear(32, 10))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Sequential(*hidden(128)).requires_grad_(False)
        self.first, self.tied, self.unused = (nn.Linear(128, 128) for _ in range(3))
        self.tied.weight = self.first.weight
        self.last = nn.Linear(128, 10)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mask", torch.arange(128) > 0)
        self.register_buffer("shift", torch.ones(10), persistent=False)

    def forward(self, x):
        self.seen = self.frozen(x) * self.mask * self.scale
        return self.last(self.seen + self.tied(self.first(self.seen).relu())) + self.shift


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.GRU(8, 16, batch_first=True)
        self.mix = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.last = nn.Linear(128, 10)

    def forward(self, x):
        return self.last(self.mix(self.rows(x[:, 0])[0]).flatten(1))


def doubled(outputs, y):
    return 2 * nn.functional.cross_entropy(outputs, y, reduction="none")


def errors(outputs, y):
    return (outputs.argmax(1) != y).sum()
"""
LAYERS = """
from torch import nn


def hidden(width=32):
    return nn.Flatten(), nn.Linear(64, width), nn.ReLU()
"""
SMALL = {"clients": 5, "byzantine": 1, "attack": "ipm(epsilon=10)", "partition": "iid"}
SMALL |= {"rounds": 40, "eval_every": 40, "lr": 0.3, "momentum": 0.5, "device": "cpu"}
ALGORITHMS = [{}, {"algorithm": "fedavg", "local_steps": 3, "rounds": 14}]


@pytest.fixture(scope="module")
def nets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    (folder / "layers.py").write_text(LAYERS)
    (folder / "nets.py").write_text(NETS)
    for name in "clients", "strategies":
        (folder / f"{name}.py").write_text("raise SystemExit('this file is the user's own')")
    return folder / "nets.py"


def run(out, **keys):
    experiment = Experiment.of(SMALL | keys)
    summary = run_experiment(experiment, out, report=False)
    assert summary["status"] == "completed"
    return experiment, summary, load_file(out / "model.safetensors")


def check_saved_model(experiment, summary, state):
    """Load the weights as the user would, and score them."""
    data = load_data(experiment)
    model = load_object(experiment.model)().to(data.x_test.dtype).eval()
    assert {k: v.dtype for k, v in state.items()} == {
        k: v.dtype for k, v in model.state_dict().items()
    }
    model.load_state_dict(state, strict=True)
    with torch.no_grad():
        right = model(data.x_test).argmax(1) == data.y_test
    assert right.sum().item() / len(right) == summary["test_accuracy"] > 0.75


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=["sgd", "fedavg"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("dropout", "weight_norm", "spectral_norm", "Attention")),
        *(("batch_norm", dtype) for dtype in ("float32", "float64", "bfloat16")),
        ("half", "float16"),
    ],
)
def test_a_model_learns_under_attack_and_its_file_gives_the_reported_accuracy(
    nets, tmp_path, name, dtype, algorithm
):
    check_saved_model(*run(tmp_path, model=f"{nets}:{name}", dtype=dtype, **algorithm))


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=["sgd", "fedavg"])
def test_frozen_unused_and_tied_parameters(nets, tmp_path, algorithm):
    experiment, summary, state = run(tmp_path, model=f"{nets}:Odd", **algorithm)
    check_saved_model(experiment, summary, state)
    start = build_model(experiment, load_data(experiment)).state_dict()
    same = {name.split(".")[0] for name in state if torch.equal(state[name], start[name])}
    assert same == {"frozen", "unused", "mask"}
    assert torch.equal(state["first.weight"], state["tied.weight"])


def test_no_attack_and_no_decay_moves_frozen_parameters(nets, tmp_path):
    keys = {"attack": "gaussian", "aggregator": "mean", "weight_decay": 0.1, "rounds": 2}
    experiment, _, state = run(tmp_path, model=f"{nets}:Odd", **keys)
    start = build_model(experiment, load_data(experiment))
    assert torch.equal(state["frozen.1.weight"], start.frozen[1].weight)


@pytest.mark.parametrize("name", ["Odd", "batch_norm"])
def test_one_client_with_all_the_data_takes_torchs_own_steps(nets, tmp_path, name):
    alone = {"clients": 1, "byzantine": 0, "aggregator": "mean", "batch_size": 0, "momentum": 0}
    keys = {"model": f"{nets}:{name}", "rounds": 3, "dtype": "float64"}
    experiment, _, state = run(tmp_path, **alone, **keys)
    data = load_data(experiment)
    model = build_model(experiment, data)
    optimiser = torch.optim.SGD(model.parameters(), lr=experiment.lr)
    for _ in range(3):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(data.x_train), data.y_train).backward()
        optimiser.step()
    torch.testing.assert_close(state, dict(model.state_dict()))


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=["sgd", "fedavg"])
@pytest.mark.parametrize("attack", ["sf", "gaussian", "nonfinite", "label_flip"])
def test_batch_norms_statistics_stay_sound_under_attack(nets, tmp_path, attack, algorithm):
    _, summary, state = run(tmp_path, model=f"{nets}:batch_norm", attack=attack, **algorithm)
    assert state["3.running_var"].min() >= 0
    assert state["3.running_mean"].abs().max() > 0
    assert state["3.num_batches_tracked"] == summary["rounds"] * algorithm.get("local_steps", 1)
    assert summary["test_accuracy"] > 0.75


def test_dropout_follows_the_seed_alone(nets, tmp_path):
    keys = {"model": f"{nets}:dropout", "rounds": 5}
    first = run(tmp_path / "a", **keys)[1]
    torch.rand(1)
    run(tmp_path / "b", **keys | {"rounds": 2})
    assert run(tmp_path / "b", **keys)[1]["model_sha256"] == first["model_sha256"]


def test_the_users_loss_is_minimised_and_their_metric_reported(nets, tmp_path):
    own = {"loss": f"{nets}:doubled", "metric": f"{nets}:errors", "lr": 0.125}
    _, summary, state = run(tmp_path / "own", **own)
    _, usual, expected = run(tmp_path / "usual", lr=0.25)
    torch.testing.assert_close(state, expected)
    assert summary["train_loss"] == pytest.approx(2 * usual["train_loss"])
    assert summary["test_metric"] == round(359 * (1 - summary["test_accuracy"]))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", "ray", "flower"])
def test_the_command_works_in_a_folder_with_the_users_own_clients_py(nets, tmp_path, engine):
    keys = {"model": "nets.py:batch_norm", "loss": "nets.py:doubled", "rounds": 3}
    words = [f"{key}={value}" for key, value in (SMALL | keys).items()]
    command = [Path(sys.executable).with_name("fl-robust"), "run", *words, f"engine={engine}"]
    subprocess.run([*command, "--out", tmp_path / "cli"], cwd=nets.parent, check=True, timeout=120)
    keys |= {key: f"{nets.parent}/{keys[key]}" for key in ("model", "loss")}
    expected = run(tmp_path / "here", **keys)[2]
    torch.testing.assert_close(load_file(tmp_path / "cli/model.safetensors"), expected)


@pytest.mark.slow
def test_fl_robust_imports_beside_the_users_own_clients_py(nets):
    code = "import fl_robust; fl_robust.make_aggregator('median', f=1)"
    subprocess.run([sys.executable, "-c", code], cwd=nets.parent, check=True)
