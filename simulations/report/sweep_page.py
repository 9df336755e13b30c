"""A sweep's page, with its ranking and figures as files."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from simulations.config import Experiment
from simulations.report import drawing, sweep_figures, tables
from simulations.report.page import render
from simulations.report.ranking import Setting, Study, grouped
from simulations.report.records import read_sweep
from simulations.report.verdict import verdict
from simulations.report.wording import attack_name, capitalised, count, value_text
from simulations.storage.files import locked, write_table, write_text
from simulations.storage.metrics import format_value
from simulations.storage.sweep_file import Sweep
from simulations.storage.sweep_folder import FIGURES, REPORT

MOST_DRAWN = 24
"""Settings past this many get their tables, but no figures."""

_OUR_FIGURES = re.compile(r"(ranking|(attacks|curves|clients)(-\d+)?)\.(png|pdf)")

_PAGE = """
{% macro heat(grid) %}{% set goodness = grid.goodness() %}
<div class="wide"><table class="heat" aria-label="{{ grid.title }}">
<thead><tr><th></th>{% for name in grid.columns %}
<th scope="col" style="width:{{ 100 // loop.length }}%">{{ name }}</th>
{% endfor %}</tr></thead><tbody>{% for row in grid.rows %}
<tr><th scope="row"><span class="rank">{{ row.rank or "" }}</span>{{ row.label }}</th>
{% for box in row.boxes %}
<td{% if box.marked %} class="marked"{% endif %}
{% if box.value is not none %} style="background:{{ colour(goodness(box.value)) }}"{% endif %}>
{{- box.text }}{% if box.note %}<small>{{ box.note }}</small>{% endif %}</td>
{% endfor %}</tr>
{% endfor %}</tbody></table></div>
{% endmacro %}
{% macro legend() %}
<p class="quiet">Mean {{ study.measure.label }} over the seeds, ± their standard deviation.
A frame marks each defence's worst attack.</p>
{% endmacro %}
<p class="quiet">{{ facts }}</p>
<h1>{{ headline }}</h1>
<p>{{ lines | join(" ") }}</p>
{{ heat(overview) }}
{% if study.compared | length > 1 %}
<p class="quiet">Each cell gives the mean {{ study.measure.label }} over the seeds under the
defence's worst attack in that setting, and names the attack.
{% if study.measure.geometric %}Their average is the geometric mean.{% endif %}</p>
{% else %}{{ legend() }}{% endif %}
{% for section in sections %}
<h2>{{ section.setting.label or "In detail" }}</h2>
{% if section.table %}{{ heat(section.table) }}{{ legend() }}{% endif %}
{% if section.others.rows %}
<details><summary>Other hyperparameters</summary>{{ heat(section.others) }}</details>
{% endif %}
{% if section.curves %}
<h3>Training</h3>
<p class="quiet">Each line is the mean over the seeds, and its band shows their range.
A line ends early if one of its runs diverged.</p>
{{ picture(section.curves, "Each defence's " ~ study.measure.label ~ " over the rounds") }}
{% endif %}
{% if section.effects %}
<h3>Under each defence's worst attack</h3>
{{ table(section.effects[0], section.effects[1:], "figures") }}
{% endif %}
{% if section.clients %}
<h3>Client weights</h3>
<p class="quiet">Each client's weight over the rounds, with seed {{ section.setting.seeds[0] }}.
Darker is more, up to twice an equal share.</p>
{{ picture(section.clients, "Each client's labels, and its weight in each defence") }}
{% endif %}
{% if loop.index0 >= most_drawn %}
<p class="quiet">Only the first {{ most_drawn }} settings are drawn.</p>
{% endif %}
{% endfor %}
{% if problems %}
<h2>Runs without a result</h2>
{{ table(["Status", "Runs", "Defences", "Reason"], problems) }}
{% endif %}
<h2>The sweep</h2>
{{ table(["Swept key", "Values"], swept) }}
<details><summary>Fixed keys</summary>{{ table(["Key", "Value"], fixed) }}</details>
<p class="quiet">The honest minority is the quarter of the honest clients whose labels are least
like the rest. Its lost weight compares its weight with what it would have if the honest clients
shared all the weight equally. This folder also holds results.csv, ranking.csv, ranking.tex,
settings.csv and figures/. For one run's page, run fl-robust report on its folder under runs/.</p>
"""


def write_sweep_report(path: Path, *, score: str | None = None) -> Study:
    """Write a sweep's `report.html`, ranking and `figures/`, from the runs that have ended.

    `score` names what to rank by. Default: test accuracy, or else RMSE, or else train loss.
    """
    sweep, results = read_sweep(path)
    study = Study(sweep.keys, results, score)
    with locked(path / FIGURES), drawing.style():
        _write(path, sweep, study)
    return study


def _write(path: Path, sweep: Sweep, study: Study) -> None:
    stale = {file for file in (path / FIGURES).iterdir() if _OUR_FIGURES.fullmatch(file.name)}

    def save(figure: Figure | None, name: str) -> str | None:
        files = drawing.png_and_pdf(path / FIGURES, name) if figure else ()
        stale.difference_update(files)
        return drawing.save(figure, *files)

    overview = tables.overview(study)
    write_table(path / "ranking.csv", tables.ranking_rows(study))
    write_text(path / "ranking.tex", tables.latex_table(overview))
    write_table(path / "settings.csv", tables.settings_rows(study.settings, study.measure))
    save(sweep_figures.heat_map(overview), "ranking")
    headline, lines = verdict(study)
    not_fixed = {*sweep.keys, *Experiment.keys_with("placement")}
    page = render(
        _PAGE,
        title=f"{sweep.name}: {headline}",
        facts=_facts(sweep, study),
        headline=headline,
        lines=lines,
        study=study,
        overview=overview,
        sections=[_section(study, index, save) for index in range(len(study.settings))],
        most_drawn=MOST_DRAWN,
        problems=_problems(study),
        swept=[
            (key, ", ".join(dict.fromkeys(value_text(cell.values[key]) for cell in sweep.cells)))
            for key in sweep.keys
        ],
        fixed=[(k, value_text(v)) for k, v in sweep.base.values().items() if k not in not_fixed],
        colour=lambda goodness: to_hex(drawing.BAD_TO_GOOD(float(goodness))),
    )
    write_text(path / REPORT, page)
    for file in stale:  # the figures of settings that the sweep no longer has
        file.unlink()


def _facts(sweep: Sweep, study: Study) -> str:
    """Return the line above the headline: what all runs share, and how many have each status."""
    first = sweep.cells[0].experiment
    same = [
        f"{key} {value_text(getattr(first, key))}"
        for key in ("data", "model", "partition", "clients", "byzantine", "rounds")
        if getattr(first, key) is not None
        and all(getattr(cell.experiment, key) == getattr(first, key) for cell in sweep.cells)
    ]
    seeds = count(len({result.experiment.seed for result in study.results}), "seed")
    statuses = Counter(result.status for result in study.results)
    runs = ", ".join(f"{number:,} {status}" for status, number in statuses.items())
    return " · ".join([sweep.name, *same, seeds, f"runs: {runs}"])


def _section(
    study: Study, index: int, save: Callable[[Figure | None, str], str | None]
) -> dict[str, Any]:
    """Return the tables and figures of one setting."""
    setting, measure = study.settings[index], study.measure
    suffix = f"-{index + 1}" if len(study.settings) > 1 else ""
    is_overview = len(study.compared) == 1 and setting is study.compared[0]
    table = tables.by_attack(setting, measure, setting.entries + setting.baselines)
    curves = clients = None
    if index < MOST_DRAWN:
        order = list(dict.fromkeys(result.experiment.aggregator for result in study.results))
        if not is_overview:
            save(sweep_figures.heat_map(table), f"attacks{suffix}")
        curves = save(sweep_figures.curves(setting, measure, order), f"curves{suffix}")
        clients = save(sweep_figures.weights(setting), f"clients{suffix}")
    return {
        "setting": setting,
        "table": None if is_overview else table,
        "others": tables.by_attack(setting, measure, setting.others),
        "curves": curves,
        "clients": clients,
        "effects": _side_effects(setting),
    }


def _side_effects(setting: Setting) -> list[list[str]]:
    """Return a header and a row for each ranked defence, or nothing if there is none."""
    found = [(e.label, e.worst.attack, tables.side_effects(e)) for e in setting.entries if e.worst]
    shown = [m for m in tables.SIDE_EFFECTS if any(e[m.name] is not None for *_, e in found)]
    rows = [["Defence", "Attack", *(capitalised(metric.label) for metric in shown), "Guarantee"]]
    for label, attack, effects in found:
        values = (format_value(metric, effects[metric.name]) for metric in shown)
        rows.append([label, attack_name(attack), *values, "yes" if effects["guaranteed"] else "no"])
    return rows if found else []


def _problems(study: Study) -> list[list[Any]]:
    missing = (result for result in study.results if not result.ended)
    groups = grouped(missing, lambda result: (result.status, result.outcome.get("reason", "")))
    return [
        [status, len(runs), ", ".join(grouped(runs, lambda r: r.experiment.aggregator)), reason]
        for (status, reason), runs in groups.items()
    ]
