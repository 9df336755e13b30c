"""What an `on_round` callback is shown."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from simulations.storage.metrics import Scores


@dataclass
class Progress:
    """A run between two rounds. `on_round` gets one before the first round, and one after each.

    Attributes:
        round: How many rounds are done.
        scores: The model's, every `eval_every` rounds and after the last. Otherwise None.
        weights: By client number, the weight that each update had in the round just done.
    """

    round: int
    scores: Scores | None
    weights: dict[int, float]
    _state_dict: Callable[[], dict[str, Tensor]] = field(repr=False)
    stopped: bool = False

    @cached_property
    def model(self) -> dict[str, Tensor]:
        """A copy of the global model after this round, as the module's state dict."""
        return self._state_dict()

    def stop(self) -> None:
        """End the run here, with its model and final scores. The same call goes on from there."""
        self.stopped = True


OnRound = Callable[[Progress], object]
