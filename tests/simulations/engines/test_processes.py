"""The engines that start processes, through the commands that users type."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from simulations.deploy.processes import free_port
from tests.simulations.runs import (
    COMMAND,
    alive,
    command,
    results,
    run,
    signal_another_thread,
    wait_for,
    words,
)
from tests.superlink import flwr_run

pytestmark = pytest.mark.slow

LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1")


def connections(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield from process.net_connections()


@pytest.mark.parametrize("engine", ["ray", "flower"])
def test_a_run_keeps_to_itself_and_ctrl_c_leaves_no_process(tmp_path, engine):
    """Any HTTP request would go to our proxy, which is never contacted."""
    (tmp_path / "clients.py").write_text("raise SystemExit('wrong module')")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "FLWR_"))}
    arguments = ["run", *words(engine=engine, rounds=10**6, checkpoint_seconds=0), "--out", "out"]
    metrics = tmp_path / "out/metrics.csv"
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        environment |= proxies | {key.upper(): value for key, value in proxies.items()}
        process = subprocess.Popen(
            [COMMAND, *arguments],
            cwd=tmp_path,
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 2, process)
            started = psutil.Process(process.pid).children(recursive=True)
            sockets = list(connections([psutil.Process(process.pid), *started]))
        finally:
            os.killpg(process.pid, signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert sockets and [s for s in sockets if s.laddr and s.laddr.ip not in LOOPBACK] == []
    assert process.returncode == 130 and "Traceback" not in errors, errors
    assert len(started) > 2 and not alive(started)

    rounds = int(metrics.read_text().splitlines()[-1].partition(",")[0]) + 10
    run(tmp_path / "out", rounds=rounds)
    run(tmp_path / "expected", rounds=rounds)
    assert results(tmp_path / "out") == results(tmp_path / "expected")


SLOW_CLIENT = """
import os, pathlib, time
from torch import nn

class Slow(nn.Sequential):
    def forward(self, x):
        if "RAY_JOB_ID" in os.environ:
            pathlib.Path(__file__).with_name("busy").touch()
            time.sleep(600)
        return super().forward(x)

def build():
    return Slow(nn.Flatten(), nn.Linear(64, 10))
"""


@pytest.mark.parametrize(("engine", "number"), [("ray", signal.SIGTERM), ("flower", signal.SIGINT)])
def test_a_signal_to_any_thread_stops_a_run_whose_clients_are_busy(tmp_path, engine, number):
    (tmp_path / "net.py").write_text(SLOW_CLIENT)
    arguments = words(engine=engine, model="net.py:build", workers=1)
    process = subprocess.Popen(
        [COMMAND, "run", *arguments], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    )
    try:
        wait_for((tmp_path / "busy").exists, process)
        started = psutil.Process(process.pid).children(recursive=True)
        signal_another_thread(process, number)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and not alive(started), errors
    assert re.fullmatch(r"(round 0/.*\n)?Stopped\..*\n", errors), errors


def test_flwr_run_from_the_repository_gives_the_local_model(tmp_path):
    (tmp_path / "e.toml").write_text("eval_every = 5\ndevice = 'cpu'\nmodel = 'logreg'")
    config = f"file='{tmp_path}/e.toml' out='{tmp_path}/out' clients=7 byzantine=2 rounds=12"
    run(tmp_path / "out", rounds=4)
    output = flwr_run(Path(__file__).parents[3], tmp_path, "-c", config)
    assert "The run has completed" in output, output
    run(tmp_path / "expected")
    assert results(tmp_path / "out") == results(tmp_path / "expected")


def test_a_dead_ray_address_is_refused_at_once(tmp_path):
    done = command(
        "run", *words(engine="ray", ray_address=f"127.0.0.1:{free_port()}"), cwd=tmp_path
    )
    assert done.returncode == 2 and "No Ray cluster answers" in done.stderr
