"""A linear model's outputs and gradient, read straight from the chosen rows of the data.

`theta` holds a row of weights for each output, and then the biases if there are any.
"""

from typing import Any

import numpy as np

from fl_robust.primitives.simd import (
    at,
    fma,
    kernel,
    lanes,
    load,
    load_before,
    part,
    pointer,
    prefetch,
    splat,
    store_before,
    total,
    zeros,
)

_BLOCK = 32  # rows that stay in the second-level cache between the two passes over them


@kernel
def predict(theta: Any, x: Any, chosen: Any, out: Any) -> None:
    """Write the outputs for `x[chosen]` to the rows of `out`."""
    _forward(theta, x, chosen, out)


@kernel
def gradient(theta: Any, x: Any, y: Any, chosen: Any, outputs: int, decay: float, out: Any) -> None:
    """Write the gradient on `x[chosen]`: of the squared loss for one output, else cross-entropy."""
    width, share = x.shape[1], 1 / len(chosen)
    errors = np.empty((_BLOCK, outputs), theta.dtype)
    rate = theta.dtype.type(decay)
    for j in range(len(theta)):
        out[j] = rate * theta[j]
    for start in range(0, len(chosen), _BLOCK):
        block = chosen[start : start + _BLOCK]
        for i in block:
            prefetch(pointer(y), i)
        _forward(theta, x, block, errors)
        for i in range(len(block)):
            _differentiate(at(pointer(errors), i * outputs), outputs, y[block[i]], share)
            for c in range(outputs if len(theta) > outputs * width else 0):
                out[outputs * width + c] += errors[i, c]
        _backward(x, block, errors, out)


@part
def _forward(theta: Any, x: Any, chosen: Any, out: Any) -> None:
    """Take four rows and two outputs at a time. The last of either may be repeated."""
    width, outputs, last = x.shape[1], out.shape[1], len(chosen) - 1
    zero = zeros(pointer(theta), 1)
    whole = width - width % lanes(zero)
    # While four rows are used, once for each two outputs, the next four are fetched side by side.
    pace = 256 * lanes(zero) // ((outputs + 1) // 2)  # in 256ths of a column
    for i0 in range(0, len(chosen), 4):
        i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
        x0, x1, x2, x3 = _four(x, chosen, i0)
        coming, fetched = _four(x, chosen, i0 + 4), 0
        for a in range(0, outputs, 2):
            b = min(a + 1, outputs - 1)
            wa, wb = at(pointer(theta), a * width), at(pointer(theta), b * width)
            sa = sb = (zero, zero, zero, zero)
            for j in range(0, whole, lanes(zero)):
                fetched += pace
                _fetch(coming, fetched >> 8)
                values = load(x0, j, zero), load(x1, j, zero), load(x2, j, zero), load(x3, j, zero)
                sa, sb = _add(load(wa, j, zero), values, sa), _add(load(wb, j, zero), values, sb)
            if whole < width:
                values = (
                    load_before(x0, whole, width, zero),
                    load_before(x1, whole, width, zero),
                    load_before(x2, whole, width, zero),
                    load_before(x3, whole, width, zero),
                )
                sa = _add(load_before(wa, whole, width, zero), values, sa)
                sb = _add(load_before(wb, whole, width, zero), values, sb)
            for c, s in ((a, sa), (b, sb)):
                bias = theta[outputs * width + c] if len(theta) > outputs * width else 0
                out[i0, c], out[i1, c] = total(s[0]) + bias, total(s[1]) + bias
                out[i2, c], out[i3, c] = total(s[2]) + bias, total(s[3]) + bias


@part
def _four(x: Any, chosen: Any, first: int) -> Any:
    rows, width, last = pointer(x), x.shape[1], len(chosen) - 1
    return (
        at(rows, chosen[min(first, last)] * width),
        at(rows, chosen[min(first + 1, last)] * width),
        at(rows, chosen[min(first + 2, last)] * width),
        at(rows, chosen[min(first + 3, last)] * width),
    )


@part
def _fetch(rows: Any, j: int) -> None:
    prefetch(rows[0], j)
    prefetch(rows[1], j)
    prefetch(rows[2], j)
    prefetch(rows[3], j)


@part
def _add(factor: Any, values: Any, sums: Any) -> Any:
    return (
        fma(factor, values[0], sums[0]),
        fma(factor, values[1], sums[1]),
        fma(factor, values[2], sums[2]),
        fma(factor, values[3], sums[3]),
    )


@part
def _differentiate(row: Any, outputs: int, target: Any, share: float) -> None:
    """Turn one row's outputs into `share` times its loss's derivatives by them."""
    if outputs == 1:
        row[0] = (row[0] - target) * share
        return
    top, mass = row[0], 0.0
    for c in range(outputs):
        top = max(top, row[c])
    for c in range(outputs):
        row[c] = np.exp(row[c] - top)
        mass += row[c]
    scale = 1 / mass
    for c in range(outputs):
        row[c] = (row[c] * scale - (c == target)) * share


@part
def _backward(x: Any, chosen: Any, errors: Any, out: Any) -> None:
    """Add the rows times their errors to `out`, for five outputs at a time."""
    width, outputs = x.shape[1], errors.shape[1]
    zero, last = zeros(pointer(out), 2), outputs - 1
    for j in range(0, width, lanes(zero)):
        for c0 in range(0, outputs, 5):
            c1, c2, c3, c4 = (
                min(c0 + 1, last),
                min(c0 + 2, last),
                min(c0 + 3, last),
                min(c0 + 4, last),
            )
            s0 = s1 = s2 = s3 = s4 = zero
            for i in range(len(chosen)):
                row = load_before(at(pointer(x), pointer(chosen)[i] * width), j, width, zero)
                error = at(pointer(errors), i * outputs)
                s0 = fma(splat(error[c0], zero), row, s0)
                s1 = fma(splat(error[c1], zero), row, s1)
                s2 = fma(splat(error[c2], zero), row, s2)
                s3 = fma(splat(error[c3], zero), row, s3)
                s4 = fma(splat(error[c4], zero), row, s4)
            _increase(out, c0, j, width, s0)
            if c1 > c0:
                _increase(out, c1, j, width, s1)
            if c2 > c1:
                _increase(out, c2, j, width, s2)
            if c3 > c2:
                _increase(out, c3, j, width, s3)
            if c4 > c3:
                _increase(out, c4, j, width, s4)


@part
def _increase(out: Any, c: int, j: int, width: int, sums: Any) -> None:
    row = at(pointer(out), c * width)
    store_before(row, j, width, load_before(row, j, width, sums) + sums)
