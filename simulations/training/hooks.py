"""Calling the hooks of a user's strategy subclass, alike on every engine."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from torch import Tensor

from fl_robust import InputError, wire
from simulations.experiment.plan import Plan
from simulations.plugins.loading import seeded, user_code
from strategies import RobustStrategy


class UserHooks:
    """Gives the hooks lists and seeded global generators, and names the line of any error."""

    def __init__(self, strategy: RobustStrategy, plan: Plan) -> None:
        self._strategy, self._plan = strategy, plan
        self.state_dict()  # so that a mistake in it shows before any round is trained

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        settings = dict(config)
        with self._calling("configure_train", server_round):
            messages = list(self._strategy.configure_train(server_round, arrays, config, grid))
        for message in messages:  # the clients need the round, even in a config of the user's
            wire.fill_config(message.content, self._strategy.configrecord_key, settings)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        with self._calling("aggregate_train", server_round):
            result = self._strategy.aggregate_train(server_round, list(replies))
            if not (isinstance(result, tuple) and len(result) == 2):
                raise InputError("The strategy's aggregate_train must return (arrays, metrics).")
            if result[0] is not None:  # refuse another model than the clients have
                wire.read(result[0], self._plan.layout)
        return result

    def state_dict(self) -> dict[str, Tensor]:
        """Return the subclass's state. Numbers and arrays become tensors."""
        with user_code("Saving the strategy's state_dict as tensors"):
            state = {k: _tensor(v) for k, v in self._strategy.state_dict().items()}
        if RobustStrategy.state_dict(self._strategy).keys() - state.keys():
            raise InputError("The strategy's state_dict must include super().state_dict().")
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        with user_code("The strategy's load_state_dict"):
            self._strategy.load_state_dict(state)
        if self.state_dict()["rule.round"] != state["rule.round"]:
            raise InputError("The strategy's load_state_dict must call super().load_state_dict.")

    @contextlib.contextmanager
    def _calling(self, hook: str, round_: int) -> Iterator[None]:
        with seeded(self._plan.experiment.seed, hook, round_), user_code(f"The strategy's {hook}"):
            yield


def _tensor(value: Any) -> Tensor:
    """Copy a value. Going through numpy keeps all the digits of a Python float."""
    return value.detach().clone() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
