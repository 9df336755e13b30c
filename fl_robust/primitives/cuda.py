"""The passes over a float32 matrix on a GPU, as Triton kernels where those beat torch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fl_robust.arrays import Floats
from fl_robust.primitives import triton_kernels as kernels
from fl_robust.primitives.mixing_kernels import factors_of
from fl_robust.primitives.portable import Matrix, host

_MOST_ROWS = 64  # beyond that, torch sorts and multiplies faster
_RUN = 1024  # columns that one program reads at a time
_PROGRAMS = 2048  # enough to fill a GPU


class CudaMatrix(Matrix):
    """A matrix on a GPU. Only arrays of n or n x n numbers travel to and from the host."""

    def mix(self, mixing: Floats) -> Tensor:
        out = self.x.new_empty(len(mixing), self.d)
        grid = (len(mixing) * cdiv(self.d, 128),)
        self._launch(kernels.mix, grid, self._to_device(mixing), out, self.n, self.d, 128)
        return out

    def gram(
        self, centre: Tensor | int, extra: Tensor | None = None, *, wide: bool = False
    ) -> Floats:
        if wide or self.n > _MOST_ROWS:
            return super().gram(centre, extra)
        centre, size = self._point(centre), self.n + (1 if extra is None else 2)
        blocks, width = cdiv(size, 32), 16
        parts = self._zeros(min(cdiv(self.d, 8 * width), _PROGRAMS // blocks**2), size, size)
        args = (centre, centre if extra is None else extra, parts, self.n, self.d, size, 32, width)
        self._launch(kernels.gram, (len(parts), blocks, blocks), *args, warps=1)
        products = host(parts.sum(0))
        return np.where(np.tri(size, dtype=bool), products, products.T)

    def distances(self, point: Tensor | int | None, mixing: Floats | None = None) -> Floats:
        if mixing is not None:
            return CudaMatrix(self.mix(mixing)).distances(point)
        point = self.x.new_zeros(self.d) if point is None else self._point(point)
        parts = self._zeros(min(cdiv(self.d, _RUN), cdiv(_PROGRAMS, self.n)), self.n)
        self._launch(kernels.distances, (self.n, len(parts)), point, parts, self.n, self.d, _RUN)
        return host(parts.sum(0))

    def _columns(
        self, mixing: Floats | None, m: int, drop: int, nearest: bool, shares: bool, distances: bool
    ) -> tuple[Tensor, Any, Any]:
        if m > _MOST_ROWS:
            return super()._columns(mixing, m, drop, nearest, shares, distances)
        height = max(next_power_of_2(m), 8)
        width = 64  # a column to a thread
        out, runs = self.x.new_empty(self.d), cdiv(self.d, width)
        sums = self.x.new_empty(runs if shares or distances else 1, 2, m, dtype=torch.float64)
        factors = (sums, out) if mixing is None else self._factored(mixing, height)
        options = (mixing is not None, nearest, shares, distances, height, width)
        args = (*factors, out, sums, self.n, m, self.d, drop, *options)
        self._launch(kernels.columns, (runs,), *args, warps=2)
        counts, squares = host(sums.sum(0)) if shares or distances else (None, None)
        return out, counts, squares

    def moments(self) -> tuple[Tensor, Tensor, float]:
        mean, deviation = self.x.new_empty(self.d), self.x.new_empty(self.d)
        spread = self._zeros(cdiv(self.d, _RUN))
        self._launch(kernels.moments, spread.shape, mean, deviation, spread, self.n, self.d, _RUN)
        return mean, deviation, float(spread.sum()) / self.n

    def _factored(self, mixing: Floats, height: int) -> tuple[Tensor, Tensor]:
        common, scales, *_ = factors_of(mixing, np.dtype(np.float32))
        differences = np.zeros((self.n, height), np.float32)
        differences[:, : len(mixing)] = (mixing / scales - common).T
        return self._to_device(np.stack([scales, common], 1)), self._to_device(differences)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 4) -> None:
        with torch.cuda.device_of(self.x):
            kernel[grid](self.x, *args, num_warps=warps)
