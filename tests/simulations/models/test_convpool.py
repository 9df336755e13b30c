import pytest
import torch
from torch.nn import functional

from simulations.models.convpool import ConvPool
from simulations.plugins.loading import seeded


def plain(block, images):
    convolved = functional.conv2d(images, block.weight, block.bias, padding=block.padding)
    return functional.max_pool2d(convolved.relu(), 2)


def outputs_and_gradients(function, block, images):
    out = function(block, images)
    above = torch.linspace(-1, 2, out.numel()).reshape(out.shape)
    return out, *torch.autograd.grad(out, [images, *block.parameters()], above)


@pytest.mark.parametrize("seed", range(40))
def test_the_kernels_compute_what_torch_does(seed):
    with seeded(seed):
        count, channels, outputs = (int(torch.randint(1, top, ())) for top in (9, 23, 60))
        height, width = torch.randint(6, 20, (2,)).tolist()
        block = ConvPool(channels, outputs, padding=seed % 3)
        # Small whole numbers make every sum exact, and make ties and zeros common.
        for parameter in block.parameters():
            parameter.data = torch.randint(-1, 2, parameter.shape).float()
        images = torch.randint(-1, 2, (count, channels, height, width)).float().requires_grad_()
    ours = outputs_and_gradients(ConvPool.__call__, block, images)
    assert ours[0].grad_fn.name() == "_FusedBackward"
    assert torch.equal(ours[0], plain(block, images))
    torch.testing.assert_close(ours, outputs_and_gradients(plain, block, images), atol=2e-3, rtol=0)


def test_nan_spreads_as_in_torch():
    block, images = ConvPool(2, 3), torch.ones(2, 2, 14, 14)
    images[1, 0, 5, 6] = torch.nan
    torch.testing.assert_close(block(images), plain(block, images), equal_nan=True)
    block(images).sum().backward()
    assert block.weight.grad.isnan().any()


def test_second_derivatives_transforms_and_other_types_work():
    with seeded(0):
        block, images = ConvPool(2, 3), torch.randn(4, 2, 9, 9)
        # On whole numbers the sums are exact, in whichever order a processor takes them.
        exact, pixels = ConvPool(2, 3), torch.randint(-1, 2, images.shape).float()
        for parameter in exact.parameters():
            parameter.data = torch.randint(-1, 2, parameter.shape).float()

    def curvature(function):
        (first,) = torch.autograd.grad(
            function(exact, pixels).pow(3).sum(), exact.weight, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), exact.weight)[0]

    assert curvature(plain).any() and torch.equal(curvature(ConvPool.__call__), curvature(plain))
    torch.testing.assert_close(torch.func.vmap(block)(images[:, None])[:, 0], block(images))
    torch.testing.assert_close(block.double()(images.double()), plain(block, images.double()))


def test_a_wrong_shape_never_reaches_the_kernels():
    for shape in (1, 3, 9, 9), (1, 2, 4, 9):
        with pytest.raises(RuntimeError):
            ConvPool(2, 3)(torch.zeros(shape))
