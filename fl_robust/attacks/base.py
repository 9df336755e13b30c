"""What an attack is, and how a spec becomes one."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fl_robust.aggregator import Aggregator, check_ids, checked_f, make_aggregator
from fl_robust.arrays import Floats, as_tensor, copy_like, like_input, returned_tensor
from fl_robust.errors import InputError
from fl_robust.geometry import FLOAT32_UNDERFLOW
from fl_robust.layout import Layout
from fl_robust.memory import require_memory
from fl_robust.metrics import Metric, metric_of
from fl_robust.primitives import Matrix, matrix_for
from fl_robust.rows import equal_weights
from fl_robust.seeding import stream
from fl_robust.spec import Registry
from fl_robust.stages import Named, Stateful, checked_state

_FEW_ATTACKERS = 10_000  # up to here their rows are not worth a memory check

Predict = Callable[[Tensor], Tensor]  # from inputs to the global model's outputs
AttackMetric = Callable[[Predict, Tensor, Tensor], float]  # of `predict` and the test rows x, y


@dataclass(slots=True)
class View:
    """What the attackers know in one round."""

    honest: Matrix
    count: int  # how many rows to send
    round: int
    ids: Sequence[int] | None  # of the honest rows
    seed: int
    state: dict[str, Tensor]  # kept for the next round, and checkpointed
    # The rest is None unless the caller passed it. The tensors are copies.
    own: Tensor | None = None  # (count, d): the attackers' updates, trained on the poisoned rows
    layout: Layout | None = None
    _model: Any = None
    reference: Tensor | None = None  # the defence's trusted update
    attacker_ids: Sequence[int] | None = None

    @property
    def model(self) -> Tensor | None:
        """The global model's trained parameters. Few attacks use them, so each use makes a copy."""
        x, model = self.honest.x, self._model
        return None if model is None else copy_like(x, model, "model", (self.honest.d,))

    def generator(self) -> np.random.Generator:
        """Return the random stream of this seed, round and set of clients."""
        return stream(self.seed, "attack", self.round, *(() if self.ids is None else self.ids))

    def normal(self, generator: np.random.Generator) -> Tensor:
        """Return a row of standard normal draws for each attacker, in the honest rows' dtype."""
        draws = generator.standard_normal((self.count, self.honest.d), dtype="float32")
        return torch.from_numpy(draws).to(self.honest.x)

    def mean(self) -> Tensor:
        """Return the mean of the honest rows."""
        return self.honest.combine(equal_weights(self.honest.n))

    def products(self, centre: Tensor, extra: Tensor | None = None) -> Floats:
        """Return the Gram matrix of these vectors: each honest row - centre, centre, extra."""
        products = self.honest.gram(centre, extra)
        in_range = products.diagonal()[: self.honest.n].max() > FLOAT32_UNDERFLOW
        if in_range and np.isfinite(products).all():
            return products
        return self.honest.gram(centre, extra, wide=True)

    def own_rows(self) -> Tensor:
        """Return a copy of `count` rows of `honest`, starting over if it has fewer."""
        if self.count <= self.honest.n:
            return self.honest.x[: self.count].clone()
        return self.honest.x[[row % self.honest.n for row in range(self.count)]]


class Attack(Named, Stateful):
    """What Byzantine clients send. `make_attack` gives one its f, seed and target.

    An attack may poison its training data (`poison`), craft the updates that it sends (`forge`),
    or both. Methods `(self, predict, x, y) -> float` marked with `@metric` measure its success.
    """

    # True: the input is the round's honest updates. False: it is the attackers' own.
    omniscient: ClassVar[bool] = True
    adaptive: ClassVar[bool] = False  # probes the defence, so it needs `aggregator`
    flips_labels: ClassVar[bool] = False

    f: int = 1
    seed: int = 0
    aggregator: Aggregator | None = None
    label_entropy: Sequence[float] | None = None  # by client id

    def forge(self, view: View) -> Tensor:
        """Return a new (d,) vector for all attackers to send, or a (count, d) matrix.

        An attack that only poisons its data may leave this out, and sends what it trained.
        """
        if not self.poisons:
            raise InputError(f"{self} does nothing. Give its class a forge or a poison method.")
        return view.own_rows() if view.own is None else view.own

    def __call__(self, honest: Any, **known: Any) -> Any:
        """Turn an (n-f, d) array or tensor, or n-f vectors, into (f, d) of the same kind.

        The keywords are those of `craft`, and may be arrays too.
        """
        if not self.omniscient:  # `craft` checks the others
            self.check_on_updates()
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

    @np.errstate(all="ignore")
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

        `round` seeds the random draws (default: the last plus one), and `ids` name the clients
        of the rows of `x` (default: their positions). An omniscient attack that poisons its data
        requires `own`, the attackers' updates. An adaptive attack tries the defence with `layout`,
        `model`, `reference` and `attacker_ids` (default: the numbers after the highest of `ids`).
        """
        honest = matrix_for(x)
        check_ids(ids, honest.n)
        count = self.f if count is None else checked_f(count)
        if count > _FEW_ATTACKERS:
            needed = count * (honest.x[0].nbytes + 64)
            require_memory(needed, f"The rows of {count:,} attackers", "Lower f.")
        round = self._round if round is None else round
        view = View(honest, count, round, ids, self.seed, dict(self._state))
        view.layout, view._model, view.attacker_ids = layout, model, attacker_ids
        if attacker_ids is not None:
            check_ids(attacker_ids, count)
        if self.omniscient and count:
            self.check_on_updates(own)
        if own is not None:
            view.own = copy_like(honest.x, own, "own", (count, honest.d))
        if reference is not None:
            view.reference = copy_like(honest.x, reference, "reference", (honest.d,))
        rows = self._checked_rows(view) if count else honest.x.new_empty(0, honest.d)
        self._round = round + 1
        return like_input(rows, x).expand(count, honest.d)

    def _checked_rows(self, view: View) -> Tensor:
        """Call `forge`, which may be a user's, and keep the state that it leaves."""
        x, shapes = view.honest.x, ((view.honest.d,), (view.count, view.honest.d))
        version = x._version if self.omniscient and not x.is_inference() else None
        rows = self.forge(view)
        if version is not None and x._version != version:
            raise InputError(f"{self.name} wrote to the honest updates. Use view.honest.x.clone().")
        if view.state and not self.omniscient:
            raise InputError(f"{self.name} keeps state, which only an omniscient attack can.")
        if "round" in view.state:
            raise InputError(f"{self.name} set state['round'], which is taken. Use another key.")
        self._state = view.state and checked_state(self.name, view.state)
        if isinstance(rows, Tensor) and rows.dtype == x.dtype and rows.shape in shapes:
            return rows
        return returned_tensor(self.name, rows, x, *shapes).to(x.dtype)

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
        """Return a copy of the attack that this one wraps, or of itself if it wraps none."""
        return copy.copy(self)

    def waits(self, round: int) -> bool:
        """Tell whether the attackers behave honestly in this round, as a sleeper does at first."""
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
