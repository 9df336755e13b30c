"""CIFAR's usual augmentation, on whole batches of tensors."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from clients.batches import Augment
from fl_robust.errors import InputError
from simulations.config import DataSettings, built_in_name
from simulations.data.dataset import Data


def build_augment(settings: DataSettings, data: Data) -> Augment | None:
    """Return the augmentation of training batches, or None if `settings` asks for none."""
    if not settings.augment:
        return None
    if not isinstance(data.x_train, Tensor):
        raise InputError("augment takes a tensor of images, not a dict of inputs. Turn it off.")
    if data.x_train.ndim != 4:
        raise InputError("augment shifts and mirrors images, and this data has none. Turn it off.")
    digits = built_in_name(settings.data) in ("digits", "mnist", "svhn")
    return partial(shift_and_mirror, mirror=not digits)


def shift_and_mirror(images: Tensor, rng: np.random.Generator, mirror: bool = True) -> Tensor:
    """Shift each NCHW image by up to an eighth of its side, padding with zeros. Mirror half."""
    count, _, height, width = images.shape
    pad = max(1, min(height, width) // 8)
    draws = rng.integers(0, (2 * pad + 1, 2 * pad + 1, 2), size=(count, 3))
    top, left, flip = torch.from_numpy(draws).to(images.device).T
    padded = torch.nn.functional.pad(images, (pad,) * 4)
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    shifted = windows[torch.arange(count, device=images.device), :, top, left]
    return (
        torch.where(flip.bool().view(-1, 1, 1, 1), shifted.flip(3), shifted) if mirror else shifted
    )
