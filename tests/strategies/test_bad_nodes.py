import io
import threading

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict

from strategies import RobustFedAvg
from tests.strategies.federation import BAD, NODES, TrustingGrid, initial, numpy, record


def array(name, value):
    return lambda reply: reply.content["arrays"].__setitem__(name, Array(np.asarray(value)))


def field(name, change):
    def tamper(reply):
        target = reply.content["arrays"]["weight"]
        setattr(target, name, change(getattr(target, name)))

    return tamper


def metric(name, value):
    return lambda reply: reply.content["metrics"].__setitem__(name, value)


def extra(value):
    return lambda reply: reply.content.__setitem__("extra", value())


def claim(name, value):
    return lambda reply: reply.metadata.__dict__.__setitem__(name, value)


def header(shape):
    stream = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue() + bytes(24)


def pickled(_):
    stream = io.BytesIO()
    np.save(stream, np.empty((3, 2), object), allow_pickle=True)
    return stream.getvalue()


def raises(reply):
    raise TypeError("Invalid arguments for Array")


def error(reply):
    return [Message(error=Error(0, "\x1b[2Jboom\n" * 1000), metadata=reply.metadata)]


FAULTS = {
    "missing key": (lambda r: r.content["arrays"].pop("bias"), "malformed"),
    "extra key": (array("more", [1.0]), "malformed"),
    "empty record": (lambda r: r.content["arrays"].clear(), "malformed"),
    "no records": (lambda r: r.content.clear(), "malformed"),
    "truncated": (field("data", lambda data: data[:-3]), "malformed"),
    "no bytes": (field("data", lambda data: b""), "malformed"),
    "trailing bytes": (field("data", lambda data: data + bytes(4)), "malformed"),
    "terabytes": (field("data", lambda _: header((10**6, 10**6))), "malformed"),
    "pickle": (field("data", pickled), "malformed"),
    "broadcast": (array("weight", np.ones(1, np.float32)), "malformed"),
    "transposed": (array("weight", np.ones((2, 3), np.float32)), "malformed"),
    "integers": (array("weight", np.ones((3, 2), np.int32)), "malformed"),
    "complex": (array("weight", np.ones((3, 2), np.complex64)), "malformed"),
    "float count": (array("bn.num_batches_tracked", 0.5), "malformed"),
    "declared shape": (field("shape", lambda _: ("x",)), "malformed"),
    "declared dtype": (field("dtype", lambda _: "int8"), "malformed"),
    "declared stype": (field("stype", lambda _: "pickle"), "malformed"),
    "wider floats": (array("weight", np.full((3, 2), 1001.0)), "converted"),
    "too wide": (array("weight", np.full((3, 2), 1e300)), "nonfinite"),
    "nan": (array("bias", np.array([np.nan, 0], np.float32)), "nonfinite"),
    "inf buffer": (array("bn.running_var", np.array([np.inf, 0], np.float32)), "nonfinite"),
    "second record": (extra(lambda: ArrayRecord([np.zeros(10)])), "malformed"),
    "unrequested bulk": (extra(lambda: ConfigRecord({"x": bytes(20 << 20)})), "malformed"),
    "no size": (lambda r: r.content["metrics"].pop("num-examples"), "metrics"),
    "no metrics": (lambda r: r.content.pop("metrics"), "metrics"),
    "extra metric": (metric("mine", 1), "metrics"),
    "listed loss": (metric("loss", [1.0, 2.0]), "metrics"),
    **{f"size {v}": (metric("num-examples", v), "metrics") for v in (0, -5, np.nan, 10**18)},
    **{f"loss {v}": (metric("loss", v), "metrics") for v in (np.nan, -np.inf, 1e30, 1e308)},
    "another's id": (claim("_src_node_id", NODES[0]), "error"),
    "another request": (claim("_reply_to_message_id", "0x"), "error"),
    "undecodable": (raises, "error"),
    "error": (error, "error"),
}


def run(grid, rounds=2, timeout=5, **options):
    strategy = RobustFedAvg(**{"f": 1, "fraction_evaluate": 0} | options)
    result = strategy.start(grid, record(initial()), num_rounds=rounds, timeout=timeout)
    return strategy, result


def assert_near_honest(result, rounds=2):
    for name, value in numpy(result.arrays).items():
        assert value.dtype == initial()[name].dtype
        np.testing.assert_allclose(value, initial()[name] + rounds, atol=0.05, rtol=0)


@pytest.mark.parametrize(("tamper", "kind"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("aggregator", ["arc+nnm+trimmed_mean", "krum"])
def test_a_bad_reply_is_recorded_and_harmless(tamper, kind, aggregator):
    strategy, result = run(TrustingGrid(tamper), aggregator=aggregator)
    assert_near_honest(result)
    assert dict(result.train_metrics_clientapp[2]) == {"loss": pytest.approx(2, abs=0.03)}
    assert {(i.round, i.node) for i in strategy.incidents} == {(1, BAD), (2, BAD)}
    incident = strategy.incidents[-1]
    assert incident.kind == kind
    assert incident.reason.isprintable() and len(incident.reason) < 400
    assert (BAD not in strategy.last.nodes) == incident.refused
    assert len(strategy.last.nodes) >= len(NODES) - 1


def reorder(reply):
    reply.content["arrays"] = ArrayRecord(dict(reversed(list(reply.content["arrays"].items()))))


def fortran(reply):
    array("weight", np.asfortranarray(reply.content["arrays"]["weight"].numpy()))(reply)


def rename(reply):
    reply.content = RecordDict({"m": reply.content["metrics"], "w": reply.content["arrays"]})


@pytest.mark.parametrize(
    "tamper", [reorder, fortran, rename, extra(lambda: ConfigRecord({"a": "", "b": []}))]
)
def test_another_spelling_of_an_honest_reply_changes_nothing(tamper):
    strategy, result = run(TrustingGrid(tamper), aggregator="multi_krum")
    assert not strategy.incidents
    assert result.arrays == run(TrustingGrid(), aggregator="multi_krum")[1].arrays


@pytest.mark.parametrize("value", [1005.0, 1e20, 3e38, -3e38])
@pytest.mark.parametrize("aggregator", ["arc+nnm+trimmed_mean", "krum", "mkls", "median"])
def test_finite_poison_is_outvoted(value, aggregator):
    poison = array("weight", np.full((3, 2), value, np.float32))
    _, result = run(TrustingGrid(poison), aggregator=aggregator)
    assert_near_honest(result)


def test_buffers_stay_out_of_distances():
    odd = array("bn.num_batches_tracked", np.int64(2**62))
    strategy, result = run(TrustingGrid(odd), aggregator="mkls")
    clean, _ = run(TrustingGrid(), aggregator="mkls")
    np.testing.assert_array_equal(strategy.last.weights, clean.last.weights)
    assert_near_honest(result)


def test_a_reply_that_never_arrives_costs_only_itself():
    released = threading.Event()
    try:
        strategy, result = run(TrustingGrid(lambda reply: released.wait(60)), rounds=1, timeout=0.2)
    finally:
        released.set()
    assert_near_honest(result, rounds=1)
    assert [(i.node, i.kind) for i in strategy.incidents] == [(BAD, "missing")]


def test_without_our_exchange_a_false_sender_still_displaces_nobody():
    grid, strategy = TrustingGrid(claim("_src_node_id", NODES[0])), RobustFedAvg(f=1)
    requests = strategy.configure_train(1, record(initial()), ConfigRecord(), grid)
    strategy.aggregate_train(1, grid.send_and_receive(requests))
    assert strategy.last.nodes == sorted(set(NODES) - {BAD})


def test_f_silent_nodes_cannot_stall_a_run():
    grid = TrustingGrid(error, bad=NODES[:3])
    strategy, result = run(grid, f=3, aggregator="mean", rounds=1)
    assert strategy.last.padded == 0
    strategy, result = run(grid, f=3, aggregator="median", rounds=1)
    assert (strategy.last.outcome, strategy.last.padded) == ("stepped", 3)
    assert_near_honest(result, rounds=1)


def test_f_replies_or_fewer_skip_the_round():
    def first_round_fails(reply):
        return error(reply) if len(grid.sent) == len(NODES) else None

    grid = TrustingGrid(first_round_fails, bad=NODES[:4])
    assert_near_honest(run(grid, f=3)[1], rounds=1)


def test_random_damage_to_bytes_never_ends_a_round():
    generator = np.random.default_rng(0)

    def damage(data):
        damaged = bytearray(data)
        for position in generator.integers(len(data), size=2):
            damaged[position] = generator.integers(256)
        return bytes(damaged)

    strategy, result = run(TrustingGrid(field("data", damage)), rounds=100)
    assert np.abs(numpy(result.arrays)["weight"] - 1100).max() < 2
    assert {i.node for i in strategy.incidents} == {BAD}
