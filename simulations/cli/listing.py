"""`fl-robust list`. scripts/make_reference.py writes the same entries into the manual."""

import inspect
import json
from typing import Annotated, Any, NamedTuple

import typer

from fl_robust.errors import unknown

_SYNONYMS = {"aggregators": "rules", "defences": "rules", "defenses": "rules"}


class Entry(NamedTuple):
    """Something that an experiment can name."""

    name: str
    usage: str
    """The name with its options and defaults, as one would write it."""
    summary: str


def catalogue() -> dict[str, list[Entry]]:
    """Return the entries of each topic, read from the registries and the experiment's fields."""
    import fl_robust
    from simulations.config import BUILT_IN, Experiment
    from simulations.data.partitions import PARTITIONS
    from simulations.models import MODELS

    no_attack = Entry("none", "none", "All the clients are honest.")
    torchvision = Entry("resnet18", "resnet18, ...", "Any of torchvision's classifiers.")
    return {
        "rules": _registered(fl_robust.RULES),
        "pre-aggregators": _registered(fl_robust.PRE_AGGREGATORS),
        "attacks": [no_attack, *_registered(fl_robust.ATTACKS)],
        "partitions": _registered(PARTITIONS),
        "models": [*_registered(MODELS), torchvision],
        "data": [
            Entry(name, name, "Embedded." if name == "digits" else "Downloaded once.")
            for name in BUILT_IN
        ],
        "keys": [
            Entry(
                key,
                key if field.default is None else f"{key} = {json.dumps(field.default)}",
                field.description or "",
            )
            for key, field in Experiment.model_fields.items()
        ],
    }


def list_names(
    topic: Annotated[
        str | None,
        typer.Argument(help="rules, pre-aggregators, attacks, partitions, models, data or keys."),
    ] = None,
) -> None:
    """List the defences, attacks, partitions, models, data sets and experiment keys."""
    from rich.console import Console
    from rich.table import Table

    topics = catalogue()
    topic = _SYNONYMS.get(topic or "", topic)
    if topic is not None and topic not in topics:
        raise unknown("topic", topic, topics)
    console = Console(markup=False, highlight=False)
    for name in [topic] if topic else topics:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="cyan", max_width=44)
        for entry in topics[name]:
            table.add_row(entry.usage, entry.summary)
        console.print(name.capitalize(), style="bold")
        console.print(table, "")


def _registered(registry: Any) -> list[Entry]:
    return [Entry(name, registry.usage(name), _summary(item)) for name, item in registry.items()]


def _summary(item: object) -> str:
    """Return the first paragraph of a docstring, on one line."""
    return " ".join((inspect.getdoc(item) or "").partition("\n\n")[0].split())
