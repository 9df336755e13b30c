"""Every key of an experiment: the one schema of files, overrides and sweeps. Light to import."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from fl_robust.errors import InputError, unknown

BUILT_IN = ("digits", "mnist", "fashion_mnist", "svhn", "cifar10")
DEFAULT_CLIENTS = 25

ROLES = {
    "placement": "Says where and how a run is computed, so it may change when a run resumes",
    "adjustable": "Changes no round that is already trained, so it too may change on resuming",
    "added": "Newer than the folder format: at its default, it is left out of a run's identity",
    "path": "Names a data file or folder, relative to the file that sets the key",
    "code": "Names the user's Python files, which are fingerprinted; relative like a path",
    "after_loading": "A data setting that applies to loaded data, so sweep cells share one load",
    "columns": "Chooses among the columns of a table",
    "cells": "Says how the cells of a table are written",
    "fitting": "Steers how the preprocessing is fitted, so a stored preprocessing overrules it",
    "roster": "Decides who takes part, or whether the defence can work with them",
    "size": "Decides how much memory a run needs, together with its data and code",
    "tuning": "A hyperparameter of the defence: reports rank each aggregator at its best value",
    "fedavg": "Has an effect only when the algorithm is fedavg",
    "site": "In a deployment, a site may set it for itself",
    "server": "In a deployment it is not sent to the sites, and neither are the placement keys",
}
"""The roles that a key may declare. Each list of keys is derived from them, with `keys_with`."""


def _key(default: Any, description: str, roles: str = "", **limits: Any) -> Any:
    """Declare a key, with its `ROLES` separated by spaces, and pydantic's limits on its value."""
    extra: dict[str, Any] = {"roles": _known(roles.split())}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def _known(roles: list[str]) -> list[str]:
    if strange := set(roles) - ROLES.keys():
        raise unknown("role", min(strange), ROLES)
    return roles


def split_commas(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes.

    >>> split_commas("a.py:clip(low=0, high=1), b.py:log")
    ['a.py:clip(low=0, high=1)', 'b.py:log']
    """
    items, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items]


def _text(value: Any) -> Any:
    """A column may be called 2020, which TOML and the command line hand over as a number."""
    return str(value) if type(value) in (int, float) else value


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if type(value) in (int, float) else value


def _references(value: Any) -> Any:
    """Read `a.py:f, b.py:g`. On the command line it may stand in brackets, without quotes."""
    if not isinstance(value, str):
        return value
    return list(filter(None, split_commas(re.sub(r"^\[(.*)\]$", r"\1", value.strip()))))


Name = Annotated[str, BeforeValidator(_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
References = Annotated[tuple[str, ...], BeforeValidator(_references)]
Rounds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_listed)]


class CodeFile(NamedTuple):
    """One of the user's Python files, and the key that names it."""

    key: str
    path: Path
    name: str | None
    """What follows `file.py:`, with any arguments. A plug-in file has no name."""


class DataSettings(BaseModel):
    """Which data, how it is read and split, and which model learns from it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    data: str = _key(
        "digits", f"{', '.join(BUILT_IN)}, a file, a folder, or file.py:function", "path site"
    )
    data_dir: str | None = _key(
        None, "Where built-in data sets are kept; default: the cache", "placement path site"
    )
    data_fraction: float = _key(1.0, "Train on this share of the training rows", gt=0, le=1)
    samples: int | None = _key(None, "Train on a random sample of exactly this many rows", ge=1)
    test_fraction: float | None = _key(
        None, "Share held out for testing; default: the data's own test set, or 0.2", ge=0, lt=1
    )
    test_data: str | None = _key(
        None, "A file or folder to test on, of the same kind as data", "path site server"
    )
    max_data_gb: float = _key(4.0, "Refuse data that needs more memory", "placement site", gt=0)
    partition: str = _key(
        "auto",
        "How rows are split among clients; auto: by the data's own sites, or dirichlet(0.5)",
        "after_loading",
    )
    task: Literal["classification", "regression"] | None = _key(
        None, "Default: classification if the target is text or up to 20 whole numbers", "fitting"
    )
    target: Name | None = _key(None, "The column of a table to predict", "columns")
    features: Names = _key(
        (), "Keep only these columns: names in a table, numbers from 1 otherwise", "columns fitting"
    )
    ignore: Names = _key((), "Leave these columns out", "columns fitting")
    categorical: Names = _key((), "Columns to read as categories, even numbers", "columns fitting")
    distinct: Names = _key(
        (), "Labels or categories that look like misspellings of others, but are not", "adjustable"
    )
    missing: Names = _key((), "More values that mean an empty cell, such as -999", "cells site")
    encoding: str = _key("utf-8", "A table's encoding, such as cp1252 or utf-16", "cells site")
    separator: str | None = _key(None, "A table's cell separator; default: detected", "cells site")
    decimal: Literal[".", ","] | None = _key(
        None, "The decimal mark, for ambiguous numbers such as 1,234", "cells site"
    )
    image_size: int | None = _key(
        None, "Resize a folder's images to this side in pixels; default: up to 64", "fitting", ge=1
    )
    standardize: bool | None = _key(
        None, "Scale to mean 0 and variance 1; default: yes, unless already scaled", "fitting"
    )
    preprocessing: str | None = _key(
        None, "A preprocessing.json to apply, instead of fitting one to this data", "path server"
    )
    augment: bool = _key(False, "Shift and mirror training images at random", "after_loading")
    model: str = _key(
        "mlp", "A built-in or torchvision model, or file.py:function", "code after_loading"
    )
    dtype: Literal["float32", "float64", "float16", "bfloat16"] = _key(
        "float32", "The precision of the model and its inputs"
    )
    loss: str | None = _key(
        None, "file.py:function of (outputs, targets); default: set by task", "code after_loading"
    )
    metric: str | None = _key(
        None, "file.py:function of (outputs, targets), logged as test_metric", "code after_loading"
    )
    metrics: References = _key(
        (), "More functions like metric, each logged as test_NAME", "code after_loading added"
    )
    seed: int = _key(0, "Fixes every random choice", ge=0)

    @classmethod
    @cache
    def keys_with(cls, *roles: str, without: str | None = None) -> tuple[str, ...]:
        """Return the keys that have any of these `ROLES` but not `without`, in field order.

        >>> Experiment.keys_with("code", without="server")
        ('model', 'loss', 'metric', 'metrics', 'mods')
        """
        wanted, unwanted = set(_known([*roles])), cls.keys_with(without) if without else ()
        return tuple(
            key
            for key, field in cls.model_fields.items()
            if isinstance(extra := field.json_schema_extra, dict)
            and wanted.intersection(cast(list, extra["roles"]))
            and key not in unwanted
        )

    def pick(self, *roles: str) -> tuple:
        """Return the values of the keys that have any of these `ROLES`."""
        return tuple(getattr(self, key) for key in self.keys_with(*roles))


class Experiment(DataSettings):
    """One training run. Every key has a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    clients: int | None = _key(
        None,
        f"All clients, honest and Byzantine; default: {DEFAULT_CLIENTS}, or from the data's sites",
        "roster size",
        ge=1,
    )
    honest: int | None = _key(None, "The honest clients, instead of clients", "roster size", ge=1)
    byzantine: int | None = _key(None, "How many clients attack; default: a fifth", "roster", ge=0)
    attack: str = _key("alie", "What attackers send; none: all clients are honest", "roster site")
    aggregator: str = _key("arc+nnm+trimmed_mean", "The defence: stages joined by +", "roster")
    f: int | None = _key(
        None, "Attackers to tolerate; default: the most that a round has", "roster tuning", ge=0
    )
    plugins: References = _key(
        (), "Python files that register your own rules or attacks", "code roster tuning server"
    )
    strategy: str | None = _key(
        None, "Your RobustSGD or RobustFedAvg subclass: file.py:Class", "code tuning server added"
    )
    mods: References = _key((), "Flower mods on honest clients: file.py:name", "code tuning added")
    server_samples: int = _key(
        0,
        "Training rows that the server keeps, for rules that need a trusted update",
        "roster size tuning added",
        ge=0,
    )
    algorithm: Literal["sgd", "fedavg"] = _key(
        "sgd", "Clients send their momentum (sgd) or trained weights (fedavg)", "roster size tuning"
    )
    rounds: int = _key(300, "Rounds to train; raise it to continue a run", "adjustable", ge=1)
    lr: float = _key(0.1, "Learning rate: the server's, or in fedavg the clients'", "tuning", gt=0)
    lr_milestones: Rounds = _key((), "Rounds after which lr is multiplied by lr_decay", "tuning")
    lr_decay: float = _key(0.1, "The factor applied to lr at each milestone", "tuning", gt=0)
    momentum: float = _key(
        0.9, "The clients' momentum: beta in m <- beta m + (1 - beta) g", "tuning", ge=0, lt=1
    )
    dampen: bool = _key(True, "With false, momentum is torch's m <- beta m + g", "tuning")
    batch_size: int = _key(32, "Rows in a batch; 0: all of a client's rows", "tuning", ge=0)
    weight_decay: float = _key(0.0, "Adds weight_decay/2 |weights|^2 to the loss", "tuning", ge=0)
    local_steps: int = _key(1, "A client's steps a round, in fedavg", "roster tuning fedavg", ge=1)
    server_lr: float = _key(1.0, "Server learning rate, in fedavg", "roster tuning fedavg", gt=0)
    server_momentum: float = _key(
        0.0, "Server momentum, in fedavg", "roster tuning fedavg", ge=0, lt=1
    )
    clients_per_round: int | None = _key(
        None, "Clients sampled in each round; default: all", "roster size", ge=1
    )
    drop_rate: float = _key(
        0.0, "The chance that an honest client misses a round", "roster", ge=0, lt=1
    )
    eval_every: int = _key(25, "Rounds between evaluations, the rows of metrics.csv", ge=1)
    eval_samples: int = _key(
        10_000, "Rows of each split to evaluate on, except in the last round; 0: all", ge=0
    )
    trace_parameters: int = _key(0, "Log the model's first N weights in metrics.csv", ge=0, le=100)
    checkpoint_seconds: float = _key(
        10.0, "The least time between checkpoints; 0: after every round", "placement", ge=0
    )
    engine: Literal["local", "ray", "flower"] = _key("local", "What runs the clients", "placement")
    workers: int | None = _key(
        None, "Threads or Ray actors; default: from the cores, GPUs and memory", "placement", ge=1
    )
    ray_address: str | None = _key(
        None, "An existing Ray cluster; default: a private one on this machine", "placement"
    )
    device: str = _key(
        "auto", "auto, cpu, cuda or cuda:N", "placement site", pattern=r"^(auto|cpu|cuda(:\d+)?)$"
    )

    @field_validator("algorithm", "engine", "device", "dtype", "task", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @classmethod
    def check_keys(cls, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Experiment":
        """Validate `values`, or raise an `InputError` that names the first key at fault."""
        cls.check_keys(values)
        for key, value in values.items():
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
        """Return the keys that decide the result of each round. A run's folder records them."""
        fields = type(self).model_fields
        unset = (k for k in self.keys_with("added") if getattr(self, k) == fields[k].default)
        free = self.keys_with("placement", "adjustable")
        return self.model_dump(mode="json", exclude={*free, *unset})

    def code_files(self) -> list[CodeFile]:
        """Return the user's Python files, once for each mention, in the order that they are hashed.

        A file that provides `data` is not among them: the data that it returns is hashed instead.
        """
        files = [CodeFile("plugins", Path(path).expanduser(), None) for path in self.plugins]
        for key in self.keys_with("code"):
            value = getattr(self, key) or ()
            for text in [value] if isinstance(value, str) else value:
                if reference := split_reference(text):
                    files.append(CodeFile(key, Path(reference[0]).expanduser(), reference[1]))
        return files

    def lr_at(self, round_: int) -> float:
        """Return the learning rate of a round, counting from 1."""
        return self.lr * self.lr_decay ** sum(round_ > after for after in self.lr_milestones)


def takes_list(key: str) -> bool:
    """Tell whether a single value of this key is a list."""
    field = Experiment.model_fields.get(key)
    return field is not None and get_origin(field.annotation) is tuple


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
