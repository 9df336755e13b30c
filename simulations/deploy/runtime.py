"""Hosting the ServerApp and the ClientApp through Flower's private Control and Runtime clients.

Under `--isolation process` a SuperLink or SuperNode starts no app, and another process fetches its
tasks. Flower's own starts a new Python for each message, whereas ours answers them all itself.
"""

import contextlib
import os
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from flwr.app import Message
from flwr.common import serde
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE, SubStatus
from flwr.proto import control_pb2 as control
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fab_pb2 import Fab
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.date import now
from flwr.supercore.exit.exit_code import ExitCode
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.retry import RetryInvoker, constant
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime import run_clientapp

from simulations.deploy.federation import Endpoint, SiteFolder
from simulations.deploy.processes import LOOPBACK

JOINED, RECEIVED = "SuperNode ID:", "Received successfully"
REFUSED = f"Exit Code: {ExitCode.SUPERNODE_CONNECTION_ERROR}"
UNKNOWN_KEY = "Failed to activate SuperNode"
"""What a SuperNode logs."""

# A run needs a bundle, which every node is sent. This one holds no code, and nothing loads it.
_BUNDLE = b"""
[project]
name = "fl-robust"
version = "1.0.0"
[tool.flwr.app]
publisher = "fl-robust"
components = { serverapp = "none:none", clientapp = "none:none" }
"""


def register(endpoint: Endpoint, keys: Iterable[bytes]) -> None:
    """Let the holders of these keys connect to a SuperLink."""
    with _client(ControlHttpClient, endpoint) as client:
        for key in keys:
            client.RegisterNode(control.RegisterNodeRequest(public_key=key))


def clock_fault(site: SiteFolder) -> str | None:
    """Say how this host's clock is off, if it is by more than the server tolerates.

    A SuperNode that is refused for this logs only a graceful exit, so we ask the server's time.
    """
    trust = ssl.create_default_context(cafile=site.authority)
    try:
        reply = httpx.post(f"https://{site.address}/v1/fleet/activate-node", verify=trust)
        ahead = (now() - parsedate_to_datetime(reply.headers["date"])).total_seconds()
    except (httpx.HTTPError, KeyError):  # the server is down, or only its proxy answers
        return None
    if -TIMESTAMP_TOLERANCE < ahead < SYSTEM_TIME_TOLERANCE:
        return None
    return (
        f"this host's clock is about {abs(ahead):,.0f} s {'ahead of' if ahead > 0 else 'behind'} "
        f"the server's. It may be at most {SYSTEM_TIME_TOLERANCE} s ahead, or "
        f"{TIMESTAMP_TOLERANCE} s behind. Set both clocks, as with NTP, and start the node again"
    )


@contextlib.contextmanager
def hosted_run(endpoint: Endpoint) -> Iterator[Grid]:
    """Start a run at a SuperLink, and be its ServerApp for the length of the block."""
    from flwr.cli.build import build_fab_from_files
    from flwr.superlink.grid import HttpGrid

    bundle = Fab(content=build_fab_from_files({"pyproject.toml": _BUNDLE})[0])
    try:
        with _client(ControlHttpClient, endpoint) as client, _task_source(endpoint) as source:
            client.StartRun(control.StartRunRequest(fab=bundle))
            token = _acquire(source, TaskType.SERVER_APP)
        grid = HttpGrid(f"{LOOPBACK}:{endpoint.port}", False, endpoint.authority, token=token)
        grid._retry_invoker = _briefly_retrying()
        with contextlib.closing(grid), _task(grid._runtime_client):
            given = grid._runtime_client.PullTaskInput(runtime.PullTaskInputRequest())
            TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, given.run.run_id
            TaskIdentity.node_id = given.context.node_id
            grid.set_run(serde.run_from_proto(given.run))
            yield grid
    except httpx.HTTPError as error:
        raise ConnectionError(f"The server stopped answering ({error}). Start it again.") from None


def host_client_app(
    endpoint: Endpoint, answer: Callable[[Message], Message], wait_for_message: Callable[[], bool]
) -> None:
    """Answer a SuperNode's messages, until it fails or `wait_for_message` returns False."""
    token = _Token()
    with _task_source(endpoint) as source, _client(RuntimeHttpClient, endpoint, token) as client:
        while wait_for_message():
            try:
                token.value = _acquire(source, TaskType.CLIENT_APP)
                if token.value:
                    with _task(client):
                        message, context, _, _ = run_clientapp.pull_task_input(client)
                        run_clientapp.push_message(client, answer(message), context)
            except Exception:  # the caller starts a new SuperNode
                return


class _Token:
    """Signs requests for the task at hand, so that one connection serves all tasks."""

    value = ""

    def intercept(self, context: Any, call_next: Any) -> Any:
        return RuntimeTokenHttpInterceptor(self.value).intercept(context, call_next)


def _client(kind: Any, endpoint: Endpoint, *interceptors: Any) -> Any:
    others = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if others != "*" and LOOPBACK not in others.split(","):  # or a web proxy would get our calls
        os.environ["no_proxy"] = f"{LOOPBACK},{others}"
    address, authority = f"{LOOPBACK}:{endpoint.port}", endpoint.authority
    return kind.from_server_address(
        address, authority is None, authority, interceptors, retry_invoker=_briefly_retrying()
    )


def _briefly_retrying() -> RetryInvoker:
    """Retry briefly, as an idle connection may close when reused. Flower would retry for ever."""
    return RetryInvoker(lambda: constant(0.1), httpx.TransportError, max_tries=3, max_time=None)


def _task_source(endpoint: Endpoint) -> RuntimeHttpClient:
    proof = SuperExecAuthHttpInterceptor(
        master_secret=endpoint.secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
    )
    return _client(RuntimeHttpClient, endpoint, proof)


def _acquire(source: RuntimeHttpClient, kind: TaskType) -> str:
    return source.AcquireTask(runtime.AcquireTaskRequest(supported_task_types=[kind])).token


@contextlib.contextmanager
def _task(client: RuntimeHttpClient) -> Iterator[None]:
    """Keep a task alive during the block, and then report how it ended."""
    done, status = threading.Event(), SubStatus.FAILED

    def beat() -> None:
        while not done.wait(10):
            with contextlib.suppress(httpx.HTTPError):
                client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
        status = SubStatus.COMPLETED
    finally:
        done.set()
        with contextlib.suppress(httpx.HTTPError):
            client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status=status))
