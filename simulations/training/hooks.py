"""Calling the training hooks of a user's strategy subclass, alike on every engine."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fl_robust import wire
from simulations.experiment.plan import Plan
from simulations.plugins.loading import seeded, user_code
from strategies import RobustStrategy


class UserHooks:
    """Gives the hooks lists and seeded global generators, and names the line of any error."""

    def __init__(self, strategy: RobustStrategy, plan: Plan) -> None:
        self._strategy, self._plan = strategy, plan

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        settings = dict(config)
        with self._calling("configure_train", server_round):
            messages = list(self._strategy.configure_train(server_round, arrays, config, grid))
        for message in messages:  # the clients need the round, even in a config of the user's
            own: Any = message.content.setdefault(self._strategy.configrecord_key, ConfigRecord())
            own.update(settings | dict(own))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        with self._calling("aggregate_train", server_round):
            arrays, metrics = self._strategy.aggregate_train(server_round, list(replies))
            if arrays is not None:
                wire.read(arrays, self._plan.layout)  # refuses another model than the clients have
        return arrays, metrics

    @contextlib.contextmanager
    def _calling(self, hook: str, round_: int) -> Iterator[None]:
        with seeded(self._plan.experiment.seed, hook, round_), user_code(f"The strategy's {hook}"):
            yield
