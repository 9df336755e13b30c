"""Flower apps from plain functions, on a Grid that loses the requests to silent nodes."""

from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from simulations.engines.local import LocalGrid
from tests.strategies.federation import numpy, record


class Nodes(LocalGrid):
    """`train(node, model)` returns arrays, and `evaluate(node)` metrics or a whole content."""

    def __init__(self, n, train=lambda node, model: model, evaluate=None, silent=(), mods=None):
        app, self.silent = ClientApp(mods=mods), silent

        @app.train()
        def _train(message, context):
            arrays = record(train(context.node_id, numpy(message.content["arrays"])))
            metrics = MetricRecord({"num-examples": 10})
            return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

        @app.evaluate()
        def _evaluate(message, context):
            said = evaluate(context.node_id) if evaluate else {}
            if not isinstance(said, RecordDict):
                said = RecordDict({"metrics": MetricRecord({"num-examples": 10, **said})})
            return Message(said, reply_to=message)

        super().__init__(app, n)

    def send_and_receive(self, messages, *, timeout=None):
        return super().send_and_receive(
            [message for message in messages if message.metadata.dst_node_id not in self.silent]
        )


def trained(strategy, grid, start, rounds=1, **options):
    return numpy(strategy.start(grid, record(start), rounds, **options).arrays)
