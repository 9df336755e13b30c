"""The style, colours, axes and files of every figure: the reports', the papers' and diagnose's."""

import base64
import contextlib
import io
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.rcsetup import cycler
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogFormatter, MaxNLocator, NullLocator

from simulations.report.wording import shortened
from simulations.storage.files import replacing

INK, GREY, PALE, BLUE, RED, AMBER = "#1c2430", "#667085", "#f2f4f7", "#1f6fb2", "#c8372d", "#b7791f"
COLOURS = (BLUE, "#e07b20", "#2e9467", RED, "#8460b5", "#8c5a4a", "#d667b0", "#19a5b8", "#a3a322")
BAD_TO_GOOD = LinearSegmentedColormap.from_list("bad to good", ["#e8836f", "#faf3e3", "#6fb1dd"])
"""Light enough for dark text, and legible with red-green colour blindness."""

WIDTH = 10.0
"""The width of a report's figures. All lengths here are in inches."""

_CHARACTER_WIDTH = 0.08
_DPI = 120
_STYLE = {
    "text.parse_math": False,  # users' names and labels may hold a $
    "font.size": 9,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # a fixed position is faster than a measured one
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#98a2b3",
    "axes.labelcolor": GREY,
    "text.color": INK,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "grid.color": "#e8ebf0",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Draw and save in our style, whatever the user's matplotlibrc says."""
    defaults = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"}
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def subplots(
    rows: int, columns: int, size: tuple[float, float] = (4.6, 3.6)
) -> tuple[Figure, np.ndarray]:
    """Return a figure that matplotlib lays out, and its axes by row and column."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows + 0.3), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.grid()
        axes.yaxis.set_major_formatter("{x:g}")
    return figure, grid


def panels(
    count: int, most_across: int, left: float, top: float, height: float, gaps: tuple[float, float]
) -> tuple[Figure, list[Axes], int]:
    """Return a report's figure, its axes in even rows that are `gaps` apart, and a row's length."""
    rows = math.ceil(count / most_across)
    columns = math.ceil(count / rows)
    across, down = (WIDTH - left + gaps[0] - 0.25) / max(2, columns), height + gaps[1]
    figure = Figure(figsize=(WIDTH, top + rows * down - 0.1))
    corners = ((left + i % columns * across, top + i // columns * down) for i in range(count))
    return figure, [axes_at(figure, x, y, across - gaps[0], height) for x, y in corners], columns


def axes_at(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Add axes, measured from the top left. Matplotlib's own layouts draw everything twice."""
    across, down = figure.get_size_inches()
    box = (left / across, 1 - (top + height) / down, width / across, height / down)
    return figure.add_axes(box)


def write_at(figure: Figure, left: float, top: float, text: str, **options: Any) -> None:
    across, down = figure.get_size_inches()
    figure.text(left / across, 1 - top / down, text, va="top", **options)


def set_title(axes: Axes, *lines: str) -> None:
    """Give a panel a title, with each line shortened to fit above it."""
    characters = int((axes.bbox.width / axes.figure.dpi + 0.3) / _CHARACTER_WIDTH)
    axes.set_title("\n".join(shortened(line, characters) for line in lines))


def widest(texts: Iterable[str]) -> float:
    """Return the width of the widest of these texts."""
    font, measure = FontProperties(), text_to_path.get_text_width_height_descent
    return max((measure(text, font, False)[0] / 72 for text in texts), default=0)


def finite(values: np.ndarray) -> np.ndarray:
    """Replace what cannot be drawn by NaN. Matplotlib's scales overflow well before floats do."""
    return np.where(np.abs(values) < 1e100, values, np.nan)


def band(axes: Axes, x: Any, low: Any, mean: Any, high: Any, **line_style: Any) -> None:
    """Plot a mean over the seeds, and shade their range."""
    (line,) = axes.plot(x, mean, **line_style)
    if (low < high).any():
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.13, lw=0)


def log_scale(axis: Axis, label: str = "") -> None:
    """Make `axes.xaxis` or `axes.yaxis` logarithmic, with ticks that need no mathtext."""
    axis.axes.set(**{f"{'x' if axis is axis.axes.xaxis else 'y'}scale": "log"})
    axis.set(major_formatter="{x:.4g}", minor_formatter=LogFormatter(), label_text=label)


def count_attackers(axes: Axes, label: str = "Byzantine clients, f") -> None:
    """Set up an x axis that counts attackers."""
    axes.set_xlabel(label)
    axes.locator_params(axis="x", integer=True)


def scale_over_rounds(axes: Axes, values: np.ndarray, *, share: bool) -> None:
    """Set up a plot of `values` over the rounds: in percent, logarithmic or linear."""
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.margins(x=0.01)
    known = values[np.isfinite(values)]
    if share:
        axes.set_ylim(-0.02, 1.02)
        axes.set_yticks([0, 0.25, 0.5, 0.75, 1], ["0", "25%", "50%", "75%", "100%"])
    elif len(known) and known.min() > 0 and known.max() > 30 * known.min():
        log_scale(axes.yaxis)
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set(major_locator=MaxNLocator(4), major_formatter="{x:.4g}")


def save(figure: Figure | None, *files: Path) -> str | None:
    """Write a figure, if there is one, to these `.png` and `.pdf` files. Return its data URL."""
    if figure is None:
        return None
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=_DPI, pil_kwargs={"compress_level": 4})
    for path in files:
        with replacing(path) as temporary:
            if path.suffix == ".png":
                temporary.write_bytes(picture.getvalue())
            else:
                figure.savefig(temporary, metadata={"CreationDate": None})
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()


def png_and_pdf(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / f"{name}.png", folder / f"{name}.pdf"
