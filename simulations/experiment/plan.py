"""An experiment made concrete: its data split among its clients, and its model built."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from clients import ByzantineClient, HonestClient, Learner
from clients.batches import Inputs
from fl_robust import ATTACKS, Attack, InputError, Mimic
from fl_robust.layout import Layout
from fl_robust.metrics import Metric
from simulations.config import Experiment
from simulations.data.dataset import Data
from simulations.data.loading import load_data
from simulations.data.splitter import Splitter
from simulations.experiment import building
from simulations.experiment.constants import Constants, check_constants, find_constants
from simulations.experiment.roster import Roster
from simulations.experiment.server_rows import take_server_rows
from simulations.models.objectives import Score, build_metrics
from simulations.plugins.loading import load_callable


@dataclass
class Plan:
    """All that the server and the clients of a run are built from."""

    experiment: Experiment
    """With `clients`, `byzantine` and `f` resolved."""
    roster: Roster
    data: Data
    """Its training rows are in the order of their clients."""
    spans: list[slice]
    """Each honest client's training rows."""
    device: torch.device
    server_rows: tuple[Inputs, Tensor] | None = None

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
        data, server_rows = take_server_rows(data, experiment)
        data, spans = (splitter or Splitter())(data, experiment, roster.honest)
        return cls(roster.resolve(experiment), roster, data, spans, device, server_rows)

    @cached_property
    def learner(self) -> Learner:
        return building.build_learner(self.experiment, self.data, self.device)

    @cached_property
    def constants(self) -> Constants:
        return find_constants(self.learner.model, self.data.x_train[[0, -1]].to(self.device))

    def adopt_constants(self, constants: Constants, whose: str) -> None:
        """Take the constants of a checkpoint or of the server, if this plan's model has them."""
        check_constants(self.learner.model, constants, whose)
        self.constants = constants
        vars(self).pop("layout", None)

    @cached_property
    def layout(self) -> Layout:
        for name, parameter in self.learner.model.named_parameters():
            if parameter.requires_grad and not parameter.isfinite().all():
                raise InputError(
                    f"The model's parameter {name!r} holds NaN or an infinity, so no update of it "
                    "is a number. Use a large finite value, or keep those entries in a buffer."
                )
        return Layout.of_module(self.learner.model, self.constants)

    def zero_momenta(self, count: int) -> Tensor:
        size, dtype = self.layout.sizes[0], self.layout.dtypes[0]
        return torch.zeros(count, size, dtype=dtype, device=self.device)

    @cached_property
    def metrics(self) -> list[tuple[Metric, Score]]:
        return build_metrics(self.experiment, self.data)

    @cached_property
    def mods(self) -> list[Any]:
        return [load_callable(reference) for reference in self.experiment.mods]

    @cached_property
    def label_counts(self) -> Tensor | None:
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

    @property
    def attack(self) -> Attack | None:
        """The attack as its spec describes it, to read its traits from. None without attackers."""
        return ATTACKS.build(self.experiment.attack) if self.roster.attackers else None

    @property
    def colluding(self) -> bool:
        """Whether the attackers craft their updates together, from the honest ones."""
        return (attack := self.attack) is not None and attack.omniscient

    @property
    def trainers(self) -> int:
        """How many clients train. Colluders do only if they have poisoned rows to train on."""
        idle = (attack := self.attack) is not None and attack.omniscient and not attack.poisons
        return self.roster.honest if idle else self.roster.clients

    def attackers(self, own: HonestClient | None = None, **options: object) -> ByzantineClient:
        """Build the colluders, or with `own` one attacker that has data."""
        if (attack := self.attack) and attack.flips_labels and self.data.classes is None:
            raise InputError(f"{attack.name} needs classes, and this is a regression.")
        client = building.build_attacker(
            self.experiment, self.roster, own, classes=self.data.classes, **options
        )
        client.attack.label_entropy = self._label_entropy
        if isinstance(mimic := client.attack.innermost(), Mimic):
            mimic.craft(torch.eye(self.roster.honest, 2))  # refuses a target who does not exist
        return client

    def honest_client(self, index: int, x: Inputs, y: Tensor) -> HonestClient:
        training = building.build_training(self.experiment, self.data)
        return HonestClient(self.learner, x, y, index=index, training=training)

    def client_at(self, index: int) -> HonestClient | ByzantineClient:
        """Return a client by its number. Its data moves to the device on first use."""
        if index not in self._clients:
            self._clients[index] = self._new_client(index)
        return self._clients[index]

    def _new_client(self, index: int) -> HonestClient | ByzantineClient:
        if index < self.roster.honest:
            rows = self.spans[index]
            return self.honest_client(index, self.data.x_train[rows], self.data.y_train[rows])
        attacker = self.attackers(self.honest_client(index, *self._whole_data))
        return attacker.own if self.colluding else attacker  # the adversary crafts for colluders

    @cached_property
    def _whole_data(self) -> tuple[Inputs, Tensor]:
        return self.data.x_train.to(self.device), self.data.y_train.to(self.device)
