"""`fl-robust list`."""

import inspect
import json
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from fl_robust.errors import unknown


def list_names(
    topic: Annotated[
        str | None,
        typer.Argument(help="rules, pre-aggregators, attacks, partitions, models, data or keys."),
    ] = None,
) -> None:
    """List the defences, attacks, partitions, models, data sets and experiment keys."""
    from rich.console import Console
    from rich.table import Table

    import fl_robust
    from simulations.config import BUILT_IN, Experiment
    from simulations.data.partitions import PARTITIONS
    from simulations.models import MODELS

    fields = Experiment.model_fields.items()
    topics: dict[str, Iterable[tuple[str, str]]] = {
        "rules": _entries(fl_robust.RULES),
        "pre-aggregators": _entries(fl_robust.PRE_AGGREGATORS),
        "attacks": [("none", "All the clients are honest."), *_entries(fl_robust.ATTACKS)],
        "partitions": _entries(PARTITIONS),
        "models": [*_entries(MODELS), ("resnet18, ...", "Any of torchvision's classifiers.")],
        "data": [
            (name, "Embedded." if name == "digits" else "Downloaded once.") for name in BUILT_IN
        ],
        "keys": [
            (key if f.default is None else f"{key} = {json.dumps(f.default)}", f.description or "")
            for key, f in fields
        ],
    }
    topic = {"aggregators": "rules", "defences": "rules", "defenses": "rules"}.get(
        topic or "", topic
    )
    if topic is not None and topic not in topics:
        raise unknown("topic", topic, topics)
    console = Console(markup=False, highlight=False)
    for name in [topic] if topic else topics:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="cyan", max_width=44)
        for row in topics[name]:
            table.add_row(*row)
        console.print(name.capitalize(), style="bold")
        console.print(table, "")


def _entries(registry: Any) -> list[tuple[str, str]]:
    return [
        (registry.usage(name), (inspect.getdoc(factory) or "").partition("\n")[0])
        for name, factory in registry.items()
    ]
