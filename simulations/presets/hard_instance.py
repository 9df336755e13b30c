"""Theorem 1's hard instance as data: one site, of one row, for each of its clients."""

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

    It needs no files, and takes `data_dir` so that one command line serves all the presets.
    """
    return HardInstance(n, f, G2=g2, B2=b2, mu=mu, stretch=stretch).clients
