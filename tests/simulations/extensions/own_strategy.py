"""A strategy subclass that overrides both of Flower's training hooks."""

from flwr.app import Array

from strategies import RobustSGD


class NoBias(RobustSGD):
    """Never asks client 0, and holds the bias at zero."""

    def configure_train(self, server_round, arrays, config, grid):
        messages = super().configure_train(server_round, arrays, config, grid)
        return [message for message in messages if message.metadata.dst_node_id != 0]

    def aggregate_train(self, server_round, replies):
        sizes = [reply.content["metrics"]["num-examples"] for reply in replies]
        assert min(sizes) > 0
        arrays, metrics = super().aggregate_train(server_round, replies)
        arrays["bias"] = Array(0 * arrays["bias"].numpy())
        return arrays, metrics
