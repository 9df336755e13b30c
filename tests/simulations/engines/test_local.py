import pytest

from clients import HonestClient
from fl_robust import InputError
from tests.simulations.runs import MESSAGES, results, run, table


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
