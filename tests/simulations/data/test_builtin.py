import gzip
import hashlib
import pickle
import shutil
import struct
import tarfile
from urllib.error import URLError

import numpy as np
import pytest
import scipy.io
import torch
from torchvision import datasets

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data import builtin
from simulations.data.loading import load_data

PIXELS = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10
AS_NCHW = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.setattr("urllib.request.urlopen", refuse)
    monkeypatch.setattr(builtin, "cache_folder", lambda: tmp_path / "cache")


def load(name, folder=None, **more):
    return load_data(DataSettings(data=name, data_dir=folder and str(folder), **more))


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_mnist(folder, labels=LABELS):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 20, 32, 32) + PIXELS[..., 0].tobytes()
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        content = struct.pack(">2i", 2049, 20) + labels.tobytes()
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(content))


def test_digits_are_split_evenly_and_scaled_by_the_training_rows():
    data = load("digits")
    assert (data.x_train.shape, data.x_test.shape) == ((1438, 1, 8, 8), (359, 1, 8, 8))
    assert set(data.y_test.bincount().tolist()) <= {34, 35, 36, 37}
    assert data.x_train.mean().item() == pytest.approx(0, abs=1e-5)
    assert data.x_train.std().item() == pytest.approx(1, abs=1e-4)
    assert load("digits").fingerprint == data.fingerprint != load("digits", seed=1).fingerprint


def test_the_real_mnist_loads_from_read_only_archives(shared_data):
    data = load("mnist", shared_data)
    assert (data.x_train.shape, len(data.x_test)) == ((60000, 1, 28, 28), 10000)
    assert data.preprocessing["scaling"]["mean"] == pytest.approx([0.1307], abs=1e-4)
    assert data.preprocessing["scaling"]["std"] == pytest.approx([0.3081], abs=1e-4)
    with pytest.raises(InputError, match="holds mnist, not fashion_mnist"):
        load("fashion_mnist", shared_data / "MNIST/raw")


@pytest.mark.parametrize("layout", ["FashionMNIST/raw", "."])
def test_the_cache_follows_the_archives_and_survives_damage(tmp_path, layout, monkeypatch):
    write_mnist(tmp_path / "data" / layout)
    before = sorted((tmp_path / "data").rglob("*"))
    assert torch.equal(
        load("fashion_mnist", tmp_path / "data", standardize=False).x_test, AS_NCHW[:, :1]
    )
    assert sorted((tmp_path / "data").rglob("*")) == before
    with monkeypatch.context() as patch:
        patch.delattr(builtin, "_unpack")
        assert load("fashion_mnist", tmp_path / "data").y_train.tolist() == LABELS.tolist()
    (cached,) = (tmp_path / "cache").rglob("*.safetensors")
    cached.write_bytes(cached.read_bytes()[:-9])
    assert load("fashion_mnist", tmp_path / "data").y_train.tolist() == LABELS.tolist()
    write_mnist(tmp_path / "data" / layout, LABELS[::-1])
    assert load("fashion_mnist", tmp_path / "data").y_train.tolist() == LABELS[::-1].tolist()


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert len(load("digits").x_train) == 1438


def test_missing_data_is_downloaded_once(tmp_path, monkeypatch):
    write_mnist(tmp_path / "publisher")
    files = [(path.name, md5(path)) for path in (tmp_path / "publisher").iterdir()]
    fetched = []

    def fetch(url, filename, **kwargs):
        fetched.append(shutil.copy(tmp_path / "publisher" / url.rpartition("/")[2], filename))

    monkeypatch.setattr(datasets.MNIST, "resources", files)
    monkeypatch.setattr(datasets.utils, "_get_redirect_url", lambda url, **kwargs: url)
    monkeypatch.setattr(datasets.utils, "_urlretrieve", fetch)
    for _ in range(2):
        assert load("mnist", tmp_path / "new").y_test.tolist() == LABELS.tolist()
    assert len(fetched) == len(list((tmp_path / "new/MNIST/raw").iterdir())) == 4


@pytest.mark.parametrize("name", ["mnist", "svhn", "cifar10"])
def test_missing_data_without_a_network_names_the_fix_and_leaves_nothing(tmp_path, name):
    with pytest.raises(InputError, match=r"no network.*Set data_dir"):
        load(name, tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_a_damaged_archive_is_refused(tmp_path):
    write_mnist(tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(b"<html>")
    with pytest.raises(InputError, match="damaged"):
        load("mnist", tmp_path)


def test_svhn_in_the_publishers_format(tmp_path, monkeypatch):
    for part in ("train", "test"):
        path = tmp_path / f"{part}_32x32.mat"
        labels = np.where(LABELS == 0, 10, LABELS)[:, None]
        scipy.io.savemat(path, {"X": PIXELS.transpose(1, 2, 3, 0), "y": labels})
        monkeypatch.setitem(datasets.SVHN.split_list, part, ["", path.name, md5(path)])
    data = load("svhn", tmp_path, standardize=False)
    assert torch.equal(data.x_train, AS_NCHW)
    assert data.y_train.tolist() == LABELS.tolist()


@pytest.mark.parametrize("packed", [True, False])
def test_cifar10_in_the_publishers_format(tmp_path, monkeypatch, packed):
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(20, -1), "labels": LABELS.tolist()}
    for name in builtin._CIFAR_BATCHES:
        (folder / name).write_bytes(pickle.dumps(batch | {"label_names": list("abcdefghij")}))
    if packed:
        with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
    checksum = md5(folder / "test_batch")
    with pytest.raises(InputError, match="corrupted"):  # Only the publisher's bytes are opened.
        load("cifar10", tmp_path)
    for key in ("train_list", "test_list"):
        listed = [[name, checksum] for name, _ in getattr(datasets.CIFAR10, key)]
        monkeypatch.setattr(datasets.CIFAR10, key, listed)
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", checksum)
    data = load("cifar10", tmp_path, standardize=False)
    assert torch.equal(data.x_test, AS_NCHW)
    assert (len(data.x_train), data.class_names[3]) == (100, "cat")
