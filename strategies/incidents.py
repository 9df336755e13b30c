"""The record of a reply that was missing, refused or partly ignored."""

from collections.abc import Callable
from typing import Literal, NamedTuple

Kind = Literal["missing", "error", "sender", "malformed", "nonfinite", "converted", "metrics"]

Report = Callable[[int, Kind, str], None]
"""Takes a node, a kind and a reason."""


def ignore(node: int, kind: Kind, reason: str) -> None:
    """Report nothing, where the strategy will look at the same replies."""


class Incident(NamedTuple):
    """What was wrong with one node's reply in one round."""

    round: int
    node: int
    kind: Kind
    reason: str

    @property
    def refused(self) -> bool:
        """Whether the node's update was left out. Bad metrics cost a node only its metrics."""
        return self.kind not in ("converted", "metrics")


def printable(text: object, limit: int = 300) -> str:
    """Make a node's words one short line, with no control codes for a terminal to obey."""
    words = str(text)
    if len(words) > limit:
        words = f"{words[: limit // 3]} ... {words[-limit * 2 // 3 :]}"
    return "".join(char if char.isprintable() else " " for char in words).strip()
