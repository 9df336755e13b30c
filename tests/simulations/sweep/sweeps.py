"""Small sweeps, and users' code that misbehaves in them."""

from simulations.sweep import Sweep, run_sweep
from tests.simulations.runs import SMALL

FAULTY = """
import json
import os
import time
from pathlib import Path

import fl_robust
from safetensors import safe_open

def saved_round(file):
    with safe_open(file, "pt") as checkpoint:
        return json.loads(checkpoint.metadata()["state"])["round"]

@fl_robust.register_rule("raises")
def raises(x, f):
    raise RuntimeError("=boom <b>")

@fl_robust.register_rule("exits")
def exits(x, f):
    os._exit(1)

@fl_robust.register_rule("sleeps")
def sleeps(x, f):
    time.sleep(600)

@fl_robust.register_rule("exits_once")
def exits_once(x, f):
    '''Dies in round 9, once the driver holds a checkpoint past round 0. Counts all its rounds.'''
    folder = Path(__file__).parent
    with (folder / "calls").open("a") as file:
        file.write(".")
    if (folder / "calls").stat().st_size == 9:
        pattern = "**/runs/*exits_once*/checkpoint.safetensors"
        while not any(map(saved_round, folder.glob(pattern))):
            time.sleep(0.05)
        os._exit(1)
    return x.mean(0)
"""


def grid(overrides=(), *, fixed=None, **lists):
    return Sweep.of(SMALL | {"workers": 1} | (fixed or {}) | {"sweep": lists}, overrides)


def sweep(out, overrides=(), *, fixed=None, **lists):
    """Run a sweep. Return its rows, and the swept values of the runs that it had to do."""
    told = []
    rows = run_sweep(grid(overrides, fixed=fixed, **lists), out, on_progress=told.append)
    return rows, [tuple(now.cell.values.values()) for now in told if now.cell]


def statuses(rows):
    return [row["status"] for row in rows]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
