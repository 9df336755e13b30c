"""Taking replies from a real SuperLink, through private interfaces of Flower's `HttpGrid`.

Its own `pull_messages` also returns whatever any node has addressed to the SuperLink, waits for an
upload in threads that nothing can stop, and inflates a reply to any size. Here a reply is found by
its envelope, and its download ends at a size or with the exchange.
"""

import contextlib
import json
import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import httpx
from flwr.app import Array, Error, Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.superlink.grid import HttpGrid

from strategies.protocol import Absent

Pull = Callable[[], list[Message]]

_SPARE_BYTES, _SPARE_OBJECTS = 32 * 2**20, 64
_WIDENING = 4
"""A reply may be this many times the largest request, as float64 is to float16, and some spare."""


class Link:
    """One ServerApp's view of the replies at a SuperLink."""

    def __init__(self, grid: HttpGrid) -> None:
        self._client = grid._runtime_client
        self._caller: dict[str, Any] = {"node": grid.node, "run_id": grid.run.run_id}
        self._bytes, self._objects = _SPARE_BYTES, _SPARE_OBJECTS

    def expect(self, requests: Iterable[Message]) -> None:
        """Allow for replies as large as these requests."""
        for content in {id(request.content): request.content for request in requests}.values():
            values = [value for record in content.values() for value in record.values()]
            blobs = [v.data if isinstance(v, Array) else v for v in values]
            size = sum(len(blob) for blob in blobs if isinstance(blob, bytes))
            pieces = 2 * len(values) + size // 2**20
            self._bytes = max(self._bytes, _WIDENING * size + _SPARE_BYTES)
            self._objects = max(self._objects, _WIDENING * pieces + _SPARE_OBJECTS)

    def announced(self, requests: dict[str, Message], over: threading.Event) -> dict[str, Pull]:
        """Return a download for each of `requests` whose reply has been announced since."""
        try:
            found = self._client.PullMessages(PullAppMessagesRequest(message_ids=list(requests)))
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.INTERNAL_SERVER_ERROR:
                raise
            return {}  # a stock SuperLink fails like this on some announcements
        pulls: dict[str, Pull] = {}
        for envelope, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            if request := requests.get(id_ := envelope.metadata.reply_to_message_id):
                pulls[id_] = partial(self._download, request, envelope, tree, over)
            else:
                self.discard([tree.object_id])
        return pulls

    def discard(self, ids: Collection[str]) -> None:
        """Free messages at the SuperLink. A request that no node has fetched is withdrawn."""
        with contextlib.suppress(httpx.HTTPError):
            for id_ in ids:
                self._client.ConfirmMessageReceived(
                    ConfirmMessageReceivedRequest(message_object_id=id_, **self._caller)
                )

    def _download(
        self, request: Message, envelope: Any, tree: Any, over: threading.Event
    ) -> list[Message]:
        try:
            if envelope.metadata.src_node_id == SUPERLINK_NODE_ID:
                raise Absent
            if envelope.HasField("error"):
                error = Error(envelope.error.code, envelope.error.reason)
                return [Message(error, reply_to=request)]
            contents = self._contents(tree, over)
        finally:
            self.discard([tree.object_id])
        self._check_size(sum(_inflated_bytes(content, contents) for content in contents.values()))
        reply: Any = inflate_object_from_contents(tree.object_id, contents)
        return [reply]

    def _contents(self, tree: Any, over: threading.Event) -> dict[str, bytes]:
        ids = dict.fromkeys(part.object_id for part in objects.iterate_object_tree(tree))
        if len(ids) > self._objects:
            raise ValueError(f"it has {len(ids):,} parts, far more than any request")
        contents, size, pause = {}, 0, 0.01
        for id_ in ids:
            wanted = PullObjectRequest(object_id=id_, **self._caller)
            while not (found := self._client.PullObject(wanted)).object_available:
                if not found.object_found or over.wait(pause := min(1.5 * pause, 0.5)):
                    raise Absent
            if over.is_set():
                raise Absent
            contents[id_] = found.object_content
            self._check_size(size := size + len(contents[id_]))
        return contents

    def _check_size(self, size: int) -> None:
        if size > self._bytes:
            raise ValueError(f"it has over {self._bytes >> 20} MiB, far more than any request")


def _inflated_bytes(content: bytes, contents: dict[str, bytes]) -> int:
    """An array lists its chunks, and may name one of them any number of times."""
    kind, chunks, _ = objects.get_object_head_values_from_object_content(content)
    if kind != Array.__qualname__:
        return 0
    order = json.loads(objects.get_object_body(content, Array))["arraychunk_ids"]
    return sum(len(contents[chunks[i]]) for i in order)
