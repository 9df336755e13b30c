"""A message's content as a few salted pieces of bytes.

Flower makes a request of each array and record, three times over on the way to a client, and
stores each under its hash, where any node that can guess it may read or block it. Pieces take few
requests, fit through the proxy, and cannot be guessed. This is no encryption.
"""

import secrets
from typing import Any

from flwr.app import ConfigRecord, RecordDict

from simulations.deploy.proxy import PIECE_BYTES
from simulations.engines.private import from_bytes, to_bytes


def pack(content: RecordDict) -> RecordDict:
    data, packed = to_bytes(content), RecordDict()
    for i, start in enumerate(range(0, len(data) or 1, PIECE_BYTES)):
        piece = data[start : start + PIECE_BYTES]
        packed[str(i)] = ConfigRecord({"salt": secrets.token_bytes(16), "piece": piece})
    return packed


def unpack(packed: RecordDict) -> RecordDict:
    """Return the content. What `pack` did not make may raise any exception."""
    records: Any = [packed[str(i)] for i in range(len(packed))]
    if len(set(map(id, records))) < len(records):
        raise ValueError("it repeats a piece")
    return from_bytes(b"".join(record["piece"] for record in records))
