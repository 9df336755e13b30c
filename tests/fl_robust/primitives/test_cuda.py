import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.overrides import TorchFunctionMode

from fl_robust import ATTACKS, make_aggregator, make_attack
from fl_robust.primitives import Matrix, matrix_for
from tests.fl_robust.cases import ROBUST, uneven
from tests.fl_robust.primitives.test_passes import assert_same_passes

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.slow
def test_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    code = """
from fl_robust.primitives.cuda import CudaMatrix
from tests.fl_robust.primitives.test_passes import Matrix, assert_same_passes, torch, uneven
x = torch.from_numpy(uneven(7, 9, dtype="f")).round()
assert_same_passes(CudaMatrix(x), Matrix(x))
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    root = Path(__file__).parents[3]
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", code], env=environment, cwd=root, check=True
    )


@gpu
@pytest.mark.parametrize("shape", [(1, 1), (25, 4099), (25, 300_000), (50, 700), (130, 515)])
@pytest.mark.parametrize("wrap", [matrix_for, Matrix])
def test_passes_agree_with_the_cpu(shape, wrap):
    x = torch.from_numpy(uneven(*shape, dtype=np.float32))
    for rows in (x, x.round()):
        assert_same_passes(wrap(rows.cuda()), matrix_for(rows))


@gpu
@pytest.mark.parametrize("spec", ROBUST)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rules_agree_with_the_cpu(spec, dtype):
    for bad in (3, 1e20, 1e38, np.inf, np.nan):
        x = torch.tensor(uneven(25, 3001)).to(dtype)
        x[[2, 9, 17]] = bad * x[[2, 9, 17]].clamp(-1, 1)
        expected = make_aggregator(spec, 3).aggregate(x)
        found, again = (make_aggregator(spec, 3).aggregate(x.cuda()) for _ in range(2))
        assert found.value.is_cuda
        assert torch.equal(found.value, again.value)
        # Rounding may swap two values that are equally near a median, in a rare coordinate.
        assert ((found.value.cpu() - expected.value).abs() < 1e-4).float().mean() > 0.998, bad
        assert_allclose(found.weights, expected.weights, atol=2e-3)


@gpu
@pytest.mark.parametrize("spec", ROBUST)
def test_small_differences_between_large_rows_are_seen(spec):
    x = torch.tensor(1e3 + 1e-3 * uneven(25, 3001)).float()
    x[-3:] += 0.05
    assert (make_aggregator(spec, 3)(x.cuda()).cpu() - x[:-3].mean(0)).abs().mean() < 7e-3


@gpu
@pytest.mark.parametrize("name", [*ATTACKS, "mimic(spread)"])
@pytest.mark.parametrize("d", [300, 50_000])
def test_attacks_agree_with_the_cpu(name, d):
    x = torch.tensor(uneven(20, d)).float()
    found, expected = (
        make_attack(name, 5, aggregator="nnm+cmls").craft(rows) for rows in (x.cuda(), x)
    )
    assert found.is_cuda
    assert_allclose(found.cpu(), expected, atol=0.2 if "optimal" in name else 1e-4)


@gpu
@pytest.mark.parametrize("spec", ROBUST)
def test_only_small_arrays_reach_the_host(spec):
    copied = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            from_gpu = any(torch.is_tensor(arg) and arg.is_cuda for arg in args)
            if from_gpu and torch.is_tensor(result) and result.is_cpu:
                copied.append(result.numel())
            return result

    x = torch.randn(25, 10_000, device="cuda")
    with Watch():
        make_aggregator(spec, 3).aggregate(x)
    assert 0 < max(copied) <= 26 * 26


@gpu
def test_state_and_half_precision_cross_devices():
    x = torch.tensor(uneven(25, 50)).bfloat16()
    first, second = (make_aggregator("centered_clipping(1)", 3) for _ in range(2))
    first(x)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second(x.cuda()).cpu(), first(x))
