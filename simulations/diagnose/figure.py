"""A diagnosis as a picture: the probes, the trade-off between G and B, and the floors."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simulations.diagnose.diagnosis import SCORES, Diagnosis, Row
from simulations.report import drawing
from simulations.report.drawing import GREY, RED
from simulations.storage.metrics import METRICS

_SHADE = "0.92"


def draw(diagnosis: Diagnosis, rows: Sequence[Row]) -> Figure:
    score = next((name for name in reversed(SCORES) if rows[0].get(name) is not None), None)
    figure, (axes,) = drawing.subplots(1, 4 if score else 3, (3.6, 3.2))
    _probes(axes[0], diagnosis)
    _trade_off(axes[1], diagnosis)
    _floors(axes[2], diagnosis, rows)
    if score:
        axes[3].plot(*_series(rows, score), "o-", color=RED)
        axes[3].set(title="Measured", ylabel=METRICS[score].label)
    honest = diagnosis.roster.honest
    edge = honest / (1 + diagnosis.limiting_B2)
    for panel in axes[2:]:
        panel.axvspan(edge, honest, color=_SHADE, zorder=0, label="past the breakdown point")
        panel.set_xlim(-0.3, honest - 0.7)
        drawing.count_attackers(panel, f"attackers added to {honest} honest clients")
    for panel in axes[:3]:
        panel.legend(fontsize="small")
    return figure


def _probes(axes: Axes, diagnosis: Diagnosis) -> None:
    probes, split, (G2, B2) = diagnosis.probes, diagnosis.on_path, diagnosis.pair
    # At an exact minimum the gradient is zero, which a log scale cannot show.
    path = slice(split - bool(diagnosis.exact))
    axes.plot(probes.norm2[path], probes.variance[path], "o-", ms=4, label="to the minimum")
    axes.plot(probes.norm2[split:], probes.variance[split:], "x", label="random directions")
    for axis, values in ((axes.xaxis, probes.norm2), (axes.yaxis, probes.variance)):
        if values.any():
            drawing.log_scale(axis)
    low, high = axes.get_xlim()
    norms = np.geomspace(max(low, 1e-300), high, 100)
    axes.plot(norms, G2 + B2 * norms, "k--", lw=1, label="G² + B² × norm²")  # noqa: RUF001
    axes.set(title="Probes", xlabel="squared norm of the mean gradient", ylabel="gradient variance")


def _trade_off(axes: Axes, diagnosis: Diagnosis) -> None:
    G2, B2 = diagnosis.pair
    grid = np.linspace(0, max(2 * B2, 0.1), 200)
    least = np.array([diagnosis.trade_off.least_G2(value) for value in grid])
    axes.plot(grid, np.where(least > 0, least, np.nan), label="least G² for each B²")
    axes.plot(B2, G2, "ko", label=f"G² = {G2:.3g}, B² = {B2:.3g}")
    if diagnosis.exact:
        axes.axvspan(0, diagnosis.exact.B2_min, color=_SHADE, zorder=0, label="no finite G")
    if G2 and least[np.isfinite(least)].max() > 10 * G2:
        drawing.log_scale(axes.yaxis)
    else:
        axes.set_ylim(bottom=0, top=1.1 * axes.get_ylim()[1])
    kind = "exact" if diagnosis.exact else "estimated"
    axes.set(title=f"Trade-off ({kind})", xlabel="B²", ylabel="G²")


def _floors(axes: Axes, diagnosis: Diagnosis, rows: Sequence[Row]) -> None:
    axes.plot(*_series(rows[1:], "floor"), "ko-", ms=4, label="floor for that G and B")
    axes.plot(*_series(rows[1:], "lowest_floor"), ".-", label="lowest floor")
    if "status" in rows[0]:
        axes.plot(*_series(rows[1:], "gradient_norm2"), "o-", color=RED, ms=4, label="measured")
    axes.axhline(diagnosis.probes.norm2[0], color=GREY, ls=":", label="untrained model")
    if diagnosis.probes.norm2[0]:
        drawing.log_scale(axes.yaxis)
    axes.set(title="Worst-case error", ylabel="squared gradient norm")


def _series(rows: Sequence[Row], key: str) -> tuple[list[int], list[float]]:
    known = [row for row in rows if isinstance(row.get(key), float)]
    return [row["f"] for row in known], [row[key] for row in known]
