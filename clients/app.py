"""A `ClientApp` for our clients."""

from collections.abc import Callable
from typing import Any, Protocol

from flwr.app import Context, Message
from flwr.clientapp import ClientApp


class Client(Protocol):
    """What `HonestClient` and the Byzantine clients have in common."""

    def train(self, message: Message, context: Context) -> Message: ...

    def evaluate(self, message: Message, context: Context) -> Message: ...


def make_client_app(
    client_for: Callable[[Context], Client], mods: list[Any] | None = None
) -> ClientApp:
    """Return an app that hands each message to the client of the node that received it."""
    app = ClientApp(mods=mods)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return client_for(context).train(message, context)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        return client_for(context).evaluate(message, context)

    return app
