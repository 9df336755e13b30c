"""What an attack is, and how a spec becomes one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fl_robust.aggregator import Aggregator, check_ids, checked_f, make_aggregator
from fl_robust.arrays import Floats, as_tensor, copy_like, like_input
from fl_robust.errors import InputError
from fl_robust.geometry import FLOAT32_UNDERFLOW
from fl_robust.layout import Layout
from fl_robust.memory import require_memory
from fl_robust.metrics import Metric, metric_of
from fl_robust.primitives import Matrix, matrix_for
from fl_robust.rows import equal_weights
from fl_robust.seeding import stream
from fl_robust.spec import Registry
from fl_robust.stages import Named, Stateful

Predict = Callable[[Tensor], Tensor]  # from inputs to the global model's outputs
AttackMetric = Callable[[Predict, Tensor, Tensor], float]  # of `predict` and the test rows x, y


@dataclass(slots=True)
class View:
    """What the attackers know in one round."""

    honest: Matrix
    count: int  # of rows to send
    round: int
    ids: Sequence[int] | None  # of the honest rows
    seed: int
    # The rest is None unless the caller passed it. The tensors are copies.
    own: Tensor | None = None  # (count, d): the attackers' updates, trained on the poisoned rows
    layout: Layout | None = None
    model: Tensor | None = None  # the global model's trained parameters
    reference: Tensor | None = None  # the defence's trusted update
    attacker_ids: Sequence[int] | None = None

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
    """What Byzantine clients send. `make_attack` gives one its f, seed and target.

    An attack may poison its training data (`poison`), craft the updates that it sends (`forge`),
    or both. Methods `(self, predict, x, y) -> float` marked with `@metric` measure its success.
    """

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

    def __call__(self, honest: Any, **known: Any) -> Any:
        """Turn an (n-f, d) array or tensor, or n-f vectors, into (f, d) of the same kind.

        The keywords are those of `craft`, and may be arrays too.
        """
        self.check_on_updates(known.get("own"))
        x, restore = as_tensor(honest)
        return restore(self.craft(x, **known).contiguous())

    def check_on_updates(self, own: Tensor | None = None) -> None:
        """Raise `InputError` if the attack poisons its data, and `own` updates are not given."""
        if not self.poisons or (self.omniscient and own is not None):
            return
        if self.omniscient:
            fix = "Train on attack.poison(x, y, classes), and pass those updates as own=."
        elif self.flips_labels:
            fix = "Train on attack.relabel(y, classes), or use clients.LabelFlipClient."
        else:
            fix = "Train on attack.poison(x, y, classes), or use clients.ByzantineClient."
        raise InputError(
            f"{self.innermost().name} acts on the training "
            f"{'labels' if self.flips_labels else 'data'}, so it cannot be made from updates. {fix}"
        )

    def craft(
        self,
        x: Tensor,
        *,
        round: int | None = None,
        count: int | None = None,
        ids: Sequence[int] | None = None,
        own: Tensor | None = None,
        layout: Layout | None = None,
        model: Tensor | None = None,
        reference: Tensor | None = None,
        attacker_ids: Sequence[int] | None = None,
    ) -> Tensor:
        """Return `count` rows (default: f) for one round. Equal rows share their memory.

        `round` keys the randomness (default: the one after the last), and `ids` name the clients
        of the rows of `x` (default: their positions). An omniscient attack that poisons its data
        requires `own`, the attackers' updates. An adaptive attack tries the defence with `layout`,
        `model`, `reference` and `attacker_ids` (default: the numbers after the highest of `ids`).
        """
        honest = matrix_for(x)
        check_ids(ids, honest.n)
        count = self.f if count is None else checked_f(count)
        if count > 10_000:
            needed = count * (honest.x[0].nbytes + 64)
            require_memory(needed, f"The rows of {count:,} attackers", "Lower f.")
        view = View(honest, count, self._round if round is None else round, ids, self.seed)
        check_ids(attacker_ids, count)
        view.layout, view.attacker_ids = layout, attacker_ids
        if self.omniscient and count:
            self.check_on_updates(own)
        if own is not None:
            view.own = copy_like(honest.x, own, "own", (count, honest.d))
        if model is not None:
            view.model = copy_like(honest.x, model, "model", (honest.d,))
        if reference is not None:
            view.reference = copy_like(honest.x, reference, "reference", (honest.d,))
        with np.errstate(all="ignore"):
            rows = self.forge(view) if count else honest.x.new_empty(0, honest.d)
        self._round = view.round + 1
        return like_input(rows, x).expand(count, honest.d)

    @property
    def poisons(self) -> bool:
        """Whether the attackers train on other rows than they were given."""
        return self.flips_labels or type(self).poison is not Attack.poison

    def poison(self, x: Tensor, y: Tensor, classes: int | None) -> tuple[Tensor, Tensor]:
        """Return the rows that an attacker trains on. Do not write to `x` or `y`.

        `classes` is None in a regression. The default applies `relabel` if `flips_labels` is set.
        """
        if not self.flips_labels:
            return x, y
        if classes is None:
            raise InputError(f"{self.name} needs classes, not a regression. Choose another attack.")
        return x, self.relabel(y, classes)

    def relabel(self, y: Tensor, classes: int) -> Tensor:
        """Return the labels that an attacker trains on."""
        return y

    def metrics(self) -> dict[Metric, AttackMetric]:
        """Return the methods that are marked with `@metric`, bound to this attack."""
        marks = {name: metric_of(getattr(type(self), name, None)) for name in dir(self)}
        return {mark: getattr(self, name) for name, mark in marks.items() if mark}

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
