"""A tournament's ranking, with the accuracy that each defence loses against unattacked training."""

from pathlib import Path

import pandas as pd

from simulations.report import write_sweep_report
from simulations.report.ranking import Setting
from simulations.reproduce.results import write_frame


def write_ranking(name: str, out: Path) -> str:
    """Write the report and `name.csv` from the sweep in `out`, and return the ranking."""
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
    write_frame(out / f"{name}.csv", table)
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
