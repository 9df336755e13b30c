"""Checks and conversions of the theory's arguments."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from fl_robust.errors import InputError

SLACK = 1 + 1e-9  # allows for rounding when computed eigenvalues are compared


def check_counts(n: int, f: int) -> None:
    if not (isinstance(n, Integral) and isinstance(f, Integral) and 0 <= f <= n and n >= 1):
        raise InputError(f"n and f count clients, with 0 <= f <= n and n >= 1: not n={n}, f={f}.")


def check_non_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be a finite number, 0 or more, not {value}.")


def as_floats(values: Any) -> np.ndarray:
    """Return an array, a list, or a tensor on any device as float64."""
    if hasattr(values, "detach"):
        values = values.detach().double().cpu()
    return np.asarray(values, dtype=np.float64)
