import hashlib
import json
import math
import random

import pytest
import torch
from safetensors.torch import load_file

from fl_robust import ATTACKS, InputError
from simulations.config import Experiment
from simulations.data.loading import load_data
from simulations.data.newrows import load_model, predictions
from simulations.engines.local import LocalGrid
from simulations.models import build_model
from simulations.runner import Run, run_experiment
from simulations.storage.experiment_file import load_experiment
from tests.simulations.runs import MESSAGES, results, run, small, table


def test_the_default_defence_learns_where_the_mean_fails(tmp_path):
    keys = {"attack": "ipm(epsilon=10)", "rounds": 150}
    defended = run_experiment(Experiment.of(keys), tmp_path / "a", report=False)
    undefended = run_experiment(
        Experiment.of(keys | {"aggregator": "mean"}), tmp_path / "b", report=False
    )
    assert defended["test_accuracy"] > 0.8 and defended["guaranteed"]
    assert undefended["test_accuracy"] < 0.3 and not undefended["guaranteed"]


def test_the_folder_holds_the_model_that_was_scored_and_repeats_the_run(tmp_path):
    experiment = small(model="mlp", weight_decay=0.01, eval_samples=50)
    summary = run_experiment(experiment, tmp_path / "a")
    assert summary == json.loads((tmp_path / "a/summary.json").read_text())
    assert (summary["format"], summary["status"], summary["rounds"]) == (1, "completed", 12)
    assert [row["round"] for row in table(tmp_path / "a/metrics.csv")] == ["0", "5", "10", "12"]
    assert (tmp_path / "a/curves.png").read_bytes().startswith(b"\x89PNG")
    assert (
        hashlib.sha256((tmp_path / "a/model.safetensors").read_bytes()).hexdigest()
        == summary["model_sha256"]
    )

    plan = Run.of(experiment).plan
    model = build_model(experiment, load_data(experiment))
    model.load_state_dict(load_file(tmp_path / "a/model.safetensors"), strict=True)
    data = plan.data
    assert (model(data.x_test).argmax(1) == data.y_test).double().mean() == summary["test_accuracy"]
    losses = [
        torch.nn.functional.cross_entropy(model(data.x_train[s]), data.y_train[s])
        for s in plan.spans
    ]
    loss = sum(losses) / 5 + 0.005 * sum(p.square().sum() for p in model.parameters())
    assert summary["train_loss"] == pytest.approx(loss.item(), rel=1e-5)

    run_experiment(load_experiment(tmp_path / "a/experiment.toml"), tmp_path / "b", report=False)
    assert results(tmp_path / "b") == results(tmp_path / "a")


def test_the_adversary_crafts_from_this_rounds_honest_updates(tmp_path):
    # Five honest clients and two that send -1.5 times their mean: the mean is 2/7 of the honest.
    keys = {"aggregator": "mean", "momentum": 0, "rounds": 3}
    attacked = run(tmp_path / "a", attack="ipm(epsilon=1.5)", lr=0.7, **keys)
    clean = run(tmp_path / "b", clients=5, byzantine=0, lr=0.2, **keys)
    assert attacked["train_loss"] == pytest.approx(clean["train_loss"], rel=1e-5)
    assert attacked["byzantine_weight"] == pytest.approx(2 / 7)
    assert clean["kappa_max"] < 1e-9 < attacked["kappa_mean"]


# A step is minus a gradient, so z changes its sign.
@pytest.mark.parametrize("attacks", [("alie(z=0.25)", "alie(z=-0.25)"), ("bf", "bf")])
def test_one_local_step_is_one_gradient_step(tmp_path, attacks):
    keys = {"dtype": "float64", "lr_milestones": [4], "aggregator": "nnm+median"}
    losses = [
        run(tmp_path / algorithm, algorithm=algorithm, attack=attack, **keys)["train_loss"]
        for algorithm, attack in zip(("sgd", "fedavg"), attacks, strict=True)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-9)


@pytest.mark.parametrize(
    "attack", [n for n in ATTACKS if ATTACKS[n].__module__.startswith("fl_robust")]
)
def test_every_attack_runs_with_sampling_and_dropouts(tmp_path, attack):
    summary = run(tmp_path, attack=attack, clients=12, clients_per_round=8, drop_rate=0.2, rounds=6)
    assert summary["status"] == "completed" and math.isfinite(summary["train_loss"])
    incidents = table(tmp_path / "incidents.csv")
    assert len(incidents) == summary["refused_replies"] > 0
    answering = range(10, 12) if attack != "silent" else ()
    assert all((row["kind"] == "missing") != (int(row["client"]) in answering) for row in incidents)


@pytest.mark.parametrize("attack", ["silent", "nonfinite"])
@pytest.mark.parametrize("aggregator", ["arc+caf", "arc+nnm+trimmed_mean"])
def test_attackers_who_send_nothing_usable_do_not_stall_training(tmp_path, aggregator, attack):
    keys = {"clients": 25, "byzantine": 10, "partition": "dirichlet(0.1)", "rounds": 150, "lr": 0.3}
    summary = run(tmp_path, aggregator=aggregator, attack=attack, eval_every=150, **keys)
    assert summary["test_accuracy"] > 0.85 and summary["padded_rounds"] == 150


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"clients": 20}, True),
        ({"clients": 5}, False),
        ({"clients": 20, "aggregator": "bucketing(4, strict=false)+median"}, False),
    ],
)
def test_the_guarantee_needs_enough_replies_in_every_round(tmp_path, keys, expected):
    assert run(tmp_path / "all", **keys)["guaranteed"]
    assert run(tmp_path / "some", drop_rate=0.2, **keys)["guaranteed"] is expected


def test_a_run_in_which_no_round_stepped_does_not_complete(tmp_path):
    with pytest.raises(InputError, match="No round had the 3 usable replies"):
        run(tmp_path, drop_rate=0.9999)


def test_with_no_attack_all_clients_are_honest_and_the_defence_keeps_its_f():
    roster = Run.of(small(attack="none")).plan.roster
    assert (roster.clients, roster.honest, roster.f) == (7, 7, 2)


def test_momentum_survives_the_rounds_that_a_client_sits_out(tmp_path):
    keys = {"byzantine": 0, "clients_per_round": 3, "aggregator": "mean", "eval_every": 1}
    run(tmp_path, rounds=3, **keys)
    before = load_file(tmp_path / "checkpoint.safetensors")
    before = {key: value.clone() for key, value in before.items()}
    run(tmp_path, rounds=4, **keys)
    after = load_file(tmp_path / "checkpoint.safetensors")
    weights = table(tmp_path / "weights.csv")[-1]
    resting = [i for i in range(7) if not float(weights[f"client_{i}"])]
    assert resting == [
        i for i in range(7) if torch.equal(before[f"momentum.{i}"], after[f"momentum.{i}"])
    ]
    assert len(resting) == 4 and any(after[f"momentum.{i}"].any() for i in resting)


def test_rounds_with_more_than_f_attackers_are_counted(tmp_path):
    summary = run(tmp_path, clients_per_round=3, f=1, aggregator="mean", eval_every=1, rounds=30)
    both = [
        float(r["client_5"]) > 0 < float(r["client_6"]) for r in table(tmp_path / "weights.csv")
    ]
    assert summary["rounds_over_f"] == sum(both) > 0


def test_a_run_that_diverges_says_so_and_keeps_its_metrics(tmp_path):
    summary = run(tmp_path, model="mlp", aggregator="mean", attack="ipm(epsilon=1e9)", rounds=200)
    assert summary["status"] == "diverged" and summary["rounds"] < 200
    rows = table(tmp_path / "metrics.csv")
    assert rows[0]["round"] == "0" and int(rows[-1]["round"]) == summary["rounds"]
    json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert all(
        tensor.isfinite().all() for tensor in load_file(tmp_path / "model.safetensors").values()
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"byzantine": 4}, "needs 9 clients .* byzantine = 3"),
        ({"byzantine": 7}, "none of the 7 clients honest"),
        ({"aggregator": "krum", "byzantine": 3}, "needs 9 clients"),
        (
            {"clients": 100, "byzantine": 20, "clients_per_round": 20},
            r"Sample 41 .* f = 8: enough in 99\.\d%",
        ),
        ({"clients_per_round": 8}, "there are 7 clients"),
        ({"agregator": "mean"}, "Did you mean 'aggregator'"),
        ({"aggregator": "medain"}, "Did you mean 'median'"),
        ({"attack": "alei", "byzantine": 0}, "Did you mean 'alie'"),
        ({"attack": "mimic(target=30)"}, "target must be below 5"),
        ({"attack": "noisy('mimic(30)')"}, "target must be below 5"),
        ({"aggregator": "monna(trusted=6)"}, "0 to 4"),
        ({"rounds": "many"}, "rounds = 'many'"),
        ({"rounds": True}, "rounds = True"),
        ({"lr": math.nan}, "lr = nan"),
        ({"honest": 4}, "not both"),
        ({"local_steps": 5}, 'algorithm = "fedavg"'),
        ({"data": "/no/such.npz"}, "such.npz"),
        ({"device": "cuda:99"}, "CUDA GPUs"),
        ({"model": "mlp(hidden=400000)", "clients": 1400}, r"about \d+\.\d GB"),
    ],
)
def test_an_impossible_experiment_writes_nothing(tmp_path, keys, message):
    with pytest.raises(InputError, match=message) as error:
        run(tmp_path / "out", **keys)
    assert str(error.value).count("\n") <= 1
    assert not (tmp_path / "out").exists()


def test_a_users_own_rule_and_attack_are_named_in_a_file(tmp_path, plugin):
    (file := plugin.with_name("e.toml")).write_text(
        'plugins = "mine.py"\naggregator = "nnm+midrange"\nattack = "halve"'
    )
    experiment = load_experiment(file, ["rounds=20", "model=logreg"])
    assert run_experiment(experiment, tmp_path / "out", report=False)["test_accuracy"] > 0.5


def test_the_order_of_replies_does_not_matter(tmp_path, monkeypatch):
    keys = {"aggregator": "bucketing+krum", "clients": 14, "attack": "mimic"}
    run(tmp_path / "expected", **keys)
    exchange, shuffler = LocalGrid.send_and_receive, random.Random(0)

    def shuffled(self, messages, timeout=None):
        messages = list(messages)
        return exchange(self, shuffler.sample(messages, len(messages)))

    monkeypatch.setattr(LocalGrid, "send_and_receive", shuffled)
    run(tmp_path / "shuffled", **keys | MESSAGES)
    assert results(tmp_path / "shuffled") == results(tmp_path / "expected")


def test_an_attack_that_is_named_has_an_attacker():
    assert Run.of(Experiment.of({"clients": 4, "attack": "sf"})).plan.roster.attackers == 1


def test_a_runs_model_is_rebuilt_from_its_folder(tmp_path):
    summary, data = run(tmp_path, model="cnn(hidden=8)", rounds=2), load_data(small())
    labels = predictions(load_model(tmp_path)(data.x_test), tmp_path / "preprocessing.json")
    assert (torch.tensor(labels) == data.y_test).double().mean() == summary["test_accuracy"]


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Choose another --out"):
        run(tmp_path / "file")
