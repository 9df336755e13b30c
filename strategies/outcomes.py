"""How each round ended, and why a run never took a step."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from fl_robust import InputError
from strategies.incidents import Incident


@dataclass
class RoundResult:
    """One training round, as the server saw it. The next round reuses the memory of `updates`."""

    outcome: Literal["stepped", "too few replies", "overflow"]
    nodes: list[int]
    updates: Tensor
    aggregate: Tensor | None = None
    weights: np.ndarray | None = None
    thin: bool = False
    """Whether the rule had too few replies, so that its cautious stand-in took the step."""
    padded: int = 0
    guaranteed: bool = False
    """Whether the rule took the step, and bounds the influence of any f of these replies."""


class Outcomes:
    """Counts a run's rounds by their outcome and, until the first step, its lost replies."""

    def __init__(self) -> None:
        self.rounds: Counter[str] = Counter()
        self._losses: Counter[str] = Counter()

    def add(self, round_: int, result: RoundResult, incidents: Iterable[Incident]) -> None:
        self.rounds[result.outcome] += 1
        if not self.rounds["stepped"]:
            self._losses.update(i.reason for i in incidents if i.round == round_ and i.refused)

    def check_stepped(self, f: int, quorum: int) -> None:
        """Raise `InputError`, with the commonest cause, if there were rounds but no step."""
        if not self.rounds or self.rounds["stepped"]:
            return
        cause = f"A round needs {quorum} usable replies, with f = {f}. {self._commonest_loss()}"
        if self.rounds.most_common(1)[0][0] == "overflow":
            cause = "The steps overflowed it. Lower the learning rate."
        raise InputError(f"No round could train the model. {cause}")

    def _commonest_loss(self) -> str:
        if not self._losses:
            return "Ask more nodes."
        reason, count = self._losses.most_common(1)[0]
        if "fitins." in reason:
            reason += (
                "\nThese nodes run a NumPyClient, which no Message API strategy can drive. "
                "Give the ClientApp an @app.train() function of the Message API."
            )
        return (
            f"The commonest cause, in {count:,} of {self._losses.total():,} lost replies: {reason}"
        )
