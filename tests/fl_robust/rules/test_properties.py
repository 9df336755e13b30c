import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

from fl_robust import make_aggregator
from tests.fl_robust.cases import BUILT_IN, CHAINS, ROBUST, uneven

quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)
ANY = BUILT_IN + CHAINS
BY_COLUMN = ("median", "trimmed_mean", "meamed", "bulyan")


@st.composite
def problems(draw):
    """Rows in general position, and enough of them for every pipeline."""
    f = draw(st.integers(0, 3))
    return uneven(4 * f + draw(st.integers(6, 9)), draw(st.integers(3, 40)), draw(seeds)), f


# These single out a position, or break ties that arise from any input by position.
@pytest.mark.parametrize("spec", [s for s in ANY if not s.endswith(("monna", "mda", "bulyan"))])
@quick
@given(problems(), seeds)
def test_order_of_rows_and_columns_does_not_matter(spec, problem, seed):
    (x, f), rng = problem, np.random.default_rng(seed)
    rows, columns = rng.permutation(len(x)), rng.permutation(x.shape[1])
    shuffled = make_aggregator(spec, f)(x[rows][:, columns])
    assert_allclose(shuffled, make_aggregator(spec, f)(x)[columns], atol=1e-6)


@pytest.mark.parametrize("spec", [s for s in ROBUST if "centered" not in s])
@quick
@given(problems(), st.sampled_from([-1, 2.0**-100, 2.0**-60, 2.0**-9, 2.0**40, 2.0**100]))
def test_scaling_the_rows_scales_the_result(spec, problem, factor):
    x, f = problem[0].astype(np.float32), problem[1]
    scaled = make_aggregator(spec, f)(x * np.float32(factor)) / factor
    assert_allclose(scaled, make_aggregator(spec, f)(x), atol=1e-4)


# These two take zero for a special point, as it is for updates.
@pytest.mark.parametrize("spec", [s for s in ANY if "arc" not in s and s != "adaptive_ls"])
@quick
@given(problems())
def test_moving_the_rows_moves_the_result(spec, problem):
    x, f = problem
    shift = 50 * np.cos(np.arange(x.shape[1]))
    moved = make_aggregator(spec, f)(x + shift)
    assert_allclose(moved, make_aggregator(spec, f)(x) + shift, atol=1e-6)


@pytest.mark.parametrize("spec", ROBUST)
@quick
@given(problems(), seeds, st.floats(-2, 30))
def test_f_rows_have_bounded_influence(spec, problem, seed, exponent):
    (x, f), rng = problem, np.random.default_rng(seed)
    bad = 1 + rng.permutation(len(x) - 1)[:f]  # monna trusts row 0
    honest = np.delete(x, bad, axis=0)
    x[bad] = rng.normal(size=(rng.choice([1, f]), x.shape[1])) * 10**exponent
    radius = norm(honest - honest.mean(0), axis=1).max()
    assert norm(make_aggregator(spec, f)(x.astype(np.float32)) - honest.mean(0)) < 2 * radius


@pytest.mark.parametrize("spec", ["mean", *ROBUST])
def test_input_is_neither_changed_nor_shared(spec):
    x = torch.tensor(uneven(15, 9))
    before = x.clone()
    value = make_aggregator(spec, 2).aggregate(x).value
    value.fill_(7)
    assert torch.equal(x, before)


@pytest.mark.parametrize("spec", ["mean", *ROBUST])
def test_weights_account_for_the_result(spec):
    x = torch.tensor(uneven(15, 9))
    x[[3, 8]] += 30
    result = make_aggregator(spec, 2).aggregate(x)
    assert result.weights.shape == (15,)
    assert result.weights.dtype == np.float64
    assert result.weights.min() >= 0
    assert_array_equal(make_aggregator(spec, 2).aggregate(x, weights=False).value, result.value)
    if "arc" in spec or "centered" in spec or spec == "adaptive_ls":
        assert 0.5 < result.weights.sum() <= 1 + 1e-9
    else:
        assert result.weights.sum() == pytest.approx(1)
    if spec != "mean":
        assert result.weights[[3, 8]].sum() < 2 / 15
    if spec.split("+")[-1] not in (*BY_COLUMN, "centered_clipping"):
        assert_allclose(result.weights @ x.numpy(), result.value)


def test_shares_count_coordinates_and_split_ties():
    x = torch.tensor([[1.0, 5, 0, 2], [2, 9, 0, 2], [3, 1, 0, 8]])
    expected = np.array([1 + 1 / 3 + 1 / 2, 1 + 1 / 3 + 1 / 2, 1 / 3]) / 4
    assert_allclose(make_aggregator("median", 1).aggregate(x).weights, expected, rtol=1e-6)
