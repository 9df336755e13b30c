"""What a preset's figure is made from, and what it leaves in the folder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.storage.files import csv_text, replacing, write_text
from simulations.storage.run_folder import METRICS
from simulations.storage.sweep_folder import ENDED
from simulations.sweep import SweepFolder


@dataclass(frozen=True)
class Result:
    """One run that has ended."""

    experiment: Experiment
    path: Path
    summary: dict[str, Any]

    def metrics(self) -> pd.DataFrame:
        return pd.read_csv(self.path / METRICS)


@dataclass(frozen=True)
class Recipe:
    """From runs to a table, and from that table alone to the picture and to its gist."""

    tabulate: Callable[[list[Result]], pd.DataFrame]
    draw: Callable[[pd.DataFrame], Figure]
    gist: Callable[[pd.DataFrame], pd.DataFrame]


def ended(out: Path) -> Iterator[Result]:
    folder = SweepFolder(out)
    sweep = folder.sweep()
    for cell, outcome in zip(sweep.cells, folder.outcomes(sweep).values(), strict=True):
        if outcome["status"] in ENDED:
            yield Result(cell.experiment, folder.run(cell.name).path, outcome)


def publish(name: str, recipe: Recipe, out: Path) -> str:
    """Write `name.csv` and `name.png` from the sweep in `out`, and return the main numbers."""
    results = list(ended(out))
    if not results:
        raise InputError(f"No run in {out} has ended, so there is nothing to draw.")
    table = recipe.tabulate(results)
    write_table(out / f"{name}.csv", table)
    figure = recipe.draw(table)
    figure.suptitle(f"{name}: {_scale(results)}", fontsize="medium", parse_math=False)
    with replacing(out / f"{name}.png") as temporary:
        figure.savefig(temporary)
    return recipe.gist(table).to_string(float_format="{:.3g}".format, na_rep="")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV file, with an empty cell for each missing value."""
    cells = table.astype(object).where(table.notna(), None).itertuples(index=False)
    write_text(path, csv_text([table.columns, *cells]))


def _scale(results: list[Result]) -> str:
    first, seeds = results[0].experiment, sorted({run.experiment.seed for run in results})
    listed = f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
    batch = f"batches of {first.batch_size}" if first.batch_size else "full gradients"
    return f"{first.rounds:,} rounds at lr = {first.lr:g}, {batch}, {listed}"
