"""`fl-robust sweep`."""

import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulations.cli.common import Out, Words, progress_bar, split_words
from simulations.cli.report import report as write_report

if TYPE_CHECKING:
    from simulations.sweep import Progress, Row, Sweep

_LOG_SECONDS = 15.0
_MOST_REASONS = 8


def sweep(
    words: Words = None,
    out: Out = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the grid and list what would run.")
    ] = False,
    report: Annotated[bool, typer.Option(help="End by writing report.html.")] = True,
) -> None:
    """Run every combination of the lists under [sweep]. Repeat the command to resume."""
    from simulations.storage.sweep_folder import EARLIER, RESULTS
    from simulations.sweep import default_folder, load_sweep, preview_sweep

    grid = load_sweep(*split_words(words))
    out = (out or default_folder(grid)).absolute()
    print(f"Sweep    {len(grid.cells):,} cells over {', '.join(grid.keys)}", flush=True)
    if dry_run:
        rows = preview_sweep(grid, out)
        for cell, row in zip(grid.cells, rows, strict=True):
            if row["status"] == "pending":
                print(f"would run  {_keys(cell.values)}")
        print(tally(rows), f"Folder   {out}", sep="\n")
        return
    rows = run_with_progress(grid, out)
    print(tally(rows), f"Results  {out / RESULTS}", sep="\n", flush=True)
    if (out / EARLIER).exists():
        print(f"Earlier runs that this grid leaves out are kept, and listed in {EARLIER}.")
    if report:
        write_report(out)
    if any(row["status"] == "failed" for row in rows):
        raise typer.Exit(1)


def run_with_progress(grid: "Sweep", out: Path) -> list["Row"]:
    """Run a sweep behind a bar on a terminal, and else with a line now and then."""
    from simulations.sweep import run_sweep

    failed, logged = 0, -_LOG_SECONDS
    with progress_bar(counts=False) as bar:
        task = bar.add_task("checking the grid", total=1)

        def show(now: "Progress") -> None:
            nonlocal failed, logged
            if now.cell and now.outcome and now.outcome["status"] == "failed":
                failed += 1
                if failed <= _MOST_REASONS:
                    bar.console.out(f"Failed: {_keys(now.cell.values)}: {now.outcome['reason']}")
            line = f"{now.done:,}/{now.total:,} runs" + f", {failed} failed" * bool(failed)
            if now.seconds_left is not None:
                line += f", {timedelta(seconds=round(now.seconds_left))} left"
            bar.update(task, completed=now.share, description=line)
            if bar.disable and time.monotonic() > logged + _LOG_SECONDS:
                logged = time.monotonic()
                print(line, file=sys.stderr)

        try:
            return run_sweep(grid, out, on_progress=show)
        except KeyboardInterrupt:
            bar.console.out("Stopped. Run the same command to resume.")
            raise


def tally(rows: Sequence["Row"]) -> str:
    """Count the cells by status, and give the commonest reasons why some have no result."""
    counts = Counter("to run" if row["status"] == "pending" else row["status"] for row in rows)
    reasons = Counter((row["status"], row["reason"]) for row in rows if row["reason"])
    lines = [f"Runs     {', '.join(f'{count:,} {status}' for status, count in counts.items())}"]
    for (status, reason), count in reasons.most_common(_MOST_REASONS):
        lines.append(f"  {count:,} {status}: {reason}")
    if len(reasons) > _MOST_REASONS:
        lines.append(f"  and {len(reasons) - _MOST_REASONS} more reasons")
    return "\n".join(lines)


def _keys(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items() if value is not None)
