"""Theorem 1's hard instance as a data set, in which each client has one row."""

import numpy as np

from fl_robust.theory import HardInstance


def load(
    n: int = 15,
    f: int = 2,
    g2: float = 1.0,
    b2: float = 1.0,
    mu: float = 1.0,
    stretch: float = 1.0,
    data_dir: str | None = None,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Train `linear(bias=false)` on it, with no attack: its attackers follow the protocol.

    `data_dir` is ignored. It is accepted so that the same overrides work for every preset.
    """
    return HardInstance(n, f, G2=g2, B2=b2, mu=mu, stretch=stretch).clients
