"""What the runner needs from whatever runs the clients."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from fl_robust.layout import Parts
from fl_robust.metrics import Metric
from fl_robust.seeding import derive_seed
from simulations.experiment.plan import Plan
from simulations.storage.metrics import Scores
from simulations.storage.run_folder import RunFolder
from strategies import RobustStrategy
from strategies.exchange import ExchangeGrid
from strategies.incidents import Report


class Evaluate(Protocol):
    @property
    def declared(self) -> Sequence[Metric]:
        """Those of its metrics that are not built in."""

    def __call__(self, model: Parts, *, final: bool, report: Report = ...) -> Scores:
        """Return the same keys each time, with `train_loss`. `report` hears of nodes at fault."""


class Engine(ABC):
    """Runs an experiment's clients, and presents them as a Grid whose node ids are their numbers.

    A simulation's engine gives `start` alone. A deployment also says who takes part and how the
    model is scored, by overriding the rest.
    """

    simulated = True
    """Whether the honest clients are our own. Then an error in one is a fault, and ends the run."""
    timeout: float | None = None
    """Seconds to wait for a round's replies."""
    folder_suffix = ""
    momenta: Tensor | None = None
    """Once started, the clients' momenta as rows, if the Grid carries tensors unserialised."""
    evaluate: Evaluate | None = None
    """Scores the model where the plan holds no data to do so."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.experiment, self.roster = plan, plan.experiment, plan.roster
        self.data_fingerprint = plan.data.fingerprint
        self.colluding = plan.colluding
        """Whether the attackers see the honest updates, in the server's process."""

    def connect(self, folder: RunFolder) -> contextlib.AbstractContextManager[None]:
        """Reach the clients and settle `plan`. The run's folder is locked, and not yet written."""
        return contextlib.nullcontext()

    @abstractmethod
    def start(self) -> contextlib.AbstractContextManager[ExchangeGrid]:
        """Have the clients ready to train, for the length of the block."""

    def server_seed(self, folder: RunFolder) -> int:
        """Return the seed of the strategy's samples and buckets."""
        return derive_seed(self.experiment.seed, "server")

    def describe_clients(self) -> list[dict[str, Any]]:
        """Return the `name`, `samples` and any further counts of each client that has data."""
        data, counts = self.plan.data, self.plan.label_counts
        labels = [f"label {name}" for name in data.class_names or range(data.classes or 0)]
        return [
            {"name": data.sites[i] if data.sites else f"client {i}", "samples": s.stop - s.start}
            | dict(zip(labels, [] if counts is None else counts[i].tolist(), strict=True))
            for i, s in enumerate(self.plan.spans)
        ]

    def inputs(self) -> dict[str, Any]:
        """Return what the summary should record of the engine when the run begins."""
        return {}

    def figures(self) -> dict[str, Any]:
        """Return what the summary should record of the engine when the run ends."""
        return {"device": str(self.plan.device)}

    def between_rounds(self, done: int, strategy: RobustStrategy) -> None:  # noqa: B027
        """Called before the first round and after each. It may wait, or raise to end the run."""
