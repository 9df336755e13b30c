"""A whole federation on this machine: the simulation's clients, each in its own processes."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from fl_robust.memory import require_memory
from simulations.config import Experiment
from simulations.data.prepared import save_shard
from simulations.deploy import federation, proxy
from simulations.deploy.engine import SiteEngine
from simulations.deploy.federation import ServerFolder, SiteFolder
from simulations.deploy.processes import LOOPBACK, PYTHON, Program, free_port, running
from simulations.deploy.queries import Timeouts
from simulations.deploy.server import serving
from simulations.deploy.site import SHARD
from simulations.engines.processes import no_processes_left
from simulations.experiment import memory
from simulations.experiment.plan import Plan
from simulations.storage.run_folder import RunFolder

_NODE_BYTES = 400e6
"""About what a SuperNode and its worker take, before any data."""


class LocalSites(SiteEngine):
    """Splits the data as the simulation does, gives each node its part, and scores centrally.

    Each attacker is a separate node too, unless they `collude` within this process.
    """

    def __init__(
        self,
        experiment: Experiment,
        *,
        collude: str | None = None,
        timeouts: Timeouts | None = None,
        say: Callable[[str], None] = print,
    ) -> None:
        proxy.find_haproxy()
        self.plan = plan = Plan.of(experiment)
        super().__init__(plan.experiment, plan.roster, collude, timeouts, say)
        self._nodes = plan.roster.honest if collude else plan.roster.clients
        needed = self._nodes * _NODE_BYTES + memory.run_bytes(plan)
        require_memory(needed, f"{self._nodes:,} nodes", "Use fewer clients or a smaller model.")
        if plan.roster.attackers:
            plan.attackers()
        self.data_fingerprint = f"deployed with drill {collude}: {plan.data.fingerprint}"

    @contextlib.contextmanager
    def connect(self, folder: RunFolder) -> Iterator[None]:
        logs = folder.path / "logs"
        logs.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(no_processes_left())
            names = [f"client {i}" for i in range(self._nodes)]
            sites = federation.create(root, f"{LOOPBACK}:{free_port()}", names)
            server = ServerFolder.at(root)
            programs = stack.enter_context(serving(server, logs=logs))
            nodes = [stack.enter_context(self._node(i, s, logs)) for i, s in enumerate(sites)]
            for node in nodes:  # on exit, signal them all before waiting for any
                stack.callback(node.process.terminate)
            with self._connected(folder, server, server.site_keys(), [*programs, *nodes]):
                yield

    def _node(
        self, client: int, site: SiteFolder, logs: Path
    ) -> contextlib.AbstractContextManager[Program]:
        plan, shard, name = self.plan, site.path / f"data{SHARD}", site.path.name
        honest = client < plan.roster.honest
        rows = plan.spans[client] if honest else slice(None)
        save_shard(shard, plan.data.x_train[rows], plan.data.y_train[rows])
        command = [
            *(*PYTHON, "-c", "from simulations.cli import main; main()", "deploy", "node"),
            *(site.path, f"data={shard}", f"device={plan.experiment.device}"),
            *([] if honest else [f"attack={plan.experiment.attack}"]),
            *(f"--code={file.path}" for file in plan.experiment.code_files()),
        ]
        threads = str(max(1, (psutil.cpu_count(logical=False) or 1) // self._nodes))
        env = {"OMP_NUM_THREADS": threads, "TMPDIR": str(site.path)}
        return running(f"The node of {name}", command, logs / f"{name}.log", **env)
