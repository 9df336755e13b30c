"""The one schema of experiment files, overrides and sweeps. Light to import."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from fl_robust.errors import InputError, unknown
from simulations.data.settings import DataSettings, Names, listed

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
