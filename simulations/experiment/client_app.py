"""The `ClientApp` behind every engine: the clients, the user's mods, and checkpoints' queries."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from clients import Client, make_client_app
from clients.mod import Handler
from clients.request import Request, remember
from fl_robust import InputError, wire
from simulations.experiment.plan import Plan
from simulations.plugins.loading import seeded

EXPORT_STATE, RESTORE_STATE = "query.export_state", "query.restore_state"
"""Message types by which a checkpoint takes a client's `Context.state`, and a resume returns it."""


def node_context(node: int, nodes: int, run_config: Mapping[str, Any] | None = None) -> Context:
    """Return a new context for one of `nodes` nodes, as Flower's simulation would give it."""
    node_config: Any = {"partition-id": node, "num-partitions": nodes}
    return Context(0, node, node_config, RecordDict(), dict(run_config or {}))


def client_app(plan: Plan, client_at: Callable[[int], Client]) -> ClientApp:
    """Return an app that hands each message to the client with its context's `node_id`."""
    mods = [partial(_through_mods, plan)] if plan.mods else []
    app = make_client_app(lambda context: client_at(context.node_id), mods)

    @app.query(EXPORT_STATE.removeprefix("query."))
    def export_state(message: Message, context: Context) -> Message:
        return Message(RecordDict({**context.state}), reply_to=message)

    @app.query(RESTORE_STATE.removeprefix("query."))
    def restore_state(message: Message, context: Context) -> Message:
        for name, record in message.content.items():
            if name == wire.MOMENTUM:
                remember(context, Request(RecordDict({name: record})).model[0])
            else:
                context.state[name] = record
        return Message(RecordDict(), reply_to=message)

    return app


def _through_mods(plan: Plan, message: Message, context: Context, handle: Handler) -> Message:
    """Pass an honest client's training through the mods, the first outermost."""
    client = context.node_id
    if message.metadata.message_type != MessageType.TRAIN or client >= plan.roster.honest:
        return handle(message, context)
    for mod in reversed(plan.mods):
        handle = partial(_call, mod, handle)
    round_ = wire.config_in(message.content).get(wire.ROUND, 0)
    with seeded(plan.experiment.seed, "mods", client, round_):
        return handle(message, context)


def _call(mod: Any, call_next: Handler, message: Message, context: Context) -> Message:
    reply = mod(message, context, call_next)
    if not isinstance(reply, Message):
        raise InputError(f"A mod returned {type(reply).__name__}. Return the reply, a Message.")
    return reply
