"""The figures of the Linear Scalarization paper: each rule beside its two variants."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fl_robust.spec import parse_spec
from simulations.report.drawing import COLOURS, subplots
from simulations.report.records import Result
from simulations.reproduce.results import Recipe, Row, plot_mean, read_metrics
from simulations.storage.metrics import METRICS

_SCALARIZED = {"cmls": "median", "mkls": "multi_krum", "als": "aksel"}
_COLOURS = {"plain": COLOURS[0], "bucketing": COLOURS[1], "LS": COLOURS[2]}
_OTHERS = "not in the paper"


def _place(aggregator: str) -> tuple[str, str]:
    """Return a defence's row of the figure, and its name there.

    >>> _place("bucketing(strict=false)+aksel"), _place("mkls"), _place("nnm+median")
    (('aksel', 'bucketing'), ('multi_krum', 'LS'), ('not in the paper', 'nnm+median'))
    """
    *before, rule = (call.name for call in parse_spec(aggregator))
    if rule in _SCALARIZED and not before:
        return _SCALARIZED[rule], "LS"
    if rule in _SCALARIZED.values() and before in ([], ["bucketing"]):
        return rule, "bucketing" if before else "plain"
    return _OTHERS, aggregator


def _curves(runs: list[Result]) -> Iterator[Row]:
    """Return each run's accuracy. A diverged run keeps its last one, so that means include it."""
    for run in runs:
        experiment = run.experiment
        rounds = [*range(0, experiment.rounds, experiment.eval_every), experiment.rounds]
        scores = read_metrics(run).drop_duplicates("round", keep="last").set_index("round")
        curve = scores[["test_accuracy"]].reindex(rounds, method="ffill").reset_index()
        keys = {key: getattr(experiment, key) for key in ("seed", "attack", "aggregator")}
        yield from curve.assign(**keys, status=run.status).to_dict("records")


def _draw(table: pd.DataFrame) -> Figure:
    places = {aggregator: _place(aggregator) for aggregator in table["aggregator"].unique()}
    rules = list(dict.fromkeys(rule for rule, _ in places.values()))
    attacks = list(table["attack"].unique())
    figure, grid = subplots(len(rules), len(attacks), (max(2.4, 6.5 / len(attacks)), 1.7))
    for (attack, aggregator), runs in table.groupby(["attack", "aggregator"], sort=False):
        rule, name = places[aggregator]
        axes = grid[rules.index(rule), attacks.index(attack)]
        colour = _COLOURS.get(name, COLOURS[3 + [*places].index(aggregator) % 6])
        plot_mean(axes, runs, "round", "test_accuracy", label=name, color=colour)
    for (row, column), axes in np.ndenumerate(grid):
        axes.set(ylim=(0, 1), xlabel="round", ylabel=rules[row], title=attacks[column] * (row == 0))
        axes.label_outer()
        if column == 0:
            axes.legend(fontsize="small")
    figure.supylabel(METRICS["test_accuracy"].label, fontsize="medium")
    return figure


def _last_accuracies(table: pd.DataFrame) -> pd.DataFrame:
    last = table[table["round"] == table["round"].max()]
    percent = 100 * last.pivot_table("test_accuracy", "aggregator", "attack", sort=False)
    return percent.assign(worst=percent.min(axis=1)).rename_axis(index=None, columns="accuracy, %")


RECIPE = Recipe(_curves, _draw, _last_accuracies)
