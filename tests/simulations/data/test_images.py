import numpy as np
import pytest
import torch
from PIL import Image

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.loading import load_data
from simulations.data.newrows import prepare


def save(path, pixels, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **more)
    return path


def load(folder, **more):
    return load_data(DataSettings(data=str(folder), standardize=False, **more))


def test_train_and_test_folders_keep_their_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 6, 9, 3), dtype=np.uint8)
    names = "train/cat/a.png", "train/dog/more/b.PNG", "val/dog/c.bmp"
    files = [save(tmp_path / name, image) for name, image in zip(names, pixels, strict=True)]
    (tmp_path / "train/cat/._a.png").write_text("a resource fork")
    (tmp_path / "labels.csv").write_text("file,label")
    data = load(tmp_path)
    expected = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    assert torch.equal(torch.cat([data.x_train, data.x_test]), expected)
    assert (data.class_names, data.y_test.tolist()) == (("cat", "dog"), [1])
    assert torch.equal(prepare(files, data.preprocessing), expected)


def test_sizes_depths_and_camera_rotation_are_evened_out(tmp_path):
    bright_top = np.repeat([255, 0], 32).reshape(8, 8).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    save(tmp_path / "a/turned.png", bright_top[::-1], exif=exif)
    save(tmp_path / "b/deep.png", np.full((20, 30), 51 * 257, dtype=np.uint16))
    data = load(tmp_path, image_size=8)
    assert torch.equal(data.x_train[0, 0], torch.from_numpy(bright_top) / 255)
    assert torch.equal(data.x_train[1], torch.full((1, 8, 8), 51) / 255)


def test_a_broken_image_an_empty_folder_and_too_much_are_refused(tmp_path):
    with pytest.raises(InputError, match="neither"):
        load(tmp_path)
    path = save(tmp_path / "a/cut.png", np.arange(4096).reshape(64, 64).astype(np.uint8))
    with pytest.raises(InputError, match="max_data_gb"):
        load(tmp_path, image_size=100_000)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=r"cut\.png"):
        load(tmp_path)
