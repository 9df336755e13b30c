import numpy as np
import pytest
import torch

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.augment import build_augment, shift_and_mirror
from simulations.data.dataset import Data


def test_each_image_is_one_of_its_crops_and_every_crop_occurs():
    image = torch.arange(1.0, 2 * 8 * 10 + 1).reshape(2, 8, 10)
    padded = torch.nn.functional.pad(image, (1,) * 4)
    crops = [padded[:, top : top + 8, left : left + 10] for top in range(3) for left in range(3)]
    batch = image.expand(300, -1, -1, -1)
    for mirror, expected in (False, crops), (True, crops + [crop.flip(2) for crop in crops]):
        result = shift_and_mirror(batch, np.random.default_rng(0), mirror)
        assert torch.equal(result.unique(dim=0), torch.stack(expected).unique(dim=0))
        assert torch.equal(result, shift_and_mirror(batch, np.random.default_rng(0), mirror))


def test_only_images_are_augmented():
    data = Data(*[torch.zeros(2, 3)] * 4)
    assert build_augment(DataSettings(), data) is None
    with pytest.raises(InputError, match="images"):
        build_augment(DataSettings(augment=True), data)
