"""Theorem 1's floors, which no algorithm can beat, and Theorem 2's bounds on robust descent."""

import math
from dataclasses import dataclass
from numbers import Integral

from fl_robust.errors import InputError

SLACK = 1 + 1e-9  # allows for rounding when computed eigenvalues are compared


@dataclass(frozen=True)
class NoGuarantee:
    """Returned instead of a bound when the bound's condition fails."""

    reason: str

    def __str__(self) -> str:
        return f"no guarantee: {self.reason}"


Bound = float | NoGuarantee

MAJORITY = NoGuarantee("half of the clients or more are Byzantine")
_FLAT = NoGuarantee("mu is 0, so a small gradient says nothing of the loss")


def breakdown_point(B2: float) -> float:
    """Return the share of Byzantine clients from which no algorithm has a bounded error.

    >>> breakdown_point(B2=2)
    0.25
    """
    check_non_negative(B2=B2)
    return 1 / (2 + B2)


def largest_f(n: int, B2: float) -> int:
    """Return the most Byzantine clients among `n` that stay under the breakdown point.

    >>> largest_f(20, B2=2), largest_f(21, B2=2)
    (4, 5)
    """
    check_counts(n, 0)
    most = int(n * breakdown_point(B2)) + 1
    return next(f for f in range(most, -1, -1) if n > (2 + B2) * f)


def gradient_floor(n: int, f: int, *, G2: float, B2: float) -> Bound:
    """Equation (7): the squared gradient norm that no algorithm can promise to get under.

    >>> gradient_floor(10, 2, G2=4, B2=1)
    0.5
    >>> print(gradient_floor(10, 4, G2=4, B2=1))
    no guarantee: f/n = 0.4 is not under the breakdown point 0.333
    """
    check_counts(n, f)
    check_non_negative(G2=G2, B2=B2)
    margin = n - (2 + B2) * f
    if margin <= 0:
        point = breakdown_point(B2)
        return NoGuarantee(f"f/n = {f / n:.3g} is not under the breakdown point {point:.3g}")
    return f * G2 / (4 * margin)


def loss_floor(n: int, f: int, *, G2: float, B2: float, mu: float) -> Bound:
    """Theorem 1: the excess loss that no algorithm can promise to get under.

    It is the worst case among mu-strongly convex problems. A given one may be easier.
    """
    check_non_negative(mu=mu)
    floor = gradient_floor(n, f, G2=G2, B2=B2)
    if isinstance(floor, NoGuarantee):
        return floor
    return floor / (2 * mu) if mu else _FLAT


def gradient_bound(
    kappa: Bound, *, G2: float, B2: float, L: float, gap: float, steps: float
) -> Bound:
    """Theorem 2 for an L-smooth loss: the squared gradient norm, averaged over the steps.

    It holds for full gradients, the step size 1/L and an (f, kappa)-robust rule. `gap` is the
    excess loss at the start. With `steps=math.inf`, only the part that never vanishes is left.
    """
    check_non_negative(G2=G2, L=L, gap=gap)
    _check_steps(steps)
    if isinstance(kappa, NoGuarantee):
        return kappa
    return _kappa_too_large(kappa, B2) or (kappa * G2 + 2 * L * gap / steps) / (1 - kappa * B2)


def loss_bound(
    kappa: Bound, *, G2: float, B2: float, mu: float, L: float, gap: float, steps: float
) -> Bound:
    """Theorem 2 for a loss that is also mu-PL: the excess loss after the last step."""
    check_non_negative(G2=G2, gap=gap)
    _check_curvatures(mu, L)
    _check_steps(steps)
    if isinstance(kappa, NoGuarantee):
        return kappa
    if refusal := _kappa_too_large(kappa, B2) or (None if mu else _FLAT):
        return refusal
    pace = 1 - kappa * B2
    return kappa * G2 / (2 * mu * pace) + math.exp(-mu / L * pace * steps) * gap


def convex_bound(
    kappa: Bound, *, variance: float, mu: float, L: float, L_max: float, gap: float, steps: float
) -> Bound:
    """Corollary 1: the excess loss after the last step, if each client's loss is convex.

    `variance` is the honest gradients' at the minimum, and `L_max` the largest of the clients'
    smoothness constants.
    """
    _check_curvatures(mu, L, L_max)
    if isinstance(kappa, NoGuarantee):
        return kappa
    if not mu:
        return _FLAT
    bound = convex_formula(kappa, variance=variance, mu=mu, L=L, gap=gap, steps=steps)
    if (product := kappa * (3 * L_max / mu - 1)) > 1:
        return NoGuarantee(f"kappa (3 L_max/mu - 1) = {product:.3g} is over 1")
    return bound


def convex_formula(
    kappa: float, *, variance: float, mu: float, L: float, gap: float, steps: float
) -> float:
    """Corollary 1's right-hand side, whether or not it is a bound. Figure 4 plots this."""
    check_non_negative(kappa=kappa, variance=variance, gap=gap)
    _check_curvatures(mu, L)
    _check_steps(steps)
    if not mu:
        raise InputError("The formula divides by mu, which is 0. Add weight decay.")
    return 3 * kappa * variance / mu + math.exp(-mu / (3 * L) * steps) * gap


def _kappa_too_large(kappa: float, B2: float) -> NoGuarantee | None:
    check_non_negative(kappa=kappa, B2=B2)
    return NoGuarantee(f"kappa B^2 = {kappa * B2:.3g} is not under 1") if kappa * B2 >= 1 else None


def check_counts(n: int, f: int) -> None:
    if not (isinstance(n, Integral) and isinstance(f, Integral) and 0 <= f <= n and n >= 1):
        raise InputError(f"n and f count clients, with 0 <= f <= n and n >= 1: not n={n}, f={f}.")


def check_non_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be a finite number, 0 or more, not {value}.")


def _check_steps(steps: float) -> None:
    if not steps >= 1:
        raise InputError(f"steps must be 1 or more, not {steps}.")


def _check_curvatures(mu: float, L: float, L_max: float | None = None) -> None:
    check_non_negative(mu=mu, L=L, L_max=L_max or 0)
    if mu > L * SLACK or (L_max is not None and L_max * SLACK < L):
        raise InputError("No loss has these constants: they must run mu <= L <= L_max.")
