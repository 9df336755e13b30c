"""The figures of Allouah et al. Each has a function for its table, its plot and its summary."""

import inspect
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fl_robust import InputError, theory
from fl_robust.spec import parse_spec
from simulations.config import split_reference
from simulations.diagnose.landscape import first_model, gradients, least_squares, saved_model
from simulations.experiment.plan import Plan
from simulations.presets import hard_instance
from simulations.report.drawing import COLOURS, GREY, INK, count_attackers, log_scale, subplots
from simulations.report.ranking import grouped
from simulations.report.records import Result
from simulations.reproduce.results import Recipe, Row, plot_mean, read_metrics
from simulations.storage.metrics import METRICS

FAR = 1e4
"""Each coordinate of the distant point from which Appendix D.3 probes towards the minimum."""


def _exact(plan: Plan) -> theory.LeastSquares:
    problem = least_squares(plan)
    if problem is None:
        raise InputError("This figure needs least squares: keep the preset's model and loss.")
    return problem


def _plot_aggregators(axes: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    """Plot a curve for each. Hollow, shrinking markers keep curves that coincide visible."""
    for i, (aggregator, runs) in enumerate(table.groupby("aggregator", sort=False)):
        markers = {"marker": "osD^vx"[i % 6], "ms": 10 - i % 6, "mfc": "none"}
        plot_mean(axes, runs, x, y, label=aggregator, lw=1, **markers)


def _trajectories(runs: list[Result]) -> Iterator[Row]:
    """Figure 1: each run's curve, with the true minimum."""
    for run in runs:
        problem = _exact(Plan.of(run.experiment))
        curve = read_metrics(run).filter(regex="^(round|train_loss|theta_[01])$")
        yield from curve.assign(
            seed=run.experiment.seed,
            parameters=len(problem.minimiser),
            attack=run.experiment.attack,
            least_loss=problem.loss(problem.minimiser),
            **{f"minimiser_{i}": value for i, value in enumerate(problem.minimiser[:2])},
        ).to_dict("records")


def _draw_trajectories(table: pd.DataFrame) -> Figure:
    figure, ((losses, paths),) = subplots(1, 2)
    full = table[table["parameters"] == table["parameters"].max()]
    plane = table[(table["parameters"] == 2) & (table["seed"] == table["seed"].min())]
    for i, attack in enumerate(table["attack"].unique()):
        style = {"color": COLOURS[(i - 1) % len(COLOURS)], "label": attack}
        style = {"color": INK, "label": "f = 0"} if attack == "none" else style
        plot_mean(losses, full[full["attack"] == attack], "round", "train_loss", **style)
        if len(path := plane[plane["attack"] == attack]) and "theta_1" in path:
            paths.plot(path["theta_0"], path["theta_1"], marker="o", markevery=[-1], **style)
    losses.axhline(full["least_loss"].mean(), color=GREY, ls=":", label="the minimum")
    paths.plot("minimiser_0", "minimiser_1", "*", data=plane[:1], color="gold", ms=14, mec="k")
    losses.set(xlabel="round", ylabel=METRICS["train_loss"].label, title="All features")
    paths.set(xlabel="slope", ylabel="intercept", title="One feature; the star is the minimum")
    losses.locator_params(axis="x", nbins=5)
    losses.legend()
    return figure


def _last_losses(table: pd.DataFrame) -> pd.DataFrame:
    losses = table.groupby(["parameters", "attack", "seed"], sort=False).agg(
        first_loss=("train_loss", "first"),
        last_loss=("train_loss", "last"),
        least_loss=("least_loss", "first"),
    )
    return losses.groupby(["parameters", "attack"], sort=False).mean()


def _breakdown(runs: list[Result]) -> Iterator[Row]:
    """Figure 2: the best loss and the best accuracy that each run had."""
    for run in runs:
        metrics = read_metrics(run)
        yield {
            "seed": run.experiment.seed,
            "aggregator": run.experiment.aggregator,
            "f": run.experiment.byzantine,
            "best_loss": metrics["train_loss"].min(),
            "best_accuracy": metrics["test_accuracy"].max(),
        }


def _draw_breakdown(table: pd.DataFrame) -> Figure:
    figure, (row,) = subplots(1, 2)
    columns = {"best_loss": "train_loss", "best_accuracy": "test_accuracy"}
    for axes, (column, metric) in zip(row, columns.items(), strict=True):
        _plot_aggregators(axes, table, "f", column)
        axes.set_ylabel(f"best {METRICS[metric].label}")
        count_attackers(axes)
    row[1].legend()
    return figure


def _accuracies(table: pd.DataFrame) -> pd.DataFrame:
    return table.pivot_table("best_accuracy", "f", "aggregator", sort=False)


def _two_bounds(runs: list[Result]) -> Iterator[Row]:
    """Figure 3: the bound f G^2 / (n - (2 + B^2) f), with the best G and B, and with B = 0."""
    for run in runs:
        plan = Plan.of(run.experiment)
        probes, honest = _probe_far(plan, run), plan.roster.honest
        for f in range(1, honest):
            pair = probes.best_for(honest + f, f)
            assert isinstance(pair, theory.Dissimilarity)
            yield {
                "seed": run.experiment.seed,
                "f": f,
                **pair._asdict(),
                "G2_hat": probes.G2_hat,
                "with_B": f * pair.G2 / (honest - (1 + pair.B2) * f),
                "without_B": f * probes.G2_hat / (honest - f),
            }


def _probe_far(plan: Plan, run: Result) -> theory.Probes:
    end, *buffers = saved_model(plan, run.record.path)
    far = torch.full_like(end, FAR)
    return theory.probe_line(lambda point: gradients(plan, (point, *buffers)), far, end)


def _draw_two_bounds(table: pd.DataFrame) -> Figure:
    figure, ((axes,),) = subplots(1, 1, (6.4, 3.6))
    plot_mean(axes, table, "f", "without_B", marker="s", label="G alone: f Ĝ² / (n - 2f)")
    plot_mean(axes, table, "f", "with_B", marker="o", label="G and B: f G² / (n - (2 + B²) f)")
    log_scale(axes.yaxis, "error bound")
    count_attackers(axes)
    axes.legend()
    return figure


def _mean_bounds(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns="seed").groupby("f").mean()


def _bound_and_error(runs: list[Result]) -> Iterator[Row]:
    """Figure 4: each run's excess loss, and Corollary 1 with the largest kappa seen at its f."""
    by_seed = grouped(runs, lambda run: run.experiment.seed)
    plans = {seed: Plan.of(group[0].experiment) for seed, group in by_seed.items()}
    by_f = grouped(runs, lambda run: (run.experiment.seed, run.experiment.byzantine))
    for run in runs:
        experiment, plan = run.experiment, plans[run.experiment.seed]
        problem, same_f = _exact(plan), by_f[experiment.seed, experiment.byzantine]
        kappa = max(other.outcome["kappa_max"] or 0.0 for other in same_f)
        given: dict[str, Any] = {name: getattr(problem, name) for name in ("variance", "mu", "L")}
        given |= {"gap": problem.gap(first_model(plan)[0]), "steps": experiment.rounds}
        bound = theory.convex_bound(kappa, L_max=problem.L_max, **given)
        yield {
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


def _draw_bound_and_error(table: pd.DataFrame) -> Figure:
    figure, ((axes,),) = subplots(1, 1, (8.4, 3.6))
    for attack, runs in table.groupby("attack", sort=False):
        plot_mean(axes, runs, "f", "error", marker=".", label=attack)
    by_f = _worst_errors(table)
    outside = by_f[~by_f["kappa_small_enough"]]
    axes.plot(by_f["formula"], "ko-", ms=5, label="Corollary 1's formula")
    axes.plot(outside["formula"], "o", ms=5, color="w", mec="k", label="κ too large: no guarantee")
    axes.axhline(table["first_error"].mean(), color=GREY, ls=":", label="the untrained model")
    axes.set_title(f"lr = {table['lr_times_L'].mean():.2g}/L; the corollary assumes lr = 1/L")
    log_scale(axes.yaxis, "excess loss")
    count_attackers(axes)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _worst_errors(table: pd.DataFrame) -> pd.DataFrame:
    return table.groupby("f").agg(
        worst_error=("error", "max"),
        kappa=("kappa", "mean"),
        formula=("formula", "mean"),
        kappa_small_enough=("kappa_small_enough", "all"),
    )


def _hard_instance(runs: list[Result]) -> Iterator[Row]:
    """Theorem 1: each defence's excess loss in the worse scenario, and the floor."""
    for run in runs:
        file, call = split_reference(run.experiment.data) or ("", "")
        if not file.endswith("hard_instance.py"):
            raise InputError("This figure needs the hard instance: keep the preset's data.")
        (parsed,) = parse_spec(call)
        given = inspect.signature(hard_instance.load).bind(*parsed.args, **parsed.kwargs)
        given.apply_defaults()
        n, f, G2, B2, mu, stretch, _ = given.args
        instance = theory.HardInstance(n, f, G2=G2, B2=B2, mu=mu, stretch=stretch)
        floor = theory.loss_floor(n, f, G2=G2, B2=B2, mu=mu)
        yield {
            "aggregator": run.experiment.aggregator,
            "B2": B2,
            "stretch": stretch,
            "floor": None if isinstance(floor, theory.NoGuarantee) else floor,
            "error": instance.error(saved_model(Plan.of(run.experiment), run.record.path)[0]),
        }


def _draw_hard_instance(table: pd.DataFrame) -> Figure:
    figure, ((left, right),) = subplots(1, 2)
    below = table["floor"].notna()
    for axes, part, x in ((left, table[below], "B2"), (right, table[~below], "stretch")):
        _plot_aggregators(axes, part, x, "error")
        log_scale(axes.yaxis, "excess loss in the worse scenario")
    plot_mean(left, table[below], "B2", "floor", color=INK, ls="--", label="Theorem 1's floor")
    left.set(xlabel="B²", title="Below the breakdown point")
    right.set_title("At or past it, with G and B fixed")
    log_scale(right.xaxis, "stretch")
    left.legend()
    return figure


def _least_errors(table: pd.DataFrame) -> pd.DataFrame:
    instances = table.groupby(["B2", "stretch"])
    return instances.agg(floor=("floor", "first"), least_error=("error", "min"))


RECIPES = {
    "allouah-1": Recipe(_trajectories, _draw_trajectories, _last_losses),
    "allouah-2": Recipe(_breakdown, _draw_breakdown, _accuracies),
    "allouah-3": Recipe(_two_bounds, _draw_two_bounds, _mean_bounds),
    "allouah-4": Recipe(_bound_and_error, _draw_bound_and_error, _worst_errors),
    "allouah-theorem-1": Recipe(_hard_instance, _draw_hard_instance, _least_errors),
}
