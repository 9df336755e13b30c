"""An experiment made concrete: its data split among its clients, and its model built."""

from dataclasses import dataclass
from functools import cached_property

import torch
from flwr.app import Context

from clients import ByzantineClient, Client, HonestClient, Learner
from fl_robust import InputError, Mimic
from fl_robust.layout import Layout
from simulations.config import Experiment
from simulations.data.dataset import Data
from simulations.data.loading import load_data
from simulations.data.splitter import Splitter
from simulations.experiment import building
from simulations.experiment.roster import Roster


@dataclass
class Plan:
    """All that the server and the clients of a simulation are built from."""

    experiment: Experiment
    """With `clients`, `byzantine` and `f` resolved."""
    roster: Roster
    data: Data
    """Its training rows are in the order of their clients."""
    spans: list[slice]
    """Each honest client's training rows."""
    device: torch.device

    def __post_init__(self) -> None:
        self._clients: dict[int, HonestClient | ByzantineClient] = {}

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        device: torch.device | None = None,
        data: Data | None = None,
        splitter: Splitter | None = None,
    ) -> "Plan":
        """Split the data, loading it unless given. An impossible experiment is refused here."""
        device = device or building.choose_device(experiment.device)
        data = data or load_data(experiment)
        roster = Roster.of(experiment, len(data.sites) if data.sites else None)
        data, spans = (splitter or Splitter())(data, experiment, roster.honest)
        return cls(roster.resolve(experiment), roster, data, spans, device)

    @cached_property
    def learner(self) -> Learner:
        return building.build_learner(self.experiment, self.data, self.device)

    @cached_property
    def layout(self) -> Layout:
        for name, parameter in self.learner.model.named_parameters():
            if parameter.requires_grad and not parameter.isfinite().all():
                raise InputError(
                    f"The model's parameter {name!r} holds NaN or an infinity, so no update of it "
                    "is a number. Use a large finite value, or keep those entries in a buffer."
                )
        return Layout.of_module(self.learner.model)

    @cached_property
    def label_counts(self) -> torch.Tensor | None:
        """How many rows of each class each honest client has. None for regression."""
        if self.data.classes is None:
            return None
        labels = self.data.y_train
        return torch.stack([labels[s].bincount(minlength=self.data.classes) for s in self.spans])

    @cached_property
    def _label_entropy(self) -> list[float] | None:
        if (counts := self.label_counts) is None:
            return None
        return torch.special.entr(counts / counts.sum(1, keepdim=True)).sum(1).tolist()

    def attackers(self, own: HonestClient | None = None, **options: object) -> ByzantineClient:
        """Build the colluders, or with `own` one attacker that has data."""
        client = building.build_attacker(
            self.experiment, self.roster, own, classes=self.data.classes, **options
        )
        if client.attack.flips_labels and self.data.classes is None:
            raise InputError(f"{client.attack.name} needs classes, and this is a regression.")
        client.attack.label_entropy = self._label_entropy
        if isinstance(mimic := client.attack.innermost(), Mimic):
            mimic.craft(torch.eye(self.roster.honest, 2))  # refuses a target who does not exist
        return client

    def client_for(self, context: Context) -> Client:
        """Return the client in a node's place."""
        return self.client_at(int(context.node_config["partition-id"]))

    def client_at(self, index: int) -> HonestClient | ByzantineClient:
        """Return a client by its number. Its data moves to the device on first use."""
        if index not in self._clients:
            honest = index < self.roster.honest
            x, y = self.data.x_train, self.data.y_train
            x, y = (x[self.spans[index]], y[self.spans[index]]) if honest else self._whole_data
            training = building.build_training(self.experiment, self.data)
            own = HonestClient(self.learner, x, y, index=index, training=training)
            self._clients[index] = own if honest else self.attackers(own)
        return self._clients[index]

    @cached_property
    def _whole_data(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.data.x_train.to(self.device), self.data.y_train.to(self.device)
