"""From whatever holds a user's updates to one contiguous matrix, and back."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fl_robust.errors import InputError

Floats = npt.NDArray[np.float64]
Indices = npt.NDArray[np.intp]

_WORKING = (torch.float32, torch.float64)


def working_matrix(x: Tensor) -> Tensor:
    """Return `x` as a contiguous float32 or float64 matrix, uncopied if it is one already."""
    if not isinstance(x, Tensor):
        raise InputError(
            f"This method takes a tensor, not {type(x).__name__}. For an array, call the "
            "aggregator or attack itself, or pass torch.as_tensor(x)."
        )
    if x.ndim != 2 or not x.numel():
        raise InputError(
            f"Updates must form an (n, d) matrix with n, d >= 1, not {tuple(x.shape)}. "
            "Flatten each client's update into one row."
        )
    if x.requires_grad:
        x = x.detach()
    if x.dtype not in _WORKING:
        if x.is_complex():
            raise InputError(f"Updates must be real numbers, not {x.dtype}.")
        dtype = torch.float32 if x.is_floating_point() else torch.float64
        x = x.to(dtype, memory_format=torch.contiguous_format)
    return x.contiguous()


def like_input(result: Tensor, x: Tensor) -> Tensor:
    """Give `result` the dtype of `x`, unless that holds integers."""
    return result.to(x.dtype) if result.dtype != x.dtype and x.is_floating_point() else result


def copy_like(x: Tensor, values: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    """Copy the argument `name`, an array or tensor of this shape, to the dtype and device of x."""
    try:
        tensor = as_tensor(values)[0]
    except (InputError, TypeError):
        tensor = None
    if tensor is None or tensor.is_complex():
        raise InputError(f"{name}= must be an array or tensor of real numbers, of shape {shape}.")
    if tensor.shape != shape:
        raise InputError(
            f"{name}= has shape {tuple(tensor.shape)}, and must have {shape}. "
            "Flatten the trained parameters in the same order as in the updates."
        )
    return tensor.detach().to(x, copy=True)


def returned_tensor(name: str, result: Any, x: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """Return what the user's function `name` gave, on the device of x, if it has such a shape."""
    if result is None or tuple(np.shape(result)) not in shapes:
        got = None if result is None else f"shape {tuple(np.shape(result))}"
        wanted = " or ".join(str(tuple(shape)) for shape in shapes)
        raise InputError(f"{name} returned {got}. It must return shape {wanted}.")
    return torch.as_tensor(result, device=x.device).detach()


def as_tensor(updates: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """View an array, a tensor or a list of vectors as a tensor. Also return the way back."""
    if isinstance(updates, Tensor):
        return updates, lambda result: result
    if not hasattr(updates, "__array__"):
        updates = list(updates)
        shapes = {tuple(np.shape(row)) for row in updates}
        if len(shapes) > 1:
            raise InputError(f"Updates must all have one length, but have shapes {sorted(shapes)}.")
        if updates and all(isinstance(row, Tensor) for row in updates):
            return as_tensor(torch.stack(updates))
    array = np.asarray(updates, order="C")
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise InputError(f"Updates must be real numbers of at most 64 bits, not {array.dtype}.")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if not array.flags.writeable:
        # torch warns about read-only memory. Nothing here writes to its input, so hide the flag.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array), Tensor.numpy
