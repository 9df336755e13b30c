"""One round's requests and replies, which is all that passes between a strategy and its Grid.

Both are iterables of Flower messages, as `configure_train` returns and `aggregate_train` takes.
Their messages are built only when something iterates over them. So a Grid that carries tensors
serves a round without any, and every other Grid sees plain Flower.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from flwr.app import Error, Message, MessageType, RecordDict

from fl_robust import wire
from fl_robust.layout import Parts
from strategies.incidents import Report, ignore

Answer = RecordDict | Error | Parts
"""A reply's content or error. Where the request's model is a `TensorRecord`, it may be parts."""


class Absent(Exception):
    """No reply will come: the node is offline, or the exchange is over."""


@dataclass
class Requests:
    """One request of the type `kind` for each of `nodes`. `content` is that of the first."""

    kind: str
    nodes: list[int]
    content: RecordDict

    @classmethod
    def of(cls, messages: Iterable[Message]) -> "Requests":
        if isinstance(messages, Requests):
            return messages
        by_node = {message.metadata.dst_node_id: message for message in messages}
        if (first := next(iter(by_node.values()), None)) is None:
            return cls("", [], RecordDict())
        requests = cls(first.metadata.message_type, list(by_node), first.content)
        requests.messages = by_node
        return requests

    @cached_property
    def messages(self) -> dict[int, Message]:
        return {node: Message(self.content, node, self.kind) for node in self.nodes}

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages.values())

    @property
    def is_training(self) -> bool:
        return self.kind == MessageType.TRAIN

    @property
    def holds_tensors(self) -> bool:
        """Whether these are training requests that may be answered with bare parts."""
        return self.is_training and wire.TensorRecord in map(type, self.content.values())

    def only(self, nodes: list[int]) -> "Requests":
        """Return the requests to some of the nodes."""
        if "messages" in vars(self):
            return Requests.of(self.messages[node] for node in nodes)
        return Requests(self.kind, nodes, self.content)


@dataclass
class Replies:
    """The answer of each node that gave one to `requests`."""

    requests: Requests
    answers: dict[int, Answer]

    @classmethod
    def of(
        cls, requests: Requests, replies: Iterable[Message], report: Report = ignore
    ) -> "Replies":
        """Match messages to the nodes that were asked. `report` hears of false senders."""
        if isinstance(replies, Replies):
            return replies
        claims, answers = defaultdict(list), dict[int, Answer]()
        for reply in replies:
            claims[reply.metadata.src_node_id].append(reply)
        for node, found in sorted(claims.items()):
            if node not in requests.messages:
                report(node, "sender", "a reply from a node that was not asked")
                continue
            if len(found) > 1:
                report(node, "sender", f"{len(found)} replies claim to come from this node")
                asked = requests.messages[node].metadata.message_id
                found = [reply for reply in found if reply.metadata.reply_to_message_id == asked]
            if len(found) == 1:
                answers[node] = found[0].error if found[0].has_error() else found[0].content
        return cls(requests, answers)

    def __iter__(self) -> Iterator[Message]:
        for node, answer in self.answers.items():
            if isinstance(answer, tuple):
                key, model = wire.only_arrays(self.requests.content)
                answer = RecordDict({key: wire.write(wire.layout_of(model), answer)})
            yield Message(answer, reply_to=self.requests.messages[node])
