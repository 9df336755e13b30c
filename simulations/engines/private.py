"""The simulations' uses of Flower's and Ray's private interfaces. Each has a test of its effect."""

import os
from typing import Any

from flwr.app import RecordDict
from flwr.common import serde
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict
from flwr.supercore.task_identity import TaskIdentity


def to_bytes(content: RecordDict) -> bytes:
    return serde.recorddict_to_proto(content).SerializeToString()


def from_bytes(data: bytes) -> RecordDict:
    return serde.recorddict_from_proto(ProtoRecordDict.FromString(data))


def allow_messages() -> None:
    """Let `Message`s be built outside Flower's runtimes, which otherwise set this identity."""
    for field in ("task_id", "run_id", "node_id"):
        if getattr(TaskIdentity, f"_{field}") is None:
            setattr(TaskIdentity, field, 1)


def keep_ray_private() -> None:
    """Make a Ray that this process starts listen on loopback alone, and contact nothing.

    Ray starts its dashboard process even when the dashboard is off, and that process requests
    cloud metadata addresses even when usage statistics are off. No setting prevents either.
    """
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    from ray._private import node, ray_constants

    def no_dashboard(self: Any, **options: Any) -> None:
        self._webui_url = ""

    ray_constants.ENABLE_RAY_CLUSTER = False
    node.Node.start_api_server = no_dashboard  # type: ignore[method-assign]
