"""Time what surrounds the rounds, and measure memory at the largest sizes.

python benchmarks/scale.py [commands | stages | long | many | vgg11 ...] [--data-dir DIR]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from rounds import CASES
from torch import nn

from simulations.config import Experiment
from simulations.report import write_run_report
from simulations.runner import Run


def timed(name, work):
    start = time.perf_counter()
    result = work()
    print(f"{name}: {time.perf_counter() - start:.3f} s", flush=True)
    return result


def commands(place, folder):
    program = Path(sys.executable).with_name("fl-robust")
    for words in (["--help"], ["run", "ronuds=1"], ["list"], ["run"], ["run"]):
        call = [program, *words]
        timed(
            " ".join(words), lambda call=call: subprocess.run(call, cwd=folder, capture_output=True)
        )


def stages(place, folder):
    run = timed(
        "load and split",
        lambda: Run.of(Experiment.of(CASES["cnn"][0] | place | {"rounds": 2}), folder),
    )
    run.execute(report=False)
    timed("report", lambda: write_run_report(folder))
    with run.started() as loop:
        timed("evaluation", lambda: loop.evaluate(loop.model, final=False))
        timed("last evaluation", lambda: loop.evaluate(loop.model, final=True))
        timed("checkpoint", loop.checkpoint)


def long(place, folder):
    def watch(progress):
        if (round_ := progress.round) in (1000, 10_000, 40_000):
            print(f"round {round_}: {psutil.Process().memory_info().rss / 1e6:.1f} MB resident")

    keys = CASES["tiny"][0] | {"rounds": 40_000, "drop_rate": 0.01, "device": "cpu"}
    timed("40,000 rounds", lambda: Run.of(Experiment.of(keys), folder).execute(on_round=watch))


def peak(keys, folder):
    summary = Run.of(Experiment.of(keys), folder).execute()
    # Linux counts in KiB. It is this process's peak, so give each case a command of its own.
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{summary['seconds_per_round']:.2f} s a round, peak {most / 1e9:.2f} GB")


def many(place, folder):
    peak(CASES["logreg"][0] | place | {"clients": 1000, "byzantine": 200, "rounds": 10}, folder)


def vgg11(place, folder):
    peak(
        CASES["vgg11"][0] | {"aggregator": "arc+nnm+trimmed_mean", "rounds": 2, "device": "cpu"},
        folder,
    )


def frozen_model(in_features, num_classes):
    """A frozen layer of 64 MB between two small ones."""
    layers = nn.Linear(in_features, 4000), nn.Linear(4000, 4000), nn.ReLU()
    features = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)
    return nn.Sequential(features, nn.Linear(4000, num_classes))


def frozen(place, folder):
    peak(
        place | {"model": f"{Path(__file__).resolve()}:frozen_model", "clients": 30, "rounds": 3},
        folder,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = ["commands", "stages", "long", "many", "vgg11", "frozen"]
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--data-dir")
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            globals()[name]({"data_dir": options.data_dir, "device": "cpu"}, Path(folder))


if __name__ == "__main__":
    main()
