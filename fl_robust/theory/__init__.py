"""How many Byzantine clients heterogeneous data can tolerate, and at what error.

After Allouah, Guerraoui, Gupta, Pinot and Rizk, "Robust Distributed Learning: Tight Error Bounds
and Breakdown Point under Data Heterogeneity" (2023), whose numbering the docstrings use. The
honest clients' gradients are (G, B)-dissimilar if, at every point,

    mean |grad_i - grad_H|^2 <= G^2 + B^2 |grad_H|^2.

All functions take and return the squares, as `G2` and `B2`.
"""

# ruff: noqa: F401

from fl_robust.theory.bounds import (
    NoGuarantee,
    breakdown_point,
    convex_bound,
    convex_formula,
    gradient_bound,
    gradient_floor,
    largest_f,
    loss_bound,
    loss_floor,
)
from fl_robust.theory.dissimilarity import (
    Dissimilarity,
    Probes,
    TradeOff,
    convex_dissimilarity,
    probe,
    probe_line,
)
from fl_robust.theory.hard_instance import HardInstance
from fl_robust.theory.kappa import measured_kappa, optimal_kappa, published_kappa
from fl_robust.theory.least_squares import LeastSquares

__all__ = [name for name, value in globals().items() if callable(value)]
