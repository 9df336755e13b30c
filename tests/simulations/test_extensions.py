"""Each extension point, used by a plug-in of under 30 lines."""

from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord
from safetensors.torch import load_file

from clients import HonestClient, make_client_app
from fl_robust import InputError
from simulations.deploy.local import LocalSites
from simulations.engines.local import LocalGrid
from simulations.runner import Run, run_experiment
from strategies import RobustSGD
from tests.simulations.runs import results, run, small, table

FOLDER = Path(__file__).with_name("extensions")
LAYERWISE = {"plugins": [f"{FOLDER}/layerwise_rule.py"], "aggregator": "layer_clip"}
TRUSTED = {"plugins": [f"{FOLDER}/trusted_rule.py"], "aggregator": "by_cosine"}
TRUSTED |= {"server_samples": 100}
STRIPE = {"plugins": [f"{FOLDER}/trigger_attack.py"], "attack": "stripe"}
METRICS = {"metrics": [f"{FOLDER}/own_metrics.py:errors", f"{FOLDER}/own_metrics.py:top(k=3)"]}
MOD = {"mods": [f"{FOLDER}/noise_mod.py:fading_noise"]}
STRATEGY = {"strategy": f"{FOLDER}/own_strategy.py:NoBias"}
FROZEN = {"model": f"{FOLDER}/frozen_model.py:build"}
EVERYTHING = TRUSTED | STRIPE | METRICS | MOD | STRATEGY
EVERYTHING |= {"plugins": TRUSTED["plugins"] + STRIPE["plugins"], "drop_rate": 0.1}


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.py")), ids=lambda file: file.stem)
def test_a_plug_in_has_under_30_lines(file):
    assert len(file.read_text().splitlines()) < 30


@pytest.mark.parametrize(
    "keys",
    [
        LAYERWISE | {"attack": "optimal_alie"},
        TRUSTED | {"attack": "optimal_foe"},
        TRUSTED | {"algorithm": "fedavg", "local_steps": 2},
        STRIPE,
        MOD,
        STRATEGY,
        FROZEN,
        EVERYTHING,
    ],
)
def test_a_run_with_plug_ins_resumes_exactly(tmp_path, keys):
    assert run(tmp_path / "whole", **keys)["status"] == "completed"
    run(tmp_path / "cut", **keys | {"rounds": 7})
    run(tmp_path / "cut", **keys)
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ray", "flower"])
def test_plug_ins_have_the_same_effect_on_every_engine(tmp_path, engine):
    keys = EVERYTHING | {"model": f"{FOLDER}/frozen_model.py:build", "strategy": None}
    for name, own in (("frozen", keys), ("subclass", EVERYTHING)):
        run(tmp_path / name / "expected", **own)
        run(tmp_path / name / engine, **own | {"rounds": 7})
        run(tmp_path / name / engine, **own | {"engine": engine, "workers": 2})
        assert results(tmp_path / name / engine) == results(tmp_path / name / "expected")


@pytest.mark.slow
def test_plug_ins_have_the_same_effect_in_a_deployment(tmp_path):
    keys = TRUSTED | METRICS | MOD | STRATEGY | {"clients": 3, "byzantine": 0, "rounds": 3}
    expected = run(tmp_path / "expected", **keys)
    engine = LocalSites(small(**keys), say=lambda line: None)
    summary = Run(engine, tmp_path / "deployed").execute(report=False)
    assert summary["model_sha256"] == expected["model_sha256"]
    assert not any(
        "momentum." in key
        for key in load_file(tmp_path / "deployed/checkpoint.safetensors")
        if not key.startswith("server.")
    )


@pytest.mark.parametrize("algorithm", ["sgd", "fedavg"])
def test_a_trusted_update_withstands_a_majority(tmp_path, algorithm):
    keys = {"byzantine": 5, "attack": "sf", "rounds": 60, "algorithm": algorithm}
    summary = run(tmp_path, **TRUSTED | keys)
    assert summary["test_accuracy"] > 0.8
    assert summary["byzantine_weight"] < 0.1


def test_a_trusted_update_that_overflows_ends_the_run_as_diverged(tmp_path, monkeypatch):
    answer = HonestClient.answer

    def overflowing(self, task, momentum):
        return (answer(self, task, momentum)[0] / (self.index < 7 or task.round < 3),)

    monkeypatch.setattr(HonestClient, "answer", overflowing)
    summary = run(tmp_path, **TRUSTED, attack="optimal_foe")
    assert (summary["status"], summary["rounds"]) == ("diverged", 3)


def test_the_servers_rows_are_even_over_the_classes_and_no_clients():
    whole, plan = Run.of(small()).plan, Run.of(small(server_samples=105)).plan
    x, y = plan.server_rows
    assert sorted(y.bincount().tolist()) == [10] * 5 + [11] * 5
    rows = [
        sorted(part.flatten(1).tolist())
        for part in (torch.cat([x, plan.data.x_train]), whole.data.x_train)
    ]
    assert rows[0] == rows[1]


def test_an_attack_poisons_crafts_and_is_measured(tmp_path):
    summary = run(tmp_path, **STRIPE, aggregator="mean", rounds=100)
    assert summary["stripe_success"] > 0.9
    assert summary["test_accuracy"] > 0.8
    assert float(table(tmp_path / "metrics.csv")[0]["stripe_success"]) < 0.5
    declared = {"name": "stripe_success", "label": "stripe success", "higher": False, "share": True}
    assert summary["metrics"] == [declared]


def test_several_metrics_are_recorded_under_their_names(tmp_path):
    summary = run(tmp_path, **METRICS, metric=f"{FOLDER}/own_metrics.py:errors")
    rows = len(Run.of(small()).plan.data.y_test)
    assert summary["test_errors"] == summary["test_metric"]
    assert summary["test_errors"] == round((1 - summary["test_accuracy"]) * rows)
    assert summary["test_accuracy"] < summary["test_top_k_3"] < 1
    assert float(table(tmp_path / "metrics.csv")[-1]["test_top_k_3"]) == summary["test_top_k_3"]
    assert [(m["name"], m["higher"]) for m in summary["metrics"]] == [
        ("test_errors", None),
        ("test_top_k_3", True),
    ]


def test_a_mod_acts_on_the_honest_clients(tmp_path):
    silent = [f"{FOLDER}/noise_mod.py:fading_noise(sigma=0)"]
    plain = run(tmp_path / "plain")["model_sha256"]
    assert run(tmp_path / "silent", mods=silent)["model_sha256"] == plain
    assert run(tmp_path / "noisy", **MOD)["model_sha256"] != plain


def test_both_hooks_of_a_subclass_take_effect(tmp_path):
    summary = run(tmp_path, **STRATEGY)
    assert not load_file(tmp_path / "model.safetensors")["bias"].any()
    assert {row["client_0"] for row in table(tmp_path / "weights.csv")} == {"0.0"}
    assert not summary["guaranteed"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (TRUSTED | {"server_samples": 0}, "needs a trusted update. .* server_samples = 100"),
        ({"server_samples": 1000}, "at most half of the training rows"),
        (STRATEGY | {"algorithm": "fedavg"}, "subclass of strategies.RobustFedAvg"),
        ({"strategy": f"{FOLDER}/own_metrics.py:errors"}, "subclass of strategies.RobustSGD"),
        ({"mods": f"{FOLDER}/noise_mod.py:fading"}, "Did you mean 'fading_noise'"),
        ({"metrics": METRICS["metrics"][:1] * 2}, "already records test_errors"),
    ],
)
def test_a_plug_in_that_cannot_work_is_refused_before_anything_is_written(tmp_path, keys, words):
    with pytest.raises(InputError, match=words):
        run(tmp_path / "out", **keys)
    assert not (tmp_path / "out").exists()


def test_an_error_in_a_hook_or_mod_names_its_line(tmp_path):
    with pytest.raises(InputError, match=r"aggregate_train failed at own_strategy.py, line 19"):
        run(tmp_path / "hook", **STRATEGY, model="mlp")
    with pytest.raises(InputError, match=r"Client 0 failed in round 1: TypeError.*noise_mod.py"):
        run(tmp_path / "mod", mods=f"{FOLDER}/noise_mod.py:fading_noise(sigma=None)")


def test_on_round_sees_the_scores_the_model_and_the_weights_and_changes_nothing(tmp_path):
    seen = []
    keys = {"aggregator": "krum", "eval_every": 10}
    summary = run_experiment(small(**keys), tmp_path / "seen", on_round=seen.append, report=False)
    assert [progress.round for progress in seen] == list(range(13))
    assert [progress.round for progress in seen if progress.scores] == [0, 10, 12]
    assert seen[-1].scores["test_accuracy"] == summary["test_accuracy"]
    assert all(sorted(progress.weights.values()) == [0] * 6 + [1] for progress in seen[1:])
    run(tmp_path / "unseen", **keys)
    assert results(tmp_path / "seen") == results(tmp_path / "unseen")
    run(tmp_path / "short", **keys, rounds=4)
    torch.testing.assert_close(
        seen[4].model, load_file(tmp_path / "short/model.safetensors"), rtol=0, atol=0
    )


@pytest.mark.parametrize("last", [0, 5, 7])
def test_on_round_stops_a_run_which_can_go_on(tmp_path, last):
    def stop(progress):
        if progress.round == last:
            progress.stop()

    summary = run_experiment(small(), tmp_path / "cut", on_round=stop, report=False)
    assert (summary["status"], summary["rounds"]) == ("stopped", last)
    assert table(tmp_path / "cut/metrics.csv")[-1]["round"] == str(last)
    assert (tmp_path / "cut/model.safetensors").exists()
    assert run(tmp_path / "cut")["status"] == "completed"
    run(tmp_path / "whole")
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


OWN_WAY = """
from flwr.app import Message, RecordDict
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import FedAvg

from strategies import RobustFedAvg

private = LocalDpMod(clipping_norm=1.0, sensitivity=0.01, epsilon=8.0, delta=1e-5)

class OwnRequests(RobustFedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return (Message(RecordDict({"weights": arrays}), n, "train") for n in grid.get_node_ids())

class OwnAverage(RobustFedAvg):
    def aggregate_train(self, server_round, replies):
        return FedAvg().aggregate_train(server_round, replies)
"""


@pytest.fixture
def own_way(tmp_path):
    (tmp_path / "own_way.py").write_text(OWN_WAY)
    return f"{tmp_path}/own_way.py"


def test_a_subclass_may_build_its_own_requests(tmp_path, own_way):
    keys = {"algorithm": "fedavg", "drop_rate": 0.2}
    run(tmp_path / "own", **keys, strategy=f"{own_way}:OwnRequests")
    run(tmp_path / "expected", **keys)
    assert results(tmp_path / "own") == results(tmp_path / "expected")


def test_a_subclass_may_aggregate_by_itself(tmp_path, own_way):
    keys = {"algorithm": "fedavg", "rounds": 40, "strategy": f"{own_way}:OwnAverage"}
    assert run(tmp_path / "clean", **keys, attack="none")["test_accuracy"] > 0.8
    assert run(tmp_path / "attacked", **keys, attack="ipm(epsilon=10)")["test_accuracy"] < 0.3


def test_flowers_own_mod_is_repeatable(tmp_path, own_way):
    keys = {"algorithm": "fedavg", "mods": f"{own_way}:private", "rounds": 3}
    digests = [run(tmp_path / name, **keys)["model_sha256"] for name in "ab"]
    plain = run(tmp_path / "plain", **keys | {"mods": []})["model_sha256"]
    assert digests[0] == digests[1] != plain


def test_an_attack_that_poisons_and_crafts_works_on_a_node_of_its_own():
    plan = Run.of(small(**STRIPE, aggregator="mean")).plan
    rows = plan.data.x_train.clone()
    clients = [plan.client_at(i) for i in range(5)]
    clients += [plan.attackers(plan.honest_client(i, rows, plan.data.y_train)) for i in (5, 6)]
    grid = LocalGrid(make_client_app(lambda context: clients[context.node_id]), 7)
    strategy = RobustSGD(f=2, aggregator="mean", lr=0.1, fraction_evaluate=0)
    model = plan.learner.model
    result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=40)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    assert plan.attack.stripe_success(model, plan.data.x_test, plan.data.y_test) > 0.9
    assert torch.equal(rows, plan.data.x_train)
