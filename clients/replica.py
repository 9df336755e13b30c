"""One thread's copy of a model, which is loaded from flat vectors and gives a flat gradient."""

import copy
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clients.batches import Inputs
from fl_robust import InputError
from fl_robust.layout import Layout, Parts

Loss = Callable[[Tensor, Tensor], Tensor]

_GLOBAL_GENERATOR = threading.Lock()
_SAMPLE = 64


def call_model(model: nn.Module, x: Inputs) -> Any:
    """Return `model(x)`, or `model(**x)` if `x` is a dict whose keys `forward` takes by name."""
    if isinstance(x, Tensor):
        return model(x)
    # torch.compile wraps a model in one whose forward takes anything.
    signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
    try:
        signature.bind(**x.tensors)
    except TypeError as error:
        names = list(signature.parameters)
        if names[1:] and names[0] in x.tensors:  # It clearly means to take them by name.
            raise InputError(
                f"The inputs are {', '.join(x.tensors)}, but the model's forward takes "
                f"{', '.join(names)} ({error}). Name them alike, or take one dict."
            ) from None
        return model(dict(x.tensors))
    return model(**x.tensors)


class Replica:
    """Loads parts into `module`, runs it, and leaves its flat gradient in `gradient`.

    Parameters that `layout` leaves out are constants. All replicas share one copy of each, which
    they keep in `shared` under the original's id.
    """

    def __init__(self, original: nn.Module, layout: Layout, shared: dict[int, Tensor]) -> None:
        named = original.state_dict(keep_vars=True)
        for slot in layout.slots:
            if slot.name not in named or named[slot.name].shape != slot.shape:
                raise InputError(f"This client's model has no {slot.name} of shape {slot.shape}.")
        loaded = {id(named[slot.name]) for slot in layout.slots}
        self._constants = []
        for name, first in original.named_parameters():
            if id(first) not in loaded:
                if id(first) not in shared:
                    shared[id(first)] = copy.deepcopy(first)
                self._constants.append((name, shared[id(first)], first))
        module = copy.deepcopy(original, {id(first): own for _, own, first in self._constants})
        self.module, self.layout, named = module, layout, module.state_dict(keep_vars=True)
        self._device = next(module.parameters()).device
        self._parameters = [(slot, named[slot.name]) for slot in layout.parameters]
        self._buffers = [slot for slot in layout.slots if slot.part]
        trained = [(slot, tensor) for slot, tensor in self._parameters if tensor.requires_grad]
        # Buffers of the module that the layout lists among the parameters.
        self._undeclared = [s for s, t in self._parameters if not isinstance(t, nn.Parameter)]
        self._steps = 0
        self._trained = [tensor for _, tensor in trained]
        self.gradient = torch.zeros(layout.sizes[0], dtype=layout.dtypes[0], device=self._device)
        self._gradients = [slot.view((self.gradient,)) for slot, _ in trained]
        self.trained_spans = [slice(slot.start, slot.start + slot.size) for slot, _ in trained]
        if len(trained) == len(self._parameters):
            self.trained_spans = [slice(None)]
        self.has_batch_norm = any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules()
        )
        self._loaded: tuple[Tensor, int] | None = None
        self._training: bool | None = None
        self._is_random: dict[bool, bool] = {}
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None] = {}
        self._graph_memory: Any = None

    def set_training(self, training: bool) -> None:
        if training != self._training:
            self.module.train(training)
            self._training = training

    def load(self, model: Parts) -> None:
        # All clients of a round share one parameter tensor, so it is copied only once.
        vector, loaded = model[0], self._loaded
        if loaded is None or loaded[0] is not vector or loaded[1] != vector._version:
            for slot, tensor in self._parameters:
                tensor.data.copy_(slot.view(model))
            self._loaded = vector, vector._version
        if self._buffers:
            named = self.module.state_dict()  # anew, since a module may rebind its buffers
            torch._foreach_copy_(
                [named[slot.name] for slot in self._buffers],
                [slot.view(model) for slot in self._buffers],
            )

    def check_buffers(self, model: Parts) -> None:
        """Raise if training changed a buffer that the server treats as a parameter."""
        named = self.module.state_dict() if self._undeclared else {}
        for slot in self._undeclared:
            now = named[slot.name]
            if not torch.equal(now, slot.view(model).to(now.dtype)):
                self._loaded = None
                raise InputError(
                    f"Training changes the buffer {slot.name!r}, which the server takes for a "
                    "parameter. Name all the model's buffers in the strategy's buffers=."
                )

    def check_constants(self) -> None:
        """Raise if training changed a parameter that the server does not know of.

        Steps 1, 2, 4 and so on compare them all. The others compare a sample of one, in turn.
        """
        self._steps += 1
        if not (constants := self._constants):
            return
        whole = self._steps.bit_count() == 1
        for name, own, first in constants if whole else [constants[self._steps % len(constants)]]:
            stride = 1 if whole else 1 + own.numel() // _SAMPLE
            now, then = (tensor.detach().reshape(-1)[::stride] for tensor in (own, first))
            if not (torch.equal(now, then) or now.allclose(then, 0, 0, equal_nan=True)):
                raise InputError(
                    f"Training changes the frozen parameter {name!r}, which is not sent to the "
                    "server. Make it a buffer, with register_buffer."
                )

    def read_buffers(self) -> Parts:
        if not self._buffers:
            return ()
        named, parts = self.module.state_dict(), []
        for part, dtype in enumerate(self.layout.dtypes[1:], start=1):
            flat = [named[slot.name].reshape(-1) for slot in self._buffers if slot.part == part]
            parts.append(torch.cat(flat).to(dtype))
        return tuple(parts)

    def forward(self, x: Inputs, seed: int) -> Tensor:
        """Run the module. If it draws random numbers, lock and seed torch's global generator."""
        mode = bool(self._training)
        if not self._is_random.get(mode, True):
            return call_model(self.module, x)
        generator = torch.default_generator
        if self._device.type == "cuda":
            generator = torch.cuda.default_generators[self._device.index]
        with _GLOBAL_GENERATOR:
            before = generator.get_state()
            seeded = generator.manual_seed(seed).get_state()
            try:
                outputs = call_model(self.module, x)
                self._is_random.setdefault(mode, not torch.equal(seeded, generator.get_state()))
            finally:
                generator.set_state(before)
        return outputs

    def differentiate(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        for target, gradient in zip(self._gradients, gradients, strict=True):
            target.copy_(gradient.to_dense() if gradient.is_sparse else gradient)

    def replay(self, loss: Loss, x: Tensor, y: Tensor, seed: int) -> None:
        """Differentiate through a CUDA graph, from the second batch of each size on."""
        if len(x) not in self._graphs or self._is_random[True]:
            self._graphs[len(x)] = None
            return self.differentiate(loss(self.forward(x, seed), y))
        if (recorded := self._graphs[len(x)]) is None:
            recorded = self._graphs[len(x)] = torch.cuda.CUDAGraph(), x.clone(), y.clone()
            self._graph_memory = self._graph_memory or torch.cuda.graph_pool_handle()
            with (
                torch.cuda.device(self._device),
                torch.cuda.graph(recorded[0], self._graph_memory, torch.cuda.Stream()),
            ):
                self.differentiate(loss(self.module(recorded[1]), recorded[2]))
        graph, inputs, targets = recorded
        inputs.copy_(x)
        targets.copy_(y)
        graph.replay()
