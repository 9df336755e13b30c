"""The numbers behind the figures of Allouah et al."""

import inspect
from typing import Any

import pandas as pd
import torch

from fl_robust import InputError, theory
from fl_robust.spec import parse_spec
from simulations.config import Experiment, split_reference
from simulations.diagnose.landscape import first_model, gradients, least_squares, saved_model
from simulations.experiment.plan import Plan
from simulations.presets.hard_instance import load
from simulations.report.ranking import grouped
from simulations.report.records import Result
from simulations.reproduce.results import read_metrics

FAR = 1e4
"""Each coordinate of the distant point from which Appendix D.3 probes towards the minimum."""


def _exact(plan: Plan) -> theory.LeastSquares:
    problem = least_squares(plan)
    if problem is None:
        raise InputError("This figure needs least squares: keep the preset's model and loss.")
    return problem


def trajectories(runs: list[Result]) -> pd.DataFrame:
    """Figure 1: each run's curve, with the true minimum."""
    tables = []
    for run in runs:
        problem, metrics = _exact(Plan.of(run.experiment)), read_metrics(run)
        table = metrics.filter(regex="^(round|train_loss|theta_[01])$").assign(
            seed=run.experiment.seed,
            parameters=len(problem.minimiser),
            attack=run.experiment.attack,
            least_loss=problem.loss(problem.minimiser),
            **{f"minimiser_{i}": value for i, value in enumerate(problem.minimiser[:2])},
        )
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def breakdown(runs: list[Result]) -> pd.DataFrame:
    """Figure 2: the best loss and the best accuracy that each run had."""
    return pd.DataFrame(
        {
            "seed": run.experiment.seed,
            "aggregator": run.experiment.aggregator,
            "f": run.experiment.byzantine,
            "best_loss": metrics["train_loss"].min(),
            "best_accuracy": metrics["test_accuracy"].max(),
        }
        for run, metrics in zip(runs, map(read_metrics, runs), strict=True)
    )


def two_bounds(runs: list[Result]) -> pd.DataFrame:
    """Figure 3: the bound f G^2 / (n - (2 + B^2) f), with the best G and B, and with B = 0."""
    rows = []
    for run in runs:
        plan = Plan.of(run.experiment)
        probes, honest = _probe_far(plan, run), plan.roster.honest
        for f in range(1, honest):
            pair = probes.best_for(honest + f, f)
            assert isinstance(pair, theory.Dissimilarity)
            rows.append(
                {
                    "seed": run.experiment.seed,
                    "f": f,
                    **pair._asdict(),
                    "G2_hat": probes.G2_hat,
                    "with_B": f * pair.G2 / (honest - (1 + pair.B2) * f),
                    "without_B": f * probes.G2_hat / (honest - f),
                }
            )
    return pd.DataFrame(rows)


def _probe_far(plan: Plan, run: Result) -> theory.Probes:
    end, *buffers = saved_model(plan, run.record.path)
    far = torch.full_like(end, FAR)
    return theory.probe_line(lambda point: gradients(plan, (point, *buffers)), far, end)


def bound_and_error(runs: list[Result]) -> pd.DataFrame:
    """Figure 4: each run's excess loss, and Corollary 1 with the largest kappa seen at its f."""

    by_seed = grouped(runs, lambda run: run.experiment.seed)
    plans = {seed: Plan.of(group[0].experiment) for seed, group in by_seed.items()}
    by_f = grouped(runs, lambda run: (run.experiment.seed, run.experiment.byzantine))
    kappas = {key: max(r.outcome["kappa_max"] or 0.0 for r in group) for key, group in by_f.items()}
    rows = []
    for run in runs:
        experiment, plan = run.experiment, plans[run.experiment.seed]
        problem, kappa = _exact(plan), kappas[experiment.seed, experiment.byzantine]
        given: dict[str, Any] = {name: getattr(problem, name) for name in ("variance", "mu", "L")}
        given |= {"gap": problem.gap(first_model(plan)[0]), "steps": experiment.rounds}
        bound = theory.convex_bound(kappa, L_max=problem.L_max, **given)
        rows.append(
            {
                "seed": experiment.seed,
                "f": experiment.byzantine,
                "attack": experiment.attack,
                "error": problem.gap(saved_model(plan, run.record.path)[0]),
                "first_error": given["gap"],
                "kappa": kappa,
                "formula": theory.convex_formula(kappa, **given),
                "kappa_small_enough": not isinstance(bound, theory.NoGuarantee),
                "lr_times_L": experiment.lr * problem.L,
            }
        )
    return pd.DataFrame(rows)


def hard_instance(runs: list[Result]) -> pd.DataFrame:
    """Theorem 1: each defence's excess loss in the worse scenario, and the floor."""
    rows = []
    for run in runs:
        plan, keys = Plan.of(run.experiment), _instance_keys(run.experiment)
        n, f, G2, B2, mu, stretch = (keys[k] for k in ("n", "f", "g2", "b2", "mu", "stretch"))
        instance = theory.HardInstance(n, f, G2=G2, B2=B2, mu=mu, stretch=stretch)
        floor = theory.loss_floor(n, f, G2=G2, B2=B2, mu=mu)
        rows.append(
            {
                "aggregator": run.experiment.aggregator,
                "B2": B2,
                "stretch": stretch,
                "floor": None if isinstance(floor, theory.NoGuarantee) else floor,
                "error": instance.error(saved_model(plan, run.record.path)[0]),
            }
        )
    return pd.DataFrame(rows)


def _instance_keys(experiment: Experiment) -> dict[str, Any]:
    file, call = split_reference(experiment.data) or ("", "")
    if not file.endswith("hard_instance.py"):
        raise InputError("This figure needs the hard instance: keep the preset's data.")
    (parsed,) = parse_spec(call)
    bound = inspect.signature(load).bind(*parsed.args, **parsed.kwargs)
    bound.apply_defaults()
    return bound.arguments
