"""Federated averaging with a robust rule in place of the average."""

from collections.abc import Mapping
from typing import Unpack

from torch import Tensor

from fl_robust import InputError
from strategies.base import Options, RobustStrategy


class RobustFedAvg(RobustStrategy):
    """A stand-in for Flower's `FedAvg`: clients return weights, and the rule takes their changes.

    `server_lr` scales the aggregated change, and `server_momentum` accumulates it over rounds
    (v <- server_momentum v + change). The other arguments are `RobustStrategy`'s and `FedAvg`'s.

    >>> RobustFedAvg(f=2, aggregator="mkls", fraction_train=0.5).aggregator.min_n
    7
    """

    relative = True

    def __init__(
        self,
        *,
        f: int,
        server_lr: float = 1.0,
        server_momentum: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(f=f, **options)
        if not (server_lr > 0 and 0 <= server_momentum < 1):
            raise InputError("server_lr must be positive, and server_momentum in [0, 1).")
        self.server_lr, self.server_momentum = server_lr, server_momentum
        self._velocity: Tensor | None = None

    def _step(self, server_round: int, parameters: Tensor, update: Tensor) -> Tensor:
        if self._velocity is not None:
            update = self._velocity.to(update.device) * self.server_momentum + update
        if self.server_momentum:
            self._velocity = update
        return parameters + (update if self.server_lr == 1 else update * self.server_lr)

    def state_dict(self) -> dict[str, Tensor]:
        velocity = {} if self._velocity is None else {"velocity": self._velocity}
        return super().state_dict() | velocity

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        super()._restore(state)
        self._velocity = state.get("velocity")
