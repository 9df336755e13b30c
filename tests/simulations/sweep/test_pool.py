"""Sweeps on Ray: a private one, and a real cluster of two nodes with a logical GPU each."""

import json
import signal
import subprocess

import psutil
import pytest
import ray

from fl_robust import InputError
from simulations.engines.processes import end_processes
from simulations.sweep import run_sweep
from tests.simulations.engines.test_ray import (  # noqa: F401
    NOISY,
    address,
    cluster,
    lose_the_only_free_machine,
    take,
)
from tests.simulations.runs import COMMAND, alive, results, run, table, wait_for, words
from tests.simulations.sweep.sweeps import grid, statuses, sweep

pytestmark = pytest.mark.slow

WATCHFUL = """
import json, os
from pathlib import Path
import psutil, ray, torch

def metric(outputs, targets):
    context = ray.get_runtime_context()
    facts = [context.get_node_id(), context.get_assigned_resources(), torch.get_num_threads()]
    here = str(Path(__file__).parent)
    assert not any(file.path.startswith(here) for file in psutil.Process().open_files())
    Path(__file__).with_name(f"{os.getpid()}.json").write_text(json.dumps(facts))
    return 0
"""


def test_ctrl_c_leaves_no_process_and_keeps_the_table(tmp_path, faulty):
    keys = words(aggregator="[sleeps,median]", workers=2, plugins=faulty)
    process = subprocess.Popen(
        [COMMAND, "sweep", *keys, "--out", tmp_path], stderr=subprocess.PIPE, text=True
    )
    family = [psutil.Process(process.pid)]
    try:
        results_csv = tmp_path / "results.csv"
        wait_for(lambda: results_csv.exists() and "completed" in results_csv.read_text(), process)
        family += family[0].children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert "Stopped" in process.communicate(timeout=60)[1] and process.returncode == 130
        assert len(family) > 2 and not alive(family)
    finally:
        end_processes(set(family))
    assert statuses(table(results_csv)) == ["pending", "completed"]


def test_a_cluster_returns_the_same_models_to_the_drivers_folder(address, tmp_path):  # noqa: F811
    (tmp_path / "net.py").write_text(NOISY)
    (tmp_path / "watch.py").write_text(WATCHFUL)
    keys = {"model": f"{tmp_path}/net.py:build", "augment": True}
    fixed = keys | {"ray_address": address, "workers": None, "device": "auto"}
    fixed |= {"metric": f"{tmp_path}/watch.py:metric"}
    rows, _ = sweep(tmp_path / "s", fixed=fixed | {"workers": 2, "rounds": 60}, seed=list(range(8)))
    assert statuses(rows) == ["completed"] * 8
    assert (
        rows[7]["model_sha256"]
        == run(tmp_path / "alone", seed=7, rounds=60, **keys)["model_sha256"]
    )
    for row in rows:
        assert (tmp_path / "s/runs" / row["run"] / "model.safetensors").exists()
    workers = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    nodes = {node["NodeID"] for node in ray.nodes()}
    assert 1 <= len(workers) <= 2 and len({worker[0] for worker in workers} & nodes) == len(workers)
    assert all(worker[1:] == [{"CPU": 1, "GPU": 1}, 1] for worker in workers)


def test_dead_workers_stop_nothing_and_a_run_goes_on_from_its_checkpoint(address, faulty):  # noqa: F811
    out = faulty.parent / "s"
    fixed = {"plugins": [str(faulty)], "ray_address": address, "checkpoint_seconds": 0}
    cells = grid(["workers=2"], fixed=fixed, aggregator=["exits_once", "exits", "raises", "median"])
    rows = run_sweep(cells, out)
    assert statuses(rows) == ["completed", "failed", "failed", "completed"]
    assert "worker died" in rows[1]["reason"] and "=boom" in rows[2]["reason"]
    assert (faulty.parent / "calls").stat().st_size < 9 + 12
    run(faulty.parent / "alone", aggregator="exits_once", plugins=[str(faulty)])
    assert results(out / "runs" / rows[0]["run"]) == results(faulty.parent / "alone")


def test_a_sweep_uses_what_is_free_and_stops_when_nothing_is(
    address,  # noqa: F811
    lose_the_only_free_machine,  # noqa: F811
    faulty,
    tmp_path,
):
    fixed = {"plugins": [str(faulty)], "ray_address": address, "workers": None}
    cells = grid(fixed=fixed, aggregator=["median", "sleeps"])

    def watch(progress):
        if progress.done:
            lose_the_only_free_machine()

    for cause in ("A machine has left Ray", "no free CPU"):
        with pytest.raises(InputError, match=cause):
            run_sweep(cells, tmp_path, on_progress=watch)
        assert statuses(table(tmp_path / "results.csv")) == ["completed", "pending"]
