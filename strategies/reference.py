"""The trusted update: what the server's own rows make of the global model."""

import copy
import inspect
from collections.abc import Callable

from flwr.app import ArrayRecord, ConfigRecord
from torch import Tensor

from fl_robust import InputError, wire
from strategies.model import GlobalModel

TrainFunction = Callable[..., ArrayRecord]
"""From the global model, and `config` if it has that parameter, to an honest node's reply."""


class Reference:
    """Calls a user's training function at most once a round, and reads its result as an update."""

    def __init__(self, train: TrainFunction | None, spec: str) -> None:
        if not callable(train):
            raise InputError(
                f"{spec} needs a trusted update. Give reference=, a function that "
                "trains the model's ArrayRecord on the server's own rows, as a node would."
            )
        self._train = train
        self._takes_config = "config" in inspect.signature(train).parameters
        self._model: GlobalModel | None = None  # each round has its own

    def update(self, model: GlobalModel, config: ConfigRecord, *, relative: bool) -> Tensor:
        """Return this round's trusted update: the function's reply, less `model` if `relative`."""
        if self._model is not model:
            arrays = model.arrays
            if not isinstance(arrays, wire.TensorRecord):  # the function may consume its copy
                arrays = ArrayRecord({name: copy.copy(array) for name, array in arrays.items()})
            options = {"config": ConfigRecord(dict(config))} if self._takes_config else {}
            reply = self._train(arrays, **options)
            if not isinstance(reply, ArrayRecord):
                raise InputError(f"reference returned {type(reply).__name__}, not an ArrayRecord.")
            self._model, self._reply = model, reply
        # It may return the whole model, even where the nodes return only a part.
        spare = self._reply.keys() - {slot.name for slot in model.layout.slots}
        minus = model.parts[0] if relative else None
        try:
            parts = wire.read(wire.without(self._reply, spare), model.layout, minus=minus)
        except wire.Malformed as error:
            raise InputError(f"reference did not return what a node would: {error}.") from None
        return parts[0].to(model.parts[0].device)
