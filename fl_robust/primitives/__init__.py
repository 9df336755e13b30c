"""The few passes over an (n, d) matrix that all rules and attacks are built on."""

import functools
import importlib
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fl_robust.arrays import Floats, like_input, working_matrix
from fl_robust.primitives.portable import Matrix

_ONE_THREAD = 64  # the longest side of a matrix that BLAS multiplies without more threads
_import = functools.cache(importlib.import_module)  # numba and triton wait until they are needed


def matrix_for(x: Tensor) -> Matrix:
    """Wrap `x` in the fastest `Matrix` class for its device."""
    x = working_matrix(x)
    if x.is_cpu:
        return _import("fl_robust.primitives.cpu").CpuMatrix(x)
    return (_cuda_matrix() if x.is_cuda and x.dtype == torch.float32 else Matrix)(x)


@functools.cache
def _cuda_matrix() -> type[Matrix]:
    # Triton comes with torch on Linux, and builds its launchers with a C compiler.
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    usable = headers and compiler and importlib.util.find_spec("triton")
    return _import("fl_robust.primitives.cuda").CudaMatrix if usable else Matrix


@functools.cache
def kernels(family: str) -> Any:
    """Return a family of kernels for n x n arrays, such as "pair". This imports numba."""
    return _import(f"fl_robust.primitives.{family}_kernels")


def product(a: Floats, b: Floats) -> Floats:
    """Return `a @ b` for a vector or matrix a, with the same bits for any number of threads.

    BLAS's result depends on its threads, so it gets only sizes that it runs on one.
    """
    if max(b.shape) <= _ONE_THREAD:
        return a @ b
    matrix = matrix_for(torch.from_numpy(b))
    return (matrix.combine(a) if a.ndim == 1 else matrix.mix(a)).numpy()


def square(a: Floats) -> Floats:
    """Return `product(a, a)` for a symmetric matrix, by the faster kernel that this allows."""
    if len(a) <= _ONE_THREAD:
        return a @ a
    x = torch.from_numpy(a)
    return matrix_for(x).gram(x.new_zeros(len(a)))[:-1, :-1].copy()


def column_median(x: Tensor) -> Tensor:
    """Return the median of each column: the midpoint for even n, with NaN counted as +inf.

    >>> column_median(torch.tensor([[1.0, 9.0], [2.0, torch.nan], [7.0, 3.0]]))
    tensor([2., 9.])
    """
    matrix = matrix_for(x)
    return like_input(matrix.columns(None, (matrix.n - 1) // 2).value, x)


def dispersion(x: Tensor) -> tuple[Tensor, float]:
    """Return the mean of the rows and their mean squared distance to it."""
    mean, _, spread = matrix_for(x).moments()
    return like_input(mean, x), spread
