"""Matrix operations in plain torch, for any device. The kernels must give the same results."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_robust.arrays import Floats

_BLOCKS, _LEAST_BLOCK = 16, 2**21  # how many blocks of columns at most, and the elements in one


class Columns(NamedTuple):
    """The result of `Matrix.columns`. The last two are None unless they were asked for."""

    value: Tensor  # each column's statistic
    shares: Floats | None  # each row's fraction of the averaged values; equal values split theirs
    distances: Floats | None  # each row's, squared: to `value`, or with `nearest` to the median


class Matrix:
    """An (n, d) float32 or float64 tensor and the few passes that every rule is built on.

    Vectors of length d are tensors on the matrix's device; what has n or n x n entries is float64
    numpy. Where a pass takes `mixing`, it works on the rows of `mixing @ x` without storing them.
    A point may be given as the index of a row of x. A zero weight ignores its row, even one of
    NaN. NaN sorts as +inf.
    """

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.n, self.d = x.shape

    def combine(self, weights: Floats) -> Tensor:
        """Return the weighted sum of the rows, accumulated in float64."""
        return self.mix(weights[None])[0]

    def mix(self, mixing: Floats) -> Tensor:
        """Return `mixing @ x`."""
        out = self.x.new_empty(len(mixing), self.d)
        for span, block in self._blocks(mixing):
            out[:, span] = block
        return out

    def gram(
        self, centre: Tensor | int, extra: Tensor | None = None, *, wide: bool = False
    ) -> Floats:
        """Return the inner products of the rows minus `centre`, then `centre`, then `extra`.

        With `wide` the arithmetic is float64. Without, it may be the matrix's own.
        """
        centre = self._point(centre)
        others = centre[None] if extra is None else torch.stack([centre, extra])
        size = self.n + len(others)
        total = self._zeros(size, size)
        for span, block in self._blocks():
            vectors = torch.cat([block, others[:, span]]).double()
            vectors[: self.n] -= vectors[self.n]
            total += vectors @ vectors.T
        return host(total)

    def distances(self, point: Tensor | int | None, mixing: Floats | None = None) -> Floats:
        """Return each row's squared distance to `point`, or to the origin."""
        point = None if point is None else self._point(point)
        total = self._zeros(self.n if mixing is None else len(mixing))
        for span, block in self._blocks(mixing):
            total += _squares(block, None if point is None else point[span])
        return host(total)

    def columns(
        self,
        mixing: Floats | None,
        drop: int,
        *,
        nearest: bool = False,
        shares: bool = False,
        distances: bool = False,
    ) -> Columns:
        """Average each column without its `drop` lowest and `drop` highest values.

        With `nearest`, leave out the `drop` values furthest from the median instead.
        """
        m = self.n if mixing is None else len(mixing)
        value, counts, squares = self._columns(mixing, m, drop, nearest, shares, distances)
        used = self.d * (m - (1 if nearest else 2) * drop)
        return Columns(value, counts / used if shares else None, squares if distances else None)

    def _columns(
        self, mixing: Floats | None, m: int, drop: int, nearest: bool, shares: bool, distances: bool
    ) -> tuple[Tensor, Any, Any]:
        """Return the statistic of m rows, how many values each gave to it, and their distances."""
        value, counts, squares = self.x.new_empty(self.d), self._zeros(m), self._zeros(m)
        for span, block in self._blocks(mixing):
            block = block.nan_to_num(torch.inf, torch.inf, -torch.inf)
            keys, low, high = block, drop, m - drop
            ordered = block.sort(dim=0).values
            trim = (m - 1) // 2 if nearest else drop
            value[span] = ordered[trim : m - trim].mean(0, dtype=torch.float64)
            if distances:
                squares += _squares(block, value[span])
            if nearest:
                keys, low = (block - value[span]).abs(), 0
                ordered, order = keys.sort(dim=0, stable=True)
                value[span] = block.gather(0, order[:high]).mean(0, dtype=torch.float64)
            if shares:
                counts += _count_kept(keys, ordered[low:high])
        return value, host(counts) if shares else None, host(squares) if distances else None

    def moments(self) -> tuple[Tensor, Tensor, float]:
        """Return the columns' means and deviations (ddof 1), and the mean squared distance."""
        mean, deviation, total = self.x.new_empty(self.d), self.x.new_empty(self.d), self._zeros()
        for span, block in self._blocks():
            variance, mean[span] = torch.var_mean(block.double(), dim=0, correction=0)
            deviation[span] = (variance * (self.n / max(self.n - 1, 1))).sqrt()
            total += variance.sum()
        return mean, deviation, float(total)

    def _point(self, point: Tensor | int) -> Tensor:
        return self.x[point] if isinstance(point, int) else point.contiguous()

    def _to_device(self, small: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(small)).to(self.x.device)

    def _zeros(self, *shape: int) -> Tensor:
        return self.x.new_zeros(shape, dtype=torch.float64)

    def _blocks(self, mixing: Floats | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yield blocks of columns, so narrow that their temporaries need less memory than x."""
        width = max(self.d // _BLOCKS, _LEAST_BLOCK // self.n, 1)
        weights = None if mixing is None else self._to_device(mixing)
        for start in range(0, self.d, width):
            span = slice(start, start + width)
            block = self.x[:, span]
            yield span, block if weights is None else _mixed(weights, block)


def _mixed(weights: Tensor, block: Tensor) -> Tensor:
    mixed = (weights @ block.nan_to_num(0, 0, 0).double()).to(block.dtype)
    used = (weights != 0).to(block.dtype)
    for infinity, found in ((-torch.inf, block == -torch.inf), (torch.inf, ~(block < torch.inf))):
        mixed.masked_fill_(used @ found.to(block.dtype) > 0, infinity)
    return mixed


def _squares(block: Tensor, point: Tensor | None) -> Tensor:
    wide = block.double()
    return (wide if point is None else wide - point).square().sum(1)


def _count_kept(keys: Tensor, kept: Tensor) -> Tensor:
    """Count each row's values in `kept`, a sorted slice of each column of `keys`. Ties split."""
    low, high = kept[0], kept[-1]
    part = ((keys > low) & (keys < high)).to(keys.dtype)
    for edge in (low, high):
        on_edge = keys == edge
        part = torch.where(on_edge, (kept == edge).sum(0) / on_edge.sum(0), part)
    return part.sum(1, dtype=torch.float64)


def host(small: Tensor) -> Floats:
    """Bring a small float64 tensor to main memory."""
    return np.asarray(small.cpu())
