"""`fl-robust diagnose`."""

from pathlib import Path
from typing import Annotated

import typer

from fl_robust.errors import InputError
from simulations.cli.common import Out, Words, progress_bar, split_words
from simulations.cli.sweep import run_with_progress


def diagnose(
    words: Words = None,
    out: Out = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Also train against the attack, for each f.")
    ] = False,
) -> None:
    """Estimate how many attackers an experiment's data can tolerate, and at what error."""
    from simulations.storage.experiment_file import load_experiment

    experiment = load_experiment(*split_words(words))

    from fl_robust.spec import parse_spec
    from simulations.diagnose import diagnosis, folder, text
    from simulations.storage.files import locked
    from simulations.storage.identity import folder_name

    out = (out or Path("runs") / f"diagnose-{folder_name(experiment)}").absolute()
    folder.check_owner(out, experiment)
    if measure and parse_spec(experiment.attack)[0].name == "none":
        raise InputError("With attack=none there is nothing to measure. Name one, as in attack=sf.")
    with progress_bar() as bar:
        task = bar.add_task("loading")
        found = diagnosis.diagnose(
            experiment,
            lambda what, done, total: bar.update(
                task, description=what, completed=done, total=total
            ),
        )
    print(*found.plan.data.notes, text.findings(found), "", sep="\n", flush=True)
    with locked(out):
        folder.check_owner(out, experiment)  # another command may have taken it meanwhile
        rows = found.measure(out / folder.SWEEP, run_with_progress) if measure else found.floors()
        print(text.floors_table(found, rows), flush=True)
        folder.write(out, found, rows)
    print(f"Results    {out}")
