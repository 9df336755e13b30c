"""The built-in models. Each takes its size from the data and returns logits, or one number."""

import math
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from fl_robust.errors import InputError
from fl_robust.spec import Registry

Shape = tuple[int, ...]
Builder = Callable[[Shape, int], nn.Module]
"""From the shape of one sample and the number of outputs to a new model."""

MODELS: Registry[Builder] = Registry("model")


class FlatLinear(nn.Linear):
    """A linear layer over all of a sample's values."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


class ChannelsLast(nn.Module):
    """Switches images to the channels-last memory format, in which convolutions run fastest."""

    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last)


@MODELS.register("linear")
def linear(bias: bool = True) -> Builder:
    """One linear layer: least squares for regression, logistic regression for classes."""
    return lambda shape, outputs: FlatLinear(math.prod(shape), outputs, bias=bias)


@MODELS.register("logreg")
def logreg(bias: bool = True) -> Builder:
    """Multinomial logistic regression: another name for linear."""
    return linear(bias)


@MODELS.register("mlp")
def mlp(hidden: int = 100, layers: int = 1, dropout: float = 0.0) -> Builder:
    """A perceptron with `layers` hidden layers of `hidden` ReLU units."""
    if hidden < 1 or not 1 <= layers <= 1000 or not 0 <= dropout < 1:
        raise InputError(
            "mlp: hidden must be 1 or more, layers from 1 to 1,000, and dropout from 0 to below 1."
        )
    return lambda shape, outputs: _dense([math.prod(shape), *[hidden] * layers], outputs, dropout)


@MODELS.register("cnn")
def cnn(hidden: int = 1000) -> Builder:
    """Two 5x5 convolutions (20 and 50 channels) with max-pooling, then `hidden` dense units."""
    if hidden < 1:
        raise InputError(f"cnn: hidden must be 1 or more, not {hidden}.")
    return lambda shape, outputs: _two_blocks(shape, (20, 50), [hidden], outputs)


@MODELS.register("lenet5")
def lenet5() -> Builder:
    """LeNet-5 with ReLUs and max-pooling: 6 and 16 channels, then 120 and 84 dense units."""
    return lambda shape, outputs: _two_blocks(shape, (6, 16), [120, 84], outputs)


@MODELS.register("vgg11")
def vgg11(batch_norm: bool = False) -> Builder:
    """VGG-11's eight convolutions and one linear layer, as is usual for CIFAR-10."""

    def build(shape: Shape, outputs: int) -> nn.Module:
        channels = _image(shape)[0]
        layers: list[nn.Module] = [ChannelsLast()]
        for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
            for position, width in enumerate(stage, 1):
                convolution = nn.Conv2d(channels, width, 3, padding=1, bias=not batch_norm)
                # torch's default shrinks the signal at each layer, and eight would hardly learn.
                if not convolution.weight.is_meta:  # On meta it would import torch's compiler.
                    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
                layers += [convolution, nn.BatchNorm2d(width)] if batch_norm else [convolution]
                layers += [nn.MaxPool2d(2, ceil_mode=True)] if position == len(stage) else []
                layers.append(nn.ReLU())
                channels = width
        return _named(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), FlatLinear(512, outputs))

    return build


def _dense(sizes: list[int], outputs: int, dropout: float = 0.0) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, width in pairwise(sizes):
        layers += [nn.Linear(inputs, width), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], outputs))


def _two_blocks(shape: Shape, widths: Shape, hidden: list[int], outputs: int) -> nn.Module:
    from simulations.models.convpool import ConvPool  # Imports numba.

    channels, *sides = _image(shape)
    padding = 0 if min(sides) >= 16 else 2  # Smaller images would shrink to nothing.
    blocks = []
    for width in widths:
        blocks.append(ConvPool(channels, width, padding))
        channels, sides = width, [(side + 2 * padding - 4) // 2 for side in sides]
    return _named(nn.Sequential(*blocks), _dense([channels * math.prod(sides), *hidden], outputs))


def _named(features: nn.Module, head: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(features=features, head=head))


def _image(shape: Shape) -> Shape:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(
            f"This model needs images of 4x4 pixels or more, but a sample has shape {shape}. "
            "Use model=mlp or model=linear."
        )
    return shape
