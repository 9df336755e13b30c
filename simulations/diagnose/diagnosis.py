"""From an experiment to its G and B, its breakdown point, and its error floors."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fl_robust import InputError, make_aggregator, theory
from fl_robust.theory import Dissimilarity, NoGuarantee
from simulations.config import Experiment
from simulations.data.loading import load_data
from simulations.diagnose.landscape import OnStep, explore, gradients, least_squares, saved_model
from simulations.experiment.plan import Plan
from simulations.experiment.roster import Roster
from simulations.runner import Run
from simulations.sweep import Sweep, SweepFolder

Row = dict[str, Any]

SCORES = ("train_loss", "test_accuracy")
"""The metrics that a row takes from its run against the attack."""

_MEASURED = ("status", "reason", *SCORES, "kappa_max")
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Diagnosis:
    """What the theory says of an experiment's honest clients."""

    experiment: Experiment
    roster: Roster
    plan: Plan
    """The experiment without its attackers."""
    probes: theory.Probes
    on_path: int
    """The first `on_path` probes lie between the untrained model and the minimum."""
    exact: theory.LeastSquares | None

    @property
    def trade_off(self) -> theory.TradeOff:
        return self.exact or self.probes

    @cached_property
    def pair(self) -> Dissimilarity:
        """The valid (G^2, B^2) whose bound on the variance is tightest at the untrained model.

        With this pair, Theorem 2 guarantees progress against the most attackers. G^2 is at least
        the variance at the minimum, or at the end of training if the minimum is unknown.
        """
        probes = self.probes
        least = self.exact.variance if self.exact else float(probes.variance[self.on_path - 1])
        if not (most := probes.G2_hat + least):
            return Dissimilarity(0.0, 0.0)
        rises = np.geomspace(least / 1e3 or most / 1e12, most, 500).tolist()
        pairs = [Dissimilarity(least + x, self.trade_off.least_B2(least + x)) for x in rises]
        allowed = np.array([G2 + B2 * probes.norm2[0] if np.inf > B2 else B2 for G2, B2 in pairs])
        return pairs[np.argmax(allowed <= allowed.min() * (1 + 1e-9))]  # in a tie, the least G

    @property
    def limiting_B2(self) -> float:
        """The B^2 that sets the breakdown point: the least possible if known, else `pair`'s."""
        return self.exact.B2_min if self.exact else self.pair.B2

    @property
    def most_added(self) -> int:
        """How many attackers can join the honest clients and stay under the breakdown point."""
        honest = self.roster.honest
        return max(f for f in range(honest) if honest + f > (2 + self.limiting_B2) * f)

    def shown(self) -> list[int]:
        """Return the numbers of attackers to list: all below half the clients, or a sample."""
        most = self.roster.honest - 1
        if most <= _MOST_SHOWN:
            return list(range(most + 1))
        spread = np.linspace(0, most, _MOST_SHOWN - 4).round().astype(int).tolist()
        return sorted({*spread, 1, 2, self.most_added, min(most, self.most_added + 1)})

    def floors(self) -> list[Row]:
        """Return a row for each number of attackers that may join the honest clients."""
        pair, rows = self.pair._asdict(), []
        for f in range(self.roster.honest):
            n = self.roster.honest + f
            floor = lowest = theory.gradient_floor(n, f, **pair)
            if f and not isinstance(best := self.trade_off.best_for(n, f), NoGuarantee):
                other = theory.gradient_floor(n, f, **best._asdict())
                lowest = min(x for x in (floor, other) if not isinstance(x, NoGuarantee))
            row: Row = {"f": f, "n": n, "floor": floor, "lowest_floor": lowest}
            if self.exact:
                bounded = not isinstance(lowest, NoGuarantee)
                row["loss_floor"] = row["lowest_floor"] / (2 * self.exact.mu) if bounded else lowest
            rows.append(row)
        return rows

    def defence_bound(self) -> float | NoGuarantee:
        """Return Theorem 2's long-run bound on the squared gradient norm, for this defence."""
        kappa = theory.published_kappa(
            self.experiment.aggregator, self.roster.per_round, self.roster.f
        )
        if self.roster.f < self.roster.attackers:
            return NoGuarantee("the defence's f is less than the number of attackers")
        pairs = [self.pair]
        if not isinstance(kappa, NoGuarantee) and kappa:
            allowed = np.linspace(0, 1 / kappa, 100, endpoint=False).tolist()
            pairs += [Dissimilarity(self.trade_off.least_G2(B2), B2) for B2 in allowed]
        bounds = [
            theory.gradient_bound(kappa, G2=G2, B2=B2, L=0, gap=0, steps=np.inf)
            for G2, B2 in pairs
            if np.isfinite(G2)
        ]
        return min((b for b in bounds if not isinstance(b, NoGuarantee)), default=bounds[0])

    def summary(self) -> dict[str, Any]:
        figures = {
            "exact": self.exact is not None,
            **self.pair._asdict(),
            "breakdown_point": theory.breakdown_point(self.limiting_B2),
            "clients": self.roster.clients,
            "largest_f": theory.largest_f(self.roster.clients, self.limiting_B2),
            "honest": self.roster.honest,
            "most_added": self.most_added,
            "first_gradient_norm2": float(self.probes.norm2[0]),
        }
        if not self.exact:
            return figures | {"G2_hat": self.probes.G2_hat}
        return figures | {k: getattr(self.exact, k) for k in ("B2_min", "mu", "L", "L_max")}

    def measure(self, out: Path, run_sweep: Callable[[Sweep, Path], list[Row]]) -> list[Row]:
        """Return the floors, with the results of training against the attack for each f shown."""
        values = {k: v for k, v in self.experiment.values().items() if k not in ("clients", "f")}
        grid = {"honest": self.roster.honest, "sweep": {"byzantine": self.shown()}}
        rows, honest_gradients = self.floors(), partial(gradients, self.plan)
        for run in run_sweep(Sweep.of(values | grid, name="diagnose"), out):
            row = rows[run["byzantine"]]
            row |= {key: run.get(key) for key in _MEASURED}
            if run["status"] == "completed":
                model = saved_model(self.plan, SweepFolder(out).run(run["run"]).path)
                row["gradient_norm2"] = float(theory.probe(honest_gradients, [model]).norm2[0])
                if self.exact:
                    row["excess_loss"] = self.exact.gap(model[0])
        return rows


def diagnose(experiment: Experiment, on_step: OnStep = lambda *_: None) -> Diagnosis:
    """Measure how the honest clients' gradients differ. Nothing is written."""
    sites = load_data(experiment).sites
    # The diagnosis is there to find a workable f, so it runs even if the defence refuses this one.
    plain = experiment.model_copy(update={"aggregator": "mean"})
    roster = Roster.of(plain, len(sites) if sites else None)
    make_aggregator(experiment.aggregator, f=0)  # but a misspelt defence is an error
    if roster.honest < 2:
        raise InputError("A diagnosis compares the honest clients, so it needs two or more.")
    clean = {"clients": roster.honest, "honest": None, "byzantine": 0, "f": 0, "attack": "none"}
    local = {"clients_per_round": None, "drop_rate": 0.0, "engine": "local", "ray_address": None}
    with tempfile.TemporaryDirectory() as scratch:
        run = Run.of(plain.model_copy(update=clean | local), Path(scratch))
        exact = least_squares(run.plan)
        return Diagnosis(experiment, roster, run.plan, *explore(run, exact, on_step), exact)
