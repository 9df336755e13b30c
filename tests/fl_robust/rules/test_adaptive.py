import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist

from fl_robust import InputError, make_aggregator, make_attack
from tests.fl_robust import plain
from tests.fl_robust.cases import uneven

ATTACKS = [
    "optimal_alie",
    "optimal_foe",
    "ipm(1e20)",
    "gaussian(1e6)",
    "nonfinite",
    "mimic",
    "mirror(0.5)",
    "mirror(30)",
    "noisy('mirror(2)')",
    "noisy('ipm(1e3)', 1e3)",
    "disguised('alie(50)', 20)",
    "blended('ipm(3)', 2)",
    "blended('ipm(1e9)', 1e9)",
]


def weights(x, f, spec="adaptive_ls"):
    return make_aggregator(spec, f).aggregate(torch.tensor(x)).weights


def groups(sizes, d=400, noise=0.2, seed=0):
    """Clients of unrelated kinds, as many of each kind as `sizes` says."""
    rng = np.random.default_rng(seed)
    kinds = np.repeat(rng.normal(size=(len(sizes), d)), sizes, axis=0)
    return kinds + noise * rng.normal(size=kinds.shape)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    f=st.integers(1, 6),
    more=st.integers(1, 8),
    d=st.sampled_from([1, 2, 5, 60]),
    seed=st.integers(0, 2**32),
    kinds=st.integers(1, 4),
    offset=st.sampled_from([0, 1, 1e4]),
    attack=st.sampled_from(ATTACKS),
)
def test_the_documented_bound_holds(f, more, d, seed, kinds, offset, attack):
    n, rng = 2 * f + more, np.random.default_rng(seed)
    honest = rng.normal(size=(kinds, d))[rng.integers(kinds, size=n - f)]
    honest += 0.05 * rng.normal(size=(n - f, d)) + offset
    x = np.vstack([honest, make_attack(attack, f, seed, aggregator="adaptive_ls")(honest)])
    result = make_aggregator("adaptive_ls", f)(rng.permutation(x))
    bound = 6 * (2 + math.sqrt((n - f) / (n - 2 * f))) * pdist(honest).max()
    assert norm(honest - result, axis=1).max() <= bound


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize(("n", "f"), [(3, 1), (25, 12)])
def test_honest_rows_that_agree_decide_alone(attack, n, f):
    row = np.linspace(-2, 3, 9)
    forged = make_attack(attack, f, aggregator="median")(uneven(n - f, 9))
    x = np.vstack([forged, np.tile(row, (n - f, 1))])
    assert_allclose(make_aggregator("adaptive_ls", f)(x), row, atol=1e-6)


@pytest.mark.parametrize("attack", ["ipm(3)", "mimic", "mirror", "noisy('mirror(2)', 0.3)"])
@pytest.mark.parametrize(("n", "f", "d"), [(9, 2, 4), (25, 10, 50), (70, 5, 3), (70, 30, 90)])
def test_plain_statement_with_groups_and_opposites(attack, n, f, d):
    honest = groups([n - f - 4, 3, 1], d, noise=0.4) + 0.3
    # Without any noise, the rows that tie for the majority's last place are told by rounding.
    x = np.vstack([honest, make_attack(attack, f)(honest)]) + 1e-3 * uneven(n, d)
    expected = plain.adaptive_ls(x, f, alpha_b=0.2, reach=1.1)
    assert_allclose(make_aggregator("adaptive_ls(0.2, 1.1)", f)(x), expected, atol=1e-7)


def test_a_lone_kind_of_client_weighs_as_much_as_a_common_one():
    shares = np.add.reduceat(weights(groups([1, 3, 5, 4, 4, 4, 4]), 5), [0, 1, 4, 9, 13, 17, 21])
    assert_allclose(shares, 1 / 7, rtol=0.25)


@pytest.mark.parametrize("attack", ["alie(1)", "noisy('alie(1)', 0.7)", "ipm(5)", "mimic"])
def test_colluders_get_far_less_than_their_share(attack):
    honest = groups([1] * 15) + 0.2
    x = np.vstack([honest, make_attack(attack, 10)(honest)])
    assert weights(x, 10)[15:].sum() < 0.25  # their share of the rows is 0.4


@pytest.mark.parametrize("attack", ["ipm(1e-9)", "noisy('ipm(1e-9)', 0.05)", "noisy('ipm(0.1)')"])
@pytest.mark.parametrize("noise", [0.3, 0.6, 1.0])
def test_attackers_who_send_little_cannot_stall_alike_clients(attack, noise):
    honest = groups([15], noise=noise)
    x, mean = np.vstack([honest, make_attack(attack, 10)(honest)]), honest.mean(0)
    assert make_aggregator("adaptive_ls", 10)(x) @ mean > 0.4 * mean @ mean  # the mean keeps 0.6


def test_rows_at_the_centre_count_once_and_leave_the_radius():
    honest = groups([1] * 15)
    assert weights(np.vstack([honest, 1e-3 * groups([1] * 10, seed=1)]), 10)[:15].sum() > 0.7


def test_few_attackers_cannot_outweigh_large_groups():
    x = np.vstack([groups([50, 48]), groups([1, 1], seed=1)])
    assert weights(x, 2)[98:].sum() < 0.025


def test_a_row_and_its_opposite_both_count_less():
    honest = groups([2] * 6 + [1], d=30)
    shares = weights(np.vstack([honest, -honest[-1]]), 1)
    assert shares[-2:].max() < 0.5 * shares[:-2].mean()


def test_without_attackers_to_withstand_it_is_the_mean():
    x = groups([6, 1])
    assert_allclose(make_aggregator("adaptive_ls", 0)(x), x.mean(0))


def test_it_keeps_nothing_that_a_long_honest_spell_could_earn():
    used, x = make_aggregator("adaptive_ls", 3), uneven(11, 20)
    for seed in range(1, 4):
        used(uneven(11, 20, seed))
    assert (used(x) == make_aggregator("adaptive_ls", 3)(x)).all()


@pytest.mark.parametrize("option", ["alpha_b=2", "alpha_b=-1", "reach=0"])
def test_bad_options_are_refused(option):
    with pytest.raises(InputError, match=option.partition("=")[0]):
        make_aggregator(f"adaptive_ls({option})", 1)
