"""Flower's SuperLink, with checks on three requests in which it would trust the node.

Unmodified, it lets a node post requests to other nodes and to the server, reply under any id, and
store any amount. The proxy cannot prevent this, as it does not read a request's body. Here a node
may send one reply to the request that it last fetched, in its own name and of about that size.

A node's poll is also held open until there is a request for it, which avoids the SuperNode's
three-second sleep. This module wraps private functions of Flower's, and takes its command line.
"""

import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import anyio.from_thread
import anyio.to_thread
from flwr.proto.fleet_pb2 import PullMessagesResponse, PushMessagesResponse
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.superlink.cli import flower_superlink
from flwr.superlink.servicer.fleet import fleet_handlers as fleet
from flwr.superlink.servicer.runtime import runtime_handlers as runtime

_HOLD = 25.0
"""Seconds to hold a poll. A SuperNode gives up on one after 30."""


@dataclass
class _NodeState:
    polls: int = 0
    """Counts the node's polls, of which only the latest is held."""
    next: Any = None
    """Its newest request, until the server has uploaded all of it."""
    asked: str = ""
    """The request that it last fetched."""
    answered: bool = True
    parts: int = 0
    """The most objects that any of its requests had."""
    reply: str = ""


class Gate:
    """Replaces four of the SuperLink's handlers, and passes valid requests on to them."""

    def __init__(self) -> None:
        self._nodes: dict[int, _NodeState] = defaultdict(_NodeState)
        self._news = threading.Condition()
        self._activate, self._upload = fleet.activate_node, runtime.push_object
        self._pull, self._push = fleet.pull_messages, fleet.push_messages

    def install(self) -> None:
        fleet.activate_node, runtime.push_object = self.activate, self.upload
        fleet.pull_messages, fleet.push_messages = self.pull, self.push

    def activate(self, request: Any, state: Any) -> Any:
        """Let a node that was killed reconnect at once, and not only when its heartbeat lapses."""
        if (node := state.get_node_id_by_public_key(request.public_key)) is not None:
            state.deactivate_node(node)
            with self._news:
                self._nodes[node].polls += 1
            anyio.from_thread.run_sync(self._keep_threads_free)
        return self._activate(request, state)

    def _keep_threads_free(self) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens = 40 + len(self._nodes)

    def upload(self, request: Any, state: Any, task: Any) -> Any:
        response = self._upload(request, state, task)
        with self._news:
            self._news.notify_all()
        return response

    def pull(self, request: Any, state: Any, store: Any) -> Any:
        end = time.monotonic() + _HOLD
        with self._news:
            own = self._nodes[request.node.node_id]
            poll = own.polls = own.polls + 1
            self._news.notify_all()
            while own.polls == poll and time.monotonic() < end:
                while (response := self._pull(request, state, store)).messages_list:
                    own.next = response
                ids = _objects(own.next.message_object_trees[0]) if own.next else []
                if ids and all(store.get(id_) for id_ in reversed(ids)):
                    store.delete(own.reply)
                    response, own.next = own.next, None
                    own.asked, own.answered = ids[-1], False
                    own.parts = max(own.parts, len(ids))
                    return response
                self._news.wait(end - time.monotonic())
        return PullMessagesResponse()

    def push(self, request: Any, state: Any) -> Any:
        node = request.node.node_id
        envelope, tree = request.messages_list[0], request.message_object_trees[0]
        metadata, ids = envelope.metadata, _objects(tree)
        with self._news:
            own = self._nodes[node]
            if own.answered or metadata.reply_to_message_id != own.asked:
                return PushMessagesResponse()
            own.answered = True
            requests = {other.asked for other in self._nodes.values()}
            if tree.object_id in requests or tree.object_id in state.object_store:
                return PushMessagesResponse()
            fault = ""
            if metadata.src_node_id != node:
                fault = f"its reply claims to come from node {metadata.src_node_id}"
            elif len(ids) > own.parts + 1:
                fault = f"its reply has {len(ids):,} parts, far more than any request"
            elif len(set(ids)) < len(ids) or any(id_ in state.object_store for id_ in ids):
                fault = "its reply lays claim to parts of another message"
            if fault:
                tree.ClearField("children")
                envelope.ClearField("content")
                envelope.error.reason = fault
            metadata.src_node_id = node
            own.reply = metadata.message_id = tree.object_id
            return self._push(request, state)


def _objects(tree: Any) -> list[str]:
    """List a message's objects, itself last."""
    return [part.object_id for part in iterate_object_tree(tree)]


if __name__ == "__main__":
    Gate().install()
    sys.argv[0] = "flower-superlink"
    flower_superlink()
