"""Distributed gradient descent with a robust rule: the papers' setting."""

from collections.abc import Callable
from typing import Any, Unpack

from torch import Tensor

from fl_robust import InputError, wire
from strategies.base import Options, RobustStrategy


class RobustSGD(RobustStrategy):
    """Clients return gradients or momenta under the model's names, and the server steps.

    `lr` is a number, or a function of the round, which counts from 1. For buffers, clients
    return new values. The other arguments are `RobustStrategy`'s and `FedAvg`'s.
    """

    relative = False

    def __init__(
        self, *, f: int, lr: float | Callable[[int], float], **options: Unpack[Options]
    ) -> None:
        super().__init__(f=f, **options)
        if not (callable(lr) or lr > 0):
            raise InputError(f"lr must be positive, not {lr}.")
        self.lr = lr

    def _train_config(self, server_round: int) -> dict[str, Any]:
        assert self._model is not None
        return {wire.WANTS_GRADIENT: True, wire.BUFFERS: list(self._model.layout.buffers)}

    def _step(self, server_round: int, parameters: Tensor, update: Tensor) -> Tensor:
        lr = self.lr(server_round) if callable(self.lr) else self.lr
        # Two operations, since a fused one may round differently as the threads divide it.
        return (update * -lr).add_(parameters)
