"""The figures of Allouah et al., each drawn from its table."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simulations.report.drawing import COLOURS, GREY, INK, log_scale, subplots
from simulations.reproduce import allouah_tables as tables
from simulations.reproduce.results import Recipe, plot_over_seeds
from simulations.storage.metrics import METRICS


def _plot_aggregators(axes: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    """Plot a curve for each. Hollow, shrinking markers keep curves that coincide visible."""
    for i, (aggregator, runs) in enumerate(table.groupby("aggregator", sort=False)):
        markers = {"marker": "osD^vx"[i % 6], "ms": 10 - i % 6, "mfc": "none"}
        plot_over_seeds(axes, runs, x, y, label=aggregator, lw=1, **markers)


def _label_f_axis(axes: Axes) -> None:
    axes.set_xlabel("Byzantine clients, f")
    axes.locator_params(axis="x", integer=True)


def _trajectories(table: pd.DataFrame) -> Figure:
    figure, ((losses, paths),) = subplots(1, 2)
    all_features = table[table["parameters"] == table["parameters"].max()]
    one_feature = table[(table["parameters"] == 2) & (table["seed"] == table["seed"].min())]
    for i, attack in enumerate(table["attack"].unique()):
        colour, label = (
            (INK, "f = 0") if attack == "none" else (COLOURS[(i - 1) % len(COLOURS)], attack)
        )
        style = {"color": colour, "label": label}
        plot_over_seeds(
            losses, all_features[all_features["attack"] == attack], "round", "train_loss", **style
        )
        if len(path := one_feature[one_feature["attack"] == attack]) and "theta_1" in path:
            paths.plot(path["theta_0"], path["theta_1"], marker="o", markevery=[-1], **style)
    losses.axhline(all_features["least_loss"].mean(), color=GREY, ls=":", label="the minimum")
    paths.plot(
        one_feature["minimiser_0"][:1],
        one_feature["minimiser_1"][:1],
        "*",
        color="gold",
        ms=14,
        mec="k",
    )
    losses.set(xlabel="round", ylabel=METRICS["train_loss"].label, title="All features")
    paths.set(xlabel="slope", ylabel="intercept", title="One feature; the star is the minimum")
    losses.locator_params(axis="x", nbins=5)
    losses.legend()
    return figure


def _last_losses(table: pd.DataFrame) -> pd.DataFrame:
    runs = table.groupby(["parameters", "attack", "seed"], sort=False)
    losses = runs.agg(
        first_loss=("train_loss", "first"),
        last_loss=("train_loss", "last"),
        least_loss=("least_loss", "first"),
    )
    return losses.groupby(["parameters", "attack"], sort=False).mean()


def _breakdown(table: pd.DataFrame) -> Figure:
    figure, (row,) = subplots(1, 2)
    columns = {"best_loss": "train_loss", "best_accuracy": "test_accuracy"}
    for axes, (column, metric) in zip(row, columns.items(), strict=True):
        _plot_aggregators(axes, table, "f", column)
        axes.set_ylabel(f"best {METRICS[metric].label}")
        _label_f_axis(axes)
    row[1].legend()
    return figure


def _accuracies(table: pd.DataFrame) -> pd.DataFrame:
    return table.pivot_table("best_accuracy", "f", "aggregator", sort=False)


def _two_bounds(table: pd.DataFrame) -> Figure:
    figure, ((axes,),) = subplots(1, 1, (6.4, 3.6))
    plot_over_seeds(axes, table, "f", "without_B", marker="s", label="G alone: f Ĝ² / (n - 2f)")
    plot_over_seeds(
        axes, table, "f", "with_B", marker="o", label="G and B: f G² / (n - (2 + B²) f)"
    )
    log_scale(axes.yaxis)
    axes.set_ylabel("error bound")
    _label_f_axis(axes)
    axes.legend()
    return figure


def _by_f(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns="seed").groupby("f").mean()


def _bound_and_error(table: pd.DataFrame) -> Figure:
    figure, ((axes,),) = subplots(1, 1, (8.4, 3.6))
    for attack, runs in table.groupby("attack", sort=False):
        plot_over_seeds(axes, runs, "f", "error", marker=".", label=attack)
    by_f = _errors(table)
    outside = by_f[~by_f["kappa_small_enough"]]
    axes.plot(by_f["formula"], "ko-", ms=5, label="Corollary 1's formula")
    axes.plot(outside["formula"], "o", ms=5, color="w", mec="k", label="κ too large: no guarantee")
    axes.axhline(table["first_error"].mean(), color=GREY, ls=":", label="the untrained model")
    step = f"The learning rate is {table['lr_times_L'].mean():.2g}/L; the corollary assumes 1/L"
    log_scale(axes.yaxis)
    axes.set(ylabel="excess loss", title=step)
    _label_f_axis(axes)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _errors(table: pd.DataFrame) -> pd.DataFrame:
    return table.groupby("f").agg(
        worst_error=("error", "max"),
        kappa=("kappa", "mean"),
        formula=("formula", "mean"),
        kappa_small_enough=("kappa_small_enough", "all"),
    )


def _hard_instance(table: pd.DataFrame) -> Figure:
    figure, ((left, right),) = subplots(1, 2)
    under = table["floor"].notna()
    for axes, part, x in ((left, table[under], "B2"), (right, table[~under], "stretch")):
        _plot_aggregators(axes, part, x, "error")
        log_scale(axes.yaxis)
        axes.set_ylabel("excess loss in the worse scenario")
    plot_over_seeds(
        left, table[under], "B2", "floor", color="k", ls="--", label="Theorem 1's floor"
    )
    left.set(xlabel="B²", title="Below the breakdown point")
    log_scale(right.xaxis)
    right.set(xlabel="stretch", title="At or past the breakdown point, with G and B fixed")
    left.legend()
    return figure


def _least_errors(table: pd.DataFrame) -> pd.DataFrame:
    return table.groupby(["B2", "stretch"]).agg(
        floor=("floor", "first"), least_error=("error", "min")
    )


RECIPES = {
    "allouah-1": Recipe(tables.trajectories, _trajectories, _last_losses),
    "allouah-2": Recipe(tables.breakdown, _breakdown, _accuracies),
    "allouah-3": Recipe(tables.two_bounds, _two_bounds, _by_f),
    "allouah-4": Recipe(tables.bound_and_error, _bound_and_error, _errors),
    "allouah-theorem-1": Recipe(tables.hard_instance, _hard_instance, _least_errors),
}
