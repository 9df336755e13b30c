"""Requests and replies that hold tensors are Flower's messages to whoever looks."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, RecordDict

from fl_robust import wire
from fl_robust.layout import Layout
from strategies import RobustFedAvg
from strategies.protocol import Replies, Requests
from tests.strategies.federation import NODES, TrustingGrid


@pytest.mark.parametrize("through_messages", [False, True])
def test_a_round_of_tensors_gives_one_result_with_or_without_its_messages(through_messages):
    layout = Layout.of_module(torch.nn.Linear(1, 1))
    strategy, model = RobustFedAvg(f=1, aggregator="median"), torch.ones(2)
    arrays = wire.TensorRecord(layout, (model,))
    requests = strategy.configure_train(4, arrays, ConfigRecord({"lr": 0.5}), TrustingGrid())
    answers = {node: (model + i,) for i, node in enumerate(NODES[2:])}
    replies = Replies(Requests.of(requests), answers | {NODES[0]: Error(0, "full disk")})
    if through_messages:
        assert [message.metadata.dst_node_id for message in requests] == sorted(NODES)
        assert all(m.content["config"] == {"lr": 0.5, "server-round": 4} for m in requests)
        replies = list(replies)
        assert type(replies[0].content["arrays"]) is ArrayRecord
    assert wire.read(strategy.aggregate_train(4, replies)[0], layout)[0].tolist() == [3, 3]
    assert [(i.node, i.kind) for i in strategy.incidents] == [(13, "missing"), (907, "error")]


def test_an_unchecked_record_is_an_ordinary_one():
    config = wire.unchecked(ConfigRecord, {"lr": 0.5})
    content = wire.unchecked(RecordDict, {"config": config})
    assert content.object_id == RecordDict({"config": ConfigRecord({"lr": 0.5})}).object_id
    with pytest.raises(TypeError):
        config["lr"] = object()
