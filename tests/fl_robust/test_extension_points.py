"""Plug-ins that use what a rule or an attack may ask for, with no change to the package."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fl_robust
from fl_robust import Aggregator, InputError, Layout, make_aggregator, make_attack

LAYOUT = Layout.of_module(torch.nn.Linear(2, 2))
X = torch.randn(7, 6, generator=torch.Generator().manual_seed(0))
ONES = torch.ones(6)


@pytest.fixture(autouse=True)
def _forget_registrations(monkeypatch):
    for registry in (fl_robust.RULES, fl_robust.ATTACKS):
        monkeypatch.setattr(registry, "_factories", dict(registry._factories))


class Trust(fl_robust.Rule):
    """FLTrust: rows of the trusted update's length, weighted by their cosine with it."""

    needs = {"reference"}  # noqa: RUF012
    samples_columns = True

    def apply(self, rows, context):
        x, reference = rows.copy(), context.reference
        trust = torch.cosine_similarity(x, reference[None]).relu()
        return rows.combine(
            (trust / trust.sum() * reference.norm() / x.norm(dim=1)).double().numpy()
        )


@dataclass
class Backdoor(fl_robust.Attack):
    """Trains on a trigger, and sends a step from the honest mean towards that update."""

    target: int = 0

    def stamp(self, x):
        return x.index_fill(1, torch.tensor([0]), 9.0)

    def poison(self, x, y, classes):
        return self.stamp(x), torch.full_like(y, self.target)

    def forge(self, view):
        return view.own.lerp_(view.mean(), 0.5)

    @fl_robust.metric(higher=False, share=True)
    def attack_success(self, predict, x, y):
        return float(
            (predict(self.stamp(x[y != self.target])).argmax(1) == self.target).mean(dtype=float)
        )


def test_a_rule_works_layer_by_layer():
    @fl_robust.register_rule("layer_krum")
    def layer_krum(x, f, layout):
        layers = x.split([slot.size for slot in layout.parameters], dim=1)
        return torch.cat([make_aggregator("krum", f)(layer) for layer in layers])

    aggregate, krum = make_aggregator("layer_krum", 2), make_aggregator("krum", 2)
    assert aggregate.needs == {"layout"} and not krum.needs
    assert fl_robust.RULES.usage("layer_krum") == "layer_krum"
    assert torch.equal(aggregate(X, layout=LAYOUT), torch.cat([krum(X[:, :4]), krum(X[:, 4:])]))
    with pytest.raises(InputError, match="6 trained parameters, and the updates have 5"):
        aggregate(X[:, :5], layout=LAYOUT)
    with pytest.raises(InputError, match=r"Layout\.of_module.*layout="):
        aggregate(X, layout=torch.nn.Linear(2, 2))


def test_a_rule_follows_the_trusted_update():
    aggregate = Aggregator(fl_robust.ARC(), Trust(), f=1)
    assert aggregate.needs == frozenset({"reference"})
    result = aggregate([[2.0, 0.0], [-9.0, 0.0], [0.0, 5.0]], reference=np.array([1, 0]))
    assert_allclose(result, [1, 0])


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (None, "needs a trusted update.*reference="),
        (ONES[:5], r"shape \(5,\), and must have \(6,\)"),
        (ONES * torch.nan, "NaN or infinity"),
        (np.full(6, 1e300), "NaN or infinity as torch.float32"),
        ("ones", "real numbers"),
        (1.0, "real numbers"),
    ],
)
def test_a_missing_or_bad_input_is_refused_only_where_it_is_needed(reference, message):
    with pytest.raises(InputError, match=message):
        Aggregator(Trust(), f=1)(X, reference=reference)
    make_aggregator("median", 1)(X, reference=reference)


@pytest.mark.parametrize("needs", [{"weights"}, "model"])
def test_an_unknown_need_is_refused(needs):
    with pytest.raises(InputError, match="must be a set of any of 'layout'"):
        Aggregator(type("Own", (Trust,), {"needs": needs})(), f=1)


def test_a_rule_cannot_write_to_the_callers_vectors():
    fl_robust.register_rule("add")(lambda x, f, model, reference: model.add_(reference.mul_(2)))
    model, reference = torch.ones(6), np.ones(6, np.float32)
    assert make_aggregator("add", 1)(X, model=model, reference=reference).tolist() == [3] * 6
    assert model.tolist() == reference.tolist() == [1] * 6


def test_a_rule_keeps_state_that_a_probe_leaves_and_a_checkpoint_holds():
    @fl_robust.register_rule("history")
    def history(x, f, state, ids):
        totals = state.setdefault("totals", torch.zeros(10))
        totals[ids] += x.norm(dim=1)
        if state.pop("odd", None) is None:
            state["odd"] = torch.tensor(True)
        return x[totals[ids].argmin()]

    first, second = make_aggregator("history", 1), make_aggregator("history", 1)
    first.aggregate(X, ids=range(3, 10))
    first.probe(X)
    assert_allclose(first.state_dict()["0.totals"], [0, 0, 0, *X.norm(dim=1)])
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(X), second(X))
    assert first.state_dict().keys() == {"round", "0.totals"}
    assert torch.equal(first.state_dict()["0.totals"], second.state_dict()["0.totals"])
    with pytest.raises(InputError, match="regrouped"):
        make_aggregator("bucketing+history", 1)(X)
    fl_robust.register_rule("counts")(lambda x, f, state: state.update(n=1) or x[0])
    with pytest.raises(InputError, match=r"state\['n'\] to a int"):
        make_aggregator("counts", 1)(X)


def test_a_rule_draws_by_seed_and_round():
    fl_robust.register_rule("draw")(lambda x, f, generator: generator.random(6))
    first, again, other = (make_aggregator("draw", 1, seed) for seed in (1, 1, 2))
    assert torch.equal(drawn := first(X), again(X))
    assert not torch.equal(drawn, other(X)) and not torch.equal(drawn, first(X))


def test_a_criterion_asks_like_a_rule():
    fl_robust.register_criterion("near")(lambda x, f, reference: (x - reference).norm(dim=1))
    assert torch.equal(make_aggregator("near", 2)(X, reference=X[3]), X[3])


def test_a_parameter_with_a_default_stays_an_option():
    fl_robust.register_rule("pick")(lambda x, f, reference=0, state=None: x[reference])
    aggregate = make_aggregator("pick(reference=2)", 1)
    assert not aggregate.needs and torch.equal(aggregate(X, reference=ONES), X[2])


def test_an_optimising_attack_probes_with_the_real_inputs_on_all_columns():
    seen = []

    class Watched(Trust):
        needs = frozenset({"layout", "model", "reference"})

        def apply(self, rows, context):
            seen.append((context.layout, context.model.sum(), context.ids, rows.copy().shape))
            return super().apply(rows, context)

    layout, d = Layout.of_module(torch.nn.Linear(399, 100)), 40_000
    x = torch.rand(4, d, generator=torch.Generator().manual_seed(0))
    attack = make_attack("noisy(optimal_foe(steps=1))", 2, aggregator=Aggregator(Watched(), f=2))
    known = {"layout": layout, "model": torch.ones(d), "reference": x[0]}
    attack.craft(x, ids=[0, 2, 3, 4], attacker_ids=[8, 9], **known)
    assert seen and all(call == (layout, d, [0, 2, 3, 4, 8, 9], (6, d)) for call in seen)
    with pytest.raises(InputError, match="layout="):
        attack.craft(x)


@pytest.mark.parametrize("spec", ["{}", "noisy({}, 0)", "sleeper(disguised({}, 0), 0)"])
def test_an_attack_poisons_crafts_and_measures(spec):
    fl_robust.named(fl_robust.ATTACKS, "stamped")(Backdoor)
    attack, y = make_attack(spec.format("stamped(target=1)"), 2), torch.arange(7) % 3
    assert attack.poisons and attack.omniscient and not attack.flips_labels
    inputs, labels = attack.poison(X, y, 3)
    assert inputs[:, 0].tolist() == [9] * 7 and labels.tolist() == [1] * 7
    own = torch.ones(2, 6)
    assert_allclose(attack.craft(X, round=1, own=own), (own + X.mean(0)) / 2, rtol=1e-6)
    assert attack(X.numpy(), own=own.numpy()).shape == (2, 6) and own.eq(1).all()
    ((mark, measure),) = attack.metrics().items()
    assert (mark.name, mark.higher, mark.share) == ("attack_success", False, True)
    assert measure(lambda x: x.roll(1, 1), X, y) == 1
    attack.check_on_updates(own)
    for refused in (attack.check_on_updates, lambda: attack(X), lambda: attack.craft(X)):
        with pytest.raises(InputError, match=r"stamped acts on the training data.*own="):
            refused()
    with pytest.raises(InputError, match=r"own= has shape \(1, 6\)"):
        attack.craft(X, own=own[:1])


def test_the_built_in_attacks_poison_by_flipping_labels_alone():
    y = torch.tensor([0, 3])
    assert make_attack("noisy(label_flip)", 1).poison(X, y, 10)[1].tolist() == [9, 6]
    harmless = make_attack("noisy(bf)", 1)
    assert not harmless.poisons and not harmless.metrics() and harmless.poison(X, y, None)[1] is y
    with pytest.raises(InputError, match="needs classes"):
        make_attack("label_flip", 1).poison(X, y, None)


def test_the_version_needs_no_torch():
    code = "import sys, fl_robust; assert fl_robust.__version__ and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
