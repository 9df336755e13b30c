"""One federation of real processes on loopback, in which a node or the server fails in each way."""

import contextlib
import json
import signal
import socket
import ssl
import threading
import time
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Error, Message, Metadata, RecordDict
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

from simulations.config import Experiment
from simulations.deploy import proxy
from simulations.deploy.chunks import pack, unpack
from simulations.deploy.federation import SiteFolder, create
from simulations.deploy.processes import free_port
from simulations.deploy.site import Site
from simulations.runner import run_experiment
from tests.simulations.deploy.hospitals import KEYS, NAMES, model_in, write_tables
from tests.simulations.deploy.programs import commands, needs_haproxy, until, words
from tests.simulations.deploy.scripted import ScriptedNode
from tests.simulations.runs import alive, signal_another_thread, table

pytestmark = [pytest.mark.slow, needs_haproxy]

TIMEOUT = 6
*HONEST, HOSTILE = NAMES


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    """Three real nodes. The tests play the fourth site themselves."""
    root, port = tmp_path_factory.mktemp("federation"), free_port()
    tables, address = write_tables(root / "tables"), f"127.0.0.1:{port}"
    sites = dict(zip(NAMES, create(root, address, NAMES), strict=True))
    with commands(root) as start:

        def start_node(name):
            return start("node", sites[name].path, f"data={tables[name]}")

        server, nodes = start("server", root), {name: start_node(name) for name in HONEST}
        server.wait_for("Serving")
        yield SimpleNamespace(**locals())


def simulate(federation, out, **keys):
    """Return the words that deploy this simulation."""
    keys = KEYS | {"data": str(federation.root / "tables"), "test_fraction": 0} | keys
    run_experiment(Experiment.of(keys), out, report=False)
    return words(keys | {"preprocessing": out / "preprocessing.json"})


def edited(change):
    def fault(node, request, reply):
        content = unpack(reply.content)
        change(content)
        node.send(Message(pack(content), reply_to=request))

    return fault


def with_array(value):
    return edited(lambda content: content["arrays"].update(bias=Array(np.float32(value))))


def late(node, request, reply):
    time.sleep(TIMEOUT + 1.5)
    node.send(reply)


def one_huge_piece(node, request, reply):
    content = RecordDict({"0": ConfigRecord({"piece": bytes(30 * 2**20)})})

    def upload():
        with contextlib.suppress(httpx.HTTPError):
            node.send(Message(content, reply_to=request))

    threading.Thread(target=upload, daemon=True).start()  # the proxy stops reading it


def posts_requests(node, request, reply):
    """It writes to the server and to itself in the server's name, and answers twice."""
    for target in (1, node.node.node_id):
        metadata = Metadata(
            request.metadata.run_id, "", 1, target, "", "", time.time(), 99, "train"
        )
        assert node.send(Message(content=pack(RecordDict()), metadata=metadata)) == 0
    assert node.send(reply) > 0
    assert node.send(Message(pack(RecordDict()), reply_to=request)) == 0


FAULTS = {
    2: (lambda n, request, _: n.send(Message(Error(0, "boom"), reply_to=request)), "error", "boom"),
    3: (with_array([1, 2, 3]), "malformed", "shape"),
    4: (with_array([np.nan, 0]), "nonfinite", "NaN"),
    5: (lambda n, _, reply: n.send(reply, body={"_src_node_id": 7}), "error", "from node 7"),
    6: (lambda n, _, reply: n.send(reply, envelope={"_src_node_id": 7}), "error", "from node 7"),
    7: (lambda n, _, reply: n.send(reply, upload=False), "missing", "in time"),
    8: (edited(lambda c: c.update(x=ConfigRecord({"x": bytes(30 * 2**20)}))), "error", "far more"),
    9: (one_huge_piece, "missing", "in time"),
    10: (late, "missing", "in time"),
    12: (
        lambda n, r, _: n.send(Message(RecordDict({"0": ConfigRecord()}), reply_to=r)),
        "error",
        "read",
    ),
}
POSTS, KILL, ROUNDS = 1, 13, 22


def test_training_outlasts_each_fault_and_records_it(federation, tmp_path):
    keys = {"rounds": ROUNDS, "eval_every": ROUNDS, "checkpoint_seconds": 9999}
    experiment = simulate(federation, tmp_path / "clean", weight_decay=0.05, **keys)
    site = Site({"data": str(federation.tables[HOSTILE])})

    def script(node, request):
        training = request.metadata.message_type == "train"
        round_ = unpack(request.content)["config"]["server-round"] if training else None
        if round_ == KILL:  # a SuperNode holds its reply for half a second, so this is mid-round
            federation.nodes["east"].kill()
            federation.nodes["north"].process.send_signal(signal.SIGSTOP)
        elif round_ == KILL + 2:  # north's reply comes after its deadline
            federation.nodes["north"].process.send_signal(signal.SIGCONT)
        reply = site(request)
        if round_ in FAULTS:
            FAULTS[round_][0](node, request, reply)
        elif round_ == POSTS:
            posts_requests(node, request, reply)
        else:
            node.send(reply)

    out = tmp_path / "run"
    with ScriptedNode(federation.address, federation.sites[HOSTILE], script):
        options = ["--out", out, "--timeout", TIMEOUT]
        submit = federation.start("submit", federation.root, *experiment, *options)
        until(lambda: federation.nodes["east"].process.poll() or submit.process.poll() is not None)
        federation.nodes["east"] = federation.start_node("east")
        assert submit.status() == 0, submit.output

    seen = {(NAMES[int(r["client"])], int(r["round"])): r for r in table(out / "incidents.csv")}
    for round_, (_, kind, reason) in FAULTS.items():
        row = seen[HOSTILE, round_]
        assert (row["kind"], reason in row["reason"]) == (kind, True), row
    assert (HOSTILE, POSTS) not in seen
    for name in ("east", "north"):
        absences = [round_ for who, round_ in seen if who == name]
        assert absences and all(KILL <= round_ < ROUNDS for round_ in absences)
    assert "south" not in {name for name, _ in seen}
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["status"], summary["skipped_rounds"]) == ("completed", 0)
    clean = model_in(tmp_path / "clean")
    assert (model_in(out) - clean).norm() < 0.1 * clean.norm()


def test_the_front_passes_what_a_node_needs_and_nothing_else(federation):
    trust = ssl.create_default_context(cafile=federation.sites[HOSTILE].authority)
    needed = {f"/v1/fleet/{route}" for route in proxy.ROUTES}
    others = {path for _, path in PROTOBUF_REQUEST_TYPES} - needed
    assert {"/v1/control/start-run", "/v1/control/stop-run", "/v1/runtime/acquire-task"} < others
    others |= {
        "/docs",
        "/v1/runtime/responses",
        "/v1/fleet/get-run/%2e%2e/%2e%2e/control/list-runs",
    }
    headers = {"content-type": "application/protobuf"}
    with httpx.Client(
        base_url=f"https://{federation.address}", verify=trust, headers=headers
    ) as web:
        assert {web.post(path).status_code for path in needed} == {401}
        for path in others:
            refusal = web.post(path)
            assert (refusal.status_code, "server" in refusal.headers) == (404, False), path
        assert web.post("/v1/fleet/push-object", content=iter([b"x"])).status_code == 413
    plain = socket.create_connection(("127.0.0.1", federation.port), timeout=60)
    with trust.wrap_socket(plain, server_hostname="127.0.0.1") as door:
        size = proxy.MAX_REQUEST_BYTES + 1
        door.sendall(b"POST /v1/fleet/push-object HTTP/1.1\r\n")
        door.sendall(f"host: a\r\ncontent-length: {size}\r\n\r\n".encode())
        assert door.recv(12) == b"HTTP/1.1 413"


def test_only_the_front_could_be_reached_from_another_host(federation):
    commands = [federation.server, *federation.nodes.values()]
    sockets = [s for c in commands for p in c.descendants() for s in p.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


def test_plain_text_and_an_unregistered_key_are_refused(federation):
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://{federation.address}/v1/fleet/activate-node", trust_env=False)
    (stranger,) = create(federation.root, federation.address, ["stranger"])
    (federation.root / "server" / "sites" / "stranger.pub").unlink()
    node = federation.start("node", SiteFolder.at(stranger.path).path, "data=digits")
    assert node.status() == 2
    assert "does not know this site's key" in node.output


def test_the_run_resumes_after_the_server_is_killed(federation, tmp_path):
    tables = write_tables(tmp_path / "tables", HONEST)
    keys = {"data": str(tables["east"].parent), "rounds": 6, "checkpoint_seconds": 0}
    experiment, out = simulate(federation, tmp_path / "clean", **keys), tmp_path / "run"
    arguments = ["submit", federation.root, *experiment, "--out", out]
    arguments += [f"--site={name}" for name in HONEST]
    first = federation.start(*arguments)
    first.wait_for("round 2/6")
    children = federation.server.descendants()
    federation.server.process.kill()
    assert len(children) == 2 and not alive(children)
    assert first.status() == 1 and "The server stopped answering" in first.output

    federation.server = federation.start("server", federation.root)
    federation.server.wait_for("Serving")
    second = federation.start(*arguments)
    assert second.status() == 0, second.output
    assert "round 0/6" not in second.output
    assert [row["round"] for row in table(out / "metrics.csv")] == ["0", "2", "4", "6"]
    np.testing.assert_allclose(model_in(out), model_in(tmp_path / "clean"), atol=1e-6)


def test_ctrl_c_in_any_thread_stops_an_idle_node(federation):
    node = federation.nodes["north"]
    node.wait_for("Connected")
    children = node.descendants()
    signal_another_thread(node.process, signal.SIGINT)
    assert node.process.wait(60) == 130 and not alive(children)
