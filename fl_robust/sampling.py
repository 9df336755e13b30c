"""Importance sampling of columns, which lets an optimising attack probe a large model cheaply."""

import torch
from torch import Tensor

_BLOCK, _DRAWS = 16, 512  # neighbouring columns in a block, and blocks in a sample
_UNIFORM = 0.05  # mass spread over all blocks, so that each can be drawn
_FIXED_POINT = 2.0**48  # masses become integers, whose sums do not depend on the order of adding


class ColumnSample:
    """A weighted sample of the columns, rescaled so that it estimates squared norms."""

    def __init__(self, *vectors: tuple[Tensor, float]) -> None:
        """Draw columns in proportion to their squares in some (vector, its length) pairs."""
        first = vectors[0][0]
        self.d = len(first)
        whole = self.d - self.d % _BLOCK
        shares = torch.full((whole // _BLOCK,), _UNIFORM * _BLOCK / whole, device=first.device)
        for vector, length in vectors:
            if length:
                shares += (vector[:whole] / length).square_().view(-1, _BLOCK).sum(1)
        mass = shares.mul_(_FIXED_POINT).long()
        running = mass.cumsum(0)
        step = running[-1] // _DRAWS
        marks = torch.arange(_DRAWS, device=mass.device) * step + step // 2
        blocks = torch.searchsorted(running, marks).unique_consecutive()
        # A block heavier than a step is sure to be drawn, so it is not scaled up.
        scales = (step / mass[blocks]).clamp(min=1).sqrt().repeat_interleave(_BLOCK)
        columns = (blocks[:, None] * _BLOCK + torch.arange(_BLOCK, device=mass.device)).ravel()
        rest = torch.arange(whole, self.d, device=mass.device)
        self._columns = torch.cat([columns, rest])
        self._scales = torch.cat([scales, scales.new_ones(len(rest))]).to(first.dtype)
        self.gave_distances = False  # set when a stage compares rows by this sample

    @staticmethod
    def saves_time(d: int) -> bool:
        """Tell whether rows of this length are much longer than a sample."""
        return d > 4 * _BLOCK * _DRAWS

    def take(self, x: Tensor) -> Tensor:
        """Return the sample of a vector, or of each row of a matrix."""
        return x[..., self._columns] * self._scales
