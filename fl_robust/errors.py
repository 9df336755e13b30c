"""The one error type that means "the input is wrong", as opposed to a bug."""

import difflib
import traceback
from collections.abc import Iterable


class InputError(ValueError):
    """A request that cannot be met. The message names the cause and the fix."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Build the error for a name that is not among `known`, suggesting the nearest.

    >>> str(unknown("rule", "medain", ["mean", "median"]))
    "Unknown rule 'medain'. Did you mean 'median'? Known: mean, median."
    """
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = "" if nearest and len(names) > 12 else f" Known: {', '.join(names) or 'none'}."
    return InputError(f"Unknown {kind} {name!r}.{hint}{listing}")


def describe_error(error: BaseException) -> str:
    """Describe an exception that was caught in a worker, whose traceback the user will not see."""
    if isinstance(error, InputError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    place = next((f for f in reversed(frames) if "site-packages" not in f.filename), frames[-1])
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
