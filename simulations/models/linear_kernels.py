"""A linear model's outputs and gradient, read straight from the chosen rows of the data.

`theta` holds a row of weights for each output, and then the biases if there are any.
"""

from typing import Any

import numpy as np

from fl_robust.primitives import simd as v

_BLOCK = 32  # rows that stay in the second-level cache between the two passes over them
_CACHE_LINE = 16  # in float32 values


@v.kernel
def predict(theta: Any, x: Any, chosen: Any, out: Any) -> None:
    """Write the outputs for `x[chosen]` to the rows of `out`."""
    _forward(theta, x, chosen, out)


@v.kernel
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
            v.prefetch(v.pointer(y), i)
        _forward(theta, x, block, errors)
        for i in range(len(block)):
            _differentiate(v.at(v.pointer(errors), i * outputs), outputs, y[block[i]], share)
            for c in range(outputs if len(theta) > outputs * width else 0):
                out[outputs * width + c] += errors[i, c]
        _backward(x, block, errors, out)


@v.part
def _forward(theta: Any, x: Any, chosen: Any, out: Any) -> None:
    """Compute four rows at a time, repeating the last if needed, and prefetch the next four."""
    width, outputs, last = x.shape[1], out.shape[1], len(chosen) - 1
    rows, zero = v.pointer(x), v.zeros(v.pointer(x), 1)
    portion = -(-width // outputs)  # the columns to prefetch while one output is computed
    for i0 in range(0, len(chosen), 4):
        i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
        x0, x1 = v.at(rows, chosen[i0] * width), v.at(rows, chosen[i1] * width)
        x2, x3 = v.at(rows, chosen[i2] * width), v.at(rows, chosen[i3] * width)
        for c in range(outputs):
            for i in range(i0 + 4, min(i0 + 8, len(chosen))):
                for j in range(c * portion, (c + 1) * portion, _CACHE_LINE):
                    v.prefetch(rows, chosen[i] * width + j)
            s0 = s1 = s2 = s3 = zero
            for j in range(0, width, v.lanes(zero)):
                w = v.load_before(v.at(v.pointer(theta), c * width), j, width, zero)
                s0 = v.fma(w, v.load_before(x0, j, width, zero), s0)
                s1 = v.fma(w, v.load_before(x1, j, width, zero), s1)
                s2 = v.fma(w, v.load_before(x2, j, width, zero), s2)
                s3 = v.fma(w, v.load_before(x3, j, width, zero), s3)
            bias = theta[outputs * width + c] if len(theta) > outputs * width else 0
            out[i0, c], out[i1, c] = v.total(s0) + bias, v.total(s1) + bias
            out[i2, c], out[i3, c] = v.total(s2) + bias, v.total(s3) + bias


@v.part
def _differentiate(row: Any, outputs: int, target: Any, share: float) -> None:
    """Replace one row's outputs with the loss's gradient with respect to them, times `share`."""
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


@v.part
def _backward(x: Any, chosen: Any, errors: Any, out: Any) -> None:
    """Add `errors.T @ x[chosen]` to the weights' gradient in `out`."""
    width, outputs, zero = x.shape[1], errors.shape[1], v.zeros(v.pointer(x), 8)
    for j in range(0, width, v.lanes(zero)):
        for a in range(0, outputs, 2):  # two outputs share each load, and the last may be repeated
            b, first, second = min(a + 1, outputs - 1), zero, zero
            for i in range(len(chosen)):
                row = v.load_before(v.at(v.pointer(x), chosen[i] * width), j, width, zero)
                first = v.fma(v.splat(errors[i, a], zero), row, first)
                second = v.fma(v.splat(errors[i, b], zero), row, second)
            for c in range(a, b + 1):
                target, sums = v.at(v.pointer(out), c * width), first if c == a else second
                v.store_before(target, j, width, v.load_before(target, j, width, zero) + sums)
