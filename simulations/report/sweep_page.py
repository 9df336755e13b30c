"""A sweep's page, with its ranking and figures as files."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from simulations.config import PLACEMENT_KEYS
from simulations.report import drawing, sweep_figures, tables
from simulations.report.measures import choose_measure
from simulations.report.page import percent, render
from simulations.report.ranking import Result, Setting, Study, brief, grouped
from simulations.report.records import Record
from simulations.report.verdict import count, verdict
from simulations.storage.files import locked, write_text
from simulations.storage.sweep_file import Sweep
from simulations.storage.sweep_folder import FIGURES, REPORT, SweepFolder

MOST_DRAWN = 24
"""Settings past this many get their tables, but no figures."""

_OUR_FIGURES = re.compile(r"(ranking|(attacks|curves|clients)(-\d+)?)\.(png|pdf)")
_SIDE_EFFECTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "worst_class_accuracy": ("Worst class", percent),
    "byzantine_weight": ("Attackers' weight", percent),
    "minority_weight_lost": ("Minority's weight lost", percent),
    "refused_replies": ("Refused replies", lambda value: f"{value:,.0f}"),
    "seconds_per_round": ("A round, ms", lambda value: f"{value * 1e3:,.1f}"),
    "guaranteed": ("Guarantee", lambda value: "yes" if value else "no"),
}

_PAGE = """{% extends "frame" %}{% block body %}{% import "parts" as parts %}
{% macro heat(table) %}{% set goodness = table.goodness() %}
<div class="wide"><table class="heat" aria-label="{{ table.title }}">
<thead><tr><th></th>{% for name in table.columns %}
<th scope="col" style="width:{{ 100 // loop.length }}%">{{ name }}</th>
{% endfor %}</tr></thead><tbody>{% for line in table.lines %}
<tr><th scope="row"><span class="rank">{{ line.rank or "" }}</span>{{ line.label }}</th>
{% for box in line.boxes %}
<td{% if box.marked %} class="marked"{% endif %}
{% if box.value is not none %} style="background:{{ colour(goodness(box.value)) }}"{% endif %}>
{{- box.text }}{% if box.note %}<small>{{ box.note }}</small>{% endif %}</td>
{% endfor %}</tr>
{% endfor %}</tbody></table></div>
{% endmacro %}
{% macro legend() %}
<p class="quiet">Mean {{ measure.label }} over the seeds, ± their standard deviation.
A frame marks each defence's worst attack.</p>
{% endmacro %}
<p class="quiet">{{ facts }}</p>
<h1>{{ headline }}</h1>
<p>{{ lines | join(" ") }}</p>
{{ heat(overview) }}
{% if by_setting %}
<p class="quiet">In each setting, the mean {{ measure.label }} over the seeds under the defence's
worst attack, which is named below it.
{% if not measure.higher %}Their average is the geometric mean.{% endif %}</p>
{% else %}{{ legend() }}{% endif %}
{% for section in sections %}
<h2>{{ section.label or "In detail" }}</h2>
{% if section.table %}{{ heat(section.table) }}{{ legend() }}{% endif %}
{% if section.others.lines %}
<details><summary>Other tunings</summary>{{ heat(section.others) }}</details>
{% endif %}
{% if section.curves %}
<h3>Training</h3>
<p class="quiet">A line is the mean over the seeds, and its band their range.
It ends early if one of them diverged.</p>
{{ parts.picture(section.curves, "Each defence's " ~ measure.label ~ " over the rounds") }}
{% endif %}
{% if section.effects %}
<h3>Under each defence's worst attack</h3>
{{ parts.table(section.head, section.effects, "figures") }}
{% endif %}
{% if section.clients %}
<h3>Who was heard</h3>
<p class="quiet">Each client's weight over the rounds, with seed {{ section.seed }}.
Darker is more, up to twice an equal share.</p>
{{ parts.picture(section.clients, "Each client's labels, and its weight in each defence") }}
{% endif %}
{% if loop.index0 >= most_drawn %}
<p class="quiet">Only the first {{ most_drawn }} settings are drawn.</p>
{% endif %}
{% endfor %}
{% if problems %}
<h2>Runs without a result</h2>
{{ parts.table(["Status", "Runs", "Defences", "Reason"], problems) }}
{% endif %}
<h2>The sweep</h2>
{{ parts.table(["Swept key", "Values"], swept) }}
<details><summary>Fixed keys</summary>{{ parts.table(["Key", "Value"], fixed) }}</details>
<p class="quiet">The honest minority is the quarter of the honest clients whose labels are least
like the rest. Its loss is measured against equal shares for the honest clients alone.
Beside this page are results.csv, ranking.csv, ranking.tex, settings.csv and figures/.
For one run's page: fl-robust report on its folder under runs/.</p>
{% endblock %}
"""


def write_sweep_report(path: Path, *, score: str | None = None) -> Study:
    """Write a sweep's `report.html`, ranking and `figures/`, from the runs that have ended.

    `score` names what to rank by. Default: test accuracy, or else RMSE, or else train loss.
    """
    folder = SweepFolder(path)
    sweep = folder.sweep()
    outcomes = folder.outcomes(sweep)
    study = Study.of(sweep, outcomes, choose_measure(outcomes.values(), score))
    with locked(folder.path / FIGURES), drawing.style():
        _Writer(folder, sweep, study).write()
    return study


class _Writer:
    def __init__(self, folder: SweepFolder, sweep: Sweep, study: Study) -> None:
        self.folder, self.sweep, self.study = folder, sweep, study
        self._records: dict[str, Record] = {}
        self._drawn: set[Path] = set()

    def record(self, result: Result) -> Record:
        if result.name not in self._records:
            self._records[result.name] = Record(self.folder.run(result.name).path)
        return self._records[result.name]

    def draw(self, figure: Figure | None, name: str) -> str | None:
        if figure is None:
            return None
        files = drawing.both(self.folder.path / FIGURES, name)
        self._drawn.update(files)
        return drawing.embed(figure, *files)

    def write(self) -> None:
        study, sweep, path = self.study, self.sweep, self.folder.path
        overview = tables.overview(study)
        write_text(path / "ranking.csv", tables.ranking_csv(study, self.record))
        write_text(path / "ranking.tex", tables.latex_table(overview))
        write_text(
            path / "settings.csv", tables.settings_csv(study.settings, study.measure, self.record)
        )
        self.draw(sweep_figures.heat_map(overview), "ranking")
        headline, lines = verdict(study)
        fixed = sweep.base.values().items()
        page = render(
            _PAGE,
            title=f"{sweep.name}: {headline}",
            facts=self._facts(),
            headline=headline,
            lines=lines,
            measure=study.measure,
            overview=overview,
            by_setting=len(study.compared) > 1,
            sections=[self._section(i, setting) for i, setting in enumerate(study.settings)],
            most_drawn=MOST_DRAWN,
            problems=self._problems(),
            swept=[
                (key, ", ".join(dict.fromkeys(brief(cell.values[key]) for cell in sweep.cells)))
                for key in sweep.keys
            ],
            fixed=[(k, brief(v)) for k, v in fixed if k not in {*sweep.keys, *PLACEMENT_KEYS}],
            colour=lambda goodness: to_hex(drawing.GOODNESS(float(goodness))),
        )
        write_text(path / REPORT, page)
        for file in (path / FIGURES).iterdir():  # those of settings that the grid no longer has
            if _OUR_FIGURES.fullmatch(file.name) and file not in self._drawn:
                file.unlink()

    def _facts(self) -> str:
        study, sweep = self.study, self.sweep
        statuses = Counter(result.outcome["status"] for result in study.results)
        first = sweep.cells[0].experiment
        same = [
            f"{key} {brief(getattr(first, key))}"
            for key in ("data", "model", "partition", "clients", "byzantine", "rounds")
            if getattr(first, key) is not None
            and all(getattr(cell.experiment, key) == getattr(first, key) for cell in sweep.cells)
        ]
        seeds = count(len({result.experiment.seed for result in study.results}), "seed")
        runs = ", ".join(f"{number:,} {status}" for status, number in statuses.items())
        return " · ".join([sweep.name, *same, seeds, f"runs: {runs}"])

    def _section(self, index: int, setting: Setting) -> dict[str, Any]:
        study, measure = self.study, self.study.measure
        suffix = f"-{index + 1}" if len(study.settings) > 1 else ""
        on_top = len(study.compared) == 1 and setting is study.compared[0]
        table = tables.by_attack(setting, measure, setting.entries + setting.baselines)
        curves = clients = None
        if index < MOST_DRAWN:
            order = list(dict.fromkeys(result.experiment.aggregator for result in study.results))
            if not on_top:
                self.draw(sweep_figures.heat_map(table), f"attacks{suffix}")
            figure = sweep_figures.curves(setting, measure, self.record, order)
            curves = self.draw(figure, f"curves{suffix}")
            clients = self.draw(sweep_figures.weights(setting, self.record), f"clients{suffix}")
        effects = [
            (entry.label, entry.worst.attack, tables.side_effects(entry, self.record))
            for entry in setting.entries
            if entry.worst and not entry.gap
        ]
        keys = [key for key in _SIDE_EFFECTS if any(e[key] is not None for *_, e in effects)]
        return {
            "label": setting.label,
            "seed": setting.seeds[0],
            "table": None if on_top else table,
            "others": tables.by_attack(setting, measure, setting.others),
            "curves": curves,
            "clients": clients,
            "head": ["Defence", "Attack", *(_SIDE_EFFECTS[key][0] for key in keys)],
            "effects": [
                [label, tables.attack_name(attack)]
                + ["" if e[key] is None else _SIDE_EFFECTS[key][1](e[key]) for key in keys]
                for label, attack, e in effects
            ],
        }

    def _problems(self) -> list[list[Any]]:
        missing = (result for result in self.study.results if result.score is None)
        groups = grouped(missing, lambda r: (r.outcome["status"], r.outcome.get("reason", "")))
        return [
            [status, len(runs), ", ".join(grouped(runs, lambda r: r.experiment.aggregator)), reason]
            for (status, reason), runs in groups.items()
        ]
