"""Small runs, from Python and from the command line."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from simulations.config import Experiment
from simulations.runner import run_experiment

SMALL = {
    "model": "logreg",
    "clients": 7,
    "byzantine": 2,
    "rounds": 12,
    "eval_every": 5,
    "device": "cpu",
}
COMMAND = str(Path(sys.executable).with_name("fl-robust"))


def small(**keys):
    return Experiment.of(SMALL | keys)


def run(folder, **keys):
    return run_experiment(small(**keys), folder, report=False)


def pass_on(message, context, call_next):
    return call_next(message, context)


MESSAGES = {"mods": f"{__file__}:pass_on"}
"""With any mod, the local engine trains through plain Flower messages."""


def words(**keys):
    return [f"{key}={value}" for key, value in (SMALL | keys).items()]


def command(*arguments, **options):
    return subprocess.run(
        [COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def results(folder):
    names = ("metrics.csv", "weights.csv", "incidents.csv", "model.safetensors")
    return {name: (folder / name).read_bytes() for name in names}


def wait_for(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def signal_another_thread(process, number):
    """The system may hand a signal to any thread. Linux prefers the one whose id it is sent to."""
    threads = sorted(thread.id for thread in psutil.Process(process.pid).threads())
    os.kill(next(id_ for id_ in threads if id_ != process.pid), number)


def alive(processes):
    left = psutil.wait_procs(processes, timeout=5)[1]
    return [process.cmdline() for process in left if process.status() != psutil.STATUS_ZOMBIE]
