"""A client mod that turns some nodes of any Flower app Byzantine, to test its defence."""

import copy
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any

import torch
from flwr.app import Context, Message, MessageType

from clients.byzantine import ByzantineClient, silence
from clients.request import Task
from fl_robust import InputError, wire

Handler = Callable[[Message, Context], Message]


def byzantine_mod(
    attack: str,
    nodes: Collection[int] | Callable[[Context], bool],
    *,
    draws: int = 2,
    **options: Any,
) -> Callable[[Message, Context, Handler], Message]:
    """Return a mod under which `nodes` train as usual, and then send what `attack` makes of it.

    `nodes` are `partition-id`s, or a test of a node's context. A node sees no other's update, so
    for an omniscient attack it trains `draws` times. The other options are `ByzantineClient`'s.
    """
    if not callable(nodes):
        if not isinstance(nodes, Collection) or not all(isinstance(n, Integral) for n in nodes):
            raise InputError(f"nodes must be partition-ids, such as [0, 1], not {nodes!r}.")
        nodes = frozenset(nodes)
        options.setdefault("f", max(1, len(nodes)))
    attacker = ByzantineClient(None, attack, draws=draws, **options)
    if attacker.attack.poisons:
        raise InputError(
            f"A mod cannot reach your labels or rows, as {attack} must. Change them in your app."
        )
    if attacker.attack.innermost().name == "mimic":
        raise InputError("A node with this mod sees no other's update, so it has none to mimic.")

    def mod(message: Message, context: Context, call_next: Handler) -> Message:
        place = context.node_config.get("partition-id")
        if not callable(nodes):
            _check_named(nodes, context)
        chosen = nodes(context) if callable(nodes) else place in nodes
        if not chosen or message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
            return call_next(message, context)
        config = wire.config_in(message.content)
        if attacker.attack.is_silent(config.get(wire.ROUND, 0)):
            return silence(message)
        records = []
        for _ in range(attacker.draws):
            # Each draw gets its own copy, since a handler may consume its message.
            reply = call_next(copy.deepcopy(message), context)
            if reply.has_error():
                return reply
            key, arrays = wire.only_arrays(reply.content)
            records.append(copy.deepcopy(arrays))
        sent = wire.only_arrays(message.content)[1]
        named = config.get(wire.BUFFERS) if config.get(wire.WANTS_GRADIENT) else None
        model = wire.adapted(sent, wire.form_of(arrays))
        request = Task(config, *wire.read_model(model, None, named or ()))
        answers = [wire.read(record, request.layout) for record in records]
        index = place if isinstance(place, int) else context.node_id
        forged = attacker.forge(request, answers, index)
        same = len(answers) > 1 and all(torch.equal(a[0], answers[0][0]) for a in answers)
        honest = request.update_in(answers[0][0])
        harmless = same and honest.any() and torch.allclose(request.update_in(forged[0]), honest)
        if harmless and not attacker.attack.waits(request.round):
            raise InputError(
                f"{attack} needs the spread of honest updates, but this app trains the same each "
                "time, so it would not attack. Use sf, ipm or foe."
            )
        reply.content[key] = wire.write(request.layout, forged, like=sent)
        return reply

    return mod


def _check_named(nodes: Collection[int], context: Context) -> None:
    """A test in which nobody attacks would pass for the wrong reason."""
    place, count = (context.node_config.get(key) for key in ("partition-id", "num-partitions"))
    if not isinstance(place, int):
        raise InputError(
            "This node has no whole partition-id. Give nodes as a test of its context."
        )
    if isinstance(count, int) and not all(0 <= node < count for node in nodes):
        raise InputError(f"nodes is {sorted(nodes)}, but the partition-ids are 0 to {count - 1}.")
