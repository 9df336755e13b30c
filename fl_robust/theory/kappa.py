"""The robustness coefficient: how far a rule's output can lie from the honest mean.

A rule is (f, kappa)-robust if, for any n rows and any n - f of them, the squared distance from
its output to their mean is at most kappa times their variance.
"""

from collections.abc import Callable
from typing import Any

from fl_robust.errors import InputError
from fl_robust.theory.bounds import MAJORITY, Bound, NoGuarantee
from fl_robust.theory.checks import as_floats, check_counts


def optimal_kappa(n: int, f: int) -> Bound:
    """Return f / (n - 2f), which no rule can beat."""
    check_counts(n, f)
    return f / (n - 2 * f) if n > 2 * f else MAJORITY


def published_kappa(spec: str, n: int, f: int) -> Bound:
    """Return the kappa that is proven for a pipeline, if the table here has one.

    The values are those of Guerraoui, Gupta and Pinot, "Robust Machine Learning", Theorem 5.1
    and Table 5.1. Krum's is for n - f - 1 neighbours.

    >>> published_kappa("trimmed_mean", 10, 1), published_kappa("nnm+median", 10, 2)
    (0.84375, 16.22222222222222)
    """
    import fl_robust

    ratio = optimal_kappa(n, f)
    *before, rule = fl_robust.make_aggregator(spec, f).stages
    if isinstance(ratio, NoGuarantee):
        return ratio
    known: list[tuple[object, Callable[[float], float]]] = [
        (fl_robust.Median(), lambda r: 4 * (1 + r) ** 2),
        (fl_robust.GeometricMedian(), lambda r: 4 * (1 + r) ** 2),
        (fl_robust.TrimmedMean(), lambda r: 6 * r * (1 + r)),
        (fl_robust.Krum(extra_neighbour=True), lambda r: 6 * (1 + r)),
    ]
    if rule == fl_robust.Mean() and not before:
        return NoGuarantee("one Byzantine client can move a mean anywhere") if f else 0.0
    kappa = next((formula(ratio) for stage, formula in known if stage == rule), None)
    if kappa is None:
        hint = ", only for krum(extra_neighbour=true)" if rule == fl_robust.Krum() else ""
        return NoGuarantee(f"no kappa is on record for {rule}{hint}")
    for stage in reversed(before):
        if stage != fl_robust.NNM():
            return NoGuarantee(f"no kappa is on record for {stage}")
        kappa = 8 * f / (n - f) * (kappa + 1)
    return kappa


def measured_kappa(aggregate: Any, honest: Any) -> Bound:
    """Appendix D.4: the ratio that one output shows, given the (n - f, d) honest rows.

    The rule's kappa is at least this.

    >>> measured_kappa([3.0], [[0.0], [4.0]])
    0.25
    """
    aggregate, honest = as_floats(aggregate), as_floats(honest)
    if honest.ndim != 2 or not len(honest) or aggregate.shape != honest.shape[1:]:
        raise InputError(
            f"Give an output of shape (d,) and honest rows of shape (n - f, d), not "
            f"{aggregate.shape} and {honest.shape}."
        )
    error = float(((aggregate - honest.mean(0)) ** 2).sum())
    variance = float(honest.var(0).sum())
    if not error + variance < float("inf"):
        return NoGuarantee("the output or an honest row is not finite")
    if not variance:
        return NoGuarantee("the honest rows agree, and the output differs") if error else 0.0
    return error / variance
