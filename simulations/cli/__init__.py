"""The `fl-robust` command. Each subcommand imports what it needs only when it runs."""

import signal
import sys

import typer

from fl_robust.errors import InputError
from simulations.cli import deploy, diagnose, listing, report, reproduce, run, sweep

app = typer.Typer(
    help="Byzantine-robust federated learning on Flower.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command("run")(run.run)
app.command("sweep")(sweep.sweep)
app.command("report")(report.report)
app.command("diagnose")(diagnose.diagnose)
app.command("reproduce")(reproduce.reproduce)
app.command("list")(listing.list_names)
app.add_typer(deploy.app, name="deploy")


def main() -> None:
    """Run a command. Bad input ends it with status 2, a failing disk with 1, Ctrl-C with 130."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(
            f"Error: {error}\nWhat was saved is intact: run the same command to resume.",
            file=sys.stderr,
        )
        sys.exit(1)
