"""Rounds with fewer replies than the rule needs, and nodes that come and go."""

import numpy as np
import pytest

from fl_robust import InputError, make_aggregator
from strategies import RobustFedAvg, RobustSGD
from tests.fl_robust.cases import BUILT_IN
from tests.strategies.scripted import Nodes, trained

RULES = [*(r for r in BUILT_IN if r != "mean"), "arc+nnm+trimmed_mean", "bucketing+median"]
START = {"w": np.zeros(12), "running_mean": np.full(3, 5.0), "count": np.array([7, 7])}


@pytest.mark.parametrize("rule", RULES)
def test_no_coordinate_moves_against_all_the_honest_nodes_that_replied(rule):
    generator, thin = np.random.default_rng(0), 0
    for trial in range(30):
        f = int(generator.integers(1, 4))
        least = make_aggregator(rule, f).min_n
        n = least + int(generator.integers(3))
        replying = generator.permutation(n)[: generator.integers(f + 1, least)]
        attackers = replying[: generator.integers(f + 1)]
        scale = generator.choice([0, 1e-6, 0.3, 1, 30, 1e15, 1e300])
        changes = {
            name: generator.normal(1, 2, (n, len(value))).astype(value.dtype)
            for name, value in START.items()
        }
        for name, change in changes.items():
            size = scale if name != "count" else min(scale, 1e15)
            change[attackers] = generator.normal(size=change.shape[1]) * size

        def train(node, model, changes=changes):
            return {name: value + changes[name][node] for name, value in model.items()}

        options = {"f": f, "aggregator": rule, "fraction_evaluate": 0}
        strategy = RobustFedAvg(**options) if trial % 2 else RobustSGD(lr=1, **options)
        end = trained(strategy, Nodes(n, train, silent=set(range(n)) - set(replying)), START)
        end["w"] *= 1 if trial % 2 else -1
        thin += strategy.last.thin and not strategy.last.guaranteed
        for name, value in START.items():
            honest, step = changes[name][np.setdiff1d(replying, attackers)], end[name] - value
            assert (np.minimum(honest.min(0), 0) - 1e-9 <= step).all()
            assert (step <= np.maximum(honest.max(0), 0) + 1e-9).all()
    assert thin == 30


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("f", [1, 2, 3])
@pytest.mark.parametrize("nan", [False, True])
def test_attackers_who_stay_silent_or_send_nan_do_not_stall_it(rule, f, nan):
    def train(node, model):
        change = np.nan if node < f else 1 + node / 100
        return {k: v + (1 if k == "count" else change) for k, v in model.items()}

    grid = Nodes(make_aggregator(rule, f).min_n, train, silent=() if nan else range(f))
    end = trained(RobustFedAvg(f=f, aggregator=rule, fraction_evaluate=0), grid, START, 2)
    assert all((end[name] - value >= 2).all() for name, value in START.items())


@pytest.mark.parametrize("f", [1, 2, 3])
def test_short_updates_do_not_walk_the_model_to_their_target(f):
    target = 5 * np.random.default_rng(0).normal(size=20)

    def train(node, model):
        pull = (target if node < f else 1) - model["w"]
        return {"w": model["w"] + pull * (0.02 if node < f else 0.3)}

    grid = Nodes(2 * f + 1, train, silent=[2 * f])
    end = trained(RobustFedAvg(f=f, fraction_evaluate=0), grid, {"w": np.zeros(20)}, 60)["w"]
    assert ((end >= 0) & (end <= 1)).all()


class Changing(Nodes):
    """`present(rounds trained, seconds waited)` counts the connected nodes. Nothing sleeps."""

    can_grow = True

    def __init__(self, present, monkeypatch):
        super().__init__(9, lambda node, model: {"w": model["w"] + 1})
        self.present, self.asked, self.waited = present, [], 0
        monkeypatch.setattr("strategies.attendance.time", self)

    def sleep(self, seconds):
        self.waited += seconds

    def monotonic(self):
        return self.waited

    def get_node_ids(self):
        return range(self.present(len(self.asked), self.waited))

    def send_and_receive(self, messages, *, timeout=None):
        if messages and messages[0].metadata.message_type == "train":
            self.asked.append(len(messages))
        return super().send_and_receive(messages)


@pytest.mark.parametrize(
    ("present", "options", "asked", "waited"),
    [
        (lambda done, _: 3 if done < 2 else 2, {}, [3, 3, 2, 2], 0),
        (lambda done, _: 6 if done < 2 else 5, {"min_available_nodes": 6}, [6, 6, 5, 5], 10),
        (lambda done, _: 2, {}, [2, 2, 2, 2], 10),
        (lambda _, waited: 3 if waited >= 50 else 1, {}, [3, 3, 3, 3], 50),
        (lambda done, waited: 1 if done and waited < 4 else 3, {}, [3, 3, 3, 3], 4),
        (lambda done, _: 3 if done < 3 else 1, {"fraction_evaluate": 0}, [3, 3, 3], 10),
    ],
    ids=["leaves", "leaves a set size", "never comes", "late start", "two return", "two leave"],
)
def test_nodes_that_are_away_cost_a_bounded_wait(present, options, asked, waited, monkeypatch):
    grid = Changing(present, monkeypatch)
    end = trained(RobustFedAvg(f=1, **options), grid, {"w": np.zeros(1)}, 4, timeout=10)
    assert (grid.asked, grid.waited, end["w"]) == (asked, waited, len(asked))


def test_a_run_that_never_stepped_raises_with_the_commonest_cause():
    def train(node, model):
        raise OSError("no data here" if node else "a red herring")

    with pytest.raises(InputError, match="in 8 of 10 lost replies: OSError: no data here"):
        trained(RobustFedAvg(f=1), Nodes(5, train), START, 2)
    with pytest.raises(InputError, match=r"needs 3 usable replies.*no reply in time"):
        trained(RobustFedAvg(f=2), Nodes(5, silent=range(3)), START)
