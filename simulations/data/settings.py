"""The keys of an experiment that say which data and which model. Light to import."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from fl_robust.errors import InputError

BUILT_IN = ("digits", "mnist", "fashion_mnist", "svhn", "cifar10")


def _text(value: Any) -> Any:
    """A column may be called 2020, which TOML and the command line hand over as a number."""
    return str(value) if type(value) in (int, float) else value


def listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if type(value) in (int, float) else value


Name = Annotated[str, BeforeValidator(_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]


class DataSettings(BaseModel):
    """Which data, how it is read and split, and which model learns from it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    data: str = Field(
        "digits", description=f"{', '.join(BUILT_IN)}, a file, a folder, or file.py:function"
    )
    data_dir: str | None = Field(
        None, description="Where named data sets lie or are downloaded to; default: the cache"
    )
    data_fraction: float = Field(
        1.0, gt=0, le=1, description="Train on a uniform sample of this share of the training rows"
    )
    samples: int | None = Field(
        None, ge=1, description="Train on a uniform sample of exactly this many rows"
    )
    test_fraction: float | None = Field(
        None, ge=0, lt=1, description="Share held out to test on; default: the data's own, or 0.2"
    )
    test_data: str | None = Field(
        None, description="A file or folder of the same kind as data, to test on"
    )
    max_data_gb: float = Field(
        4.0, gt=0, description="Data that would take more memory than this is refused"
    )
    partition: str = Field(
        "auto",
        description="How clients share the rows; auto: the data's own sites, or dirichlet(0.5)",
    )
    task: Literal["classification", "regression"] | None = Field(
        None, description="Default: classification for text or up to 20 distinct whole numbers"
    )
    target: Name | None = Field(None, description="The column of a table to predict")
    features: Names = Field(
        (), description="Keep only these columns: names in a table, numbers from 1 otherwise"
    )
    ignore: Names = Field((), description="Leave these columns out")
    categorical: Names = Field(
        (), description="Columns of a table to read as categories whatever they hold"
    )
    distinct: Names = Field(
        (), description="Labels or categories that are no other site's in another spelling"
    )
    missing: Names = Field((), description="More spellings of an empty cell, such as -999")
    encoding: str = Field("utf-8", description="A table's encoding, such as cp1252 or utf-16")
    separator: str | None = Field(
        None, description="What separates a table's cells; default: told from its first lines"
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark, for columns whose numbers do not show it"
    )
    image_size: int | None = Field(
        None, ge=1, description="The side that a folder's images are resized to; default: up to 64"
    )
    standardize: bool | None = Field(
        None, description="Scale to mean 0 and variance 1; default: unless the data comes scaled"
    )
    preprocessing: str | None = Field(
        None, description="A preprocessing.json to apply, in place of fitting one to this data"
    )
    augment: bool = Field(False, description="Shift and mirror training images at random")
    model: str = Field(
        "mlp", description="A built-in model, a torchvision classifier, or file.py:function"
    )
    dtype: Literal["float32", "float64", "float16", "bfloat16"] = Field(
        "float32", description="The precision of the model and its inputs"
    )
    loss: str | None = Field(
        None, description="file.py:function of (outputs, targets); default: by the task"
    )
    metric: str | None = Field(
        None, description="file.py:function of (outputs, targets), reported on the test rows"
    )
    seed: int = Field(0, ge=0, description="Fixes every random choice")


def built_in_name(data: str) -> str | None:
    """Return the built-in data set that `data` names, however it is spelt.

    >>> built_in_name("CIFAR-10"), built_in_name("FashionMNIST"), built_in_name("mnist.npz")
    ('cifar10', 'fashion_mnist', None)
    """
    letters = data.strip().lower().replace("-", "").replace("_", "")
    return next((name for name in BUILT_IN if name.replace("_", "") == letters), None)


def split_reference(text: str) -> tuple[str, str] | None:
    """Split `file.py:name` or `file.py:name(key=value)`; None for anything else.

    >>> split_reference("C:/study/net.py:build(width=3)")
    ('C:/study/net.py', 'build(width=3)')
    """
    match = re.fullmatch(r"\s*(.+?\.py)\s*:\s*(\w+\s*(?:\(.*\))?)\s*", text, re.DOTALL)
    return (match[1], match[2]) if match else None


def absolute_path(path: str, base: Path) -> str:
    """Anchor `path`, which may have been written on Windows, at `base`."""
    try:
        return str((base / Path(path.replace("\\", "/")).expanduser()).resolve())
    except RuntimeError as error:  # an unknown ~user, or links that form a loop
        raise InputError(f"Cannot follow the path {path}: {error}") from None


def absolute_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    """Return `values` with the paths in them anchored at `base`. Names stay as they are."""
    result = dict(values)
    for key in ("data", "data_dir", "test_data", "preprocessing", "model", "loss", "metric"):
        value = values.get(key)
        if not isinstance(value, str) or not value or (key == "data" and built_in_name(value)):
            continue
        if reference := split_reference(value):
            result[key] = f"{absolute_path(reference[0], base)}:{reference[1]}"
        elif key not in ("model", "loss", "metric"):
            result[key] = absolute_path(value, base)
    return result
