"""Seconds a round on real processes: fl-robust against a stock Flower app that trains the same.

    python benchmarks/deployment.py [--nodes 4] [--rounds 4] [--hidden 100]

Both run on loopback with TLS and node authentication, from the same shards of the digits, and take
the same local steps. The stock app is plain torch under FedAvg on Flower's defaults.
Start-up, evaluation and the first round are left out of both.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sysconfig
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch

from simulations.config import Experiment
from simulations.deploy.federation import LOOPBACK, ServerFolder, create
from simulations.deploy.local import LocalSites
from simulations.deploy.processes import free_port, listening, running
from simulations.deploy.runtime import register
from simulations.deploy.server import Endpoint
from simulations.engines.processes import no_processes_left
from simulations.experiment.plan import Plan
from simulations.runner import Run

PROJECT = """
[project]
name = "stock"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
components = {{ serverapp = "stock:server", clientapp = "stock:client" }}
[tool.flwr.app.config]
folder = "{folder}"
nodes = {nodes}
rounds = {rounds}
steps = {steps}
hidden = {hidden}
"""

APP = """
import json, time
import torch
from torch import nn
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()

def load_model(context):
    width = context.run_config["hidden"]
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, 10))

@client.train()
def train(message, context):
    model = load_model(context)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    x, y = torch.load(f"{context.run_config['folder']}/{context.node_config['partition-id']}.pt")
    for _ in range(context.run_config["steps"]):
        rows = torch.randperm(len(x))[:32]
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    metrics = MetricRecord({"num-examples": len(x)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)

@server.main()
def main(grid, context):
    config, times = context.run_config, []
    nodes = config["nodes"]
    result = FedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes).start(
        grid, ArrayRecord(load_model(context).state_dict()), config["rounds"],
        evaluate_fn=lambda round_, arrays: times.append(time.monotonic()),
    )
    if len(result.train_metrics_clientapp) == config["rounds"]:
        with open(f"{config['folder']}/times.json", "w") as file:
            json.dump(times, file)
"""


def ours(experiment: Experiment, folder: Path) -> list[float]:
    times: list[float] = []
    job = Run(LocalSites(experiment, say=lambda line: None), folder)
    summary = job.execute(on_round=lambda *_: times.append(time.monotonic()), report=False)
    assert summary["refused_replies"] == 0
    return times[:-1]  # the last one follows a checkpoint and the final scores


def stock(experiment: Experiment, folder: Path) -> list[float]:
    plan, port = Plan.of(experiment), free_port()
    nodes, address = len(plan.spans), f"{LOOPBACK}:{port}"
    sites = create(folder, address, [str(i) for i in range(nodes)])
    server = ServerFolder.at(folder)
    _write_app(plan, folder)
    (folder / "config.toml").write_text(
        f'[superlink.own]\naddress = "{address}"\nroot-certificates = "{server.authority}"\n'
    )
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    env = {"FLWR_HOME": str(folder), "PATH": path, "OMP_NUM_THREADS": "1"}
    with no_processes_left(), contextlib.ExitStack() as stack:

        def start(name: str, *options: object):
            command = [name, "--host", LOOPBACK, *options]
            return stack.enter_context(running(name, command, folder / "log", **env))

        link = start(
            *("flower-superlink", "--port", port, "--enable-supernode-auth"),
            *("--ssl-certfile", server.certificate, "--ssl-keyfile", server.certificate),
            *("--ssl-ca-certfile", server.authority, "--disable-runtime-dependency-installation"),
        )
        link.wait_until(lambda: listening(LOOPBACK, port))
        register(Endpoint(port, b"", server.authority.read_bytes()), server.site_keys().values())
        for i, site in enumerate(sites):
            start(
                *("flower-supernode", "--superlink", address, "--port", free_port()),
                *("--root-certificates", site.authority, "--auth-supernode-private-key", site.key),
                *("--node-config", f"partition-id={i}"),
            )
        command = ["flwr", "run", str(folder / "app"), "own", "--stream"]
        run = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if not (folder / "times.json").exists():
        raise SystemExit(run.stdout + run.stderr)
    return json.loads((folder / "times.json").read_text())


def _write_app(plan: Plan, folder: Path) -> None:
    x, y, experiment = plan.data.x_train, plan.data.y_train, plan.experiment
    for i, span in enumerate(plan.spans):
        torch.save((x[span].clone(), y[span].clone()), folder / f"{i}.pt")
    (folder / "app").mkdir()
    (folder / "app" / "stock.py").write_text(APP)
    numbers = {"rounds": experiment.rounds - 1, "steps": experiment.local_steps}
    numbers["hidden"] = plan.layout.slots[0].shape[0]
    project = PROJECT.format(folder=folder, nodes=len(plan.spans), **numbers)
    (folder / "app" / "pyproject.toml").write_text(project)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=4, help="how many are timed")
    parser.add_argument("--hidden", type=int, default=100, help="the two hidden layers' width")
    options = parser.parse_args()
    keys = {"model": f"mlp(hidden={options.hidden}, layers=2)", "clients": options.nodes, "f": 1}
    keys |= {"attack": "none", "algorithm": "fedavg", "local_steps": 20, "momentum": 0}
    keys |= {"rounds": options.rounds + 2, "eval_every": 10**6, "checkpoint_seconds": 10**6}
    experiment = Experiment.of(keys | {"partition": "iid", "device": "cpu"})
    print(f"{options.nodes} nodes, {Plan.of(experiment).layout.sizes[0]:,} parameters")
    medians = []
    for name, run in (("fl-robust", ours), ("stock Flower", stock)):
        with tempfile.TemporaryDirectory() as folder:
            seconds = [b - a for a, b in pairwise(run(experiment, Path(folder))[1:])]
        medians.append(statistics.median(seconds))
        print(f"{name:13} {medians[-1]:6.2f} s a round ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"Stock Flower takes {medians[1] / medians[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
