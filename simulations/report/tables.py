"""A study's tables, built once and then written as HTML, as a figure, as CSV and as LaTeX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fl_robust.metrics import Metric
from simulations.report.measures import Measure, mean
from simulations.report.ranking import Entry, Setting, Study, Trial
from simulations.report.wording import attack_name, capitalised
from simulations.storage.metrics import METRICS, STATISTICS

WORST_CLASS = Measure(**vars(METRICS["worst_class_accuracy"]))
MINORITY_LOSS = Metric("minority_weight_lost", "minority's weight lost", share=True)
SIDE_EFFECTS = (
    WORST_CLASS,
    STATISTICS["byzantine_weight"],
    MINORITY_LOSS,
    STATISTICS["refused_replies"],
    STATISTICS["seconds_per_round"],
)
"""What the page and `settings.csv` give for each defence under its worst attack."""


@dataclass(frozen=True)
class Box:
    """One cell of a heat map. Without a `value` it has no colour."""

    text: str = ""
    value: float | None = None
    note: str = ""
    marked: bool = False


@dataclass(frozen=True)
class Row:
    rank: int | None
    label: str
    boxes: list[Box]


@dataclass(frozen=True)
class HeatMap:
    """A row for each defence, with its overall result in the first column."""

    title: str
    columns: list[str]
    rows: list[Row]
    measure: Measure

    def goodness(self) -> Callable[[float], float]:
        """Return the colour scale, on which 1 is the best value in the table.

        A share is at 0 if it is half as good as the best. Errors span many orders of magnitude,
        so they are coloured by their order.
        """
        measure, bad = self.measure, self.measure.badness
        values = {box.value for row in self.rows for box in row.boxes if box.value is not None}
        if measure.share:
            best = max((abs(value - measure.worst_possible) for value in values), default=0) or 1
            return lambda value: max(0.0, 2 * abs(value - measure.worst_possible) / best - 1)
        order = sorted(values, key=bad)
        return lambda value: (
            1 - order.index(value) / max(1, len(order) - 1) if math.isfinite(value) else 0
        )


def by_attack(setting: Setting, measure: Measure, entries: list[Entry]) -> HeatMap:
    """Return each entry's worst case, and its score against each attack."""
    rows = []
    for entry in entries:
        boxes = [_attack_box(entry, attack, setting, measure) for attack in setting.attacks]
        rows.append(Row(entry.rank, entry.label, [_worst_box(entry, measure), *boxes]))
    title = capitalised(measure.label) + f": {setting.label}" * bool(setting.label)
    return HeatMap(title, ["worst case", *map(attack_name, setting.attacks)], rows, measure)


def overview(study: Study) -> HeatMap:
    """Return the ranking: by attack if there is one setting, and else by setting."""
    measure, settings = study.measure, study.compared
    if len(settings) == 1:
        return by_attack(settings[0], measure, settings[0].entries + settings[0].baselines)
    rows = []
    for standing in study.standings:
        boxes = [Box(measure.text(standing.score), standing.score, standing.incomplete)]
        for entry in standing.entries:
            boxes.append(_worst_box(entry, measure, named=True) if entry else Box(note="not run"))
        rows.append(Row(standing.rank, standing.aggregator, boxes))
    columns = ["average", *(setting.label for setting in settings)]
    return HeatMap(f"Worst-case {measure.label} over the attacks", columns, rows, measure)


def _worst_box(entry: Entry, measure: Measure, named: bool = False) -> Box:
    if entry.worst is None:
        return Box(note=entry.incomplete or "baseline")
    note = attack_name(entry.worst.attack) if named else _deviation_note(entry.worst, measure)
    return Box(measure.text(entry.score), entry.score, note)


def _attack_box(entry: Entry, attack: str, setting: Setting, measure: Measure) -> Box:
    trial = entry.trials.get(attack)
    if trial is None:
        return Box(note="not run" if entry.incomplete and attack in setting.counted else "")
    if trial.incomplete:
        return Box(measure.text(trial.score), note="some " * bool(trial.ended) + trial.incomplete)
    note = _deviation_note(trial, measure)
    return Box(measure.text(trial.score), trial.score, note, marked=trial is entry.worst_so_far)


def _deviation_note(trial: Trial, measure: Measure) -> str:
    if trial.diverged:
        return f"{trial.diverged} of {len(trial.results)}" + " diverged" * measure.share
    if trial.deviation is None:
        return ""
    return f"± {100 * trial.deviation:.1f}" if measure.share else f"± {trial.deviation:.2g}"


def side_effects(entry: Entry) -> dict[str, Any]:
    """Return the `SIDE_EFFECTS`, as means over the seeds, and whether a guarantee held in all."""
    runs = entry.worst.ended if entry.worst else []
    values = {m.name: [run.outcome.get(m.name) for run in runs] for m in SIDE_EFFECTS}
    values[MINORITY_LOSS.name] = [run.record.minority_loss for run in runs]
    values[WORST_CLASS.name] = [
        WORST_CLASS.of(run.outcome) for run in runs if WORST_CLASS.recorded_in(run.outcome)
    ]
    known = {name: [v for v in seeds if v is not None] for name, seeds in values.items()}
    means = {name: mean(seeds) if seeds else None for name, seeds in known.items()}
    return means | {"guaranteed": all(r.outcome.get("guaranteed") for r in runs) if runs else None}


def ranking_rows(study: Study) -> list[dict[str, Any]]:
    """Return the rows of `ranking.csv`: one for each defence, the best first."""
    if len(study.compared) == 1:
        return settings_rows(study.compared, study.measure)
    labels = [setting.label for setting in study.compared]
    return [
        {"rank": s.rank, "aggregator": s.aggregator, "score": study.measure.name}
        | {"worst_case": s.score, "incomplete": s.incomplete}
        | {label: entry and entry.score for label, entry in zip(labels, s.entries, strict=True)}
        for s in study.standings
    ]


def settings_rows(settings: list[Setting], measure: Measure) -> list[dict[str, Any]]:
    """Return the rows of `settings.csv`: one for each defence in each setting."""
    return [
        {
            **setting.values,
            "rank": entry.rank,
            "aggregator": entry.aggregator,
            "tuning": entry.tuning,
            "score": measure.name,
            "worst_case": entry.score,
            "std": entry.worst and entry.worst.deviation,
            "worst_attack": entry.worst and entry.worst.attack,
            "no_attack": entry.score_without_attack,
            "seeds": len(setting.seeds),
            "diverged": sum(trial.diverged for trial in entry.trials.values()),
            "incomplete": entry.incomplete,
            **side_effects(entry),
        }
        for setting in settings
        for entry in setting.entries
    ]


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`-"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def latex_text(text: str) -> str:
    r"""Return LaTeX that prints `text`.

    >>> print(latex_text(r"a_b 5% \input{x}"))
    a\_b 5\% \textbackslash{}input\{x\}
    """
    return " ".join(text.split()).translate(_LATEX)


def latex_table(table: HeatMap) -> str:
    """Return a `tabular` for the booktabs package, with the best result in bold."""

    def cell(box: Box) -> str:
        plain = box.value is not None and not box.note.startswith("±") and " of " not in box.note
        words = [box.text] if plain else [box.text, box.note]
        return latex_text(" ".join(words))

    lines = [
        f"% {latex_text(table.title)}. Needs the booktabs package.",
        rf"\begin{{tabular}}{{rl{'r' * len(table.columns)}}}",
        r"\toprule",
        " & ".join(map(latex_text, ["Rank", "Defence", *table.columns])) + r" \\",
        r"\midrule",
    ]
    for row in table.rows:
        cells = [str(row.rank or "--"), latex_text(row.label), *map(cell, row.boxes)]
        if row.rank == 1:
            cells[2] = rf"\textbf{{{cells[2]}}}"
        lines.append(" & ".join(cells) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
