"""A sweep over the number of attackers, to compare real attacks with the worst case."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from fl_robust import InputError, theory
from fl_robust.spec import parse_spec
from simulations.config import Experiment
from simulations.diagnose.diagnosis import SCORES, Diagnosis, Row
from simulations.diagnose.landscape import gradients, saved_model
from simulations.sweep import Progress, Sweep, SweepFolder, run_sweep

_KEPT = ("status", "reason", *SCORES, "kappa_max")


def check_attack(experiment: Experiment) -> None:
    if parse_spec(experiment.attack)[0].name == "none":
        raise InputError("With attack=none there is nothing to measure. Name one, as in attack=sf.")


def measure(
    diagnosis: Diagnosis, out: Path, on_progress: Callable[[Progress], None] | None = None
) -> dict[int, Row]:
    """Run the experiment's attack and defence for each f, and score the last model of each."""
    check_attack(diagnosis.experiment)
    plan, results = diagnosis.plan, {}
    values = {k: v for k, v in diagnosis.experiment.values().items() if k not in ("clients", "f")}
    grid = {"honest": diagnosis.roster.honest, "sweep": {"byzantine": diagnosis.shown()}}
    for run in run_sweep(Sweep.of(values | grid, name="diagnose"), out, on_progress=on_progress):
        results[run["byzantine"]] = row = {key: run.get(key) for key in _KEPT}
        if run["status"] == "completed":
            model = saved_model(plan, SweepFolder(out).run(run["run"]).path)
            row["gradient_norm2"] = float(theory.probe(partial(gradients, plan), [model]).norm2[0])
            if diagnosis.exact:
                row["excess_loss"] = diagnosis.exact.gap(model[0])
    return results
