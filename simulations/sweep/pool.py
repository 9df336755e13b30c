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
class _Seat:
    """An actor and its call under way: `ready` while it has no cell, and else `run`."""

    slot: Slot
    actor: Any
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
        self._queue, self._seats = deque(cells), list[_Seat]()
        self._deaths: Counter[str | None] = Counter()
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
            self._kind: Any = ray.remote(Worker)
            with reserved(placement) as slots:
                self._most_deaths = _ATTEMPTS * len(slots)
                try:
                    for slot in slots:
                        self._hire(slot)
                    while self._queue or any(seat.cell for seat in self._seats):
                        self._step()
                finally:
                    self._shipped = None
                    for seat in self._seats:
                        ray.kill(seat.actor)

    def _hire(self, slot: Slot) -> None:
        kind = self._kind.options(**slot.options(), max_concurrency=2)  # one thread answers polls
        actor = kind.remote(max(1, int(slot.placement.cpus)))
        self._seats.append(_Seat(slot, actor, actor.ready.remote()))

    def _step(self) -> None:
        calls = [call for seat in self._seats for call in (seat.call, seat.poll) if call]
        done, _ = ray.wait(calls, timeout=_POLL_SECONDS)
        if not done and not any(seat.cell for seat in self._seats):
            require_any([seat.slot for seat in self._seats])
        for seat in list(self._seats):
            try:
                if seat.call in done:
                    self._finish(seat, ray.get(seat.call))
                elif seat.cell and seat.poll in done:
                    (round_, files), seat.poll = ray.get(seat.poll), None
                    self._store(seat.cell, files)
                    self.on_round(seat.cell, round_)
                elif seat.cell and not seat.poll and time.monotonic() > seat.polled + _POLL_SECONDS:
                    seat.poll, seat.polled = seat.actor.poll.remote(), time.monotonic()
            except RayError as error:
                self._replace(seat, error)

    def _finish(self, seat: _Seat, reply: tuple[Outcome, Files | None] | None) -> None:
        cell, seat.cell, seat.poll = seat.cell, None, None
        self._give_next(seat)
        if cell and reply:
            self._store(cell, reply[1])
            self.on_end(cell, reply[0])
        self._deaths[None] = 0

    def _give_next(self, seat: _Seat) -> None:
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
            seat.call = seat.actor.run.remote(experiment, [self._shipped[1]], place, code)
            seat.cell, seat.polled = cell, time.monotonic()
            return
        self._dismiss(seat)
        seat.slot.release()

    def _dismiss(self, seat: _Seat) -> None:
        self._seats.remove(seat)
        ray.kill(seat.actor)

    def _store(self, cell: Cell, files: Files | None) -> None:
        if files:
            with locked(path := self.folder.run(cell.name).path):
                write_files(path, files)

    def _replace(self, seat: _Seat, error: RayError) -> None:
        """Try a dead actor's cell once more, from its last checkpoint."""
        self._dismiss(seat)
        cell, cause = seat.cell, str(error).strip().splitlines()[-1]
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
            self._hire(seat.slot)
        else:
            seat.slot.release()
