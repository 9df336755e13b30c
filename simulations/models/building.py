"""Build the model that an experiment names, and check that it fits the data."""

import copy
import math

import torch
from torch import Tensor, nn

from clients.batches import Inputs
from clients.replica import call_model
from fl_robust.errors import InputError, unknown
from fl_robust.memory import require_memory
from fl_robust.spec import parse_spec
from simulations.config import DataSettings, split_reference
from simulations.data.dataset import Data
from simulations.models.zoo import MODELS
from simulations.plugins.loading import call_with, load_object, seeded, user_code

_LEAST_COPIES = 3  # The weights, their gradient and the server's model.


def build_model(settings: DataSettings, data: Data) -> nn.Module:
    """Return a new model on the CPU, in training mode, whose weights depend on the seed alone."""
    x, outputs = data.x_train, data.classes or 1
    # Import before seeding: a file is imported only once, so its draws must not shift the weights.
    own = load_object(settings.model) if split_reference(settings.model) else None
    with seeded(settings.seed, "model"):
        if own is not None:
            model = _own_model(own, settings.model, x, outputs)
        elif isinstance(x, Tensor):
            model = _named_model(settings.model, tuple(x.shape[1:]), outputs)
        else:
            raise InputError(
                f"{settings.model} takes one tensor, but this data's inputs are a dict of "
                f"{', '.join(x.tensors)}. Give a model that takes them, as model=file.py:function."
            )
        model = model.to("cpu", getattr(torch, settings.dtype))
        _check_fit(model, data, settings)
    return model.train()


def _own_model(build: object, reference: str, x: Inputs, outputs: int) -> nn.Module:
    offered: dict[str, object]
    if isinstance(x, Tensor):
        shape = tuple(x.shape[1:])
        offered = {"input_shape": shape, "in_features": math.prod(shape), "in_channels": shape[0]}
    else:
        offered = {"input_shape": {name: tuple(t.shape[1:]) for name, t in x.tensors.items()}}
    offered |= {"num_classes": outputs, "out_features": outputs}
    if isinstance(build, nn.Module):
        return copy.deepcopy(build)
    model = call_with(build, offered, f"Building the model (which may take {', '.join(offered)})")
    if not isinstance(model, nn.Module):
        raise InputError(f"{reference} returned {type(model).__name__}. Return a torch.nn.Module.")
    return model


def _named_model(spec: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    if spec.strip().endswith(".py"):
        raise InputError(f"Name the function that builds the model too, as in {spec}:build.")
    call, *more = parse_spec(spec)
    if call.name in MODELS or more:
        build = MODELS.build(spec)
        with user_code(f"Building {spec}"), torch.device("meta"):
            count = sum(parameter.numel() for parameter in build(shape, outputs).parameters())
        what = f"The {count:,} parameters of {spec}"
        require_memory(_LEAST_COPIES * 4 * count, what, "Use a smaller model.")
        return build(shape, outputs)
    from torchvision import models

    names = models.list_models(module=models)
    if call.name not in names:
        raise unknown("model", call.name, [*MODELS, *names])
    if call.args or "weights" in call.kwargs:
        raise InputError(
            f"{call.name} takes key=value options and starts untrained. For other weights, build "
            "it in a function and give model=file.py:function."
        )
    if len(shape) != 3:
        raise InputError(
            f"{call.name} needs images, but a sample has shape {shape}. Use model=mlp."
        )
    plain = {"aux_logits": False, "init_weights": True}
    options = plain if call.name in ("googlenet", "inception_v3") else {}
    with user_code(f"Building {spec}"):
        model = models.get_model(call.name, **{**options, **call.kwargs, "num_classes": outputs})
    if shape[0] == 1:
        model.register_forward_pre_hook(_grey_as_colour)
    return model


def _grey_as_colour(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].expand(-1, 3, -1, -1)


def _check_fit(model: nn.Module, data: Data, settings: DataSettings) -> None:
    """Try the model on two samples. This also gives lazy layers their weights."""
    batch = data.x_train[[0, -1]]
    with user_code(f"Running the model on a batch of {_describe(batch)}"):
        with torch.enable_grad():
            result = call_model(model.eval(), batch)
        # A module that holds on to a tensor with a graph, as weight_norm does, cannot be copied.
        with torch.no_grad():
            call_model(model, batch)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameter to train. Leave at least one unfrozen.")
    if not isinstance(result, Tensor):
        raise InputError(
            f"The model returns {type(result).__name__}. Return one tensor of outputs, with "
            "several heads side by side as torch.cat(heads, dim=1) puts them."
        )
    single = result.shape in ((2,), (2, 1))
    if data.classes is None:
        rows = result.shape[:1] == (2,) and result.numel() > 0
        fits = single or (rows and bool(settings.loss))
        wanted = "one number, or with a loss of your own a row that starts with it"
    elif _last_operation(result) == "SigmoidBackward0" and single:
        raise InputError("The model ends in a sigmoid. Remove it, so that it returns a logit.")
    elif data.classes == 2 and single:
        return
    else:
        fits = result.ndim == 2 and len(result) == 2 and result.shape[1] >= data.classes
        wanted = f"{data.classes} logits, one for each class"
    if not fits:
        raise InputError(
            f"The model gives shape {tuple(result.shape)} for 2 samples, but each needs {wanted}. "
            "Change its last layer."
        )


def _describe(x: Inputs) -> str:
    if isinstance(x, Tensor):
        return f"shape {tuple(x.shape)} and type {x.dtype}"
    return ", ".join(f"{name} with {_describe(tensor)}" for name, tensor in x.tensors.items())


def _last_operation(result: Tensor) -> str:
    """Name the operation that gave `result`, not counting changes of shape."""
    step = result.grad_fn
    while step is not None and step.name().startswith(("View", "Squeeze", "Select", "Reshape")):
        step = step.next_functions[0][0]
    return "" if step is None else step.name()
