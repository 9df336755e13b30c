"""Stages that reweight the rows before the rule sees them."""

import math
from dataclasses import dataclass

import numpy as np

from fl_robust.arrays import Floats
from fl_robust.primitives import kernels
from fl_robust.rows import Rows
from fl_robust.stages import PRE_AGGREGATORS, Context, PreAggregator, named


def clip_factors(squares: Floats, radius: float) -> Floats:
    """Return the factors that clip vectors of these squared norms to `radius`: 0 if infinite."""
    return np.fmin(radius / np.sqrt(squares), 1.0)


def clip_largest(squares: Floats, count: int) -> Floats:
    """Return the factors that cut the `count` largest norms to the next largest."""
    return clip_factors(squares, math.sqrt(np.sort(squares)[-1 - count]))


@named(PRE_AGGREGATORS, "nnm")
@dataclass(frozen=True)
class NNM(PreAggregator):
    """Nearest-neighbour mixing: each row becomes the mean of its n-f nearest, itself included."""

    robust = uses_geometry = samples_columns = True

    def apply(self, rows: Rows, context: Context) -> Rows:
        count = rows.n - context.f
        distances = rows.geometry().distances()
        mixing = distances.copy()
        mixing.partition(count - 1)
        kernels("pair").average_nearest(distances, count, mixing)
        return rows.mixed(mixing)


@named(PRE_AGGREGATORS, "bucketing")
@dataclass(frozen=True)
class Bucketing(PreAggregator):
    """Shuffle the rows, then average groups of s.

    The last group may be smaller. With `strict=False`, later stages get the largest f that
    they accept for so few buckets, and no guarantee holds if that is less than the real one.
    """

    s: int = 2
    strict: bool = True

    robust = samples_columns = True

    def __post_init__(self) -> None:
        self.require(self.s >= 1, "s", "1 or more")

    @property
    def lowers_f(self) -> bool:
        return not self.strict

    def min_n(self, f: int) -> int:
        return 1 if self.strict else 2 * f + 1

    def output_n(self, n: int) -> int:
        return -(-n // self.s)

    def apply(self, rows: Rows, context: Context) -> Rows:
        buckets = context.generator().permutation(rows.n) // min(self.s, rows.n)
        context.places = buckets if context.places is None else buckets[context.places]
        count = self.output_n(rows.n)
        mixing = np.zeros((count, rows.n))
        mixing[buckets, np.arange(rows.n)] = 1 / np.bincount(buckets)[buckets]
        return rows.mixed(mixing, may_cancel=True)


@named(PRE_AGGREGATORS, "clipping")
@dataclass(frozen=True)
class Clipping(PreAggregator):
    """Cut each row's norm to the radius."""

    radius: float

    robust = samples_columns = True

    def __post_init__(self) -> None:
        self.require(0 < self.radius < math.inf, "radius", "above 0")

    def min_n(self, f: int) -> int:
        return 1

    def apply(self, rows: Rows, context: Context) -> Rows:
        return rows.scaled(clip_factors(rows.norms(), self.radius))


@named(PRE_AGGREGATORS, "arc")
@dataclass(frozen=True)
class ARC(PreAggregator):
    """Adaptive robust clipping: the floor(2f(n-f)/n) largest norms are cut to the next largest."""

    robust = samples_columns = True

    def apply(self, rows: Rows, context: Context) -> Rows:
        n, f = rows.n, context.f
        clipped = 2 * f * (n - f) // n
        return rows.scaled(clip_largest(rows.norms(), clipped)) if clipped else rows
