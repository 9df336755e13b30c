import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, FedMedian

from fl_robust import InputError, make_aggregator
from strategies import RobustFedAvg, RobustSGD
from tests.strategies.federation import TrustingGrid, honest, initial, numpy, record

FLOATS = {"weight": initial()["weight"], "bias": initial()["bias"]}


@pytest.mark.parametrize(("stock", "aggregator"), [(FedAvg, "mean"), (FedMedian, "median")])
def test_it_gives_flowers_result_where_the_rule_is_flowers(stock, aggregator):
    theirs = stock().start(TrustingGrid(), record(FLOATS), 3)
    ours = RobustFedAvg(f=0, aggregator=aggregator).start(TrustingGrid(), record(FLOATS), 3)
    for name, value in numpy(theirs.arrays).items():
        np.testing.assert_allclose(ours.arrays[name].numpy(), value, rtol=1e-6)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert dict(getattr(ours, kind)[3]) == pytest.approx(dict(getattr(theirs, kind)[3]))


def test_keys_configs_and_evaluate_fn_work():
    def client(message):
        assert message.content["c"]["epochs"] == 2 and message.content["c"]["server-round"] >= 1
        message.content["arrays"] = message.content["w"]
        return honest(message)

    config = ConfigRecord({"epochs": 2})
    result = RobustFedAvg(f=1, arrayrecord_key="w", configrecord_key="c").start(
        grid=TrustingGrid(client=client),
        initial_arrays=record(FLOATS),
        num_rounds=2,
        train_config=config,
        evaluate_config=config,
        evaluate_fn=lambda _, arrays: MetricRecord({"b": float(arrays["bias"].numpy()[0])}),
    )
    seen = [metrics["b"] for metrics in result.evaluate_metrics_serverapp.values()]
    assert seen == pytest.approx([0, 1, 2], abs=0.05)


def samples(seed, **options):
    grid = TrustingGrid(nodes=range(100, 120))
    RobustFedAvg(f=1, seed=seed, fraction_evaluate=0, **options).start(grid, record(FLOATS), 2)
    return [message.metadata.dst_node_id for message in grid.sent]


def test_sampling_is_seeded_and_never_below_the_rules_minimum():
    chosen = samples(1, fraction_train=0.25)
    assert len(chosen) == 10 and chosen[:5] != chosen[5:]
    assert chosen == samples(1, fraction_train=0.25) != samples(2, fraction_train=0.25)
    assert len(samples(1, fraction_train=0.1, aggregator="krum")) == 10


def test_it_waits_for_enough_nodes(monkeypatch):
    grid = TrustingGrid(nodes=[1, 2])
    monkeypatch.setattr("time.sleep", lambda _: grid.nodes.append(len(grid.nodes) + 1))
    requests = RobustFedAvg(f=2).configure_train(1, record(FLOATS), ConfigRecord(), grid)
    assert len(requests) == 5


@pytest.mark.parametrize("dtype", ["uint32", "int8", "bool", "uint64"])
def test_integer_buffers_keep_their_dtype_and_every_bit(dtype):
    count = np.array([True] if dtype == "bool" else [np.iinfo(dtype).max - 1], dtype)

    def echo(message):
        return Message(RecordDict({"arrays": message.content["arrays"]}), reply_to=message)

    start = record({"half": np.ones(2, np.float16), "double": np.full(2, 0.1), "count": count})
    assert RobustFedAvg(f=1).start(TrustingGrid(client=echo), start, 1).arrays == start


def test_the_server_steps_with_its_rate_and_momentum():
    strategy = RobustFedAvg(f=1, server_lr=0.5, server_momentum=0.5)
    result = strategy.start(TrustingGrid(), record(FLOATS), 3)
    assert result.arrays["bias"].numpy() == pytest.approx(0.5 * (1 + 1.5 + 1.75), abs=0.05)


def test_sgd_steps_against_the_gradient_and_takes_buffers_as_they_come():
    def client(message):
        arrays = record({"x": np.float32([2, -4]), "scale": np.float32([7])})
        return Message(RecordDict({"gradient": arrays}), reply_to=message)

    strategy = RobustSGD(f=1, lr=lambda round_: 1 / round_, buffers=["scale"], fraction_evaluate=0)
    start = record({"x": np.float32([0, 0]), "scale": np.float32([1])})
    result = numpy(strategy.start(TrustingGrid(client=client), start, 2).arrays)
    assert (result["x"].tolist(), result["scale"].tolist()) == ([-3, 6], [7])


@pytest.mark.parametrize("aggregator", ["median", "centered_clipping(1e4)"])
def test_a_step_that_overflows_is_not_taken_and_leaves_no_trace(aggregator):
    def train(changes):
        def client(message):
            change = changes[message.content["config"]["server-round"] - 1]
            x = message.content["arrays"]["x"].numpy() + np.float16(change)
            return Message(RecordDict({"arrays": record({"x": x})}), reply_to=message)

        options = {"server_lr": 100, "server_momentum": 0.5, "fraction_evaluate": 0}
        strategy = RobustFedAvg(f=1, aggregator=aggregator, **options)
        start = record({"x": np.float16([0])})
        arrays = strategy.start(TrustingGrid(client=client), start, len(changes)).arrays
        state = {k: v.tolist() for k, v in strategy.state_dict().items() if k != "rule.round"}
        return arrays, state

    assert train([1, 2000, 2]) == train([1, 2]) == train([2000, 1, 2, 2000])
    with pytest.raises(InputError, match="overflowed"):
        train([2000])


STATEFUL = {"f": 1, "aggregator": "centered_clipping(0.001)", "server_momentum": 0.9}


def test_a_second_start_is_a_new_run_unless_state_is_loaded():
    def train(strategy, start, rounds):
        return strategy.start(TrustingGrid(), start, rounds).arrays

    strategy, start = RobustFedAvg(**STATEFUL), record(FLOATS)
    half = train(strategy, start, 2)
    assert train(strategy, start, 2) == half
    strategy.load_state_dict(strategy.state_dict())
    assert train(strategy, half, 2) == train(RobustFedAvg(**STATEFUL), start, 4)


def test_strategies_that_share_an_aggregator_share_no_state():
    shared = make_aggregator(STATEFUL["aggregator"], f=1)
    first, second = (
        RobustFedAvg(f=1, aggregator=shared).start(TrustingGrid(), record(FLOATS), 2).arrays
        for _ in range(2)
    )
    assert first == second and shared.state_dict().keys() == {"round"}


def test_no_node_can_predict_buckets_or_samples_unless_a_seed_is_given():
    def weights(strategy):
        strategy.start(TrustingGrid(nodes=range(40)), record(FLOATS), 1)
        return dict(zip(strategy.last.nodes, strategy.last.weights, strict=True))

    def build(rule_seed=None, **options):
        rule = make_aggregator("bucketing+median", f=1, seed=rule_seed)
        return RobustFedAvg(f=1, aggregator=rule, fraction_evaluate=0, **options)

    assert len({build().aggregator.seed for _ in range(3)} | {0}) == 4
    assert weights(build(0)) == weights(build(0)) != weights(build(1))
    assert weights(build(seed=5)) == weights(build(seed=5))
    sampling = build(fraction_train=0.5)
    assert weights(sampling).keys() != weights(sampling).keys()


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="'f'"):
        RobustFedAvg()
    with pytest.raises(TypeError, match="fraction_trian"):
        RobustFedAvg(f=1, fraction_trian=0.5)
    with pytest.raises(InputError, match="built for f = 2"):
        RobustFedAvg(f=1, aggregator=make_aggregator("median", f=2))
    with pytest.raises(InputError, match="Did you mean 'bias'"):
        RobustFedAvg(f=1, buffers=["bais"]).start(TrustingGrid(), record(FLOATS))
