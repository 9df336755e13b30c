"""The built-in data sets. torchvision decodes each once, and later runs read a cache."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
import safetensors.numpy
from filelock import FileLock

from fl_robust.errors import InputError
from simulations.data.dataset import Samples, Source
from simulations.data.files import reading
from simulations.storage.files import replacing, write_bytes

Arrays = dict[str, np.ndarray]

_DIGITS = tuple("0123456789")
_IDX = tuple(
    f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
)
_CIFAR_BATCHES = (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta")
_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class _Published:
    """A torchvision data set: its class, and its files in torchvision's layout."""

    reader: str
    folder: str
    files: tuple[str, ...]
    archives: tuple[str, ...]
    class_names: tuple[str, ...]


_GZIPPED = tuple(f"{name}.gz" for name in _IDX)
_SVHN = ("train_32x32.mat", "test_32x32.mat")
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_THINGS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_PUBLISHED = {
    "mnist": _Published("MNIST", "MNIST/raw", _IDX, _GZIPPED, _DIGITS),
    "fashion_mnist": _Published(
        "FashionMNIST", "FashionMNIST/raw", _IDX, _GZIPPED, tuple(_CLOTHES.split(","))
    ),
    "svhn": _Published("SVHN", "", _SVHN, _SVHN, _DIGITS),
    "cifar10": _Published(
        "CIFAR10", "cifar-10-batches-py", _CIFAR_BATCHES, ("cifar-10-python.tar.gz",), _THINGS
    ),
}
# These two data sets have the same file names, so only their contents tell them apart.
_FIRST_LABELS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2]}


def cache_folder() -> Path:
    """Return the user's cache folder for this program."""
    return platformdirs.user_cache_path("fl-robust", appauthor=False)


def read_built_in(name: str, data_dir: str | None) -> Source:
    """Read a named data set from `data_dir`, downloading it from its publisher if it is missing."""
    if name == "digits":
        arrays = _cached("digits", _read_digits)
        return Source(Samples(arrays["x"], arrays["y"]), class_names=_DIGITS, pixel_max=16)
    published = _PUBLISHED[name]
    root = Path(data_dir).expanduser() if data_dir else cache_folder() / "data"
    files = _find(published, root)
    if not files and not data_dir and name == "fashion_mnist":
        files = _find(published, _DEBIAN_FASHION)
    files = files or _download(published, root)
    stamps = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
    arrays = _cached(f"{name}-{key}", lambda: _unpack(published, files))
    for other, labels in _FIRST_LABELS.items():
        if other != name and arrays["y_train"][:8].tolist() == labels:
            raise InputError(f"{files[0].parent} holds {other}, not {name}. Check data_dir.")
    train, test = (Samples(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test"))
    return Source(train, test, class_names=published.class_names, pixel_max=255)


def _cached(key: str, read: Callable[[], Arrays]) -> Arrays:
    """Return what `read` gives, from the cache if it is there. A broken cache is ignored."""
    file = cache_folder() / "tensors" / f"{key}.safetensors"
    with suppress(OSError, safetensors.SafetensorError):
        return safetensors.numpy.load_file(file)
    arrays = {name: np.ascontiguousarray(array) for name, array in read().items()}
    with suppress(OSError), FileLock(file.with_suffix(".lock")):  # The lock makes the folder.
        write_bytes(file, safetensors.numpy.save(arrays))
    return arrays


def _read_digits() -> Arrays:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return {"x": digits.images[:, None].astype(np.uint8), "y": digits.target.astype(np.int64)}


def _find(published: _Published, root: Path) -> list[Path]:
    """Return the data set's files or archives, in torchvision's layout or straight in `root`."""
    for folder in (root / published.folder, root):
        for names in (published.archives, published.files):
            if all((folder / name).is_file() for name in names):
                return [folder / name for name in names]
    return []


def _download(published: _Published, root: Path) -> list[Path]:
    """Fetch the archives into `root`, where they appear only once they are whole and verified."""
    # torchvision keeps CIFAR's archive beside the folder that it unpacks to.
    folder = Path() if published.reader == "CIFAR10" else Path(published.folder)
    try:
        with (
            FileLock(cache_folder() / f"{published.reader}.lock"),
            tempfile.TemporaryDirectory() as scratch,
        ):
            if not _find(published, root):
                _read(published, Path(scratch), download=True)
                (root / folder).mkdir(parents=True, exist_ok=True)
                for name in published.archives:
                    with replacing(root / folder / name) as partial:
                        shutil.copyfile(Path(scratch) / folder / name, partial)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{published.reader} is not in {root}, and downloading it there failed "
            f"({str(error).strip().splitlines()[-1]}). Set data_dir to a folder that holds "
            f"{', '.join(published.archives)}."
        ) from error
    return _find(published, root)


def _unpack(published: _Published, files: list[Path]) -> Arrays:
    """Let torchvision read a scratch copy, since the user's folder may be read-only."""
    from torchvision.datasets.utils import extract_archive

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / published.folder
        folder.mkdir(parents=True, exist_ok=True)
        fix = "If its files are damaged, delete them and they will be downloaded again."
        with reading(f"{published.reader} in {files[0].parent}", fix):
            for file in files:
                if file.name.endswith(".gz"):
                    extract_archive(file, scratch if file.name.endswith(".tar.gz") else folder)
                else:
                    shutil.copyfile(file, folder / file.name)
            return _read(published, Path(scratch), download=False)


def _read(published: _Published, root: Path, *, download: bool) -> Arrays:
    from torchvision import datasets

    arrays: Arrays = {}
    for part in ("train", "test"):
        if published.reader == "SVHN":
            svhn = datasets.SVHN(root, split=part, download=download)
            x, y = svhn.data, svhn.labels
        else:
            found = getattr(datasets, published.reader)(root, part == "train", download=download)
            x, y = np.asarray(found.data), found.targets
            x = x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2)
        arrays |= {f"x_{part}": x, f"y_{part}": np.asarray(y).astype(np.int64)}
    return arrays
