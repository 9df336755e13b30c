"""Kernels for the top principal direction of weighted rows, from their inner products."""

from math import cos, inf, sqrt
from typing import Any

import numpy as np

from fl_robust.primitives.pair_kernels import add_up, dot
from fl_robust.primitives.simd import at, kernel, part, pointer

_STEPS = 100  # of Lanczos, between restarts
_RESTARTS = 20
_CHECK_EVERY = 5  # steps between tests for convergence
_RESIDUAL = 1e-10  # relative to the eigenvalue, at which Lanczos has converged
_ROUNDING = 1e-13  # relative, below which a length or an interval counts as zero


def work_array(n: int) -> np.ndarray:
    """Return the `work` that these kernels need for n rows."""
    return np.empty((_STEPS + 7, max(n, _STEPS)))


@part
def _project(products: Any, roots: Any, vector: Any, n: int, mixture: Any, out: Any) -> None:
    """Project the mean-centred rows on their own sum, weighted by `roots * vector`."""
    mass, middle = dot(roots, vector, n), 0.0
    for i in range(n):
        mixture[i] = roots[i] * (vector[i] - roots[i] * mass)
    for i in range(n):
        out[i] = dot(at(pointer(products), i * len(products)), mixture, n) if roots[i] else 0.0
        middle += roots[i] * roots[i] * out[i]
    for i in range(n):
        out[i] = out[i] - middle if roots[i] else 0.0


@part
def _definite(diagonal: Any, subdiagonal: Any, size: int, shift: float, pivots: Any) -> bool:
    """Factor `shift` minus a tridiagonal matrix, and tell whether that is positive definite."""
    for i in range(size):
        pivots[i] = shift - diagonal[i] - (subdiagonal[i - 1] ** 2 / pivots[i - 1] if i else 0.0)
        if not pivots[i] > 0:
            return False
    return True


@part
def _top_of_tridiagonal(diagonal: Any, subdiagonal: Any, size: int, pivots: Any, out: Any) -> float:
    """Return the top eigenvalue, between 0 and 1, by bisection, and write its unit eigenvector."""
    low, high = 0.0, 2.0
    while high - low > _ROUNDING * high + 1e-30:
        middle = (low + high) / 2
        if _definite(diagonal, subdiagonal, size, middle, pivots):
            high = middle
        else:
            low = middle
    _definite(diagonal, subdiagonal, size, high, pivots)
    for i in range(size):
        out[i] = 1.0
    for _ in range(2):  # inverse iteration, whose terms are all positive
        for i in range(1, size):
            out[i] += out[i - 1] * subdiagonal[i - 1] / pivots[i - 1]
        for i in range(size - 1, -1, -1):
            out[i] = (out[i] + (subdiagonal[i] * out[i + 1] if i + 1 < size else 0.0)) / pivots[i]
        length = sqrt(dot(out, out, size))
        for i in range(size):
            out[i] /= length
    return high


@part
def _principal(products: Any, weights: Any, n: int, out: Any, work: Any) -> float:
    """Write the rows' squared projections on the top direction, and return the variance there.

    Lanczos starts near the row that adds most to the variance. An attacker could make the top
    direction orthogonal to a fixed start, but not to that one.
    """
    row, basis = work.shape[1], pointer(work)
    roots = at(basis, _STEPS * row)  # the square roots of the normalised weights
    vector, spare, diagonal = at(roots, row), at(roots, 2 * row), at(roots, 3 * row)
    subdiagonal, ritz = at(roots, 4 * row), at(roots, 5 * row)
    mass, scale, widest = add_up(weights, n), 0.0, 0
    for i in range(n):
        roots[i] = sqrt(weights[i] / mass)
        out[i] = roots[i] * roots[i] * products[i, i]
        scale += out[i]  # in the end, at least the top eigenvalue
        vector[i] = 0.1 * cos(i * i) / n if weights[i] else 0.0
        widest = i if out[i] > out[widest] else widest
    if not 0 < scale < inf:
        return 0.0
    vector[widest] = 1.0
    for _ in range(_RESTARTS):
        size, length, done = 0, sqrt(dot(vector, vector, n)), False
        while not done and size < _STEPS:
            newest = at(basis, size * row)
            for i in range(n):
                newest[i] = vector[i] / length
            _project(products, roots, newest, n, spare, vector)
            for i in range(n):
                vector[i] *= roots[i] / scale
            diagonal[size] = dot(newest, vector, n)
            size += 1
            for k in range(2 * size):  # the second time removes what rounding left
                known = at(basis, k % size * row)
                overlap = dot(known, vector, n)
                for i in range(n):
                    vector[i] -= overlap * known[i]
            length = subdiagonal[size - 1] = sqrt(dot(vector, vector, n))
            done = not length > _ROUNDING
            if done or size % _CHECK_EVERY == 0:
                value = _top_of_tridiagonal(diagonal, subdiagonal, size, spare, ritz)
                done = done or length * ritz[size - 1] <= _RESIDUAL * value
        for i in range(n):
            vector[i] = 0.0
            for k in range(size):
                vector[i] += ritz[k] * basis[k * row + i]
        if done:
            break
    _project(products, roots, vector, n, spare, out)
    variance = dot(spare, out, n)
    for i in range(n):
        out[i] = out[i] / variance * out[i] if variance > 0 else 0.0
    return variance


@kernel
def projections(products: Any, weights: Any, out: Any, work: Any) -> None:
    """Write the rows' squared projections on their top principal direction, from their mean."""
    _principal(products, pointer(weights), len(weights), pointer(out), work)


@kernel
def covariance_filter(products: Any, weights: Any, least_mass: float, best: Any, work: Any) -> None:
    """Run CAF from `weights` until they sum to `least_mass`, keeping the best in `best`."""
    n, lowest = len(weights), inf
    squares = at(pointer(work), (_STEPS + 6) * work.shape[1])
    while add_up(pointer(weights), n) > least_mass:
        variance, largest = _principal(products, pointer(weights), n, squares, work), 0.0
        for i in range(n):
            largest = max(largest, squares[i])
            best[i] = weights[i] if variance < lowest else best[i]
        if not (variance > 0 and 0 < largest < inf):
            break
        lowest = min(lowest, variance)
        for i in range(n):
            weights[i] *= 1 - squares[i] / largest
