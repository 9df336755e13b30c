"""`fl-robust report`."""

from pathlib import Path
from typing import Annotated

import typer

from fl_robust.errors import InputError

_MOST_ROWS = 20


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's or a sweep's folder.")],
    score: Annotated[
        str | None,
        typer.Option(
            help="The metric that ranks a sweep, by its name in results.csv, such as test_loss. "
            "Write high_NAME or low_NAME for one that does not say which way is better."
        ),
    ] = None,
) -> None:
    """Write report.html and its figures, and for a sweep the ranking of the defences."""
    from simulations.storage.run_folder import SUMMARY
    from simulations.storage.sweep_folder import MANIFEST, REPORT

    if (folder / MANIFEST).exists():
        _report_sweep(folder, score)
    elif not (folder / SUMMARY).exists():
        inside = sorted(p.parent for name in (MANIFEST, SUMMARY) for p in folder.glob(f"*/{name}"))
        example = f", such as {inside[0]}" if inside else ""
        raise InputError(f"{folder} holds no run or sweep. Give the folder of one{example}.")
    elif score:
        raise InputError(f"--score ranks a sweep, and {folder} holds one run. Leave it out.")
    else:
        from simulations.report import write_run_report

        write_run_report(folder, figures=True)
    print(f"Report   {(folder / REPORT).absolute()}")


def _report_sweep(folder: Path, score: str | None) -> None:
    from simulations.report import write_sweep_report
    from simulations.report.verdict import verdict

    study = write_sweep_report(folder, score=score)
    headline, lines = verdict(study)
    print(f"\n{headline}.", *lines, sep="\n", end="\n\n")
    shown = study.standings[:_MOST_ROWS]
    width = max(len(standing.aggregator) for standing in shown)
    for standing in shown:
        result = standing.incomplete or study.measure.text(standing.score)
        print(f"{standing.rank or '':>3}  {standing.aggregator:<{width}}  {result}")
    print()
