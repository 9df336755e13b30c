"""What the subcommands share: their arguments, and the progress bar."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.progress import Progress

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE.toml] [KEY=VALUE ...]",
        help="An experiment file, and keys that override it. `fl-robust list` shows the keys.",
        show_default=False,
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(help="The folder for the results. Default: one under runs/."),
]


def split_words(words: list[str] | None) -> tuple[Path | None, list[str]]:
    """Separate the experiment file, which comes first if there is one, from the overrides."""
    # Unlike Path.is_file, this is false for a word that is too long to be a file's name.
    if words and ("=" not in words[0] or os.path.isfile(words[0])):  # noqa: PTH113
        return Path(words[0]), words[1:]
    return None, words or []


def progress_bar(*, counts: bool = True) -> "Progress":
    """Return a bar that shows only on a terminal. `counts` adds the steps and the time left."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False)
    return progress.Progress(
        progress.BarColumn(),
        *((progress.MofNCompleteColumn(), progress.TimeRemainingColumn()) if counts else ()),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
