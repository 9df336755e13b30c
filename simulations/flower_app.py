"""The repository as a Flower app, for `flwr run .`."""

import base64
import json
import sys
from functools import partial
from logging import INFO, getLogger
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from simulations.config import Experiment
from simulations.engines.flower import FlowerEngine, make_host_app
from simulations.engines.private import keep_ray_private
from simulations.runner import Run
from simulations.storage.experiment_file import anchored, merge, read_values

if "flwr.simulation.app" in sys.modules:  # it loads this module just before it starts Ray
    keep_ray_private()

server_app = ServerApp()
client_app = make_host_app()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    config = {key: value for key, value in context.run_config.items() if value != ""}
    file, encoded, out = (config.pop(key, None) for key in ("file", "experiment", "out"))
    values = read_values(Path(str(file))) if file else {}
    if encoded:
        values = merge(values, json.loads(base64.b64decode(str(encoded))))
    values = merge(values, anchored(config, Path.cwd()) | {"engine": "flower"})
    run = Run.of(
        Experiment.of(values),
        Path(str(out)) if out else None,
        engine=partial(FlowerEngine, grid=grid),
    )
    log = getLogger("flwr").log
    summary = run.execute(
        on_round=lambda at: at.scores and log(INFO, "Round %d: %s", at.round, at.scores),
    )
    log(INFO, "The run has %s. Its results are in %s", summary["status"], run.folder.path)
