"""A site's node: Flower's SuperNode as it comes, and this process to answer its messages."""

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
from simulations.deploy.endpoint import Endpoint, new_secret
from simulations.deploy.federation import LOOPBACK, SiteFolder
from simulations.deploy.processes import child, find_program, free_port
from strategies.incidents import printable

_RETRY_SECONDS = 10


def serve(
    folder: SiteFolder, answer: Callable[[Message], Message], say: Callable[[str], None]
) -> None:
    """Take part until interrupted or refused. A server that is down or restarted is waited for."""
    known = False
    with folder.only_one("node"):
        say(f"Connecting to {folder.address}.")
        while True:
            with _supernode(folder, say) as (endpoint, log):
                _work(endpoint, log, answer)
            if log.joined.is_set():
                known = True
                say("The connection has ended. Connecting again.")
                continue
            error, lasting = _failure(folder, " ".join(log.last))
            if lasting or not known:
                raise error
            say(f"{error} Trying again in {_RETRY_SECONDS} s.")
            time.sleep(_RETRY_SECONDS)


class _Log:
    """Follows a SuperNode's output, which tells at once when there is a message to answer."""

    def __init__(self, output: IO[bytes], say: Callable[[str], None]) -> None:
        self.joined, self.news, self.ended = (threading.Event() for _ in range(3))
        self.last: deque[str] = deque(maxlen=12)
        threading.Thread(target=self._follow, args=(output, say), daemon=True).start()

    def _follow(self, output: IO[bytes], say: Callable[[str], None]) -> None:
        with output:
            for line in (raw.decode(errors="replace").strip() for raw in output):
                self.last.append(line)
                if runtime.JOINED in line:
                    self.joined.set()
                    say("Connected. Waiting for a run.")
                elif runtime.RECEIVED in line:
                    self.news.set()
                elif "WARNING" in line and "EXPERIMENTAL" not in line:
                    say(printable(line.partition(":")[2]))
        self.ended.set()
        self.news.set()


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


def _work(endpoint: Endpoint, log: _Log, answer: Callable[[Message], Message]) -> None:
    """Answer messages until the SuperNode ends or fails."""
    with contextlib.closing(runtime.Worker(endpoint)) as worker:
        while not log.ended.is_set():
            # Without a time limit, Python misses a Ctrl-C that the system hands to another thread.
            if log.news.wait(1) and not log.ended.is_set():
                log.news.clear()
                try:
                    worker.answer(answer)
                except ConnectionError:
                    return


def _failure(folder: SiteFolder, words: str) -> tuple[Exception, bool]:
    """Return why a SuperNode has not joined, and whether that will last.

    Only what comes from the federation's own server counts as lasting. Anybody on the network can
    show a false certificate, and must not be able to end a node that way.
    """
    lasting = True
    if runtime.REFUSED not in words:
        if not (cause := runtime.clock_fault(folder)):
            return ChildProcessError(f"The SuperNode ended: {printable(words, 600)}"), False
    elif runtime.UNKNOWN_KEY in words:
        cause = "it does not know this site's key. It learns of a new site when it is restarted"
    elif "certificate has expired" in words or "certificate is not yet valid" in words:
        cause = "by this host's clock, its certificate is not valid now. Check the date"
    elif "CERTIFICATE_VERIFY_FAILED" in words:
        cause, lasting = "its certificate is not this federation's, or not for this address", False
    else:
        cause, lasting = printable(words.partition(runtime.REFUSED)[2]), False
    return InputError(f"Cannot join the server at {folder.address}: {cause}."), lasting
