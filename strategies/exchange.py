"""Grids whose `send_and_receive` keeps its deadline and knows who sent each reply."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from strategies.protocol import Absent

if TYPE_CHECKING:
    from strategies.link import Link

_PULL_SECONDS = 0.5
"""Seconds to wait for one pull before going on to the other nodes' replies."""

_GRACE = 10.0
"""Seconds that a request outlives its exchange, as the nodes' clocks may be ahead of ours."""


class ExchangeGrid(Grid):
    """A Grid that is defined by its nodes and one exchange, in which senders are authentic.

    Subclasses give `get_node_ids` and `send_and_receive`. The rest of `Grid` follows from them.
    """

    def __init__(self) -> None:
        self._run: Any = None
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(uuid4().hex)
            for reply in self.send_and_receive([message]):
                self._replies[ids[-1]] = reply
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(id_) for id_ in message_ids if id_ in self._replies]


class GuardedGrid(ExchangeGrid):
    """Wraps any Grid so that one node can neither end, stall nor speak for the others.

    Flower's own `send_and_receive` raises on a reply that it cannot decode, blocks past its
    timeout on one that is never uploaded, and believes the sender that a reply's body names.
    Here each reply is pulled alone, and its sender is the node that its request went to.
    Requests expire with their exchange, so that a node which fell behind skips them.
    """

    def __init__(self, grid: Grid, stop: threading.Event | None = None) -> None:
        """Setting `stop` ends an exchange that is under way, with `InterruptedError`."""
        super().__init__()
        self._grid, self._stop = grid, stop or threading.Event()
        self._link = _link_of(grid)

    @property
    def run(self) -> Any:
        return self._grid.run

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        start, over = time.monotonic(), threading.Event()
        deadline = start + (math.inf if timeout is None else timeout)
        waiting = self._push(list(messages), deadline - start)
        pulls: dict[str, Future[list[Message]]] = {}
        replies: list[Message] = []
        try:
            while waiting:
                last_sweep = time.monotonic() >= deadline
                pulls |= self._pull({i: m for i, m in waiting.items() if i not in pulls}, over)
                if last_sweep or len(pulls) == len(waiting):
                    wait(pulls.values(), _PULL_SECONDS)
                for id_ in [id_ for id_, pull in pulls.items() if pull.done()]:
                    pull = pulls.pop(id_)
                    if isinstance(pull.exception(), Absent):
                        del waiting[id_]
                    elif reply := _authentic(pull, waiting[id_]):
                        replies.append(reply)
                        del waiting[id_]
                if last_sweep or not waiting:
                    break
                now = time.monotonic()
                pause = (0.03 if self._link else 0.01) + (now - start) / 20
                if self._stop.wait(max(0.0, min(pause, 1.0, deadline - now))):
                    raise InterruptedError("The run was stopped.")
        finally:
            over.set()
        if self._link:
            self._link.discard(waiting)
        return replies

    def _push(self, messages: list[Message], timeout: float) -> dict[str, Message]:
        for metadata in (message.metadata for message in messages):
            metadata.ttl = min(metadata.ttl, time.time() - metadata.created_at + timeout + _GRACE)
        if self._link:
            self._link.expect(messages)
        ids = list(self._grid.push_messages(messages)) if messages else []
        if len(ids) != len(messages):  # some were dropped, so positions no longer tell whose
            ids = [m.metadata.message_id if m.metadata.message_id in ids else "" for m in messages]
        return {id_: message for id_, message in zip(ids, messages, strict=True) if id_}

    def _pull(
        self, requests: dict[str, Message], over: threading.Event
    ) -> dict[str, Future[list[Message]]]:
        """Begin to pull the replies to `requests`, each in its own thread."""
        if self._link and requests:
            return {i: _begin(pull) for i, pull in self._link.announced(requests, over).items()}
        pulls = {}
        for id_ in requests:
            pulls[id_] = _begin(partial(self._grid.pull_messages, [id_]))
            wait([pulls[id_]], _PULL_SECONDS)
        return pulls


def _link_of(grid: Grid) -> "Link | None":
    """Return the way to a real SuperLink's replies, if `grid` is a SuperLink's."""
    loaded = sys.modules.get("flwr.superlink.grid")  # slow to import, and then no such Grid exists
    if loaded is None or not isinstance(grid, loaded.HttpGrid):
        return None
    from strategies.link import Link

    return Link(grid)


def _begin(pull: Callable[[], Iterable[Message]]) -> Future[list[Message]]:
    future: Future[list[Message]] = Future()

    def work() -> None:
        try:
            future.set_result(list(pull()))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _authentic(pull: Future[list[Message]], request: Message) -> Message | None:
    """Return what a pull brought, as a reply from the node that `request` went to."""
    try:
        if not (pulled := pull.result()):
            return None
        reply = pulled[0]
        if reply.has_error():
            return Message(reply.error, reply_to=request)
        asked, claimed = request.metadata, reply.metadata
        if claimed.src_node_id != asked.dst_node_id:
            reason = f"its reply claims to come from node {claimed.src_node_id}"
        elif asked.message_id and claimed.reply_to_message_id not in ("", asked.message_id):
            reason = "its reply claims to answer another request"
        else:
            return Message(reply.content, reply_to=request)
    except Exception as error:
        reason = f"its reply could not be read: {type(error).__name__}: {error}"
    return Message(Error(0, reason), reply_to=request)


def guard(grid: Grid) -> ExchangeGrid:
    """Return `grid` if its exchange is already safe, and else a `GuardedGrid` around it."""
    return grid if isinstance(grid, ExchangeGrid) else GuardedGrid(grid)
