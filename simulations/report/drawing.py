"""What all figures share: their style, their layout in inches, and their files."""

import base64
import contextlib
import io
import logging
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from simulations.storage.files import replacing

INK, GREY, BLUE, RED, AMBER = "#1c2430", "#667085", "#1f6fb2", "#c8372d", "#b7791f"
COLOURS = (BLUE, "#e07b20", "#2e9467", RED, "#8460b5", "#8c5a4a", "#d667b0", "#19a5b8", "#a3a322")
GOODNESS = LinearSegmentedColormap.from_list("goodness", ["#e8836f", "#faf3e3", "#6fb1dd"])
"""From bad to good, light enough for dark text, and told apart without red-green vision."""

CHARACTER = 0.08
"""About how many inches a character takes."""

_DPI = 120
_STYLE = {
    "text.parse_math": False,  # a $ in a user's name is a $
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # a fixed place spares measuring the axes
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
    """Draw in our style, whatever the user's matplotlibrc says."""
    defaults = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"}
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def axes_at(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Add axes by inches from the top left. Matplotlib's own layouts draw everything twice."""
    across, down = figure.get_size_inches()
    box = (left / across, 1 - (top + height) / down, width / across, height / down)
    return figure.add_axes(box)


def write_at(figure: Figure, left: float, top: float, text: str, **options: object) -> None:
    across, down = figure.get_size_inches()
    figure.text(left / across, 1 - top / down, text, va="top", **options)  # type: ignore[arg-type]


def clipped(text: str, characters: int) -> str:
    """Shorten from the middle, since specs and paths tend to differ at their ends."""
    text = " ".join(text.split())
    half = (characters - 1) // 2
    return text if len(text) <= characters else f"{text[:half]}…{text[-half:]}"


def widest(texts: Iterable[str]) -> float:
    """Return how many inches the widest of these takes."""
    font, measure = FontProperties(), text_to_path.get_text_width_height_descent
    return max((measure(text, font, False)[0] / 72 for text in texts), default=0)


def finite(values: np.ndarray) -> np.ndarray:
    """Blank what cannot be drawn. Matplotlib's scales overflow well before floats do."""
    return np.where(np.abs(values) < 1e100, values, np.nan)


def dress(axes: Axes, title: str, values: np.ndarray, *, share: bool) -> None:
    """Title a plot over rounds, and scale it for `values`."""
    axes.set_title(title)
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.margins(x=0.01)
    known = values[np.isfinite(values)]
    if share:
        axes.set_ylim(-0.02, 1.02)
        axes.set_yticks([0, 0.25, 0.5, 0.75, 1], ["0", "25%", "50%", "75%", "100%"])
        return
    if len(known) and known.min() > 0 and known.max() > 30 * known.min():
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))


def embed(figure: Figure, *files: Path) -> str:
    """Return the figure as a data URL, and write it to these `.png` and `.pdf` files."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=_DPI, pil_kwargs={"compress_level": 4})
    for path in files:
        with replacing(path) as temporary:
            if path.suffix == ".png":
                temporary.write_bytes(picture.getvalue())
            else:
                figure.savefig(temporary, metadata={"CreationDate": None})
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()


def both(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / f"{name}.png", folder / f"{name}.pdf"
