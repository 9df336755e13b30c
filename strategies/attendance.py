"""Waiting for nodes to connect, so that none of them can make the wait last for ever."""

import math
import time
from logging import INFO, WARNING, getLogger

from flwr.serverapp import Grid

from fl_robust import InputError

DEFAULT_TIMEOUT = 3600.0
"""That of Flower's `Strategy.start`."""

log = getLogger("flwr").log


class Attendance:
    """The nodes of one run. Up to `f` may stay away, and no round steps with under `quorum`."""

    def __init__(self, f: int, quorum: int, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._f, self._quorum, self._timeout = f, quorum, timeout
        self._begun = False
        self._accepted = math.inf  # a count that was too low, and has been waited out

    def nodes(self, grid: Grid, wanted: int, at_first: int) -> list[int]:
        """Return the connected nodes, or none if over f of the `wanted` are still away.

        The first round also wants `at_first`, and waits without a limit for all but f.
        """
        wanted = max(wanted, self._quorum if self._begun else at_first)
        enough, deadline = max(wanted - self._f, self._quorum), time.monotonic() + self._timeout
        while (count := len(nodes := sorted(grid.get_node_ids()))) < wanted:
            if not getattr(grid, "can_grow", True):
                raise InputError(
                    f"A round needs {wanted} nodes, with f = {self._f}, but there are {count}."
                )
            if count >= max(enough, self._accepted):
                return nodes
            left = deadline - time.monotonic()
            if left <= 0 and count >= enough:
                log(WARNING, "Going on with %d of %d nodes", count, wanted)
                self._begun, self._accepted = True, count
                return nodes
            if left <= 0 and self._begun:
                log(WARNING, "Only %d of %d nodes are connected, so none is asked", count, wanted)
                return []
            log(INFO, "Waiting for nodes: %d of %d (f = %d)", count, wanted, self._f)
            time.sleep(left if 0 < left < 1 else 1)
        self._begun = True
        if count > self._accepted:
            self._accepted = math.inf
        return nodes
