"""From a preset's finished runs to its table, and its figure or its ranking."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fl_robust.errors import InputError
from simulations.report import drawing, write_sweep_report
from simulations.report.ranking import Setting
from simulations.report.records import Result, read_sweep
from simulations.storage.files import write_table
from simulations.storage.run_folder import METRICS

Row = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """How to make one figure: a table from the runs, and from the table a plot and a summary."""

    tabulate: Callable[[list[Result]], Iterable[Row]]
    draw: Callable[[pd.DataFrame], Figure]
    summarise: Callable[[pd.DataFrame], pd.DataFrame]

    def write(self, name: str, out: Path) -> str:
        """Write `name.csv` and `name.png` from the sweep in `out`, and return the summary."""
        runs = [result for result in read_sweep(out)[1] if result.ended]
        if not runs:
            raise InputError(f"No run in {out} has ended, so there is nothing to draw.")
        table = pd.DataFrame(self.tabulate(runs))
        _write_frame(out / f"{name}.csv", table)
        with drawing.style():
            figure = self.draw(table)
            figure.suptitle(f"{name}: {_training_settings(runs)}")
            drawing.save(figure, out / f"{name}.png")
        return self.summarise(table).to_string(float_format="{:.3g}".format, na_rep="")


def read_metrics(run: Result) -> pd.DataFrame:
    return pd.read_csv(run.record.path / METRICS)


def plot_mean(axes: Axes, table: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """Plot the mean over the seeds of column `y` against column `x`, and shade their range."""
    by_x = table.groupby(x)[y]
    drawing.band(axes, by_x.mean().index, by_x.min(), by_x.mean(), by_x.max(), **style)


def _write_frame(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV file, with an empty cell for each missing value."""
    write_table(path, table.astype(object).where(table.notna(), None).to_dict("records"))


def _training_settings(runs: list[Result]) -> str:
    first, seeds = runs[0].experiment, sorted({run.experiment.seed for run in runs})
    listed = f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
    batch = f"batches of {first.batch_size}" if first.batch_size else "full gradients"
    return f"{first.rounds:,} rounds at lr = {first.lr:g}, {batch}, {listed}"


def write_ranking(name: str, out: Path) -> str:
    """Write a tournament's report and `name.csv` from the sweep in `out`; return the ranking."""
    study = write_sweep_report(out)
    table = pd.DataFrame(  # a figure that lacks any run is NaN
        {
            "defence": s.aggregator,
            "worst case": _average([s.score]),
            "no attack": _average([e.score_without_attack if e else None for e in s.entries]),
            "unranked": s.incomplete or None,
        }
        for s in study.standings
    )
    clean = _average([_clean(setting) for setting in study.compared])
    table.insert(2, "loss", clean - table["worst case"])
    _write_frame(out / f"{name}.csv", table)
    shown = table.set_index("defence").dropna(axis=1, how="all").rename_axis(index=None)
    shown = shown.fillna({"unranked": ""})
    legend = "Averages over the settings, each at its best learning rate."
    if "loss" in shown:
        legend += " Loss: the score of `mean` with no attack, minus the worst case."
    return f"{shown.to_string(float_format='{:.1%}'.format, na_rep='')}\n{legend}"


def _clean(setting: Setting) -> float | None:
    """Return the best score of the plain mean without an attack."""
    entries = (*setting.entries, *setting.others, *setting.baselines)
    scores = (entry.score_without_attack for entry in entries if entry.aggregator == "mean")
    return max((score for score in scores if score is not None), default=None)


def _average(values: list[float | None]) -> float:
    return float(pd.Series(values, dtype=float).mean(skipna=False))
