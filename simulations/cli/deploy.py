"""`fl-robust deploy`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fl_robust.errors import InputError
from simulations.cli.common import Out, Words, split_words

if TYPE_CHECKING:
    from simulations.config import Experiment
    from simulations.deploy.engine import SiteEngine

PRESETS = Path(__file__).parents[1] / "deploy" / "presets"

app = typer.Typer(
    help="Run an experiment on real server and node processes.",
    no_args_is_help=True,
    rich_markup_mode="markdown",
)
say = partial(print, flush=True)

Server = Annotated[Path, typer.Argument(help="The server's folder, which `init` made.")]
Drill = Annotated[
    str | None,
    typer.Option(
        metavar="ATTACK",
        help="Name the experiment's attack to let it see the honest updates, within the server.",
    ),
]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds to wait for a round's replies.")]
Wait = Annotated[
    float, typer.Option(min=1, help="Seconds to wait for sites to connect and read their data.")
]


@app.command()
def local(
    words: Words = None,
    out: Out = None,
    drill: Drill = None,
    timeout: Timeout = 120,
    wait: Wait = 600,
) -> None:
    """Start a server and a node for each client on this machine, run, and stop them.

    In place of a file, name a preset: digits, or tables with data=FOLDER and target=COLUMN.
    """
    experiment = _experiment(words, tables_need=("data", "target"))

    from simulations.deploy.local import LocalSites
    from simulations.deploy.queries import Timeouts

    engine = LocalSites(experiment, collude=drill, timeouts=Timeouts(timeout, wait), say=say)
    for note in engine.plan.data.notes:
        say(note)
    _execute(engine, out)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to put the server's and sites' folders.")],
    address: Annotated[str, typer.Argument(help="HOST:PORT at which the sites reach the server.")],
    sites: Annotated[list[str], typer.Argument(help="The sites' names.")],
) -> None:
    """Make the certificates, and a folder for the server and each site. Again: add sites."""
    from simulations.deploy.federation import create

    made = create(folder, address, sites)
    say(f"On the server:  fl-robust deploy server {folder / 'server'}")
    for site in made:
        say(f"Move to {site.path.name}, and keep no copy:  {site.path}")
    say("At each site:   fl-robust deploy node FOLDER data=FILE")


@app.command()
def server(
    folder: Server,
    listen: Annotated[
        str | None,
        typer.Option(metavar="IP:PORT", help="Default: the address's port, on all interfaces."),
    ] = None,
) -> None:
    """Serve the sites until Ctrl-C."""
    from simulations.deploy.federation import ServerFolder
    from simulations.deploy.server import serving, watch

    own = ServerFolder.at(folder)
    with serving(own, listen) as programs:
        say(f"Serving {', '.join(own.site_keys())} at {own.address}.")
        watch(programs)


@app.command()
def node(
    folder: Annotated[Path, typer.Argument(help="This site's folder, which `init` made.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="data=FILE [KEY=VALUE ...]",
            help="This site's data, and how to read it: encoding, separator, missing, and so on.",
            show_default=False,
        ),
    ] = None,
    code: Annotated[
        list[Path] | None,
        typer.Option(help="This site's copy of a Python file that the experiment names."),
    ] = None,
) -> None:
    """Take part in the server's runs with this site's data, until Ctrl-C."""
    from simulations.deploy.federation import SiteFolder
    from simulations.storage.experiment_file import merge, parse_overrides

    own, keys = SiteFolder.at(folder), merge({}, parse_overrides(words or []))

    from simulations.deploy.node import serve
    from simulations.deploy.site import Site

    serve(own, Site(keys, [file.absolute() for file in code or []], say), say)


@app.command()
def submit(
    folder: Server,
    words: Words = None,
    out: Out = None,
    site: Annotated[
        list[str] | None, typer.Option(help="A site that takes part. Default: all of them.")
    ] = None,
    drill: Drill = None,
    timeout: Timeout = 120,
    wait: Wait = 600,
) -> None:
    """Run an experiment on the sites, from the server's host. The same command again resumes it."""
    from simulations.deploy.federation import ServerFolder

    own, experiment = ServerFolder.at(folder), _experiment(words, tables_need=("target",))

    from simulations.deploy.engine import RemoteSites
    from simulations.deploy.queries import Timeouts

    timeouts = Timeouts(timeout, wait)
    engine = RemoteSites(
        experiment, own, sites=site or (), collude=drill, timeouts=timeouts, say=say
    )
    _execute(engine, out)
    say(f"Each score is the mean of the sites' own, less the {engine.roster.f} lowest and highest.")


def _experiment(words: list[str] | None, *, tables_need: tuple[str, ...]) -> "Experiment":
    """Read the experiment, whose file may be a preset's name."""
    from simulations.storage.experiment_file import load_experiment

    file, overrides = split_words(words)
    if file and not file.is_file() and (preset := PRESETS / f"{file}.toml").is_file():
        file = preset
    experiment = load_experiment(file, overrides)
    missing = [key for key in tables_need if key not in experiment.model_fields_set]
    if file == PRESETS / "tables.toml" and missing:
        raise InputError(f"The preset tables needs {' and '.join(f'{k}=...' for k in missing)}.")
    return experiment


def _execute(engine: "SiteEngine", out: Path | None) -> None:
    from simulations.cli.run import execute
    from simulations.runner import Run

    experiment, roster = engine.experiment, engine.roster
    view = "who see the honest updates" if engine.colluding else "each on its own"
    attack = f"{roster.attackers} Byzantine ({experiment.attack}), {view}"
    say(f"Clients  {roster.clients}, {attack if roster.attackers else 'none told to attack'}")
    say(f"Defence  {experiment.aggregator}, f = {roster.f}")
    execute(Run(engine, out))
