"""Matrix operations on the CPU: compiled kernels, with chunks of columns shared among threads."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_robust.arrays import Floats
from fl_robust.primitives import column_kernels, linear_kernels, mixing_kernels
from fl_robust.primitives.linear_kernels import PADDING
from fl_robust.primitives.mixing_kernels import factors_of
from fl_robust.primitives.networks import merges_of_fours, unrolled_sorter
from fl_robust.primitives.portable import Matrix
from fl_robust.primitives.threads import run_tasks

_NO_SUMS = np.empty((0, 0))  # tells a kernel to skip a sum
_THREAD_WORK = 2**18  # elements, below which another thread costs more than it saves
_TILE = 12800  # elements that a kernel copies to the cache at a time
_LONGEST_RUN = 512  # columns of a tile
_LEAST_CHUNK, _MOST_CHUNKS = 2**15, 64  # elements in a chunk, and chunks in a matrix
_UNROLLED_ROWS, _UNROLLED_COLUMNS = range(9, 129), 4096  # sizes worth compiling a sorter for


class CpuMatrix(Matrix):
    """A matrix in main memory. The chunks depend on its shape alone, and so does every result."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self._array = array = x.numpy()
        self.n, self.d = array.shape
        self._dtype = array.dtype
        self._chunk, self._chunks = _chunking(self.d, _LEAST_CHUNK // self.n)

    def combine(self, weights: Floats) -> Tensor:
        out = np.empty(self.d, self._dtype)
        self._run(linear_kernels.combine, (weights, out), linear_kernels.RUN + 8)
        return torch.from_numpy(out)

    def mix(self, mixing: Floats) -> Tensor:
        out = np.empty((len(mixing), self.d), self._dtype)
        self._mix(mixing, out, np.empty(0, self._dtype), _NO_SUMS)
        return torch.from_numpy(out)

    def gram(
        self, centre: Tensor | int, extra: Tensor | None = None, *, wide: bool = False
    ) -> Floats:
        size = self.n + (1 if extra is None else 2)
        padded, run = -(-size // 3) * 3, min(_LONGEST_RUN, self.d + 15 & -16)
        chunk, chunks = _chunking(self.d, 1024 + 32 * self.n)  # each has n x n sums of its own
        parts, out = np.zeros((chunks, padded, padded)), np.empty((size, size))
        middle = self._row(centre)
        args = (self._array, middle, middle[:0] if extra is None else extra.numpy(), parts)
        threads = _threads(self.n * self.d * (1 + self.n // 32))
        spans = min(threads, chunks)
        stripes = threads // spans

        def task(index: int) -> None:
            work = np.empty(padded * (run + PADDING) + PADDING, np.float64 if wide else self._dtype)
            stripe, span = divmod(index, spans)
            first, last = span * chunks // spans, (span + 1) * chunks // spans
            linear_kernels.gram(*args, run, work, (chunk, first, last), (stripe, stripes))

        run_tasks(task, spans * stripes)
        linear_kernels.gather_gram(parts, out)
        return out

    def distances(self, point: Tensor | int | None, mixing: Floats | None = None) -> Floats:
        target = np.zeros(self.d, self._dtype) if point is None else self._row(point)
        parts = np.zeros((self._chunks, self.n if mixing is None else len(mixing)))
        if mixing is None:
            self._run(linear_kernels.distances, (target, parts))
        else:
            self._mix(mixing, np.empty((0, 0), self._dtype), target, parts)
        return _summed(parts)

    def _columns(
        self, mixing: Floats | None, m: int, drop: int, nearest: bool, shares: bool, distances: bool
    ) -> tuple[Tensor, Any, Any]:
        out = np.empty(self.d, self._dtype)
        counts = np.zeros((self._chunks, m)) if shares else _NO_SUMS
        squares = np.zeros((self._chunks, m)) if distances else _NO_SUMS
        run, work = _tiling(m, self.n)
        factors = _no_factors(self._dtype) if mixing is None else factors_of(mixing, self._dtype)
        merges, sorter = merges_of_fours(m, None if nearest else drop), 0
        if m in _UNROLLED_ROWS and self.d >= _UNROLLED_COLUMNS:
            sorter = unrolled_sorter(m, 0 if nearest else drop, run + PADDING, self._dtype).address
        args = (factors, merges, sorter, drop, nearest, out, counts, squares, run)
        self._run(column_kernels.columns, args, work, self._dtype)
        return torch.from_numpy(out), shares and _summed(counts), distances and _summed(squares)

    def moments(self) -> tuple[Tensor, Tensor, float]:
        mean, deviation = np.empty(self.d, self._dtype), np.empty(self.d, self._dtype)
        spread = np.empty(self._chunks)
        self._run(linear_kernels.moments, (mean, deviation, spread), 2 * linear_kernels.RUN + 8)
        return torch.from_numpy(mean), torch.from_numpy(deviation), float(_summed(spread)) / self.n

    def _row(self, point: Tensor | int) -> np.ndarray:
        return self._array[point] if isinstance(point, int) else point.contiguous().numpy()

    def _mix(self, mixing: Floats, out: np.ndarray, point: np.ndarray, squares: Floats) -> None:
        run, work = _tiling(len(mixing), self.n)
        args = (factors_of(mixing, self._dtype), out, point, squares, run)
        self._run(mixing_kernels.mix, args, work, self._dtype)

    def _run(self, kernel: Any, args: tuple[Any, ...], work: int = 0, dtype: Any = float) -> None:
        """Run a kernel over all chunks, with a work array for each thread."""
        x, chunk, chunks = self._array, self._chunk, self._chunks
        count = 1 if chunks == 1 else min(_threads(x.size), chunks)
        if count == 1:
            kernel(x, *args, np.empty(work, dtype), (chunk, 0, chunks))
            return

        def task(index: int) -> None:
            first, last = index * chunks // count, (index + 1) * chunks // count
            kernel(x, *args, np.empty(work, dtype), (chunk, first, last))

        run_tasks(task, count)


@functools.lru_cache(maxsize=256)
def _chunking(d: int, shortest: int) -> tuple[int, int]:
    """Return the length and number of chunks of columns, about a power of two of them."""
    # Chunks have at least 256 columns, and a multiple of 64, which fills whole cache lines.
    wanted = 1 << min(max(d // max(shortest, 256), 1), _MOST_CHUNKS).bit_length() - 1
    length = -(-d // (wanted * 64)) * 64
    return length, -(-d // length)


@functools.lru_cache(maxsize=256)
def _tiling(m: int, n: int) -> tuple[int, int]:
    """Return the width of a tile for m rows mixed from n, and the size of the work array."""
    run = min(max(_TILE // max(m, n) // 32 * 32, 64), _LONGEST_RUN)
    return run, (n + 2 * m + column_kernels.SPARE_ROWS) * (run + PADDING)


def _threads(work: int) -> int:
    return 1 if work < 2 * _THREAD_WORK else min(torch.get_num_threads(), work // _THREAD_WORK)


def _summed(parts: Floats) -> Floats:
    return parts[0] if len(parts) == 1 else parts.sum(0)


_no_factors = functools.cache(functools.partial(factors_of, np.empty((0, 0))))
