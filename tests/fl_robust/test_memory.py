"""Free memory under a cgroup's limit, and the estimate of a pipeline's n x n matrices."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import fl_robust
from fl_robust import make_aggregator, memory
from tests.fl_robust.cases import ROBUST, uneven

V1, V2 = "9:cpu,cpuacct:/other\n4:memory:/job/step\n0::/\n", "0::/job/step\n"


def v1(limit, usage=0, cache=0):
    stat = f"inactive_file 1\ntotal_active_file {cache}\ntotal_inactive_file {cache}\n"
    return {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat}


def v2(limit, usage=0, cache=0):
    return {"max": limit, "current": usage, "stat": f"active_file {cache}\ninactive_file {cache}\n"}


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        (None, {}, 1000),
        (V2, {"job/step": v2("max", 50)}, 1000),
        (V2, {"job/step": v2(5000, 50)}, 1000),
        (V2, {"job/step": v2(500, 300, cache=40)}, 280),
        (V2, {"job/step": v2(500, 100), "job": v2(700, 600)}, 100),
        (V2, {"job/step": v2(500, 510)}, 0),
        ("0::/\n", {".": v2(500, 100)}, 400),
        (V1, {"memory/job/step": v1(2**63 - 4096, 50)}, 1000),
        (V1, {"memory/job/step": v1(500, 300, cache=40), "memory/other": v1(1)}, 280),
        (V1, {"memory": v1(500, 100)}, 400),  # Docker mounts the container's own as the root
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(
    membership, groups, free, tmp_path, monkeypatch
):
    if membership:
        (tmp_path / "own").write_text(membership)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / group / f"memory.{name}").write_text(str(value))
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert memory.free_memory() == free


@pytest.mark.parametrize("spec", [*ROBUST, "arc+nnm+adaptive_ls", "arc+bucketing+krum"])
def test_the_estimate_of_the_square_matrices_is_near_their_peak(spec):
    n = 1000
    x = torch.from_numpy(uneven(n, 8, dtype=np.float32))
    x[0], x[1] = 1e30, torch.nan  # these cost a second measurement
    aggregator = make_aggregator(spec, 0 if spec == "smea" else 2)
    aggregator.probe(x)  # loads the kernels
    tracemalloc.start()
    try:
        aggregator.probe(x)
        peak = tracemalloc.get_traced_memory()[1] / (8 * n * n)
    finally:
        tracemalloc.stop()
    estimate = memory.square_bytes(aggregator.stages, n) / (8 * n * n)
    assert peak - 0.3 < estimate < 1.5 * peak + 0.3  # 0.3 for what grows as n alone


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl_robust.make_attack("sf", 10**12)([[1.0]]), "attackers need about"),
        (lambda: fl_robust.make_aggregator("krum", 1)(np.ones((10**6, 1))), "rows need about"),
        (lambda: fl_robust.make_aggregator("smea", 10**8).check(10**9), "too long"),
        (lambda: fl_robust.make_aggregator("centered_clipping(1, 1000000000)", 1), "iterations"),
        (lambda: fl_robust.make_attack("optimal_foe(steps=1000000000)", 1), "steps"),
    ],
)
def test_a_call_that_could_never_end_is_refused(call, message):
    with pytest.raises(fl_robust.InputError, match=message):
        call()
