"""What a stage of a pipeline is, and the registries that give stages their names."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from fl_robust.errors import InputError
from fl_robust.layout import Layout
from fl_robust.rows import Aggregate, Rows
from fl_robust.seeding import stream
from fl_robust.spec import Call, Registry

# What a stage may list in `needs`, each with what the caller must then pass.
NEEDS = {
    "layout": "the model's Layout, such as Layout.of_module(module)",
    "model": "the global model's trained parameters as one vector",
    "reference": "a trusted update as one vector",
}


@dataclass(slots=True)
class Context:
    """What a stage may know of one aggregation, besides the rows.

    `layout`, `model` and `reference` are None unless a stage lists them in `needs`. The two
    vectors are copies, with the rows' dtype and device.
    """

    f: int
    seed: int
    round: int
    state: dict[str, Tensor]  # the whole pipeline's: stages use `recall` and `remember`
    weights: bool  # whether the caller wants each row's weight
    ids: Sequence[int] | None  # of the pipeline's input rows
    layout: Layout | None = None  # `layout.parameters` says which columns hold which tensor
    model: Tensor | None = None  # the global model's trained parameters
    reference: Tensor | None = None  # the trusted update
    stage: int = 0
    places: np.ndarray | None = None  # after bucketing, the bucket of each input row

    def generator(self) -> np.random.Generator:
        """Return the random stream of this seed, stage and round."""
        return stream(self.seed, "aggregator", self.stage, self.round)

    def recall(self, key: str) -> Tensor | None:
        """Return what this stage remembered in an earlier round. Do not write to it."""
        return self.state.get(f"{self.stage}.{key}")

    def remember(self, key: str, value: Tensor) -> None:
        """Keep `value` for later rounds, unless this aggregation is a probe."""
        self.state[f"{self.stage}.{key}"] = value


class Stateful:
    """Base of aggregators and attacks: a round counter, and tensors kept between rounds."""

    _round: int = 0
    _state: Mapping[str, Tensor] = {}  # replaced, never written to

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of all that later rounds depend on."""
        own = {key: value.clone() for key, value in self._state.items()}
        return {"round": torch.from_numpy(np.array(self._round, np.int64))} | own

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Continue from a `state_dict` made under the same spec, on any device."""
        self._round = int(saved["round"])
        self._state = {key: value.clone() for key, value in saved.items() if key != "round"}


def checked_state(name: str, state: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return a copy of the state that a user's function left, if a checkpoint can hold it."""
    for key, value in state.items():
        if not (isinstance(key, str) and isinstance(value, Tensor)):
            raise InputError(
                f"{name} set state[{key!r}] to a {type(value).__name__}. Use strings "
                "as keys and tensors as values, such as torch.as_tensor(value)."
            )
    return {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in state.items()}


class Named:
    """Base of the classes that a spec can name. Its options are its dataclass fields."""

    name: ClassVar[str] = ""

    def __str__(self) -> str:
        fields: Sequence[dataclasses.Field] = (
            dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        )
        changed = {
            field.name: getattr(self, field.name)
            for field in fields
            if getattr(self, field.name) != field.default
        }
        return str(Call(self.name or type(self).__name__, (), changed))

    def require(self, holds: bool, option: str, wanted: str) -> None:
        """Refuse an option's value unless `holds`."""
        if not holds:
            given = getattr(self, option)
            raise InputError(f"{self.name}: {option} must be {wanted}, not {given!r}.")


class Stage(Named):
    """A step of a pipeline. It holds options only: state and randomness come in a `Context`."""

    needs: ClassVar[frozenset[str]] = frozenset()  # any of "layout", "model" and "reference"
    uses_geometry: ClassVar[bool] = False  # calls `rows.geometry()`
    # Lets an optimising attack probe on a sample of the columns, for speed. Set it only if the
    # stage treats all columns alike, and combines them only through the methods of `Rows`.
    samples_columns: ClassVar[bool] = False

    def min_n(self, f: int) -> int:
        """Return the fewest rows that the stage accepts."""
        return 2 * f + 1

    def check(self, n: int, f: int) -> None:
        """Raise `InputError` if anything but `min_n` rules out these sizes."""

    def guaranteed(self, n: int, f: int) -> bool:
        """Tell whether any f of n rows have bounded influence, as far as this stage goes.

        A class claims that with `robust = True` in its own body. A subclass may compute anything,
        so it does not inherit the claim.
        """
        return not f or vars(type(self)).get("robust", False)


class PreAggregator(Stage, ABC):
    """A stage that turns rows into rows."""

    @property
    def lowers_f(self) -> bool:
        """Whether later stages get a smaller f when too few rows are left for the real one."""
        return False

    def output_n(self, n: int) -> int:
        """Return how many rows come out for `n` that go in."""
        return n

    @abstractmethod
    def apply(self, rows: Rows, context: Context) -> Rows:
        """Return the new rows."""


class Rule(Stage, ABC):
    """The last stage, which turns rows into one vector."""

    @abstractmethod
    def apply(self, rows: Rows, context: Context) -> Aggregate:
        """Return the result, as `rows.combine`, `rows.average` or `rows.by_column` gives it."""


RULES: Registry[Rule] = Registry("rule")
PRE_AGGREGATORS: Registry[PreAggregator] = Registry("pre-aggregator")

N = TypeVar("N", bound=type[Named])


def named(registry: Registry, name: str) -> Callable[[N], N]:
    """Return a class decorator that gives the class its name and files it in `registry`."""

    def add(cls: N) -> N:
        registry.register(name)(cls)
        cls.name = name.lower()
        return cls

    return add
