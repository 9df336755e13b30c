"""Counts and sizes past what can be done are refused at once, and those within it are not."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from fl_robust import InputError, make_aggregator, memory
from simulations.deploy.local import LocalSites
from simulations.diagnose import diagnose
from simulations.runner import Run
from simulations.sweep import preview_sweep
from tests.simulations.deploy.programs import needs_haproxy
from tests.simulations.runs import small
from tests.simulations.sweep.sweeps import grid, statuses

BILLION = 10**9

PEAK = """
import re, sys
from pathlib import Path
from simulations.experiment import memory
from simulations.storage.experiment_file import load_experiment
from simulations.runner import Run

def resident(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

run = Run.of(load_experiment(None, sys.argv[1:]), Path("run"))
before = resident("VmRSS")
run.execute(report=False)
print(memory.run_bytes(run.plan) / (resident("VmHWM") - before))
"""


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    x = np.random.default_rng(0).normal(size=(40_000, 2)).astype("f4")
    np.savez(path := tmp_path_factory.mktemp("rows") / "rows.npz", x=x, y=(x[:, 0] > 0) * 1)
    return str(path)


@pytest.fixture
def two_gb_free(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 2e9)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"clients": BILLION}, "clients = 1000000000 is too many"),
        ({"clients": BILLION, "byzantine": None, "clients_per_round": 10}, "10,000,000 clients"),
        ({"clients": None, "honest": BILLION}, "honest = 1000000000 is too many"),
        ({"clients": None, "honest": 5, "byzantine": BILLION}, "byzantine = 1000000000 is too"),
        ({"clients": None, "honest": 5, "byzantine": 10**6}, "set byzantine = 4 or less"),
        ({"byzantine": BILLION, "attack": "none"}, "byzantine = 1000000000 is too many"),
        ({"f": BILLION}, "set f = 3 or less"),
        ({"f": 10**30}, "set f = 3 or less"),
        ({"aggregator": f"bucketing({BILLION})+median"}, "needs 4000000001 clients"),
        ({"aggregator": f"multi_krum(m={BILLION})"}, r"there are 7\. Add clients\.$"),
    ],
)
def test_an_absurd_count_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        Run.of(small(**keys))


def test_an_absurd_count_spoils_only_its_own_cell(tmp_path):
    cells = grid(clients=[7, BILLION], f=[2, BILLION])
    assert statuses(preview_sweep(cells, tmp_path)) == ["pending", *["impossible"] * 3]
    with pytest.raises(InputError, match="too many"):
        diagnose(small(clients=BILLION))


def test_one_bucket_may_have_any_size():
    assert make_aggregator(f"bucketing({10**30})+mean", f=0)([[1.0], [3.0]]) == 2


def test_30000_clients_are_refused_only_where_all_pairs_are_compared(rows, two_gb_free):
    many = partial(small, data=rows, partition="iid", clients=30_000)
    for keys in ({}, {"aggregator": "krum"}, {"aggregator": "median", "attack": "min_max"}):
        with pytest.raises(InputError, match=r"and 2\.0 GB is free.*all pairs"):
            Run.of(many(**keys))
    Run.of(many(aggregator="trimmed_mean"))
    Run.of(many(clients_per_round=1000))


def test_flowers_workers_must_fit(two_gb_free):
    with pytest.raises(InputError, match=r"on 7 workers need about 4\.4 GB.*Lower workers"):
        Run.of(small(engine="flower", workers=BILLION))


@needs_haproxy
def test_a_local_federation_must_fit(two_gb_free):
    with pytest.raises(InputError, match=r"7 nodes need about 3\.0 GB of memory, and 2\.0 GB"):
        LocalSites(small())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "keys", ["model=logreg clients=4000", "model=mlp(hidden=20000) clients=300 attack=bf"]
)
def test_the_estimate_is_above_the_peak_and_near_it(keys, rows, tmp_path):
    fixed = [f"data={rows}", "rounds=2", "eval_samples=100", "test_fraction=0", "device=cpu"]
    command = [sys.executable, "-c", PEAK, *keys.split(), *fixed, "samples=4000", "workers=2"]
    assert 1 < float(subprocess.check_output(command, cwd=tmp_path)) < 1.7
