import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fl_robust
from fl_robust import InputError, make_aggregator, make_attack
from tests.fl_robust import plain
from tests.fl_robust.cases import BUILT_IN, uneven

X = uneven(9, 6)


@pytest.fixture(autouse=True)
def _forget_registrations(monkeypatch):
    for registry in (fl_robust.RULES, fl_robust.ATTACKS):
        monkeypatch.setattr(registry, "_factories", dict(registry._factories))


def test_a_rule_takes_options_follows_pre_aggregators_and_gets_weights():
    @fl_robust.register_rule("quantile", min_n=lambda f: 3 * f)
    def quantile(x, f, q: float = 0.5):
        """One quantile."""
        result = x.quantile(q, dim=0)
        x.zero_()
        return result

    assert fl_robust.RULES.usage("quantile") == "quantile(q=0.5)"
    assert fl_robust.RULES["quantile"].__doc__ == "One quantile."
    aggregate = make_aggregator("nnm+quantile(0.25)", 2)
    assert (aggregate.spec, aggregate.min_n) == ("nnm+quantile(q=0.25)", 6)
    assert_allclose(aggregate(X), np.quantile(plain.nnm(X, 2), 0.25, axis=0))
    x = torch.tensor(X)
    weights = make_aggregator("quantile", 2).aggregate(x).weights
    assert_allclose(x, X)
    assert_allclose(weights, make_aggregator("median", 2).aggregate(x).weights)
    with pytest.raises(InputError, match="q must be float"):
        make_aggregator("quantile(q=half)", 2)


def test_a_rule_may_give_its_own_weights_and_use_numpy():
    fl_robust.register_rule("last")(lambda x, f: (x.numpy()[-1], [0] * 8 + [1]))
    result = make_aggregator("last", 1).aggregate(torch.tensor(X))
    assert_allclose(result.value, X[-1])
    assert result.weights.tolist() == [0] * 8 + [1]


def test_a_criterion_becomes_a_scalarization_that_ignores_bad_rows():
    @fl_robust.register_criterion("norm_ls")
    def norm_ls(x, f, p: float = 2):
        return x.nan_to_num().norm(p, dim=1)

    criterion = np.abs(X).sum(1)
    expected = plain.scalarize(X, criterion, plain.lowest(criterion, 7), alpha_b=0.5)
    assert_allclose(make_aggregator("norm_ls(p=1, alpha_b=0.5)", 2)(X), expected)
    assert np.isfinite(make_aggregator("norm_ls", 2)(np.vstack([X, [np.nan] * 6]))).all()


def test_a_criterion_may_name_the_trusted_rows():
    fl_robust.register_criterion("first")(lambda x, f: (torch.ones(len(x)), [0, 1]))
    assert_allclose(make_aggregator("first(alpha_b=0)", 1)(X), X[:2].mean(0))


def test_an_attack():
    @fl_robust.register_attack("shift", omniscient=False)
    def shift(honest, f, by: float):
        return honest.mean(0) + by

    attack = make_attack("shift(2)", 3)
    assert (attack.name, attack.omniscient) == ("shift", False)
    assert_allclose(attack(X), [X.mean(0) + 2] * 3)


def test_mistakes_are_named():
    with pytest.raises(InputError, match="taken"):
        fl_robust.register_rule("median")(lambda x, f: x[0])
    with pytest.raises(InputError, match="taken"):
        fl_robust.register_rule("nnm")(lambda x, f: x[0])
    with pytest.raises(InputError, match=r"must take \(x, f\)"):
        fl_robust.register_rule("short")(lambda x: x[0])
    with pytest.raises(InputError, match="option named seed"):
        fl_robust.register_attack("seeded")(lambda x, f, seed=1: x[0])
    fl_robust.register_rule("whole")(lambda x, f: x)
    with pytest.raises(InputError, match=r"shape \(9, 6\). It must return shape \(6,\)"):
        make_aggregator("whole", 1)(X)
    fl_robust.register_criterion("negative")(lambda x, f: -x.norm(dim=1))
    with pytest.raises(InputError, match="negative criterion"):
        make_aggregator("negative", 1)(X)


def test_a_rule_of_ones_own_gets_its_true_weights_and_no_guarantee_unless_claimed():
    fl_robust.register_rule("plain")(lambda x, f: x[:-1].mean(0))
    fl_robust.register_rule("claimed", robust=True)(lambda x, f: x.median(0))
    x = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    x[3:5], x[5] = 100.0, torch.nan
    assert_allclose(make_aggregator("plain", 2).aggregate(x).weights, [0.2] * 5 + [0], atol=1e-4)
    assert not make_aggregator("plain", 2).guaranteed(6)
    assert make_aggregator("claimed", 2).guaranteed(6)
    with pytest.raises(InputError, match=r"Return \.values"):
        make_aggregator("claimed", 2)(x)


@pytest.mark.parametrize(
    "base", [fl_robust.Rule, fl_robust.Median, fl_robust.MultiKrum, fl_robust.CMLS, fl_robust.NNM]
)
def test_a_subclass_claims_a_guarantee_only_in_its_own_body(base):
    def guaranteed(**body):
        own = type("Own", (base,), {"apply": None, **body})()
        rest = [] if isinstance(own, fl_robust.Rule) else [fl_robust.Median()]
        return fl_robust.Aggregator(own, *rest, f=2).guaranteed(9)

    assert not guaranteed() and guaranteed(robust=True)


@pytest.mark.parametrize("rule", BUILT_IN)
def test_the_built_in_rules_but_the_mean_make_the_claim(rule):
    assert make_aggregator(f"arc+nnm+bucketing+clipping(1)+{rule}", 1).guaranteed(14) == (
        rule != "mean"
    )


@pytest.mark.parametrize("attack", ["sf", "ipm(epsilon=10)", "alie", "mimic", "mirror", "foe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kept", [8, 10])
def test_weights_are_inferred_where_attackers_combine_honest_rows(attack, dtype, kept):
    name = f"first_{kept}_{re.sub('[^a-z0-9]', '', attack + str(dtype))}"
    fl_robust.register_rule(name)(lambda x, f: x[:kept].mean(0))
    honest = torch.randn(8, 200, dtype=dtype, generator=torch.Generator().manual_seed(0)) + 1
    x = torch.cat([honest, fl_robust.make_attack(attack, f=2)(honest)])
    weights = fl_robust.make_aggregator(name, f=2).aggregate(x).weights
    assert weights @ x.numpy() == pytest.approx(x[:kept].mean(0).numpy(), abs=1e-4)
    if kept == 10 or attack != "mimic":  # a copy shares the weight of its original
        assert weights == pytest.approx([1 / kept] * kept + [0] * (10 - kept), abs=1e-4)
