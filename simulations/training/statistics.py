"""What the rounds showed of the defence, summed over a stretch of them."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field

from fl_robust import primitives
from simulations.experiment.roster import Roster
from strategies import RoundResult


def measured_kappa(result: RoundResult, honest: int) -> float | None:
    """Return the aggregate's squared distance from the honest mean, over the honest variance."""
    rows = bisect_left(result.nodes, honest)
    if result.aggregate is None or rows < 2:
        return None
    mean, variance = primitives.dispersion(result.updates[:rows])
    error = result.aggregate - mean
    kappa = float(error.square_().sum()) / variance if variance else math.nan
    return kappa if math.isfinite(kappa) else None


@dataclass
class Tally:
    """Sums that a checkpoint can hold as JSON."""

    refused: int = 0
    skipped: int = 0
    padded: int = 0
    over_f: int = 0
    unguarded: int = 0
    """Rounds whose count of replies gave the rule no guarantee."""
    kappa_max: float | None = None
    kappa_sum: float = 0.0
    kappa_rounds: int = 0
    weight_sums: list[float] = field(default_factory=list)
    weight_rounds: int = 0

    def add(
        self,
        result: RoundResult,
        roster: Roster,
        kappa: float | None,
        refused: int,
        attackers: int,
        weighed: bool,
    ) -> None:
        self.refused += refused
        self.skipped += result.outcome != "stepped"
        self.padded += result.thin
        self.unguarded += not result.guaranteed
        self.over_f += attackers > roster.f
        if kappa is not None:
            self.kappa_max = max(kappa, self.kappa_max or 0.0)
            self.kappa_sum += kappa
            self.kappa_rounds += 1
        if weighed and result.weights is not None:
            self.weight_sums = self.weight_sums or [0.0] * roster.clients
            self.weight_rounds += 1
            for node, weight in zip(result.nodes, result.weights.tolist(), strict=True):
                self.weight_sums[node] += weight

    def weights(self) -> list[float]:
        """Return each client's mean weight, or nothing if no round has given any."""
        return [total / self.weight_rounds for total in self.weight_sums]

    def figures(self, roster: Roster) -> dict[str, float | None]:
        return {
            "kappa_max": self.kappa_max,
            "kappa_mean": self.kappa_sum / self.kappa_rounds if self.kappa_rounds else None,
            "byzantine_weight": math.fsum(self.weights()[roster.honest :])
            if self.weight_rounds
            else None,
            "refused_replies": self.refused,
            "skipped_rounds": self.skipped,
            "padded_rounds": self.padded,
            "rounds_over_f": self.over_f,
        }
