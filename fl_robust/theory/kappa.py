"""The robustness coefficient: how far a rule's output can lie from the honest mean.

A rule is (f, kappa)-robust if, for any n rows and any n - f of them, the squared distance from
its output to their mean is at most kappa times their variance.
"""

from typing import Any

from fl_robust.errors import InputError
from fl_robust.theory.bounds import MAJORITY, Bound, NoGuarantee, check_counts
from fl_robust.theory.dissimilarity import as_floats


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
    from fl_robust.aggregator import make_aggregator  # the rest of the theory needs no torch

    ratio = optimal_kappa(n, f)
    *before, rule = map(str, make_aggregator(spec, f).stages)
    if isinstance(ratio, NoGuarantee):
        return ratio
    known = {
        "median": 4 * (1 + ratio) ** 2,
        "geometric_median": 4 * (1 + ratio) ** 2,
        "trimmed_mean": 6 * ratio * (1 + ratio),
        "krum(extra_neighbour=True)": 6 * (1 + ratio),
    }
    if rule == "mean" and not before:
        return NoGuarantee("one Byzantine client can move a mean anywhere") if f else 0.0
    if rule not in known:
        hint = ", only for krum(extra_neighbour=true)" if rule == "krum" else ""
        return NoGuarantee(f"no kappa is on record for {rule}{hint}")
    kappa = known[rule]
    for stage in reversed(before):
        if stage != "nnm":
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
