"""The sites of a run, as a Grid whose node ids are their client numbers."""

from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.serverapp import Grid

from simulations.deploy.chunks import pack, unpack
from simulations.deploy.run_config import RUN_CONFIG, SITE_DATA, RunConfig
from strategies.exchange import ExchangeGrid, guard
from strategies.incidents import printable

_OTHER_DATA = "Its data has changed since this run began. Restore it, or begin another run."


class SiteGrid(ExchangeGrid):
    """Identifies each client by its public key. No other node is ever sent anything.

    Args:
        keys: The sites' public keys by name, in the order of their client numbers.
        run_config: Sent with each request, and may be replaced between them.

    Attributes:
        fingerprints: The digest of each site's data in its first reply. Later replies must match.
    """

    def __init__(self, grid: Grid, keys: Mapping[str, bytes], run_config: RunConfig) -> None:
        super().__init__()
        self.names, self.run_config = list(keys), run_config
        self.fingerprints: dict[str, str] = {}
        self._nodes, self._exchange = grid.get_nodes, guard(grid)
        self._keys = list(keys.values())

    def get_node_ids(self) -> range:
        """List every client, so that a site that is away is recorded as missing."""
        return range(self.run_config.roster.clients)

    def online(self) -> dict[int, int]:
        """Return the SuperLink's node id for each client that is connected."""
        nodes: Any = self._nodes()
        ids = {node.public_key: node.node_id for node in nodes}
        return {client: ids[key] for client, key in enumerate(self._keys) if key in ids}

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        online, asked, sent = self.online(), {}, []
        run_config = ConfigRecord({"json": self.run_config.model_dump_json()})
        packed: dict[int, RecordDict] = {}
        for message in messages:
            client, content = message.metadata.dst_node_id, message.content
            if (node := online.get(client)) is not None:
                if id(content) not in packed:
                    packed[id(content)] = pack(RecordDict({**content, RUN_CONFIG: run_config}))
                asked[node], kind = message, message.metadata.message_type
                sent.append(Message(packed[id(content)], node, kind, group_id=str(client)))
        return [
            self._unpacked(reply, asked[reply.metadata.src_node_id])
            for reply in self._exchange.send_and_receive(sent, timeout=timeout)
        ]

    def _unpacked(self, reply: Message, request: Message) -> Message:
        if reply.has_error():
            return Message(reply.error, reply_to=request)
        try:
            content, site = unpack(reply.content), self.names[request.metadata.dst_node_id]
            if SITE_DATA in content:
                data = printable(content.pop(SITE_DATA)["fingerprint"], 64)
                if self.fingerprints.setdefault(site, data) != data:
                    return Message(Error(0, _OTHER_DATA), reply_to=request)
            return Message(content, reply_to=request)
        except Exception as error:
            reason = f"its reply could not be read: {type(error).__name__}: {error}"
            return Message(Error(0, reason), reply_to=request)
