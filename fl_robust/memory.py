"""How much main memory is free, and how much a pipeline's n x n matrices take. Light to import."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from fl_robust.errors import InputError

if TYPE_CHECKING:
    from fl_robust.stages import Stage

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name, which is empty in cgroup v2: the files that hold the limit and the
# usage, and the prefix of the totals in memory.stat.
_ACCOUNTS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# The float64 matrices of a stage that compares all pairs of rows: mostly 4, with these exceptions.
_SQUARES = {"bulyan": 5, "adaptive_ls": 8}


class TooLarge(InputError):
    """Work that does not fit in the memory that is free now."""


def require_memory(needed: float, what: str, advice: str, gpu_free: float | None = None) -> None:
    """Refuse `what`, a plural, if its bytes are not free in main memory, or on a GPU."""
    free, kind = (free_memory(), "memory") if gpu_free is None else (gpu_free, "GPU memory")
    if needed > free:
        raise TooLarge(
            f"{what} need about {needed / 1e9:,.1f} GB of {kind}, and {free / 1e9:,.1f} GB is "
            f"free. {advice}"
        )


def free_memory() -> int:
    """Return the bytes left to this process by the machine, and by its container, job or unit."""
    return max(0, min([psutil.virtual_memory().available, *_left_in_cgroups()]))


def _left_in_cgroups() -> Iterator[int]:
    """Yield what is left under the limit of this process's cgroup, and of each one above it."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _ACCOUNTS:
            continue
        limit, usage, total = _ACCOUNTS[controller]
        own = Path(path.lstrip("/"))
        for group in (_CGROUPS / controller / name for name in (own, *own.parents)):
            # A container may see its own cgroup only as the root. "max" stands for no limit.
            with contextlib.suppress(OSError, ValueError):
                left = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cache = (stat.get(f"{total}{kind}_file", 0) for kind in ("active", "inactive"))
                yield left + sum(map(int, cache))


def square_bytes(stages: Sequence["Stage"], n: int) -> int:
    """Estimate the peak of the matrices that weigh or compare a pipeline's rows, for n rows."""
    *before, rule = stages
    compares, entries = any(stage.uses_geometry for stage in stages), 0
    for place, stage in enumerate(before):
        after = stage.output_n(n)  # type: ignore[attr-defined]
        if stage.name == "bucketing":
            entries += 2 * n * after
        elif compares:  # a mixing matrix, its product with the last, and the mixed rows' geometry
            entries += n * n * (3 + stage.uses_geometry + (place > 0))
        else:
            entries += n * n
        n = after
    if rule.uses_geometry or (compares and rule.name == "monna"):
        entries += _SQUARES.get(rule.name, 4) * n * n
    elif before and not compares:  # the mixing matrix again, in the form that the kernels take
        entries += n * n
    return 8 * entries
