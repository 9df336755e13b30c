import math
import statistics

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from strategies import RobustFedAvg
from tests.strategies.federation import record
from tests.strategies.scripted import Nodes


def evaluated(n, evaluate, callback=None, silent=(), f=1):
    options = {"fraction_train": 0, "evaluate_metrics_aggr_fn": callback}
    strategy = FedAvg(**options) if f is None else RobustFedAvg(f=f, **options)
    grid = Nodes(n, evaluate=evaluate, silent=silent)
    result = strategy.start(grid, record({"w": np.zeros(1)}), 1)
    return dict(result.evaluate_metrics_clientapp.get(1, {}))


def column(replies, name):
    return [reply["metrics"][name] for reply in replies]


def test_a_metric_is_among_the_honest_values_or_in_a_thin_round_near_them():
    generator, given = np.random.default_rng(0), 0
    for _ in range(200):
        f = int(generator.integers(1, 4))
        n = 2 * f + int(generator.integers(1, 4))
        replying = generator.permutation(n)[: generator.integers(1, n + 1)]
        attackers = replying[: generator.integers(f + 1)]
        values = generator.normal(0.7, generator.choice([0, 0.01, 0.2]), n)
        values[attackers] = generator.choice([0, 0.66, 0.75, 1, -1e5, 1e200, np.nan])
        silent = set(range(n)) - set(replying)
        found = evaluated(n, lambda node, v=values: {"a": v[node]}, silent=silent, f=f)
        if found:
            given += 1
            honest = values[np.setdiff1d(replying, attackers)]
            usable = np.count_nonzero(np.abs(values[replying]) < 1e6)
            slack = 1e-12 if usable > 2 * f else 0.1
            assert honest.min() * (1 - slack) <= found["a"] <= honest.max() * (1 + slack)
        else:
            assert len(replying) - len(attackers) <= 2 * f
    assert given > 60


@pytest.mark.parametrize("f", [1, 2, 3])
def test_silent_attackers_do_not_hide_what_the_honest_nodes_agree_on(f):
    found = evaluated(2 * f + 1, lambda node: {"a": 0.8 + node / 100}, silent=range(f), f=f)
    assert found == {"a": pytest.approx(0.8 + 1.5 * f / 100)}


def test_a_callback_gets_the_true_sizes_as_under_fedavg():
    def evaluate(node):
        size = 2000 if node == 0 else 100
        return {"num-examples": size, "right": size - 10 * node, "losses": [0.5] * (node + 1)}

    def pooled(replies, key):
        accuracy = sum(column(replies, "right")) / sum(column(replies, key))
        return MetricRecord({"a": accuracy, "steps": sum(map(len, column(replies, "losses")))})

    expected = {"a": 2300 / 2400, "steps": 15}
    assert evaluated(5, evaluate, pooled) == evaluated(5, evaluate, pooled, f=None) == expected


ODD = {
    "nan": {"auc": math.nan},
    "infinite": {"auc": math.inf},
    "huge": {"auc": 1e200},
    "missing": {},
    "a list": {"auc": [0.1, 0.2]},
}


@pytest.mark.parametrize("odd", ODD.values(), ids=ODD)
def test_one_odd_metric_costs_a_site_that_metric_alone(odd):
    def evaluate(node):
        return {"hits": 10} | ({"auc": 0.75} if node else odd)

    def callback(replies, key):
        auc = statistics.fmean(column(replies, "auc"))
        return MetricRecord({"hits": sum(column(replies, "hits")), "auc": auc})

    assert evaluated(5, evaluate, callback) == {"hits": 50, "auc": 0.75}
    assert evaluated(5, evaluate) == {"hits": 10, "auc": 0.75}


@pytest.mark.parametrize("n", [3, 5])
def test_sites_with_different_odd_metrics_each_count_in_the_others(n):
    def evaluate(node):
        return {name: math.nan if node == i else node for i, name in enumerate("abc")}

    def sums(replies, key):
        return MetricRecord({name: sum(column(replies, name)) for name in "abc"})

    total = sum(range(n))
    assert evaluated(n, evaluate, sums, f=0) == {"a": total, "b": total - 1, "c": total - 2}


def content(name="metrics", site="x", **changes):
    values = {"num-examples": 10, "tp": 1, "fp": 1, "curve": [1.0, 2.0]} | changes
    others = {"about": ConfigRecord({"site": site})} if site else {}
    return RecordDict({name: MetricRecord(values), **others})


HOSTILE = {
    "renamed": content("x"),
    "no other record": content(site=""),
    "zeros": content(tp=0, fp=0),
    "longer list": content(curve=[1.0] * 5),
    "no list": content(curve=1.0),
    "own metric": content(precision=9),
    "nothing": RecordDict(),
    **{f"size {size}": content(**{"num-examples": size}) for size in (0, -40, 10**18, math.nan)},
}


@pytest.mark.parametrize("hostile", HOSTILE.values(), ids=HOSTILE)
@pytest.mark.parametrize("silent", [(), (1, 2), (1, 2, 3)])
def test_no_reply_ends_the_run_through_a_callback(hostile, silent):
    def callback(replies, key):
        assert all(reply["about"]["site"] for reply in replies)
        pairs = zip(column(replies, "tp"), column(replies, "fp"), strict=True)
        precision = min(tp / (tp + fp) for tp, fp in pairs)
        curve = aggregate_metricrecords(replies, key)["curve"]
        return MetricRecord({"precision": precision, "curve": curve[0]})

    found = evaluated(5, lambda node: content() if node else hostile, callback, silent)
    expected = {"precision": 0.5, "curve": 1}
    assert found == pytest.approx(
        {k: expected[k] for k in (found if len(silent) > 2 else expected)}
    )


def test_a_callbacks_own_mistake_is_raised():
    with pytest.raises(KeyError, match="acuracy"):
        evaluated(5, lambda node: {"accuracy": 1}, lambda replies, key: column(replies, "acuracy"))
