"""Constants, and the trusted update."""

import numpy as np
import pytest
import torch
from flwr.app import Array

import fl_robust
from fl_robust import InputError
from strategies import RobustFedAvg
from tests.strategies.federation import NODES, TrustingGrid, initial, numpy, record

MASK = np.triu(np.full((3, 3), -np.inf, np.float32), 1)


def train(tamper=None, bad=NODES, rounds=2, **options):
    strategy = RobustFedAvg(f=1, fraction_evaluate=0, **options)
    model = record({"mask": MASK, **initial()})
    return strategy, numpy(strategy.start(TrustingGrid(tamper, bad), model, rounds).arrays)


def leave_out(reply):
    del reply.content["arrays"]["weight"]


def spoil(reply):
    reply.content["arrays"]["weight"] = Array(np.full(7, np.nan))


@pytest.mark.parametrize("bad", [NODES[:1], NODES[:3], NODES])
@pytest.mark.parametrize("tamper", [None, leave_out, spoil])
def test_constants_keep_their_values_and_places_whatever_the_nodes_return(tamper, bad):
    strategy, model = train(tamper, bad, constants=["weight", "mask"])
    assert list(model) == ["mask", *initial()]
    assert (model["weight"] == 1000).all() and (model["mask"] == MASK).all()
    assert model["bias"] == pytest.approx(2, abs=0.1)
    assert strategy.last.updates.shape == (7, 2)
    assert not strategy.incidents


def test_a_constant_may_be_listed_among_the_buffers_too():
    model = train(constants="weight", buffers=["weight", "bn.running_var"])[1]
    assert (model["weight"] == 1000).all()


def test_a_misspelt_constant_is_refused():
    with pytest.raises(InputError, match=r"Unknown constant 'wieght'. Did you mean 'weight'"):
        train(constants=["wieght"])


class Trusting(fl_robust.Rule):
    needs = frozenset({"reference"})

    def apply(self, rows, context):
        return fl_robust.Aggregate(context.reference, None)


TRUSTING = fl_robust.Aggregator(Trusting(), f=1)


def test_the_trusted_update_is_the_references_change_once_a_round():
    rounds = []

    def reference(arrays, config):
        rounds.append(config["server-round"])
        weights = arrays.to_torch_state_dict()
        arrays.clear()
        return record(weights | {"weight": weights["weight"] + 5, "bias": weights["bias"] - 1})

    model = train(aggregator=TRUSTING, reference=reference, constants=["mask"])[1]
    assert rounds == [1, 2]
    assert (model["weight"] == 1010).all() and (model["bias"] == -2).all()


def test_a_rule_without_a_use_for_it_never_calls_the_reference():
    assert train(reference=lambda arrays: 1 / 0)[0].last.outcome == "stepped"


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (None, "needs a trusted update. Give reference="),
        (lambda arrays: arrays.to_torch_state_dict(), "returned OrderedDict, not an ArrayRecord"),
        (lambda arrays: record({"bias": np.zeros(2)}), "did not return what a node would"),
        (lambda arrays: record(numpy(arrays) | {"bias": torch.full((2,), np.nan)}), "overflowed"),
    ],
)
def test_an_unusable_reference_is_named(reference, words):
    with pytest.raises(InputError, match=words):
        train(aggregator=TRUSTING, reference=reference)
