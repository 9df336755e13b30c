"""Every key of an experiment: the one schema of files, overrides and sweeps. Light to import."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from fl_robust.errors import InputError, unknown

BUILT_IN = ("digits", "mnist", "fashion_mnist", "svhn", "cifar10")


def _text(value: Any) -> Any:
    """A column may be called 2020, which TOML and the command line hand over as a number."""
    return str(value) if type(value) in (int, float) else value


def listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if type(value) in (int, float) else value


Name = Annotated[str, BeforeValidator(_text)]
References = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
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
    metrics: References = Field(
        (), description="More such functions, each reported as test_ and its name"
    )
    seed: int = Field(0, ge=0, description="Fixes every random choice")


DEFAULT_CLIENTS = 25

PLACEMENT_KEYS = frozenset(
    {"engine", "workers", "device", "ray_address", "checkpoint_seconds", "data_dir", "max_data_gb"}
)
"""Keys that say where and how a run is computed. They may change between its sittings."""

Rounds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(listed)]


class Experiment(DataSettings):
    """One training run. Every key has a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    clients: int | None = Field(
        None,
        ge=1,
        description=f"All clients, Byzantine too; default: {DEFAULT_CLIENTS}, or by sites",
    )
    honest: int | None = Field(None, ge=1, description="The honest clients, in place of clients")
    byzantine: int | None = Field(
        None, ge=0, description="How many clients attack; default: a fifth of all"
    )
    attack: str = Field("alie", description="What they send; with none, all clients are honest")
    aggregator: str = Field("arc+nnm+trimmed_mean", description="The defence: stages joined by +")
    f: int | None = Field(
        None, ge=0, description="Attackers that the defence assumes; default: all a round can hold"
    )
    plugins: Names = Field((), description="Python files that register your own rules or attacks")
    strategy: str | None = Field(
        None, description="file.py:class, your subclass of RobustSGD or RobustFedAvg"
    )
    mods: References = Field((), description="Flower mods of the honest clients, as file.py:name")
    server_samples: int = Field(
        0, ge=0, description="Rows that the server keeps, for a rule that needs a trusted update"
    )
    algorithm: Literal["sgd", "fedavg"] = Field(
        "sgd", description="sgd: clients send momenta; fedavg: weights after local_steps"
    )
    rounds: int = Field(300, ge=1, description="Raising it continues a finished run")
    lr: float = Field(
        0.1, gt=0, description="The step size: the server's, or under fedavg a client's"
    )
    lr_milestones: Rounds = Field((), description="After each of these rounds, lr shrinks")
    lr_decay: float = Field(0.1, gt=0, description="The factor by which it does")
    momentum: float = Field(0.9, ge=0, lt=1, description="beta in m <- beta m + (1 - beta) g")
    dampen: bool = Field(True, description="false gives torch's m <- beta m + g")
    batch_size: int = Field(32, ge=0, description="Rows a step; 0: the client's whole data")
    weight_decay: float = Field(
        0.0, ge=0, description="Adds weight_decay/2 |parameters|^2 to the loss"
    )
    local_steps: int = Field(1, ge=1, description="Steps a round, under fedavg")
    server_lr: float = Field(1.0, gt=0, description="Scales the aggregated change, under fedavg")
    server_momentum: float = Field(0.0, ge=0, lt=1, description="The server's own, under fedavg")
    clients_per_round: int | None = Field(None, ge=1, description="Sample this many; default: all")
    drop_rate: float = Field(
        0.0, ge=0, lt=1, description="The chance that an honest client stays silent in a round"
    )
    eval_every: int = Field(25, ge=1, description="Rounds between two rows of metrics.csv")
    eval_samples: int = Field(
        10_000,
        ge=0,
        description="Most rows of each split to score on, until the last round; 0: all",
    )
    trace_parameters: int = Field(
        0, ge=0, le=100, description="Also write this many leading parameters to metrics.csv"
    )
    checkpoint_seconds: float = Field(
        10.0, ge=0, description="The least time between checkpoints; 0: after every round"
    )
    engine: Literal["local", "ray", "flower"] = Field("local", description="What runs the clients")
    workers: int | None = Field(
        None, ge=1, description="Threads or Ray actors; default: from the cores, GPUs and memory"
    )
    ray_address: str | None = Field(
        None, description="An existing Ray cluster; default: a private one on this machine"
    )
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N"
    )

    @field_validator("algorithm", "engine", "device", "dtype", "task", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Experiment":
        """Validate `values`, or raise an `InputError` that names the first key at fault."""
        for key, value in values.items():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
            kind = cls.model_fields[key].annotation
            if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
                raise InputError(f"{key} = {value!r}, but {key} is not a true-or-false key.")
        try:
            return cls(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            meaning = cls.model_fields[key].description
            raise InputError(f"{key} = {values[key]!r}: {fault['msg']}. ({meaning}.)") from None

    def values(self) -> dict[str, Any]:
        """Return the keys that are set, as TOML or JSON holds them."""
        return self.model_dump(mode="json", exclude_none=True)

    def identity(self) -> dict[str, Any]:
        """Return the keys that decide the result of each round."""
        return self.model_dump(mode="json", exclude={*PLACEMENT_KEYS, "rounds", "distinct"})

    def lr_at(self, round_: int) -> float:
        """Return the step size of a round, which counts from 1."""
        return self.lr * self.lr_decay ** sum(round_ > after for after in self.lr_milestones)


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
