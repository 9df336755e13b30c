"""A sweep from start to end: find what is left to do, do it, and keep the table up to date."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fl_robust.errors import InputError
from simulations.config import split_reference
from simulations.storage.files import locked
from simulations.storage.folders import unusable
from simulations.storage.identity import CODE, stamps
from simulations.storage.run_folder import CHECKPOINT, ENDED, MODEL
from simulations.storage.sweep_file import Cell, Sweep
from simulations.storage.sweep_folder import (
    REPORT,
    Outcome,
    Row,
    SweepFolder,
    default_folder,
    rows_of,
)

_SAVE_SECONDS = 5.0


@dataclass(frozen=True)
class Progress:
    """The progress of one `run_sweep` call. `total` leaves out runs that had already ended."""

    done: int
    total: int
    share: float
    """The share of all rounds that is done, including those of the runs under way."""
    seconds_left: float | None
    cell: Cell | None = None
    """The cell that has just ended, if one has."""
    outcome: Outcome | None = None


def run_sweep(
    sweep: Sweep,
    out: Path | str | None = None,
    *,
    on_progress: Callable[[Progress], None] | None = None,
    report: bool = False,
) -> list[Row]:
    """Run what is left of `sweep` in the folder `out`, and return the rows of `results.csv`."""
    job = _SweepRun(sweep, out, on_progress)
    folder = job.folder
    if folder.manifest() is None:  # check first: locking would create the folder
        job.plan()
    with locked(folder.path):
        if folder.manifest():
            job.plan()
            folder.set_aside(sweep)
        job.save()
        try:
            job.run()
        finally:
            job.save()
        if report:
            from simulations.report import write_sweep_report

            write_sweep_report(folder.path)
    return rows_of(sweep, job.outcomes)


def preview_sweep(sweep: Sweep, out: Path | str | None = None) -> list[Row]:
    """Make all of a sweep's checks, and write nothing. The rows that would run are `pending`."""
    job = _SweepRun(sweep, out, None)
    job.plan()
    return rows_of(sweep, job.outcomes)


class _SweepRun:
    """One call's work on a sweep: `plan` finds the cells that are left, and `run` runs them."""

    def __init__(
        self, sweep: Sweep, out: Path | str | None, on_progress: Callable[[Progress], None] | None
    ) -> None:
        self.sweep, self.on_progress = sweep, on_progress
        self.folder = SweepFolder(default_folder(sweep) if out is None else out)
        self.todo: list[Cell] = []
        self.outcomes: dict[str, Outcome] = {}

    def plan(self) -> None:
        """Find the cells to run. A mistake is raised here, before anything is written."""
        sweep, folder = self.sweep, self.folder
        if conflict := folder.conflict(sweep):
            raise unusable(conflict)
        self.outcomes = folder.outcomes(sweep)
        known = (folder.manifest() or {}).get("sources", {})
        now = stamps(cell.experiment for cell in sweep.cells)
        touched = {path for path in now if known.get(path, now[path]) != now[path]}
        self.sources = known | now
        # What a function reads or imports shows only in the data that it returns.
        touched |= {r[0] for cell in sweep.cells if (r := split_reference(cell.experiment.data))}
        own_code = any(CODE in outcome for outcome in self.outcomes.values())
        lost_model = folder.runs_with(CHECKPOINT) - folder.runs_with(MODEL)  # resuming restores it
        self.outcomes |= {name: {"status": "pending"} for name in lost_model & self.outcomes.keys()}
        left = [cell for cell in sweep.cells if self.outcomes[cell.name]["status"] not in ENDED]
        idle = all(self.outcomes[cell.name]["status"] == "impossible" for cell in left)
        if idle and not (touched or own_code):
            return
        self._check_rounds(left)

        from simulations.experiment.building import choose_device
        from simulations.storage.fingerprints import file_digests
        from simulations.sweep import checks

        if left and not sweep.base.ray_address:
            choose_device(sweep.base.device)
        self.load = checks.Loader()
        checks.check_names(sweep.cells)
        checks.check_code(folder, sweep.cells)
        checks.check_unchanged(folder, touched, self.load)
        problems, self.run_bytes = checks.check_feasible(folder, left, self.load)
        self.outcomes |= {cell.name: {"status": "pending"} for cell in left} | problems
        self._check_possible(problems)
        self.todo = checks.in_order(cell for cell in left if cell.name not in problems)
        self.code = checks.digests_by_cell(self.todo, file_digests)

    def _check_rounds(self, cells: list[Cell]) -> None:
        for cell in cells:
            if self.outcomes[cell.name]["status"] == "pending":
                summary = self.folder.run(cell.name).summary() or {}
                if summary.get("rounds", 0) > cell.experiment.rounds:
                    raise InputError(
                        f"Runs in {self.folder.path} have trained {summary['rounds']} rounds, past "
                        f"rounds = {cell.experiment.rounds}. Raise rounds, or choose another --out."
                    )

    def _check_possible(self, problems: dict[str, Outcome]) -> None:
        """Refuse the sweep if none of the cells of some model can run."""
        usable = {cell.experiment.model for cell in self.sweep.cells if cell.name not in problems}
        for cell in self.sweep.cells:
            if cell.experiment.model not in usable:
                raise InputError(problems[cell.name]["reason"])

    def save(self) -> None:
        start, self._unsaved = time.monotonic(), False
        self.folder.save(self.sweep, self.outcomes, self.sources)
        self._due = start + max(_SAVE_SECONDS, 50 * (time.monotonic() - start))

    def run(self) -> None:
        if not self.todo:
            return
        self.folder.reset_unsaved(self.todo)
        self._rounds = sum(cell.experiment.rounds for cell in self.todo)
        self._ended = self._rounds_ended = 0
        self._under_way: dict[str, int] = {}
        self._first: tuple[float, float] | None = None
        self._reported = 0.0
        self._report_progress()
        settings = self.sweep.base
        if settings.ray_address or (len(self.todo) > 1 and settings.workers != 1):
            from simulations.sweep.pool import Pool

            pool = Pool(self.folder, settings, self.load, self.code, self._on_round, self._on_end)
            pool.run(self.todo, self.run_bytes)
        else:
            for cell in self.todo:
                self._on_end(cell, self._run_here(cell))

    def _run_here(self, cell: Cell) -> Outcome:
        from simulations.sweep.worker import failure, run_cell

        try:
            data = self.load(cell.experiment)
        except InputError as error:
            return failure(error)
        code, path = self.code[cell.name], self.folder.run(cell.name).path
        on_round = partial(self._on_round, cell)
        return run_cell(cell.experiment, data, self.load.splitter, code, path, on_round)

    def _on_round(self, cell: Cell, round_: int) -> None:
        self._under_way[cell.name] = round_
        if time.monotonic() > self._reported + 0.25:
            self._report_progress()

    def _on_end(self, cell: Cell, outcome: Outcome) -> None:
        self.outcomes[cell.name], self._unsaved = outcome, True
        self._under_way.pop(cell.name, None)
        self._ended += 1
        self._rounds_ended += cell.experiment.rounds
        if ((path := self.folder.run(cell.name).path) / REPORT).exists():
            from simulations.report import write_run_report

            write_run_report(path)  # the page was written when the run was shorter
        self._report_progress(cell, outcome)

    def _report_progress(self, cell: Cell | None = None, outcome: Outcome | None = None) -> None:
        """Save if that is due, and call `on_progress`. The estimate leaves out start-up time."""
        self._reported = now = time.monotonic()
        if self._unsaved and now > self._due:
            self.save()
        share = (self._rounds_ended + sum(self._under_way.values())) / self._rounds
        left = None
        if share and self._first is None:
            self._first = now, share
        elif self._first and share > self._first[1]:
            left = (now - self._first[0]) / (share - self._first[1]) * (1 - share)
        if self.on_progress:
            self.on_progress(Progress(self._ended, len(self.todo), share, left, cell, outcome))
