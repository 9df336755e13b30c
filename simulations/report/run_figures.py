"""One run's figures: its curves, and its clients' labels and weights."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fl_robust.metrics import Metric
from simulations.report import drawing
from simulations.report.drawing import AMBER, BLUE, GREY, RED, WIDTH, axes_at, write_at
from simulations.report.records import Record
from simulations.report.wording import capitalised, shortened
from simulations.storage.metrics import GROUPS, STATISTICS

_MOST_NAMES = 40


def curves(record: Record, metrics: Mapping[str, Metric]) -> Figure:
    """Draw each of these metrics that the run has over its rounds. A group shares a panel."""
    available = {n: m for n, m in {**metrics, **STATISTICS}.items() if n in record.metrics}
    group_of = {name: (title, names) for title, names in GROUPS.items() for name in names}
    plots = dict.fromkeys(
        group_of.get(name, (metric.label, (name,)))
        for name, metric in available.items()
        if name in metrics or name in group_of
    )
    if not plots:
        figure = Figure(figsize=(WIDTH, 2.9))
        write_at(figure, 0.3, 0.3, "This run has no scores.", color=GREY)
        return figure
    figure, panels, _ = drawing.panels(len(plots), 3, 0.65, 0.3, 2.1, gaps=(0.85, 0.8))
    for axes, (title, names) in zip(panels, plots, strict=True):
        members = [available[name] for name in names if name in available]
        series = drawing.finite(np.array([record.metrics[metric.name] for metric in members]))
        for metric, values in zip(members, series, strict=True):
            dots = "." if len(values) < 4 else ""
            axes.plot(record.metrics["round"], values, label=metric.label, marker=dots)
        drawing.set_title(axes, capitalised(title))
        drawing.scale_over_rounds(axes, series, share=members[0].share)
        axes.set_xlabel("round")
        if len(names) > 1:
            axes.legend(loc="best", handlelength=1.2)
    return figure


def clients(record: Record) -> Figure | None:
    """Draw a row for each client: its labels, and its weight over the rounds and on average."""
    has_labels, means = bool(record.labels[1].any()), record.mean_weights
    if not has_labels and means is None:
        return None
    left, height = client_layout(record)
    figure = Figure(figsize=(WIDTH, height + 1.25))
    room = WIDTH - left
    if has_labels:
        draw_labels(axes_at(figure, left, 0.3, 0.3 * room, height), record)
        left, room = left + 0.3 * room + 0.25, 0.7 * room - 0.25
    if means is not None:
        title = "Weight: darker is more, up to twice an equal share"
        draw_weights(axes_at(figure, left, 0.3, room - 2.1, height), record, title)
        bars = axes_at(figure, WIDTH - 1.85, 0.3, 1.6, height)
        thickness = 0.7 * 72 * height / len(means)
        colours = _colours(record, BLUE) if len(record.clients) == len(means) else BLUE
        bars.hlines(np.arange(len(means)), 0, means, colors=colours, linewidth=thickness)
        bars.axvline(1 / len(means), color=GREY, linestyle=":", linewidth=1)
        bars.set(ylim=(len(means) - 0.5, -0.5), yticks=[], xlim=(0, None), title="Mean weight")
        bars.set_xticks([0, 1 / len(means)], ["0", f"1/{len(means)}"])
    name_clients(figure.axes[0], record)
    write_legend(figure, record)
    return figure


def client_layout(record: Record) -> tuple[float, float]:
    """Return the width of the clients' names, and the height of a panel with a row for each."""
    width = 0.35 + 0.9 * drawing.widest([shortened(max(record.names, key=len, default=""), 24)])
    return width, max(1.0, 0.145 * min(len(record.clients), _MOST_NAMES))


def write_legend(figure: Figure, record: Record) -> None:
    """Explain the colours of the clients' names, at the foot of the figure."""
    top = figure.get_figheight() - 0.25
    if record.byzantine.any():
        write_at(figure, 0.2, top, "■ Byzantine", color=RED)
    if record.minority.any():
        text = "■ honest minority: the quarter whose labels are least like the rest"
        write_at(figure, 0.2 + 1.1 * record.byzantine.any(), top, text, color=AMBER)


def name_clients(axes: Axes, record: Record) -> None:
    names, colours = record.names, _colours(record, GREY)
    rows = range(0, len(names), math.ceil(len(names) / _MOST_NAMES))
    place: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
    for row in rows:  # plain text is three times as fast as a tick
        axes.text(-0.02, row, shortened(names[row], 24), color=colours[row], fontsize=8, **place)


def draw_labels(axes: Axes, record: Record) -> None:
    names, shares = record.labels
    axes.imshow(shares, cmap="Greys", vmin=0, aspect="auto", interpolation="nearest")
    columns = range(0, len(names), math.ceil(len(names) / 12))
    texts = [shortened(names[column], 11) for column in columns]
    slanted: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(columns, texts, fontsize=8, **slanted if max(map(len, texts)) > 2 else {})
    axes.set(yticks=[], title="Share of each label")
    _mark_byzantine(axes, record)


def draw_weights(axes: Axes, record: Record, *title: str) -> None:
    """Draw the weights over the rounds: honest clients in blue, and Byzantine ones in red."""
    rounds, weights = record.weights
    count = weights.shape[1]
    moments = np.linspace(0, rounds[-1], 401)[1:]
    level = np.nan_to_num(weights[np.searchsorted(rounds, moments)].T * count / 2).clip(0, 1)
    picture = colormaps["Blues"](level)
    if len(record.byzantine) == count:
        picture[record.byzantine] = colormaps["Reds"](level[record.byzantine])
    extent = (0, rounds[-1], count - 0.5, -0.5)
    axes.imshow(picture, aspect="auto", interpolation="nearest", extent=extent)
    axes.locator_params(axis="x", nbins=4, integer=True)
    axes.set(yticks=[], xlabel="round")
    drawing.set_title(axes, *title)
    _mark_byzantine(axes, record)


def _mark_byzantine(axes: Axes, record: Record) -> None:
    for edge in np.flatnonzero(np.diff(record.byzantine)):
        axes.axhline(edge + 0.5, color=RED, linewidth=1)


def _colours(record: Record, plain: str) -> list[str]:
    marks = zip(record.byzantine, record.minority, strict=True)
    return [RED if byzantine else AMBER if minority else plain for byzantine, minority in marks]
