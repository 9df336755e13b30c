"""Spreading cells over Ray actors, which are replaced when they die."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.engines.ray_cluster import Slot, place, ray_session, require_any, reserved
from simulations.storage.files import locked
from simulations.storage.sweep_file import Cell
from simulations.storage.sweep_folder import Outcome, SweepFolder
from simulations.sweep.checks import Loader, data_key
from simulations.sweep.worker import Files, Worker, failure, read_files, write_files

_ATTEMPTS = 2
_POLL_SECONDS = 1.0


@dataclass
class _Actor:
    """A worker and its pending call: `ready` until it gets its first cell, and then `run`."""

    slot: Slot
    handle: Any
    call: Any
    cell: Cell | None = None
    poll: Any = None
    polled: float = 0.0


@dataclass
class Pool:
    """Runs cells on Ray. Only the driver reads the data, and all results end in its folder."""

    folder: SweepFolder
    settings: Experiment
    load: Loader
    code: dict[str, dict[str, str]]
    on_round: Callable[[Cell, int], None]
    on_end: Callable[[Cell, Outcome], None]

    def run(self, cells: list[Cell], run_bytes: float) -> None:
        self._queue, self._actors = deque(cells), list[_Actor]()
        self._deaths: Counter[str | None] = Counter()  # by cell; None: while starting
        self._shipped: tuple[tuple, Any] | None = None
        with ray_session(self.settings.ray_address):
            placement = place(
                jobs=len(cells),
                workers=self.settings.workers,
                device=self.settings.device,
                actor_bytes=run_bytes,
            )
            # A Ray that the caller has started may span machines as well.
            self._copies = bool(self.settings.ray_address) or len(ray.nodes()) > 1
            self._remote: Any = ray.remote(Worker)
            with reserved(placement) as slots:
                self._most_deaths = _ATTEMPTS * len(slots)
                try:
                    for slot in slots:
                        self._start(slot)
                    while self._queue or any(actor.cell for actor in self._actors):
                        self._step()
                finally:
                    self._shipped = None
                    for actor in self._actors:
                        ray.kill(actor.handle)

    def _start(self, slot: Slot) -> None:
        kind = self._remote.options(**slot.options(), max_concurrency=2)  # one thread answers polls
        handle = kind.remote(max(1, int(slot.placement.cpus)))
        self._actors.append(_Actor(slot, handle, handle.ready.remote()))

    def _step(self) -> None:
        calls = [call for actor in self._actors for call in (actor.call, actor.poll) if call]
        done, _ = ray.wait(calls, timeout=_POLL_SECONDS)
        if not done and not any(actor.cell for actor in self._actors):
            require_any([actor.slot for actor in self._actors])
        for actor in list(self._actors):
            try:
                if actor.call in done:
                    self._finish(actor, ray.get(actor.call))
                elif actor.cell and actor.poll in done:
                    (round_, files), actor.poll = ray.get(actor.poll), None
                    self._store(actor.cell, files)
                    self.on_round(actor.cell, round_)
                elif (
                    actor.cell
                    and not actor.poll
                    and time.monotonic() > actor.polled + _POLL_SECONDS
                ):
                    actor.poll, actor.polled = actor.handle.poll.remote(), time.monotonic()
            except RayError as error:
                self._replace(actor, error)

    def _finish(self, actor: _Actor, reply: tuple[Outcome, Files | None] | None) -> None:
        cell, actor.cell, actor.poll = actor.cell, None, None
        self._give_next(actor)
        if cell and reply:
            self._store(cell, reply[1])
            self.on_end(cell, reply[0])
        self._deaths[None] = 0

    def _give_next(self, actor: _Actor) -> None:
        while self._queue:
            cell = self._queue.popleft()
            experiment, path = cell.experiment, self.folder.run(cell.name).path
            try:
                if self._shipped is None or self._shipped[0] != data_key(experiment):
                    self._shipped = data_key(experiment), ray.put(self.load(experiment))
            except InputError as error:
                self.on_end(cell, failure(error))
                continue
            if experiment.device.startswith("cuda"):  # an actor sees only the GPU that it is given
                experiment = experiment.model_copy(update={"device": "cuda"})
            place = read_files(path) if self._copies else path
            code = self.code[cell.name]
            actor.call = actor.handle.run.remote(experiment, [self._shipped[1]], place, code)
            actor.cell, actor.polled = cell, time.monotonic()
            return
        self._stop(actor)
        actor.slot.release()

    def _stop(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        ray.kill(actor.handle)

    def _store(self, cell: Cell, files: Files | None) -> None:
        if files:
            with locked(path := self.folder.run(cell.name).path):
                write_files(path, files)

    def _replace(self, actor: _Actor, error: RayError) -> None:
        """Try a dead actor's cell once more, from its last checkpoint."""
        self._stop(actor)
        cell, cause = actor.cell, str(error).strip().splitlines()[-1]
        self._deaths[cell.name if cell else None] += 1
        if cell is None:
            if self._deaths[None] > self._most_deaths:
                raise InputError(
                    f"Ray's workers do not start: {cause}\nEach machine needs fl-robust."
                )
        elif self._deaths[cell.name] < _ATTEMPTS:
            self._queue.appendleft(cell)
        else:
            self.on_end(cell, failure(f"Its worker died {_ATTEMPTS} times. {cause}"))
        if self._queue:
            self._start(actor.slot)
        else:
            actor.slot.release()
