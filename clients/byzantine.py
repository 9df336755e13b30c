"""One client class for each attack."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from flwr.app import Context, Error, Message
from torch import Tensor

from clients.batches import as_given
from clients.honest import HonestClient
from clients.request import Task
from fl_robust import Aggregator, InputError, make_attack, wire
from fl_robust.layout import Parts
from fl_robust.spec import Call


def silence(request: Message) -> Message:
    """Return the nearest thing to no reply that a ClientApp can give without blocking its node."""
    return Message(Error(0, "it withholds its update"), reply_to=request)


class ByzantineClient:
    """Sends what an attack crafts in place of an honest update.

    Shown a round's honest updates, the attackers `collude`. A node on its own has no such view:
    it takes `draws` updates from its own data in their place.

    Args:
        own: What the node would be if it were honest. Colluders need none.
        attack: A spec. Each subclass names its own, and takes its options as keywords.
        f: How many attackers there are.
        aggregator: The defence that an adaptive attack probes.
        classes: How many there are, for flipping labels. By default, as many as `own` shows.
    """

    name: ClassVar[str] = ""

    def __init_subclass__(cls, name: str = "") -> None:
        super().__init_subclass__()
        cls.name = name or cls.name

    def __init__(
        self,
        own: HonestClient | None = None,
        attack: str | None = None,
        *,
        f: int = 1,
        draws: int = 8,
        seed: int = 0,
        aggregator: Aggregator | None = None,
        classes: int | None = None,
        **options: Any,
    ) -> None:
        if (attack and options) or not (attack or self.name):
            raise InputError(
                'Give one attack: ByzantineClient(own, "alie(z=1)") or ALIEClient(own, z=1).'
            )
        if isinstance(own, ByzantineClient):
            raise InputError(
                "A Byzantine client wraps an HonestClient. To hide one attack under another, "
                'name it: NoisyClient(own, hide="sf").'
            )
        spec = attack or str(Call(self.name, (), options))
        self.attack = make_attack(spec, f=f, seed=seed, aggregator=aggregator)
        if self.name not in ("", self.attack.name):
            raise InputError(
                f"{type(self).__name__} makes {self.name}, not {attack}. Give its options as "
                "keywords, or use ByzantineClient."
            )
        self.draws = max(2, draws) if self.attack.omniscient else 1
        self._own = self._clean = own
        if own is not None and self.attack.poisons:
            if not classes and (self.attack.flips_labels or not own.y.is_floating_point()):
                classes = int(own.y.max()) + 1
            self._own = own.with_rows(*self._poisoned(own, classes))

    def _poisoned(self, own: HonestClient, classes: int | None) -> tuple[Any, Tensor]:
        # Copies, since an attack may write to them, and other clients may share the rows.
        x: Any = own.x if self.attack.flips_labels else as_given(own.x.clone())
        rows, name = self.attack.poison(x, own.y.clone(), classes), self.attack.name
        if not (isinstance(rows, tuple) and len(rows) == 2 and isinstance(rows[1], Tensor)):
            raise InputError(f"The poison method of {name} must return two tensors: x, y.")
        if classes and ((rows[1] < 0) | (rows[1] >= classes)).any():
            raise InputError(f"{name} made labels outside the classes 0 to {classes - 1}.")
        return rows

    @staticmethod
    def class_for(name: str) -> type["ByzantineClient"]:
        """Return the class of the attack `name`. A user's own attack gets the general one."""
        named = (cls for cls in ByzantineClient.__subclasses__() if cls.name == name)
        return next(named, ByzantineClient)

    @property
    def own(self) -> HonestClient:
        if self._own is None:
            raise InputError("A Byzantine client on its own needs data: give it an HonestClient.")
        return self._own

    def collude(self, honest: Tensor, *, own: Tensor | None = None, **known: Any) -> Tensor:
        """Return the updates of attackers who see the honest ones. The keywords are `craft`'s."""
        if own is None:
            self.attack.check_on_updates()
        return self.attack.craft(honest, own=own, **known)

    def train(self, message: Message, context: Context) -> Message:
        """Handle a training message, without seeing any other node's update."""
        if self.attack.is_silent(wire.config_in(message.content).get(wire.ROUND, 0)):
            return silence(message)
        return self.own.train(message, context, self.answer)

    def answer(self, task: Task, momentum: Tensor) -> Parts:
        """Return a lone attacker's reply, and advance its own `momentum` in place."""
        own, clean = self.own, self._clean or self.own
        answers = [clean.answer(task, momentum.clone(), draw) for draw in range(1, self.draws)]
        answers.append(own.answer(task, momentum))
        return self.forge(task, answers, own.index)

    def forge(self, task: Task, answers: Sequence[Parts], index: int) -> Parts:
        """Return what the lone attacker `index` sends, given `draws` answers of its own."""
        attack, own = self.attack, None
        updates = task.update_in(torch.stack([answer[0] for answer in answers]))
        if attack.omniscient and attack.poisons:  # only the last comes from the poisoned rows
            updates, own = updates[:-1], updates[-1:]
        update = attack.craft(
            updates,
            round=task.round,
            count=1,
            ids=None if attack.omniscient else [index],
            own=own,
            layout=task.layout,
            model=task.model[0],
            reference=updates.mean(0) if attack.adaptive else None,  # its guess at the server's
        )
        return (task.answer_for(update[0]), *answers[-1][1:])

    def evaluate(self, message: Message, context: Context) -> Message:
        return self.own.evaluate(message, context)


class SignFlipClient(ByzantineClient, name="sf"):
    """Sends minus the honest mean."""


class BitFlipClient(ByzantineClient, name="bf"):
    """Sends minus its own honest update."""


class FOEClient(ByzantineClient, name="foe"):
    """Fall of empires: sends (1 - tau) times the honest mean."""


class IPMClient(ByzantineClient, name="ipm"):
    """Inner product manipulation: sends -epsilon times the honest mean."""


class ALIEClient(ByzantineClient, name="alie"):
    """A little is enough: sends the honest mean less z standard deviations."""


class MimicClient(ByzantineClient, name="mimic"):
    """Sends one honest client's update."""


class LabelFlipClient(ByzantineClient, name="label_flip"):
    """Sends an honest update on flipped labels."""


class GaussianClient(ByzantineClient, name="gaussian"):
    """Sends noise."""


class NonFiniteClient(ByzantineClient, name="nonfinite"):
    """Sends NaN or infinities."""


class SilentClient(ByzantineClient, name="silent"):
    """Sends no update."""


class MinMaxClient(ByzantineClient, name="min_max"):
    """Strays as far as the greatest honest distance allows."""


class MinSumClient(ByzantineClient, name="min_sum"):
    """Strays as far as the honest sums of squared distances allow."""


class FangClient(ByzantineClient, name="fang"):
    """Sends values beyond the honest extremes, against the mean's sign."""


class MedianCopyClient(ByzantineClient, name="median_copy"):
    """Sends the coordinate median, to take linear scalarization's weight."""


class OptimalALIEClient(ByzantineClient, name="optimal_alie"):
    """Sends the ALIE update that moves the given defence furthest."""


class OptimalFOEClient(ByzantineClient, name="optimal_foe"):
    """Sends the multiple of the honest mean that moves the given defence furthest."""


class MirrorClient(ByzantineClient, name="mirror"):
    """Sends minus an honest client's update, another for each attacker."""


class NoisyClient(ByzantineClient, name="noisy"):
    """Sends another attack's update under noise of its own."""


class DisguisedClient(ByzantineClient, name="disguised"):
    """Sends another attack's update plus an honest client's deviation from the mean."""


class BlendedClient(ByzantineClient, name="blended"):
    """Sends another attack's update plus a blend of the honest deviations."""


class SleeperClient(ByzantineClient, name="sleeper"):
    """Is honest for some rounds, and then sends another attack's update."""
