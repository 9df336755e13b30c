"""One run's page."""

from pathlib import Path
from typing import Any

from fl_robust.errors import InputError
from simulations.report import drawing, run_figures
from simulations.report.measures import MEASURES
from simulations.report.page import percent, render
from simulations.report.ranking import NO_ATTACK, brief, grouped
from simulations.report.records import Record
from simulations.report.verdict import count
from simulations.storage.files import write_text
from simulations.storage.run_folder import RunFolder
from simulations.storage.sweep_folder import FIGURES, REPORT

_MOST_INCIDENTS = 50

_PAGE = """{% extends "frame" %}{% block body %}{% import "parts" as parts %}
<p class="quiet">{{ facts }}</p>
<h1>{{ title }}</h1>
{% for alert in alerts %}<p class="alert">{{ alert }}</p>{% endfor %}
<div class="tiles">
{% for label, value in tiles.items() %}
<div><b>{{ value }}</b><span class="quiet">{{ label }}</span></div>
{% endfor %}
</div>
{{ parts.picture(curves, "The scores over the rounds") }}
{% if clients %}
<h2>Who was heard</h2>
<p class="quiet">A client's weight is its share of the aggregate. The minority's loss is measured
against equal shares for the honest clients alone.</p>
{{ parts.picture(clients, "Each client's labels, and its weight over the rounds") }}
{% endif %}
<h2>Missing and refused replies</h2>
{% if incidents %}
{{ parts.table(["Client", "Kind", "Refused", "Times", "Rounds", "First reason"], incidents) }}
{% if more %}<p class="quiet">And {{ more }} more, in incidents.csv.</p>{% endif %}
{% else %}<p>None.</p>{% endif %}
<h2>Details</h2>
<details><summary>Experiment</summary>{{ parts.table(["Key", "Value"], keys) }}</details>
<details><summary>Summary</summary>{{ parts.table(["Figure", "Value"], summary) }}</details>
{% endblock %}
"""


def write_run_report(path: Path, *, figures: bool = False) -> None:
    """Write `report.html` and `curves.png` into a run's folder, and on request `figures/`."""
    folder, record = RunFolder(path), Record(path)
    summary, experiment = folder.summary(), folder.experiment()
    if summary is None:
        raise InputError(f"{path} holds no run.")
    if summary["status"] == "unfinished":  # any figures in it are those of an earlier sitting
        summary = {"status": "unfinished"}
    figures = figures or (path / FIGURES / "curves.pdf").exists()  # so that none goes stale

    def files(name: str) -> tuple[Path, ...]:
        return drawing.both(path / FIGURES, name) if figures else ()

    if figures:
        (path / FIGURES).mkdir(exist_ok=True)
    with drawing.style():
        curves = drawing.embed(run_figures.curves(record), path / "curves.png", *files("curves"))
        clients = run_figures.clients(record)
        clients_url = clients and drawing.embed(clients, *files("clients"))
    attackers, incidents = int(record.byzantine.sum()), _incidents(record)
    attacked = attackers and experiment.attack != NO_ATTACK
    facts = [
        brief(experiment.data),
        brief(experiment.model),
        count(len(record.clients), "client") + f", {attackers} Byzantine" * bool(attackers),
        f"partition {experiment.partition}",
        count(summary.get("rounds", experiment.rounds), "round"),
        f"seed {experiment.seed}",
    ]
    versions = summary.get("versions", {})
    page = render(
        _PAGE,
        title=experiment.aggregator + (f" against {experiment.attack}" if attacked else ""),
        facts=" · ".join(facts),
        alerts=_alerts(summary),
        tiles=_tiles(summary, record),
        curves=curves,
        clients=clients_url,
        incidents=incidents[:_MOST_INCIDENTS],
        more=len(incidents[_MOST_INCIDENTS:]),
        # A page gets passed on, so it names files without their folders, and no cluster.
        keys=[(k, brief(v)) for k, v in experiment.values().items() if k != "ray_address"],
        summary=[(k, v) for k, v in (summary | versions).items() if not isinstance(v, dict | None)],
    )
    write_text(path / REPORT, page)


def _alerts(summary: dict[str, Any]) -> list[str]:
    alerts = {
        "This run is unfinished. The figures show it so far.": summary["status"] == "unfinished",
        f"The model diverged after {count(summary.get('rounds', 0), 'round')}.": summary["status"]
        == "diverged",
        "No robustness guarantee holds for this run.": summary.get("guaranteed") is False,
    }
    for key, what in (
        ("rounds_over_f", "held more than f attackers"),
        ("padded_rounds", "had too few replies for the rule"),
        ("skipped_rounds", "skipped"),
    ):
        alerts[f"{count(summary.get(key) or 0, 'round')} {what}."] = bool(summary.get(key))
    return [text for text, applies in alerts.items() if applies]


def _tiles(summary: dict[str, Any], record: Record) -> dict[str, str]:
    scores = (m for m in MEASURES.values() if m.key != "test_loss")
    tiles = {measure.label: measure.text(summary.get(measure.key)) for measure in scores}
    if record.byzantine.any():
        share = f"attackers' weight; they are {record.byzantine.mean():.0%} of the clients"
        tiles[share] = percent(summary.get("byzantine_weight"))
    if (lost := record.minority_loss) is not None:
        tiles[f"weight {'gained' if lost < 0 else 'lost'} by the honest minority"] = percent(
            abs(lost)
        )
    if summary.get("refused_replies") is not None:
        tiles["refused replies"] = f"{summary['refused_replies']:,}"
    return {label: text for label, text in tiles.items() if text}


def _incidents(record: Record) -> list[list[Any]]:
    """Return a row for each client and kind of incident, the most frequent first."""
    names = {str(i): name for i, name in enumerate(record.names)}
    groups = grouped(record.incidents, lambda row: (row["client"], row["kind"], row["refused"]))
    rows = []
    for (client, kind, refused), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        rounds = " to ".join(dict.fromkeys((group[0]["round"], group[-1]["round"])))
        verdict = "yes" if refused == "1" else "no"
        rows.append(
            [names.get(client, client), kind, verdict, len(group), rounds, group[0]["reason"]]
        )
    return rows
