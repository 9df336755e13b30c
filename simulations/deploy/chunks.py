"""Packing a message's content into a few salted chunks of bytes.

Flower sends each array and record in its own HTTP request, three times on the way to a client. It
stores each under its hash, and a node that guesses the hash may read or block it. Chunks need few
requests and fit through the proxy, and the salt hides their hashes. They are not encrypted.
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
    """Undo `pack`. Malformed input may raise any exception."""
    records: Any = [packed[str(i)] for i in range(len(packed))]
    if len(set(map(id, records))) < len(records):
        raise ValueError("it repeats a piece")
    return from_bytes(b"".join(record["piece"] for record in records))
