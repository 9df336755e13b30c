"""Each row's weight in a result that came without weights, as a user's rule may give it."""

import numpy as np
import torch
from torch import Tensor

from fl_robust.arrays import Floats
from fl_robust.rows import Rows

_FIT = 1e-5  # the relative error within which a result counts as a weighted sum of the rows
_DEPENDENT = 1e-12  # an eigenvalue below this share of the largest is rounding error


def infer_weights(rows: Rows, value: Tensor) -> Floats:
    """Express `value` as a weighted sum of rows, or else count where each row is nearest to it."""
    if (weights := _linear_weights(rows.copy().double(), value.double())) is not None:
        return weights
    gaps = rows.copy().sub_(value).abs_().nan_to_num_(torch.inf)
    nearest = gaps.eq_(gaps.amin(0))
    return np.array([float(row.mean()) for row in nearest.div_(nearest.sum(0))])


def _linear_weights(x: Tensor, value: Tensor) -> Floats | None:
    """Solve `weights @ x = value`. With few columns that would succeed by chance, so give None.

    Many attacks send a combination of the honest rows, and then many weights fit. Of those, take
    the evenest that sum to 1, and give None if they are no average.
    """
    if x.shape[1] <= 2 * len(x):
        return None
    norms = x.nan_to_num_(0.0, 0.0, 0.0).norm(dim=1).clamp_(1e-150, 1e150)
    x /= norms[:, None]
    used = norms > 1e-150  # a row of zeros, or of NaN, gets no weight
    x, norms, result = x if used.all() else x[used], norms[used], np.zeros(len(x))
    if not len(x):
        return None
    sizes, axes = torch.linalg.eigh(x @ x.T)
    fixed = sizes > _DEPENDENT * sizes[-1]
    weights = axes[:, fixed] @ (axes[:, fixed].T @ (x @ value) / sizes[fixed]) / norms
    free = torch.linalg.qr(axes[:, ~fixed] / norms[:, None]).Q
    weights -= free @ (free.T @ weights)
    if (sums := free.sum(0)).norm() > _FIT:
        weights += free @ sums * (1 - weights.sum()) / sums.square().sum()
    fits = ((weights * norms) @ x - value).norm() <= _FIT * value.norm()
    result[used.numpy(force=True)] = weights.numpy(force=True)
    return result if fits and (fixed.all() or weights.min() > -_FIT) else None
