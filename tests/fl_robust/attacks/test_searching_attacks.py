import numpy as np
import pytest
import torch
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from fl_robust import InputError, make_aggregator, make_attack
from tests.fl_robust.cases import BUILT_IN, uneven

F = 3
DEFENCES = [*BUILT_IN, "nnm+trimmed_mean", "arc+nnm+trimmed_mean", "arc+median", "bucketing+median"]


@pytest.mark.parametrize(("name", "reduce"), [("min_max", np.max), ("min_sum", np.sum)])
@pytest.mark.parametrize("direction", ["std", "unit", "sign"])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_gamma_is_the_largest_that_brute_force_allows(name, reduce, direction, scale):
    x = uneven(9, 12)
    mu = x.mean(0)
    p = {"std": x.std(0), "unit": mu, "sign": np.sign(mu)}[direction]
    candidates = mu - np.linspace(0, 15, 30_001)[:, None] * p / norm(p)
    limit = reduce(cdist(x, x, "sqeuclidean"), axis=1).max()
    allowed = candidates[reduce(cdist(candidates, x, "sqeuclidean"), axis=1) <= limit]
    assert 0 < len(allowed) < len(candidates)
    sent = make_attack(f"{name}({direction})", 2)((x * scale).astype(np.float32))[0]
    assert_allclose(sent / scale, allowed[-1], atol=5e-4)


def harms(name, spec, x, grid):
    """Return what the optimal attack achieves, and the best that a fixed factor does."""
    aggregator = make_aggregator(spec, F)
    aggregator(torch.cat([x, x[:F]]))  # the search must see this state and round

    def harm(attack):
        rows = torch.cat([x, make_attack(attack, F, aggregator=aggregator).craft(x, round=1)])
        return float((aggregator.probe(rows, weights=False).value - x.mean(0)).norm())

    return harm(f"optimal_{name}"), max(harm(f"{name}({factor})") for factor in grid)


@pytest.mark.parametrize("name", ["alie", "foe"])
@pytest.mark.parametrize("spec", DEFENCES)
def test_optimal_beats_a_grid_of_fixed_attacks(name, spec):
    x = torch.from_numpy(uneven(14, 50, dtype=np.float32))
    optimal, fixed = harms(name, spec, x, [-100, *np.linspace(-10, 10, 41), 100])
    assert optimal >= fixed * (1 - 1e-5)


@pytest.mark.parametrize("name", ["alie", "foe"])
@pytest.mark.parametrize(
    "spec", ["median", "krum", "aksel", "cmls", "centered_clipping", "arc+nnm+trimmed_mean"]
)
def test_a_sample_of_long_rows_loses_little(name, spec):
    sizes = np.random.default_rng(0).lognormal(sigma=1.5, size=100_003)  # as uneven as gradients
    x = torch.from_numpy((uneven(14, len(sizes)) * sizes / 300).astype(np.float32))
    optimal, fixed = harms(name, spec, x, np.linspace(-5, 5, 21))
    assert optimal >= 0.97 * fixed


def test_searching_leaves_the_defence_as_it_was():
    x, aggregator = uneven(12, 5), make_aggregator("bucketing+centered_clipping(1)", 2)
    aggregator(x)
    before = aggregator.state_dict()
    make_attack("optimal_foe", 2, aggregator=aggregator)(x)
    torch.testing.assert_close(aggregator.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("honest", [2, 3, 4])
def test_in_a_thin_round_the_search_is_against_the_stand_in(honest):
    x, aggregator = torch.tensor(uneven(honest, 9)), make_aggregator("multi_krum", 2)

    def harm(spec):
        sent = make_attack(spec, 2, aggregator=aggregator).craft(x)
        return (aggregator.for_replies(honest + 2)(torch.cat([x, sent])) - x.mean(0)).norm()

    assert harm("optimal_alie") >= 0.99 * max(harm(f"alie({z})") for z in range(-9, 10))


def test_an_adaptive_attack_needs_the_defence():
    with pytest.raises(InputError, match="pass aggregator="):
        make_attack("optimal_alie", 2)
