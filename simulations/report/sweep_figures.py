"""A sweep's figures: heat maps, curves with bands over the seeds, and the clients' weights."""

import math
import textwrap
from functools import reduce
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from simulations.report import drawing, run_figures
from simulations.report.drawing import COLOURS, GREY, INK, PALE, WIDTH, axes_at, write_at
from simulations.report.measures import Measure
from simulations.report.ranking import Entry, Setting, Trial
from simulations.report.tables import HeatMap
from simulations.report.wording import attack_name, shortened

_DASHES = ("-", "--", ":", "-.")


def heat_map(table: HeatMap) -> Figure:
    """Draw the table as the page shows it."""
    labels = [shortened(row.label, 60) for row in table.rows]
    heads = [textwrap.wrap(shortened(column, 90), 17) for column in table.columns]
    left, top = 0.6 + drawing.widest(labels), 0.55 + 0.15 * max(map(len, heads))
    across, down = 1.2 * len(heads), 0.42 * len(labels)
    title = shortened(table.title, 150)
    figure = Figure(
        figsize=(max(left + across + 0.15, 0.3 + 1.3 * drawing.widest([title])), top + down + 0.15)
    )
    write_at(figure, 0.15, 0.12, title, fontsize=10, fontweight="bold")
    axes = axes_at(figure, left, top, across, down)
    axes.set(xlim=(0, len(heads)), ylim=(len(labels), 0))
    axes.set_axis_off()
    for x, head in enumerate(heads):
        axes.text(x + 0.5, -0.12, "\n".join(head), ha="center", va="bottom", color=GREY, size=8.5)
    goodness = table.goodness()
    for y, (row, label) in enumerate(zip(table.rows, labels, strict=True)):
        axes.text((0.15 - left) / 1.2, y + 0.5, str(row.rank or ""), va="center", color=GREY)
        axes.text((0.42 - left) / 1.2, y + 0.5, label, va="center")
        for x, box in enumerate(row.boxes):
            colour = PALE if box.value is None else drawing.BAD_TO_GOOD(goodness(box.value))
            size = (0.9 if x == 0 else 0.97, 0.92)
            edge = INK if box.marked else "none"
            axes.add_artist(Rectangle((x + 0.015, y + 0.04), *size, fc=colour, ec=edge, lw=0.9))
            middle, shift = x + size[0] / 2, 0.17 * bool(box.text and box.note)
            weight = "bold" if x == 0 else "normal"
            axes.text(middle, y + 0.52 - shift, box.text, ha="center", va="center", weight=weight)
            note = shortened(box.note, 20)
            axes.text(middle, y + 0.54 + shift, note, ha="center", va="center", size=7, alpha=0.75)
    return figure


def curves(setting: Setting, measure: Measure, order: list[str]) -> Figure | None:
    """Draw a panel for each attack. An aggregator's place in `order` decides its colour."""
    bands = {
        (attack, entry): band
        for entry in setting.entries + setting.baselines
        for attack, trial in entry.trials.items()
        if (band := _band(trial, measure)) is not None
    }
    if not bands:
        return None
    attacks = [attack for attack in setting.attacks if any(key[0] == attack for key in bands)]
    styles: dict[Entry, dict[str, Any]] = {}
    for _, entry in bands:
        dash, index = divmod(order.index(entry.aggregator), len(COLOURS))
        colour = COLOURS[index]
        if entry in setting.baselines:
            dash, colour = 1 + setting.baselines.index(entry), INK
        styles[entry] = {"color": colour, "linestyle": _DASHES[dash % len(_DASHES)]}
    labels = [shortened(entry.label, 60) for entry in styles]
    per_line = max(1, int(WIDTH / (0.7 + drawing.widest(labels))))
    top = 0.5 + 0.2 * math.ceil(len(labels) / per_line)
    height = 1.75 if len(attacks) > 2 else 2.35
    figure, panels, columns = drawing.panels(len(attacks), 4, 0.75, top, height, gaps=(0.7, 0.65))
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, labels, loc="upper left", ncols=per_line)
    limits = _limits(list(bands.values()))
    last = max(band[0, -1] for band in bands.values())
    for panel, (axes, attack) in enumerate(zip(panels, attacks, strict=True)):
        for entry in reversed(styles):
            if (attack, entry) in bands:
                drawing.band(axes, *bands[attack, entry], **styles[entry])
        drawing.set_title(axes, attack_name(attack))
        drawing.scale_over_rounds(axes, limits, share=measure.share)
        axes.set_xlim(0, max(1, last))
        if not measure.share and limits[0] < limits[1]:
            axes.set_ylim(*limits)
        axes.set_ylabel(shortened(measure.label, 32) * (panel % columns == 0))
        axes.set_xlabel("round" * (panel + columns >= len(attacks)))
    return figure


def _limits(bands: list[np.ndarray]) -> np.ndarray:
    """Return the y limits. Curves that blow up are ignored, so as not to flatten the others."""
    stable = [band for band in bands if np.all(band[1:] <= 10 * abs(band[3, 0]))]
    values = np.concatenate([band[1:].ravel() for band in stable or bands])
    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if len(known) else (0.0, 1.0)
    return np.array([low - 0.05 * abs(low), high + 0.05 * abs(high)])


def _band(trial: Trial, measure: Measure) -> np.ndarray | None:
    """Return rounds, lows, means and highs. They stop where the shortest run does."""
    tables = [run.record.metrics for run in trial.ended if measure.name in run.record.metrics]
    if not tables:
        return None
    rounds = reduce(np.intersect1d, (table["round"] for table in tables))
    values = drawing.finite(
        np.array([t[measure.name][np.searchsorted(t["round"], rounds)] for t in tables])
    )
    return np.stack([rounds, values.min(0), values.mean(0), values.max(0)]) if len(rounds) else None


def weights(setting: Setting) -> Figure | None:
    """Draw the clients' labels, and their weights in each defence under its worst attack."""
    shown = []
    for entry in setting.entries:
        trials = filter(None, (entry.worst_so_far, *entry.trials.values()))
        runs = [run for t in trials for run in t.ended if run.experiment.seed == setting.seeds[0]]
        # Prefer a run with attackers. Without them, the data is split among more clients.
        run = next((run for run in runs if run.record.byzantine.any()), runs[0] if runs else None)
        if run and run.record.mean_weights is not None:
            shown.append(run)
    if not shown:
        return None
    first = shown[0].record
    shown = [run for run in shown if run.record.clients == first.clients]
    has_labels = bool(first.labels[1].any())
    count = len(shown) + has_labels
    left, height = run_figures.client_layout(first)
    figure, panels, columns = drawing.panels(count, 5, left, 0.45, height, gaps=(0.25, 1.1))
    if has_labels:
        run_figures.draw_labels(panels[0], first)
    for axes, run in zip(panels[has_labels:], shown, strict=True):
        title = run.experiment.aggregator, attack_name(run.attack)
        run_figures.draw_weights(axes, run.record, *title)
    for axes in panels[::columns]:
        run_figures.name_clients(axes, first)
    run_figures.write_legend(figure, first)
    return figure
