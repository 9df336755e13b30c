import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fl_robust
from fl_robust import InputError, make_aggregator
from tests.fl_robust.cases import BUILT_IN, uneven

pytestmark = pytest.mark.filterwarnings("error")

STATEFUL = "bucketing+centered_clipping(tau=0.5)"


def test_objects_build_what_specs_do():
    objects = fl_robust.Aggregator(fl_robust.Bucketing(s=3), fl_robust.MultiKrum(m=2), f=1, seed=4)
    assert objects.spec == "bucketing(s=3)+multi_krum(m=2)"
    assert_array_equal(objects(uneven(15, 3)), make_aggregator(objects.spec, 1, 4)(uneven(15, 3)))


@pytest.mark.parametrize(
    ("spec", "f", "message"),
    [
        ("trimed_mean", 1, "Did you mean 'trimmed_mean'"),
        ("nnm", 1, "one rule last"),
        ("median+nnm", 1, "one rule last"),
        ("median+krum", 1, "one rule last"),
        ("median", -1, "0 or more"),
        ("median", 1.5, "whole number"),
        ("bucketing(0)+median", 1, "s must be 1 or more"),
        ("clipping+median", 1, "needs radius"),
        ("clipping(-1)+median", 1, "radius must be above 0"),
        ("cmls(alpha_t=0)", 1, "alpha_t must be above 0"),
        ("multi_krum(m=0)", 1, "m must be 1 or more"),
    ],
)
def test_bad_specs_are_refused(spec, f, message):
    with pytest.raises(InputError, match=message):
        make_aggregator(spec, f)


@pytest.mark.parametrize(
    ("spec", "min_n"),
    [("mean", 1), ("median", 7), ("krum", 9), ("multi_krum(12)", 12), ("bucketing+krum", 17)],
)
def test_min_n(spec, min_n):
    aggregate = make_aggregator(spec, 3)
    assert aggregate.min_n == min_n
    assert aggregate(uneven(min_n, 2)).shape == (2,)
    with pytest.raises(InputError, match=f"at least {min_n} clients, not {min_n - 1}"):
        aggregate.check(min_n - 1)


@pytest.mark.parametrize(
    ("spec", "f", "min_n"),
    [
        ("arc+nnm+trimmed_mean", 10**9, 2 * 10**9 + 1),
        ("bucketing(1000000000)+median", 5, 10**10 + 1),
        ("bucketing(strict=false)+krum", 10**30, 2 * 10**30 + 1),
    ],
)
def test_a_huge_count_is_answered_at_once(spec, f, min_n):
    with pytest.raises(InputError, match=f"at least {min_n} clients, not 25"):
        make_aggregator(spec, f).check(25)


def test_lenient_bucketing_lowers_f_and_says_so():
    with pytest.raises(InputError, match=r"lower f to 6.*strict=false"):
        make_aggregator("bucketing+trimmed_mean", 10).check(25)
    lenient, x = make_aggregator("bucketing(strict=false)+trimmed_mean", 10), uneven(25, 3)
    assert_array_equal(lenient(x), make_aggregator("bucketing+trimmed_mean", 6)(x))
    assert not lenient.guaranteed(25)
    assert lenient.guaranteed(41)


@pytest.mark.parametrize(
    ("spec", "f", "expected"),
    [("mean", 0, True), ("nnm+mean", 1, False), ("multi_krum(9)", 2, False), ("cmls", 2, True)],
)
def test_guaranteed(spec, f, expected):
    assert make_aggregator(spec, f).guaranteed(10) is expected


def test_a_probe_predicts_and_changes_nothing():
    probed, untouched = make_aggregator(STATEFUL, 1), make_aggregator(STATEFUL, 1)
    for seed in range(3):
        x = torch.tensor(uneven(9, 4, seed))
        probed.probe(-x)
        predicted = probed.probe(x).value
        assert torch.equal(probed.aggregate(x).value, predicted)
        assert torch.equal(untouched.aggregate(x).value, predicted)


def test_saved_state_resumes_exactly():
    first, second = make_aggregator(STATEFUL, 1, seed=3), make_aggregator(STATEFUL, 1, seed=3)
    first(uneven(9, 4))
    second.load_state_dict(safetensors.torch.load(safetensors.torch.save(first.state_dict())))
    assert_array_equal(second(uneven(9, 4, 1)), first(uneven(9, 4, 1)))


def test_seed_and_round_key_the_randomness():
    def run(seed, round):
        aggregate = make_aggregator("bucketing+median", 1, seed)
        return aggregate.aggregate(torch.tensor(uneven(12, 4)), round=round).value.tolist()

    assert run(0, 5) == run(0, 5)
    assert run(0, 5) not in (run(1, 5), run(0, 6))


@pytest.mark.parametrize("spec", [*BUILT_IN, "arc+nnm+trimmed_mean"])
def test_every_kind_of_input_comes_back_in_kind(spec):
    tensor = torch.tensor(uneven(11, 9)).bfloat16().double()
    array = tensor.numpy()
    expected = make_aggregator(spec, 2)(array)
    read_only = array.copy()
    read_only.flags.writeable = False
    arrays = [read_only, np.asfortranarray(array), array[:, ::-1].copy()[:, ::-1]]
    arrays += [array.astype(">f8"), list(array), array.tolist(), array.astype(np.float16)]
    for x in arrays:
        result = make_aggregator(spec, 2)(x)
        assert isinstance(result, np.ndarray)
        assert result.itemsize == np.asarray(x).itemsize
        assert_allclose(result, expected, atol=2e-3)
    tensors = [tensor.half(), tensor.bfloat16(), tensor.float(), tensor.T.contiguous().T]
    for x in [*tensors, list(tensor), tensor.clone().requires_grad_()]:
        result = make_aggregator(spec, 2)(x)
        assert result.dtype == x[0].dtype
        assert_allclose(result.double(), expected, atol=2e-2)


def test_integers_are_not_rounded():
    assert make_aggregator("median", 0)([[1], [2]]).tolist() == [1.5]


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        (np.ones(5), r"\(n, d\) matrix"),
        (torch.ones(5, 2, 2), r"\(n, d\) matrix"),
        ([], r"\(n, d\) matrix"),
        ([[1, 2], [3]], "one length"),
        ([torch.ones(2), torch.ones(3)], "one length"),
        ([["a"], ["b"]], "real numbers"),
        (torch.ones(3, 2, dtype=torch.complex64), "real numbers"),
    ],
)
def test_bad_input_is_refused(updates, message):
    with pytest.raises(InputError, match=message):
        make_aggregator("median", 0)(updates)


@pytest.mark.parametrize(
    "spec",
    ["arc+nnm+trimmed_mean", "mkls", "cmls", "geometric_median", "caf", "nnm+krum", "adaptive_ls"],
)
@pytest.mark.parametrize("shape", [(25, 70_001), (300, 3_000)])
def test_results_do_not_depend_on_threads(spec, shape):
    x = torch.from_numpy(uneven(*shape, dtype=np.float32))

    def run(threads):
        torch.set_num_threads(threads)
        result = make_aggregator(spec, 5).aggregate(x)
        return result.value.numpy().tobytes(), result.weights.tobytes()

    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(3) as pool:
            assert len({run(1), run(2), run(3), *pool.map(run, [2, 2, 2])}) == 1
    finally:
        torch.set_num_threads(before)


def test_importing_is_light():
    code = """
import sys
from fl_robust import errors, spec
assert not {"torch", "numpy"} & set(sys.modules)
from fl_robust import *
make_aggregator("median", 1), make_attack("alie", 1)
assert not {"numba", "flwr", "ray"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
