"""One run's page."""

from pathlib import Path
from typing import Any

from fl_robust.errors import InputError
from fl_robust.metrics import Metric
from simulations.report import drawing, run_figures
from simulations.report.page import render
from simulations.report.ranking import grouped
from simulations.report.records import Record
from simulations.report.tables import MINORITY_LOSS
from simulations.report.wording import NO_ATTACK, capitalised, count, value_text
from simulations.storage.files import write_text
from simulations.storage.metrics import COUNTS, DECLARED, STATISTICS, format_value, metrics_of
from simulations.storage.run_folder import RunFolder
from simulations.storage.sweep_folder import FIGURES, REPORT

_MOST_INCIDENTS = 50

_PAGE = """
<p class="quiet">{{ facts }}</p>
<h1>{{ title }}</h1>
{% for alert in alerts %}<p class="alert">{{ alert }}</p>{% endfor %}
<div class="tiles">
{% for label, value in tiles %}
<div><b>{{ value }}</b><span class="quiet">{{ label }}</span></div>
{% endfor %}
</div>
{{ picture(curves, "The scores over the rounds") }}
{% if clients %}
<h2>Client weights</h2>
<p class="quiet">A client's weight is its share of the aggregate. The honest minority's loss or gain
compares its weight with what it would have if the honest clients shared all the weight equally.</p>
{{ picture(clients, "Each client's labels, and its weight over the rounds") }}
{% endif %}
<h2>Missing and refused replies</h2>
{% if incidents %}
{{ table(["Client", "Kind", "Refused", "Times", "Rounds", "First reason"], incidents) }}
{% if more %}<p class="quiet">And {{ more }} more, in incidents.csv.</p>{% endif %}
{% else %}<p>None.</p>{% endif %}
<h2>Details</h2>
<details><summary>Experiment</summary>{{ table(["Key", "Value"], keys) }}</details>
<details><summary>Summary</summary>{{ table(["Figure", "Value"], summary) }}</details>
"""


def write_run_report(path: Path, *, figures: bool = False) -> None:
    """Write `report.html` and `curves.png` into a run's folder, and on request `figures/`."""
    folder, record = RunFolder(path), Record(path)
    summary, experiment = folder.summary(), folder.experiment()
    if summary is None:
        raise InputError(f"{path} holds no run.")
    metrics = metrics_of(summary)
    if summary["status"] == "unfinished":  # any scores in it are from before the run was resumed
        summary = {"status": "unfinished"}
    extra: dict[str, tuple[Path, ...]] = {"curves": (), "clients": ()}
    if figures or (path / FIGURES / "curves.pdf").exists():  # keep earlier ones up to date
        (path / FIGURES).mkdir(exist_ok=True)
        extra = {name: drawing.png_and_pdf(path / FIGURES, name) for name in extra}
    with drawing.style():
        figure = run_figures.curves(record, metrics)
        curves = drawing.save(figure, path / "curves.png", *extra["curves"])
        clients = drawing.save(run_figures.clients(record), *extra["clients"])
    attackers, incidents = int(record.byzantine.sum()), _incidents(record)
    attacked = attackers and experiment.attack != NO_ATTACK
    facts = [
        value_text(experiment.data),
        value_text(experiment.model),
        count(len(record.clients), "client") + f", {attackers} Byzantine" * bool(attackers),
        f"partition {experiment.partition}",
        count(summary.get("rounds", experiment.rounds), "round"),
        f"seed {experiment.seed}",
    ]
    details = summary | summary.get("versions", {}) | {DECLARED: None}
    page = render(
        _PAGE,
        title=experiment.aggregator + (f" against {experiment.attack}" if attacked else ""),
        facts=" · ".join(facts),
        alerts=_alerts(summary, experiment.rounds),
        tiles=_tiles(summary, record),
        curves=curves,
        clients=clients,
        incidents=incidents[:_MOST_INCIDENTS],
        more=len(incidents[_MOST_INCIDENTS:]),
        # People share this page, so it leaves out folders' paths and the cluster's address.
        keys=[(k, value_text(v)) for k, v in experiment.values().items() if k != "ray_address"],
        summary=[(k, v) for k, v in details.items() if not isinstance(v, dict | None)],
    )
    write_text(path / REPORT, page)


def _alerts(summary: dict[str, Any], planned_rounds: int) -> list[str]:
    rounds = count(summary.get("rounds", 0), "round")
    by_status = {
        "unfinished": "This run is unfinished. The figures show it so far.",
        "diverged": f"The model diverged after {rounds}.",
        "stopped": f"An on_round callback stopped this run after {rounds} of {planned_rounds:,}. "
        "The scores are those of its model at that point. Run it again to continue.",
    }
    alerts = [by_status[summary["status"]]] if summary["status"] in by_status else []
    if summary.get("guaranteed") is False:
        alerts.append("No robustness guarantee holds for this run.")
    return alerts + [
        f"{capitalised(metric.label)}: {format_value(metric, summary[name])}."
        for name, metric in COUNTS.items()
        if summary.get(name) and name != "refused_replies"  # those have a tile and a section
    ]


def _tiles(summary: dict[str, Any], record: Record) -> list[tuple[str, str]]:
    """Return the label and the text of each figure at the top of the page."""

    def tile(metric: Metric, note: str = "") -> tuple[str, str]:
        return metric.label + note, format_value(metric, summary.get(metric.name))

    tiles = [tile(metric) for metric in metrics_of(summary).values()]
    if record.byzantine.any():
        note = f"; they are {record.byzantine.mean():.0%} of the clients"
        tiles.append(tile(STATISTICS["byzantine_weight"], note))
    if (lost := record.minority_loss) is not None:
        label = f"weight {'gained' if lost < 0 else 'lost'} by the honest minority"
        tiles.append((label, format_value(MINORITY_LOSS, abs(lost))))
    tiles.append(tile(STATISTICS["refused_replies"]))
    return [(label, text) for label, text in tiles if text]


def _incidents(record: Record) -> list[list[Any]]:
    """Return a row for each client and kind of incident, the most frequent first."""
    names = {str(i): name for i, name in enumerate(record.names)}
    groups = grouped(record.incidents, lambda row: (row["client"], row["kind"], row["refused"]))
    rows = []
    for (client, kind, refused), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        rounds = " to ".join(dict.fromkeys((group[0]["round"], group[-1]["round"])))
        name, refused = names.get(client, client), "yes" if refused == "1" else "no"
        rows.append([name, kind, refused, len(group), rounds, group[0]["reason"]])
    return rows
