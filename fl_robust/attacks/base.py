"""What an attack is, and how a spec becomes one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fl_robust.aggregator import Aggregator, check_ids, checked_f, make_aggregator
from fl_robust.arrays import Floats, as_tensor, like_input
from fl_robust.errors import InputError
from fl_robust.geometry import FLOAT32_UNDERFLOW
from fl_robust.memory import require_memory
from fl_robust.primitives import Matrix, matrix_for
from fl_robust.rows import equal_weights
from fl_robust.seeding import stream
from fl_robust.spec import Registry
from fl_robust.stages import Named, Stateful


@dataclass(slots=True)
class View:
    """What the attackers know in one round."""

    honest: Matrix
    count: int  # of rows to send
    round: int
    ids: Sequence[int] | None  # of the honest rows
    seed: int

    def generator(self) -> np.random.Generator:
        """Return the random stream of this seed, round and set of clients."""
        return stream(self.seed, "attack", self.round, *(() if self.ids is None else self.ids))

    def normal(self, generator: np.random.Generator) -> Tensor:
        """Return a row of standard normal draws for each attacker, of the honest rows' kind."""
        draws = generator.standard_normal((self.count, self.honest.d), dtype="float32")
        return torch.from_numpy(draws).to(self.honest.x)

    def mean(self) -> Tensor:
        """Return the mean of the honest rows."""
        return self.honest.combine(equal_weights(self.honest.n))

    def products(self, centre: Tensor, extra: Tensor | None = None) -> Floats:
        """Return the inner products of the honest rows less `centre`, `centre` and `extra`."""
        products = self.honest.gram(centre, extra)
        in_range = products.diagonal()[: self.honest.n].max() > FLOAT32_UNDERFLOW
        if in_range and np.isfinite(products).all():
            return products
        return self.honest.gram(centre, extra, wide=True)

    def own_rows(self) -> Tensor:
        """Return a copy of one input row for each attacker, in turn."""
        if self.count <= self.honest.n:
            return self.honest.x[: self.count].clone()
        return self.honest.x[[row % self.honest.n for row in range(self.count)]]


class Attack(Named, Stateful, ABC):
    """What Byzantine clients send. `make_attack` gives one its f, seed and target."""

    # True: the input is the round's honest updates. False: it is the attackers' own.
    omniscient: ClassVar[bool] = True
    adaptive: ClassVar[bool] = False  # needs the defence
    flips_labels: ClassVar[bool] = False

    f: int = 1
    seed: int = 0
    aggregator: Aggregator | None = None
    label_entropy: Sequence[float] | None = None  # by client id

    @abstractmethod
    def forge(self, view: View) -> Tensor:
        """Return a new (d,) vector for all attackers to send, or a (count, d) matrix."""

    def __call__(self, honest: Any) -> Any:
        """Turn an (n-f, d) array or tensor, or n-f vectors, into (f, d) of the same kind."""
        self.check_on_updates()
        x, restore = as_tensor(honest)
        return restore(self.craft(x).contiguous())

    def check_on_updates(self) -> None:
        """Raise `InputError` if honest updates alone cannot be turned into this attack."""
        if self.flips_labels:
            raise InputError(
                f"{self.innermost().name} acts on the training labels, so it cannot be made from "
                "updates. Train on attack.relabel(y, classes), or use clients.LabelFlipClient."
            )

    def craft(
        self,
        x: Tensor,
        *,
        round: int | None = None,
        count: int | None = None,
        ids: Sequence[int] | None = None,
    ) -> Tensor:
        """Return `count` rows (default: f) for one round. Equal rows share their memory.

        `round` keys the randomness (default: the one after the last), and `ids` name the clients
        of the rows of `x` (default: their positions).
        """
        honest = matrix_for(x)
        check_ids(ids, honest.n)
        count = self.f if count is None else checked_f(count)
        if count > 10_000:
            needed = count * (honest.x[0].nbytes + 64)
            require_memory(needed, f"The rows of {count:,} attackers", "Lower f.")
        view = View(honest, count, self._round if round is None else round, ids, self.seed)
        with np.errstate(all="ignore"):
            rows = self.forge(view) if count else honest.x.new_empty(0, honest.d)
        self._round = view.round + 1
        return like_input(rows, x).expand(count, honest.d)

    def relabel(self, y: Tensor, classes: int) -> Tensor:
        """Return the labels that an attacker trains on."""
        return y

    def innermost(self) -> "Attack":
        """Return a copy of the attack that this one hides, or of itself if it hides none."""
        return copy.copy(self)

    def waits(self, round: int) -> bool:
        """Tell whether the attackers mean to be honest in this round."""
        return False

    def is_silent(self, round: int) -> bool:
        """Tell whether the attackers send nothing in this round."""
        return False


ATTACKS: Registry[Attack] = Registry("attack")


def make_attack(
    spec: str | Attack, f: int, seed: int = 0, aggregator: Aggregator | str | None = None
) -> Attack:
    """Build the attack of `f` clients that `spec` names. Adaptive attacks need `aggregator`.

    >>> make_attack("ipm(epsilon=2)", f=2)([[1.0, 0.0], [3.0, 2.0]])
    array([[-4., -2.],
           [-4., -2.]])
    """
    attack = copy.copy(spec) if isinstance(spec, Attack) else ATTACKS.build(spec)
    attack.f, attack.seed = checked_f(f), seed
    if isinstance(aggregator, str):
        aggregator = make_aggregator(aggregator, f, seed)
    attack.aggregator = aggregator
    if attack.adaptive and aggregator is None:
        raise InputError(
            f"{attack.innermost().name} tunes itself against the defence, so it needs one: "
            "pass aggregator=, or choose a fixed attack such as alie."
        )
    return attack
