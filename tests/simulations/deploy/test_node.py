"""A node that has joined stops when the server refuses it for good, and not before."""

import os

import pytest

from simulations.deploy import node
from simulations.deploy.federation import ServerFolder, create
from simulations.deploy.processes import free_port
from simulations.deploy.runtime import REFUSED
from simulations.deploy.server import serving
from tests.simulations.deploy.programs import commands, needs_haproxy, until

# Shifts the clock that Flower reads in one node's processes, by the seconds in a file.
DRIFT = """
import datetime, pathlib, types
from flwr.supercore import date

def now(tz):
    seconds = float(pathlib.Path(__file__).with_name("ahead").read_text() or 0)
    return datetime.datetime.now(tz) + datetime.timedelta(seconds=seconds)

date.datetime = types.SimpleNamespace(datetime=types.SimpleNamespace(now=now), UTC=datetime.UTC)
"""


@pytest.mark.slow
@needs_haproxy
def test_a_drifted_clock_or_a_removed_key_ends_a_node_and_a_restart_does_not(tmp_path):
    sites = create(tmp_path, f"127.0.0.1:{free_port()}", ["drifts", "removed", "stays"])
    server, ahead = ServerFolder.at(tmp_path), tmp_path / "ahead"
    (tmp_path / "sitecustomize.py").write_text(DRIFT)
    ahead.touch()
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with commands(tmp_path) as start:
        drifts = start("node", sites[0].path, "data=digits", PYTHONPATH=path)
        removed, stays = (start("node", site.path, "data=digits") for site in sites[1:])
        with serving(server):
            for command in (drifts, removed, stays):
                command.wait_for("Connected")
        ahead.write_text("600")
        (server.path / "sites" / "removed.pub").unlink()
        with serving(server):
            assert drifts.process.wait(90) == removed.process.wait(90) == 2
            until(lambda: stays.output.count("Connected") == 2)
    assert "clock is about 60" in drifts.output and "s ahead of the server's" in drifts.output
    assert "does not know this site's key" in removed.output


@pytest.mark.parametrize(
    ("words", "cause", "lasting"),
    [
        (f"{REFUSED} [SSL: CERTIFICATE_VERIFY_FAILED] certificate has expired", "clock", True),
        (f"{REFUSED} [SSL: CERTIFICATE_VERIFY_FAILED] self-signed certificate", "not this", False),
        (f"{REFUSED} '404 Not Found' for url '/v1/fleet/activate-node'", "404", False),
        ("SuperNode terminated gracefully.", "The SuperNode ended", False),
    ],
)
def test_only_the_servers_own_refusal_lasts(words, cause, lasting, tmp_path):
    (site,) = create(tmp_path, f"127.0.0.1:{free_port()}", ["east"])
    error, lasts = node._failure(site, words)
    assert cause in str(error) and lasts == lasting
