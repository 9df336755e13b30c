"""A study's tables, built once and then written as HTML, as a figure, as CSV and as LaTeX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from simulations.report.measures import MEASURES, Measure, mean
from simulations.report.ranking import NO_ATTACK, Entry, Result, Setting, Study, Trial
from simulations.report.records import Record
from simulations.storage.files import csv_text

Records = Callable[[Result], Record]


@dataclass(frozen=True)
class Box:
    """One cell of a heat map. Without a `value` it has no colour."""

    text: str = ""
    value: float | None = None
    note: str = ""
    marked: bool = False


@dataclass(frozen=True)
class Line:
    rank: int | None
    label: str
    boxes: list[Box]


@dataclass(frozen=True)
class HeatMap:
    """Defences down the side, and their result in the first column."""

    title: str
    columns: list[str]
    lines: list[Line]
    measure: Measure

    def goodness(self) -> Callable[[float], float]:
        """Return a scale on which the best is 1, and half its accuracy 0.

        Errors span many decades, so theirs goes by their order.
        """
        if self.measure.share:
            values = [b.value for line in self.lines for b in line.boxes if b.value is not None]
            best = max(values, default=0) or 1
            return lambda value: max(0.0, 2 * value / best - 1)
        bad = self.measure.badness
        order = sorted({bad(b.value) for n in self.lines for b in n.boxes if b.value is not None})
        return lambda value: (
            1 - order.index(bad(value)) / max(1, len(order) - 1) if math.isfinite(value) else 0
        )


def attack_name(attack: str) -> str:
    return "no attack" if attack == NO_ATTACK else attack


def by_attack(setting: Setting, measure: Measure, entries: list[Entry]) -> HeatMap:
    """Return each entry's worst case, and its score against each attack."""
    lines = []
    for entry in entries:
        boxes = [_worst_box(entry, measure)]
        for attack in setting.attacks:
            trial = entry.trials.get(attack)
            if trial is None:
                boxes.append(Box(note="not run" * bool(entry.gap and attack in setting.counted)))
            else:
                boxes.append(_trial_box(trial, measure, trial is entry.worst))
        lines.append(Line(entry.rank, entry.label, boxes))
    title = measure.label.capitalize() + f": {setting.label}" * bool(setting.label)
    return HeatMap(title, ["worst case", *map(attack_name, setting.attacks)], lines, measure)


def overview(study: Study) -> HeatMap:
    """Return the ranking: by attack if there is one setting, and else by setting."""
    measure, settings = study.measure, study.compared
    if len(settings) == 1:
        return by_attack(settings[0], measure, settings[0].entries + settings[0].baselines)
    lines = []
    for standing in study.standings:
        boxes = [Box(measure.text(standing.score), standing.score, standing.gap)]
        for entry in standing.entries:
            boxes.append(_worst_box(entry, measure, named=True) if entry else Box(note="not run"))
        lines.append(Line(standing.rank, standing.aggregator, boxes))
    columns = ["average", *(setting.label for setting in settings)]
    return HeatMap(f"Worst-case {measure.label} over the attacks", columns, lines, measure)


def _worst_box(entry: Entry, measure: Measure, named: bool = False) -> Box:
    if entry.gap or entry.worst is None:
        return Box(note=entry.gap or "baseline")
    note = attack_name(entry.worst.attack) if named else _spread(entry.worst, measure)
    return Box(measure.text(entry.score), entry.score, note)


def _trial_box(trial: Trial, measure: Measure, worst: bool) -> Box:
    if trial.score is None:
        return Box(note=trial.gap)
    if not trial.complete:
        return Box(measure.text(trial.score), None, f"some {trial.gap}")
    return Box(measure.text(trial.score), trial.score, _spread(trial, measure), worst)


def _spread(trial: Trial, measure: Measure) -> str:
    if trial.diverged:
        return f"{trial.diverged} of {len(trial.results)}" + " diverged" * measure.share
    return "" if trial.spread is None else f"± {measure.gap(trial.spread)}"


def side_effects(entry: Entry, records: Records) -> dict[str, Any]:
    """Return what else a defence did under its worst attack, as means over the seeds."""
    runs = entry.worst.ended if entry.worst and not entry.gap else []

    def average(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return mean(known) if known else None

    classified = [r for r in runs if r.outcome.get("worst_class_accuracy") is not None]
    worst_class = MEASURES["worst_class_accuracy"]
    return {
        "worst_class_accuracy": average([worst_class.of(r.outcome) for r in classified]),
        "byzantine_weight": average([r.outcome.get("byzantine_weight") for r in runs]),
        "minority_weight_lost": average([records(r).minority_loss for r in runs]),
        "refused_replies": average([r.outcome.get("refused_replies") for r in runs]),
        "seconds_per_round": average([r.outcome.get("seconds_per_round") for r in runs]),
        "guaranteed": all(r.outcome.get("guaranteed") for r in runs) if runs else None,
    }


def ranking_csv(study: Study, records: Records) -> str:
    """Return a row for each defence, the best first."""
    if len(study.compared) == 1:
        return settings_csv(study.compared, study.measure, records)
    rows: list[list[Any]] = [["rank", "aggregator", "score", "worst_case", "incomplete"]]
    rows[0] += [setting.label for setting in study.compared]
    for s in study.standings:
        scores = [entry.score if entry else None for entry in s.entries]
        rows.append([s.rank, s.aggregator, study.measure.key, s.score, s.gap, *scores])
    return csv_text(rows)


def settings_csv(settings: list[Setting], measure: Measure, records: Records) -> str:
    """Return a row for each defence in each setting."""
    rows = []
    for setting in settings:
        for entry in setting.entries:
            worst = None if entry.gap else entry.worst
            clean = entry.trials.get(NO_ATTACK)
            rows.append(
                setting.values
                | {
                    "rank": entry.rank,
                    "aggregator": entry.aggregator,
                    "tuning": entry.tuning,
                    "score": measure.key,
                    "worst_case": entry.score,
                    "std": worst and worst.spread,
                    "worst_attack": worst and worst.attack,
                    "no_attack": clean.score if clean and clean.complete else None,
                    "seeds": len(setting.seeds),
                    "diverged": sum(trial.diverged for trial in entry.trials.values()),
                    "incomplete": entry.gap,
                }
                | side_effects(entry, records)
            )
    return csv_text([rows[0], *(row.values() for row in rows)])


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

    rows = [" & ".join(map(latex_text, ["Rank", "Defence", *table.columns])) + r" \\", r"\midrule"]
    for line in table.lines:
        cells = [str(line.rank or "--"), latex_text(line.label), *map(cell, line.boxes)]
        if line.rank == 1:
            cells[2] = rf"\textbf{{{cells[2]}}}"
        rows.append(" & ".join(cells) + r" \\")
    head = [
        f"% {latex_text(table.title)}. Needs the booktabs package.",
        rf"\begin{{tabular}}{{rl{'r' * len(table.columns)}}}",
        r"\toprule",
    ]
    return "\n".join([*head, *rows, r"\bottomrule", r"\end{tabular}", ""])
