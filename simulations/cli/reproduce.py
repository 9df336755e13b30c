"""`fl-robust reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from simulations.cli.common import Out
from simulations.cli.sweep import run_with_progress, tally


def reproduce(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A preset. Without one, they are listed.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE ...]", help="Keys that override the preset's."),
    ] = None,
    out: Out = None,
    reduced: Annotated[
        bool, typer.Option("--reduced", help="Run a smaller version that suits a laptop.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only load the data and time a few rounds.")
    ] = False,
) -> None:
    """Run the experiments behind a paper's figure or the tournament. The same command resumes.

    allouah-N is figure N of "Robust Distributed Learning: Tight Error Bounds and Breakdown Point
    under Data Heterogeneity", and ls-N of "Linear Scalarization for Byzantine-robust learning".
    """
    from simulations.reproduce import find
    from simulations.sweep import preview_sweep

    if name is None:
        print(_listing())
        return
    preset = find(name)
    sweep = preset.sweep(overrides or (), reduced=reduced)
    out = (out or Path("runs") / (preset.name + "-reduced" * reduced)).absolute()
    scale = f"reduced ({' '.join(preset.reduced)})" if reduced else "full"
    changes = f", with {' '.join(overrides)}" if overrides else ""
    print(f"Preset   {preset.title}: {preset.file}", f"Scale    {scale}{changes}", sep="\n")
    rows = preview_sweep(sweep, out)
    left = [cell for cell, row in zip(sweep.cells, rows, strict=True) if row["status"] == "pending"]
    if left:
        from simulations.reproduce.estimate import forecast, in_words

        per_round, seconds = forecast(left)
        hint = " --reduced is quicker." if seconds > 1800 and not reduced else ""
        print(
            f"Time     {len(left)} x {left[0].experiment.rounds:,} rounds at "
            f"{per_round * 1e3:,.1f} ms a round: about {in_words(seconds)} on one worker, "
            f"plus start-up.{hint}",
            flush=True,
        )
    if dry_run:
        print(tally(rows))
        return
    rows = run_with_progress(sweep, out)
    print(tally(rows), flush=True)

    from simulations.reproduce import allouah, results, scalarization

    if preset.is_tournament:
        print("", results.write_ranking(preset.name, out), "", sep="\n")
        print(f"Report   {out / 'report.html'}, with {preset.name}.csv beside it")
    else:
        recipe = allouah.RECIPES.get(preset.name, scalarization.RECIPE)
        print("", recipe.write(preset.name, out), "", sep="\n")
        print(f"Figure   {out / preset.name}.png, from {preset.name}.csv beside it")
    if any(row["status"] == "failed" for row in rows):
        raise typer.Exit(1)


def _listing() -> str:
    from simulations.reproduce import PRESETS

    lines = [f"{'NAME':<19}{'Shows':<51}{'Runs x rounds':>14}{'--reduced':>12}"]
    for preset in PRESETS.values():
        sizes = (preset.size(reduced=reduced) for reduced in (False, True))
        full, less = (f"{runs:,} x {rounds:,}" for runs, rounds in sizes)
        lines.append(f"{preset.name:<19}{preset.title:<51}{full:>14}{less:>12}")
    return "\n".join([*lines, "", "fl-robust reproduce NAME --dry-run times one on this machine."])
