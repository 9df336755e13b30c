import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from clients import HonestClient
from fl_robust import InputError
from simulations.engines.local import LocalGrid
from simulations.engines.threads import is_light
from simulations.experiment.plan import Plan
from tests.simulations.runs import MESSAGES, results, run, small, table
from tests.simulations.test_extensions import FROZEN


@pytest.mark.parametrize(
    "keys",
    [
        {"attack": "none"},
        {"attack": "alie", "drop_rate": 0.6},
        {"attack": "fang", "clients": 11, "clients_per_round": 7},
        {"attack": "nonfinite", "drop_rate": 0.2},
        {"attack": "sleeper(silent, 4)", "drop_rate": 0.2},
        {"attack": "label_flip", "momentum": 0, "batch_size": 0},
        {"attack": "bf", "algorithm": "fedavg", "local_steps": 2},
        {"attack": "ipm", "algorithm": "fedavg", "server_momentum": 0.5, "drop_rate": 0.2},
        {"attack": "mimic", "model": "cnn(hidden=8)", "rounds": 3},
    ],
    ids=lambda keys: keys["attack"],
)
def test_training_without_messages_gives_the_same_bytes(tmp_path, monkeypatch, keys):
    with monkeypatch.context() as patch:
        patch.setattr(HonestClient, "train", None)
        run(tmp_path / "direct", **keys)
    monkeypatch.setattr("strategies.screen.stack_rows", None)
    run(tmp_path / "messages", **keys | MESSAGES)
    assert results(tmp_path / "direct") == results(tmp_path / "messages")


def test_a_clients_error_is_reported_alike_without_messages(tmp_path, monkeypatch):
    monkeypatch.setattr(HonestClient, "answer", lambda *_: 1 / 0)
    for name, keys in (("direct", {}), ("messages", MESSAGES)):
        with pytest.raises(InputError, match="Client 0 failed in round 1: ZeroDivisionError"):
            run(tmp_path / name, **keys)
    assert table(tmp_path / "direct/incidents.csv") == table(tmp_path / "messages/incidents.csv")


def test_a_local_grid_gives_each_node_the_run_config():
    app = ClientApp()

    @app.query()
    def query(message, context):
        context.run_config["lr"] *= 2
        return Message(RecordDict({"seen": ConfigRecord(context.run_config)}), reply_to=message)

    grid = LocalGrid(app, 2, run_config={"lr": 0.5})
    replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in (0, 1)])
    assert [reply.content["seen"]["lr"] for reply in replies] == [1.0, 1.0]


@pytest.mark.parametrize(
    ("model", "light"),
    [
        ("logreg", True),
        ("lenet5", True),
        ("vgg11", False),
        (f"{FROZEN['model']}(width=2000)", False),
    ],
)
def test_only_a_small_model_is_left_to_one_core(model, light):
    assert is_light(Plan.of(small(model=model))) is light
