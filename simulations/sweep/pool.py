"""Spreading cells over Ray actors, which are replaced when they die."""

import json
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.data.dataset import Data
from simulations.data.splitter import Splitter
from simulations.engines.ray_cluster import Slot, place, ray_session, require_any, reserved
from simulations.engines.threads import set_own_threads
from simulations.storage.files import locked, write_bytes, write_json
from simulations.storage.run_folder import CHECKPOINT, EXPERIMENT, MODEL, SUMMARY
from simulations.storage.sweep_file import Cell
from simulations.storage.sweep_folder import Outcome, SweepFolder
from simulations.sweep.checks import Loader, data_key
from simulations.sweep.worker import failure, run_cell

Files = dict[str, bytes]

_ATTEMPTS = 2
_POLL_SECONDS = 1.0


class Worker:
    """A Ray actor that runs cells in turn, reusing its data. A second thread answers `poll`."""

    def __init__(self, threads: int) -> None:
        self._threads, self._round = threads, 0
        self._data: dict[str, tuple[Data, Splitter]] = {}
        self._saved: Files | None = None
        self._checkpoint: int | None = None

    def ready(self) -> None:
        """Return once the imports are done."""

    def run(
        self, experiment: Experiment, shipped: list, where: Path | Files, code: dict[str, str]
    ) -> tuple[Outcome, Files | None]:
        """Run a cell in its folder or, on another machine, in a copy whose files are returned.

        `shipped` holds the data's reference in a list, so that Ray fetches it only when asked.
        """
        set_own_threads(self._threads)
        self._round, self._saved = 0, None
        if (key := shipped[0].hex()) not in self._data:
            self._data.clear()
            self._data[key] = ray.get(shipped[0]), Splitter()
        run = partial(run_cell, experiment, *self._data[key], code)
        if isinstance(where, Path):
            return run(where, self._on_round), None
        with tempfile.TemporaryDirectory(prefix="fl-robust-", ignore_cleanup_errors=True) as folder:
            write_files(copy := Path(folder), where)
            self._checkpoint = _checkpoint_time(copy)
            outcome = run(copy, partial(self._on_round, copy=copy))
            self._saved = None
            return outcome, read_files(copy)

    def poll(self) -> tuple[int, Files | None]:
        """Return the round, and a copied run's files if it has a checkpoint not yet fetched."""
        saved, self._saved = self._saved, None
        return self._round, saved

    def _on_round(self, round_: int, copy: Path | None = None) -> None:
        self._round = round_
        if copy and (saved_at := _checkpoint_time(copy)) != self._checkpoint:
            self._checkpoint, self._saved = saved_at, read_files(copy)


@dataclass
class _Actor:
    """A worker and its pending call: `ready` until it gets its first cell, and then `run`."""

    slot: Slot
    handle: Any
    call: Any
    cell: Cell | None = None
    poll: Any = None
    next_poll: float = 0.0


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
                elif actor.cell and not actor.poll and time.monotonic() > actor.next_poll:
                    actor.poll = actor.handle.poll.remote()
                    actor.next_poll = time.monotonic() + _POLL_SECONDS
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
            where = read_files(path) if self._copies else path
            code = self.code[cell.name]
            actor.call = actor.handle.run.remote(experiment, [self._shipped[1]], where, code)
            actor.cell, actor.next_poll = cell, time.monotonic() + _POLL_SECONDS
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


def read_files(path: Path) -> Files:
    """Return the files of a run that nothing is writing to."""
    return {file.name: file.read_bytes() for file in path.glob("[!.]*") if file.is_file()}


def write_files(path: Path, files: Files) -> None:
    """Write a run's files in an order that lets it resume, wherever the writing is cut short."""
    if SUMMARY in files:
        write_json(path / SUMMARY, json.loads(files[SUMMARY]) | {"status": "unfinished"})
    order = {EXPERIMENT: 0, CHECKPOINT: 2, MODEL: 3, SUMMARY: 4}
    for name in sorted(files, key=lambda name: order.get(name, 1)):
        write_bytes(path / Path(name).name, files[name])


def _checkpoint_time(folder: Path) -> int | None:
    return (folder / CHECKPOINT).stat().st_mtime_ns if (folder / CHECKPOINT).exists() else None
