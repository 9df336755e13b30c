"""A folder of images with one subfolder for each class."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.dataset import Samples, Source, check_size
from simulations.data.files import reading, unread, visible
from simulations.data.preprocessing import Preprocessing

LARGEST_DEFAULT_SIDE = 64
_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_TEST_FOLDERS = ("test", "val", "valid", "validation")


def read_image_folders(
    folders: list[Path], given: Preprocessing | None, settings: DataSettings
) -> Source:
    """Read `class/image`, with or without `train/` and `test/`. A second folder is the test set."""
    roots = folders
    parts = {path.name.lower(): path for path in visible(folders[0]) if path.is_dir()}
    only_splits = parts.keys() <= {"train", *_TEST_FOLDERS}  # Otherwise train may be a class.
    if "train" in parts and (only_splits or not any(map(_is_image, visible(parts["train"])))):
        tests = folders[1:] or [parts[name] for name in _TEST_FOLDERS if name in parts][:1]
        folders = [parts["train"], *tests]
    listings = [_listing(folder) for folder in folders]
    shape = given.scaling.shape if given and given.scaling else _shape(listings[0][0], settings)
    read = [file for files, _ in listings for file in files]
    check_size(4 * len(read) * math.prod(shape), f"{len(read):,} images of shape {shape}", settings)
    train, *test = (Samples(read_images(files, shape), np.array(y)) for files, y in listings)
    note = f"images: {'grey' if shape[0] == 1 else 'RGB'}, {shape[2]}x{shape[1]} pixels"
    why = "only images in the class folders of one training and one test split are read"
    rest = dict.fromkeys(line for root in roots for line in unread(root, read, why))
    return Source(train, [*test, None][0], pixel_max=255, notes=[note], left_out=list(rest))


def read_images(files: Sequence[Path], shape: tuple[int, ...]) -> np.ndarray:
    """Return images as NCHW bytes of this shape, resized and cropped about the centre to fit."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(f"Image files cannot give the shape {shape} that the preprocessing has.")
    images = np.empty((len(files), *shape), dtype=np.uint8)

    def read(positions: np.ndarray) -> None:
        for position in positions:
            images[position] = _read_image(files[position], shape)

    with ThreadPoolExecutor() as pool:
        list(pool.map(read, np.array_split(np.arange(len(files)), 64)))
    return images


def _read_image(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    with _opened(path) as file:
        file.draft(None, (2 * max(shape), 2 * max(shape)))  # A large JPEG decodes at a small scale.
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # Converting would clip 16 bits, not scale them.
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype("B"))
        image = image.convert("L" if shape[0] == 1 else "RGB")
        return as_channels(ImageOps.fit(image, (shape[2], shape[1])))


def as_channels(image: Image.Image) -> np.ndarray:
    """Return an image's pixels in CHW order."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    with reading(f"the image {file}", "Replace or delete it."), Image.open(file) as image:
        yield image


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _listing(folder: Path) -> tuple[list[Path], list[str]]:
    classes = [child for child in visible(folder) if child.is_dir()]
    found = [(file, child.name) for child in classes for file in _images_under(child)]
    if not found:
        raise InputError(
            f"{folder} holds neither tables, one for each client, nor folders of "
            "images, one for each class."
        )
    return [file for file, _ in found], [label for _, label in found]


def _images_under(folder: Path) -> Iterator[Path]:
    for path in visible(folder):
        if _is_image(path):
            yield path
        elif path.is_dir():
            yield from _images_under(path)


def _shape(files: list[Path], settings: DataSettings) -> tuple[int, ...]:
    sizes, colour = [], False
    for file in files:
        with _opened(file) as image:
            sizes.append(image.size)
            colour |= Image.getmodebase(image.mode) != "L"
    width, height = sizes[0]
    if settings.image_size or len(set(sizes)) > 1 or min(sizes[0]) > LARGEST_DEFAULT_SIDE:
        usual = min(LARGEST_DEFAULT_SIDE, int(np.median(np.min(sizes, axis=1))))
        width = height = settings.image_size or usual
    return 3 if colour else 1, height, width
