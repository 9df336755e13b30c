"""A site's node: an unmodified Flower SuperNode, whose messages this process answers."""

import contextlib
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from flwr.app import Message

from fl_robust.errors import InputError
from simulations.deploy import runtime
from simulations.deploy.federation import Endpoint, SiteFolder, new_secret
from simulations.deploy.processes import LOOPBACK, child, find_program, free_port
from strategies.incidents import printable

_RETRY_SECONDS = 10


def serve(
    folder: SiteFolder, answer: Callable[[Message], Message], say: Callable[[str], None]
) -> None:
    """Take part until interrupted or refused. A server that is down or restarted is waited for."""
    has_joined = False
    with folder.only_one("node"):
        say(f"Connecting to {folder.address}.")
        while True:
            with _supernode(folder, say) as (endpoint, log):
                runtime.host_client_app(endpoint, answer, log.wait_for_message)
            if log.joined.is_set():
                has_joined = True
                say("The connection has ended. Connecting again.")
                continue
            error, permanent = _failure(folder, " ".join(log.last))
            if permanent or not has_joined:
                raise error
            say(f"{error} Trying again in {_RETRY_SECONDS} s.")
            time.sleep(_RETRY_SECONDS)


class _Log:
    """Follows a SuperNode's output, which tells at once when there is a message to answer."""

    def __init__(self, output: IO[bytes], say: Callable[[str], None]) -> None:
        self.joined, self._news, self._ended = (threading.Event() for _ in range(3))
        self.last: deque[str] = deque(maxlen=12)
        threading.Thread(target=self._follow, args=(output, say), daemon=True).start()

    def wait_for_message(self) -> bool:
        """Return True when the SuperNode has received a message, and False once it has ended."""
        # Without a time limit, Python misses a Ctrl-C that the system hands to another thread.
        while not self._news.wait(1):
            pass
        self._news.clear()
        return not self._ended.is_set()

    def _follow(self, output: IO[bytes], say: Callable[[str], None]) -> None:
        with output:
            for line in (raw.decode(errors="replace").strip() for raw in output):
                self.last.append(line)
                if runtime.JOINED in line:
                    self.joined.set()
                    say("Connected. Waiting for a run.")
                elif runtime.RECEIVED in line:
                    self._news.set()
                elif "WARNING" in line and "EXPERIMENTAL" not in line:
                    say(printable(line.partition(":")[2]))
        self._ended.set()
        self._news.set()


@contextlib.contextmanager
def _supernode(folder: SiteFolder, say: Callable[[str], None]) -> Iterator[tuple[Endpoint, _Log]]:
    with tempfile.TemporaryDirectory() as home:
        secret = Path(home) / "secret"
        endpoint = Endpoint(free_port(), new_secret(secret))
        command = [
            find_program("flower-supernode", "Install flwr in this environment."),
            *("--superlink", folder.address, "--root-certificates", folder.authority),
            *("--auth-supernode-private-key", folder.key),
            *("--host", LOOPBACK, "--port", endpoint.port),
            # In this mode it runs none of the code that a server sends it.
            *("--isolation", "process", "--superexec-auth-secret-file", secret),
        ]
        with child(command, subprocess.PIPE, FLWR_HOME=home, FLWR_LOG_LEVEL="INFO") as process:
            assert process.stdout is not None
            yield endpoint, _Log(process.stdout, say)


def _failure(folder: SiteFolder, words: str) -> tuple[Exception, bool]:
    """Return why a SuperNode has not joined, and whether the cause is permanent.

    Only a refusal by the federation's own server is permanent. Anybody on the network can show a
    false certificate, and must not be able to stop a node that way.
    """
    permanent = True
    if runtime.REFUSED not in words:
        if not (cause := runtime.clock_fault(folder)):
            return ChildProcessError(f"The SuperNode ended: {printable(words, 600)}"), False
    elif runtime.UNKNOWN_KEY in words:
        cause = "it does not know this site's key. It learns of a new site when it is restarted"
    elif "certificate has expired" in words or "certificate is not yet valid" in words:
        cause = "by this host's clock, its certificate is not valid now. Check the date"
    else:
        cause, permanent = printable(words.partition(runtime.REFUSED)[2]), False
        if "CERTIFICATE_VERIFY_FAILED" in words:
            cause = "its certificate is not this federation's, or not for this address"
    return InputError(f"Cannot join the server at {folder.address}: {cause}."), permanent
