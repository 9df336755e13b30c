"""How reports write counts, titles, attacks and the values of keys."""

import re
from typing import Any

NO_ATTACK = "none"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def attack_name(attack: str) -> str:
    return "no attack" if attack == NO_ATTACK else attack


def capitalised(label: str) -> str:
    """Begin a label with a capital, unless that would change a name such as mAP or κ."""
    return re.sub(r"^[a-z](?=[a-z]*\b)", lambda first: first[0].upper(), label)


def shortened(text: str, characters: int) -> str:
    """Shorten from the middle, since specs and paths tend to differ at their ends."""
    text = " ".join(text.split())
    half = (characters - 1) // 2
    return text if len(text) <= characters else f"{text[:half]}…{text[-half:]}"


def value_text(value: Any) -> str:
    """Write a key's value, with a path cut to its last part.

    >>> value_text("/study/net.py:build(scale=1/2)"), value_text((100, 200)), value_text(None)
    ('net.py:build(scale=1/2)', '[100, 200]', 'default')
    """
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(value_text, value))}]"
    if isinstance(value, str):
        path, separator, rest = value.partition(".py:")
        return re.sub(r"^(/|[A-Za-z]:[\\/])(.*[\\/])?(?=.)", "", path) + separator + rest
    return "default" if value is None else str(value).lower()
