"""Comparing, ordering and listing the names that people give to columns, classes and sites."""

import re
import unicodedata
from collections.abc import Collection
from itertools import islice
from numbers import Integral, Real
from typing import Any

_PLAIN_FORMS = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)} | {0x200B: None}


def tidy(text: str) -> str:
    """Drop stray spaces, and normalise Unicode to composed letters of normal width."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN_FORMS).split())


def fold(text: str) -> str:
    """Normalise a word for comparison, ignoring case and stray spaces."""
    return tidy(text).casefold()


def column_key(name: str) -> str:
    """Normalise a column's name like `fold`, and also treat an underscore as a space.

    >>> column_key(" Heart_Disease ") == column_key("heart disease")
    True
    """
    return re.sub(r"(?<=[^\W_])_(?=[^\W_])", " ", fold(name))


def natural_order(text: str) -> tuple[list[Any], str]:
    """A sort key that ignores case and compares runs of digits as numbers.

    >>> sorted(["Site 10", "site 2"], key=natural_order)
    ['site 2', 'Site 10']
    """
    parts = re.split(r"([0-9]{1,18})", fold(text))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], text


def label_name(value: Any) -> str:
    """Spell a label the same whether it came as 1, 1.0 or "1"."""
    if isinstance(value, Real) and not isinstance(value, Integral) and float(value).is_integer():
        return str(int(float(value)))
    return str(value)


def some(names: Collection[str], most: int = 10, letters: int = 40) -> str:
    """List the first few of `names` for a message."""
    shown = [repr(name[:letters])[1:-1] for name in islice(names, most)]
    return ", ".join(shown + ["..."] * (len(names) > most))
