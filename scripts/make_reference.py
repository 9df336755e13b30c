"""Write the generated pages of docs/reference from the code.

Run `python -m scripts.make_reference` in the repository's root. With `--check` it writes nothing,
and fails if a page is out of date.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from fl_robust import ATTACKS, RULES
from simulations.cli.listing import Entry, catalogue
from simulations.config import Experiment

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
COMMAND = "python -m scripts.make_reference"

KEYS = """\
# Experiment keys

These keys can be set in an experiment file, or as `KEY=VALUE` on the command line.
`fl-robust list keys` prints the same list. A key with no default shown is unset by default.
[Experiments](experiments.md) explains how the keys for clients and training work together, and
[Data formats](data-formats.md) does so for the data keys.

{keys}
"""

RULE_PAGE = """\
# Aggregation rules

The key `aggregator` takes any number of pre-aggregators followed by one rule, joined by `+`, as in
`arc+nnm+trimmed_mean`. Options are shown with their defaults, and `...` marks a required one.
A rule gets n client updates as the rows of a matrix, and at most f of them are Byzantine.
[Methods](methods.md) has the exact definitions and their sources.

## Rules

The last column is the number of updates that the rule needs with its default options.

{rules}

## Pre-aggregators

{pre_aggregators}
"""

ATTACK_PAGE = """\
# Attacks

The key `attack` takes one of these. Options are shown with their defaults. An omniscient attack
sees the honest updates of the round, and an adaptive attack also tries candidates against the
defence. A local attack uses nothing but the attacker's own data.
[Methods](methods.md#attacks) has the exact definitions and their sources.

{attacks}
"""

BUILT_INS = """\
# Models and partitions

Options are shown with their defaults, and `...` marks a required one.

## Models

The key `model` takes one of these, or [your own model](../how-to/own-model.md).
[Experiments](experiments.md#built-in-models) has further details of the architectures.

{models}

## Partitions

The key `partition` says how the training rows are split among the honest clients.
[Data formats](data-formats.md#partitions) covers the edge cases.

{partitions}
"""

_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    topics = catalogue()
    keys = [_key_row(entry) for entry in topics["keys"]]
    # The registries' own order depends on the order of imports.
    rules = [[*_row(entry), _updates_needed(entry.name)] for entry in sorted(topics["rules"])]
    attacks = [[*_row(entry), _knowledge(entry.name)] for entry in sorted(topics["attacks"])]
    texts = {
        "keys.md": KEYS.format(keys=_table(["Key", "Default", "Values", "Meaning"], keys)),
        "rules.md": RULE_PAGE.format(
            rules=_table(["Rule", "Result", "Needs"], rules),
            pre_aggregators=_table(
                ["Pre-aggregator", "Effect"], map(_row, sorted(topics["pre-aggregators"]))
            ),
        ),
        "attacks.md": ATTACK_PAGE.format(attacks=_table(["Attack", "Sends", "Kind"], attacks)),
        "models-and-partitions.md": BUILT_INS.format(
            models=_table(["Model", "Architecture"], map(_row, topics["models"])),
            partitions=_table(["Partition", "Split"], map(_row, topics["partitions"])),
        ),
    }
    notice = f"<!-- Generated from the code by `{COMMAND}`. Do not edit. -->\n\n"
    return {name: notice + text for name, text in texts.items()}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def _row(entry: Entry) -> list[str]:
    short_numbers = re.sub(r"(\.\d{4})\d+", r"\1", entry.usage)
    return [f"`{short_numbers}`", entry.summary]


def _key_row(entry: Entry) -> list[str]:
    field = Experiment.model_fields[entry.name]
    default = "" if field.default is None else f"`{json.dumps(field.default)}`"
    return [f"`{entry.name}`", default, _allowed_values(field), entry.summary]


def _allowed_values(field: FieldInfo) -> str:
    """Describe a field's choices or bounds, if it has any."""
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [f"`{c}`" for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    bounds = [
        f"{sign} {getattr(constraint, name)}"
        for name, sign in _BOUNDS.items()
        for constraint in field.metadata
        if hasattr(constraint, name)
    ]
    return ", ".join(choices + bounds)


def _updates_needed(name: str) -> str:
    """Write the rule's `min_n`, which is linear in f, as a formula."""
    min_n = RULES.build(name).min_n
    slope, offset = min_n(1) - min_n(0), min_n(0)
    assert min_n(100) == 100 * slope + offset, f"{name}: min_n is not linear in f"
    return f"n ≥ {slope}f + {offset}" if slope else f"n ≥ {offset}"


def _knowledge(name: str) -> str:
    if name not in ATTACKS:
        return ""
    attack = ATTACKS.build(name)
    if hasattr(attack, "hide"):
        return "As the hidden attack"
    return "Adaptive" if attack.adaptive else "Omniscient" if attack.omniscient else "Local"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only report pages out of date")
    check = parser.parse_args().check
    stale = []
    for name, text in pages().items():
        file = FOLDER / name
        if not check:
            file.write_text(text, encoding="utf-8")
        elif not file.is_file() or file.read_text(encoding="utf-8") != text:
            stale.append(name)
    if stale:
        sys.exit(f"Out of date in docs/reference: {', '.join(stale)}. Run: {COMMAND}")


if __name__ == "__main__":
    main()
