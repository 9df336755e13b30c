"""Build the model that an experiment names, and check that it fits the data."""

import copy
import math

import torch
from torch import Tensor, nn

from fl_robust.errors import InputError, unknown
from fl_robust.memory import free_memory
from fl_robust.spec import parse_spec
from simulations.config import DataSettings, split_reference
from simulations.data.dataset import Data
from simulations.models.zoo import MODELS
from simulations.plugins.loading import call_with, load_object, seeded, user_code

_LEAST_COPIES = 3  # The weights, their gradient and the server's model.


def build_model(settings: DataSettings, data: Data) -> nn.Module:
    """Return a new model on the CPU, in training mode, whose weights depend on the seed alone."""
    shape, outputs = tuple(data.x_train.shape[1:]), data.classes or 1
    # The file is loaded first: what it draws on import must not count, as it is imported once.
    own = load_object(settings.model) if split_reference(settings.model) else None
    with seeded(settings.seed, "model"):
        if own is not None:
            model = _own_model(own, settings.model, shape, outputs)
        else:
            model = _named_model(settings.model, shape, outputs)
        model = model.to("cpu", getattr(torch, settings.dtype))
        _check_fit(model, data, settings)
    return model.train()


def _own_model(build: object, reference: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    offered = {
        "input_shape": shape,
        "in_features": math.prod(shape),
        "in_channels": shape[0],
        "num_classes": outputs,
        "out_features": outputs,
    }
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
            _check_memory(build(shape, outputs), spec)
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


def _check_memory(outline: nn.Module, spec: str) -> None:
    """Refuse a model, built without its weights, that not even one client could train."""
    count = sum(parameter.numel() for parameter in outline.parameters())
    needed, free = _LEAST_COPIES * 4 * count, free_memory()
    if needed > free:
        raise InputError(
            f"{spec} has {count:,} parameters, which need over {needed / 1e9:,.1f} GB of memory to "
            f"train, and {free / 1e9:.1f} GB is free. Use a smaller model."
        )


def _grey_as_colour(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].expand(-1, 3, -1, -1)


def _check_fit(model: nn.Module, data: Data, settings: DataSettings) -> None:
    """Try the model on two samples. This also gives lazy layers their weights."""
    batch = data.x_train[[0, -1]]
    what = f"Running the model on a batch of shape {tuple(batch.shape)} and type {batch.dtype}"
    with user_code(what):
        with torch.enable_grad():
            result = model.eval()(batch)
        # A module that holds on to a tensor with a graph, as weight_norm does, cannot be copied.
        with torch.no_grad():
            model(batch)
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
    elif _last_step(result) == "SigmoidBackward0" and single:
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


def _last_step(result: Tensor) -> str:
    """Name the operation that gave `result`, not counting changes of shape."""
    step = result.grad_fn
    while step is not None and step.name().startswith(("View", "Squeeze", "Select", "Reshape")):
        step = step.next_functions[0][0]
    return "" if step is None else step.name()
