"""Users' data, through whole runs."""

import csv

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from fl_robust import InputError
from simulations.config import Experiment
from simulations.data.loading import load_data
from simulations.data.newrows import load_model, predictions, prepare
from simulations.models import build_model
from simulations.runner import run_experiment
from simulations.storage.experiment_file import load_experiment

QUICK = {"byzantine": 1, "rounds": 80, "eval_every": 80, "lr": 0.3, "device": "cpu"}


def houses(rows, seed):
    rng = np.random.default_rng(seed)
    area, garden = rng.uniform(30, 200, rows).round(1), rng.choice(["yes", "no"], rows)
    price = 2000 * area + 50_000 * (garden == "yes") + rng.normal(0, 1000, rows)
    return pd.DataFrame({"area": area, "garden": garden, "price": price.round(2)})


def predict(experiment, out, rows):
    model = build_model(experiment, load_data(experiment)).eval()
    model.load_state_dict(load_file(out / "model.safetensors"))
    saved = out / "preprocessing.json"
    return predictions(model(prepare(rows, saved)), saved)


def test_a_windows_experiment_on_a_folder_of_tables_predicts_in_the_targets_units(tmp_path):
    (tmp_path / "data/towns").mkdir(parents=True)
    for i, town in enumerate(["Aarau", "Bern", "Chur", "Davos"]):
        style = {"sep": ";", "decimal": ","} if i % 2 else {}
        houses(60, i).to_csv(tmp_path / f"data/towns/{town}.csv", index=False, **style)
    houses(40, 9).to_csv(tmp_path / "data/test.csv", index=False)
    lines = ["\ufeffdata = 'data\\towns'", "test_data = '.\\data\\test.csv'", 'target = "Price"']
    lines += [f"{key} = {value!r}" for key, value in (QUICK | {"model": "linear"}).items()]
    (tmp_path / "study.toml").write_bytes("\r\n".join(lines).encode())
    experiment = load_experiment(tmp_path / "study.toml")
    summary = run_experiment(experiment, tmp_path / "run", report=False)
    errors = predict(experiment, tmp_path / "run", houses(40, 9)) - houses(40, 9).price
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(summary["test_rmse"], rel=1e-3)
    assert summary["test_rmse"] < 3000
    with (tmp_path / "run/clients.csv").open() as file:
        assert [row["name"] for row in csv.DictReader(file)][:2] == ["Aarau", "Bern"]
    houses(60, 7).to_csv(tmp_path / "data/towns/Bern.csv", index=False)
    with pytest.raises(InputError, match="data"):
        run_experiment(experiment, tmp_path / "run", report=False)


def test_token_data_from_a_function_with_a_one_logit_model(tmp_path):
    (tmp_path / "text.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def load(clients):\n"
        "    tokens = torch.randint(6, (clients, 100, 5))\n"
        "    return [(x, (x == 0).any(1)) for x in tokens]\n"
        "def build():\n"
        "    return nn.Sequential(nn.EmbeddingBag(6, 8, mode='max'), nn.Linear(8, 1))\n"
    )
    own = {"data": f"{tmp_path}/text.py:load(clients=4)", "model": f"{tmp_path}/text.py:build"}
    summary = run_experiment(
        Experiment.of(QUICK | own | {"rounds": 400}), tmp_path / "run", report=False
    )
    assert summary["test_accuracy"] > 0.95


@pytest.mark.parametrize(
    ("name", "keys", "least"),
    [
        ("winequality-red.csv", {"target": "quality", "clients": 5, "partition": "iid"}, 0.52),
        ("heart_scale", {"clients": 5, "partition": "iid"}, 0.7),
        (
            "heart_disease_uci.csv",
            {"target": "heart_disease_status", "partition": "column(name='dataset_location')"},
            0.52,
        ),
    ],
)
def test_real_tables_train_well_past_their_commonest_class(
    shared_data, tmp_path, name, keys, least
):
    experiment = Experiment.of(QUICK | keys | {"data": str(shared_data / "tabular" / name)})
    assert run_experiment(experiment, tmp_path, report=False)["test_accuracy"] > least


HEADS = """
import torch
from torch import nn

def build(in_features):
    return nn.Linear(in_features, 2)

def likelihood(outputs, y):
    variance = nn.functional.softplus(outputs[:, 1]) + 0.5
    return nn.functional.gaussian_nll_loss(outputs[:, 0], y, variance)

def error(outputs, y):
    assert outputs[:, 1].abs().max() < 100, "only the prediction is in the target's units"
    return (outputs[:, 0] - y).square().mean().sqrt()

def with_a_spare_output(in_features):
    layer = nn.Linear(in_features, 3)
    layer.bias.data[2] = 100
    return layer

def two_logits(outputs, y):
    return nn.functional.cross_entropy(outputs[:, :2], y)
"""


def run_heads(folder, target, **functions):
    (folder / "heads.py").write_text(HEADS)
    for name, seed in ("train", 0), ("test", 1):
        houses(300, seed).to_csv(folder / f"{name}.csv", index=False)
    keys = {"data": f"{folder}/train.csv", "test_data": f"{folder}/test.csv", "target": target}
    keys |= {key: f"{folder}/heads.py:{name}" for key, name in functions.items()}
    experiment = Experiment.of(QUICK | keys | {"clients": 5, "partition": "iid"})
    summary = run_experiment(experiment, folder / "run", report=False)
    saved = folder / "run/preprocessing.json"
    return summary, predictions(load_model(folder / "run")(prepare(houses(300, 1), saved)), saved)


def test_a_mean_and_a_variance_head_are_scored_by_the_mean(tmp_path):
    with pytest.raises(InputError, match="a loss of your own"):
        run_heads(tmp_path, "price", model="build")
    summary, prices = run_heads(tmp_path, "price", model="build", loss="likelihood", metric="error")
    rmse = np.sqrt(np.mean((prices - houses(300, 1).price) ** 2))
    assert [summary["test_rmse"], summary["test_metric"]] == pytest.approx([rmse] * 2, rel=1e-3)
    assert rmse < 10_000


def test_an_output_beyond_the_classes_is_no_class(tmp_path):
    summary, found = run_heads(tmp_path, "garden", model="with_a_spare_output", loss="two_logits")
    assert summary["test_accuracy"] == (found == houses(300, 1).garden).mean() > 0.8
