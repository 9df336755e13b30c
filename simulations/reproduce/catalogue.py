"""The presets and their reduced scales. Listing them imports neither pandas nor matplotlib."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fl_robust.errors import InputError, unknown
from simulations import presets
from simulations.storage.experiment_file import read_values
from simulations.sweep import Sweep, load_sweep


@dataclass(frozen=True)
class Preset:
    """A figure or a tournament. Its file has the full scale, and `reduced` a laptop's overrides."""

    name: str
    title: str
    reduced: tuple[str, ...]
    runs: int | None = None
    """The number of runs, if the full grid is too large to build just for the listing."""

    @property
    def is_tournament(self) -> bool:
        return self.name.startswith("tournament")

    @property
    def file(self) -> Path:
        return Path(presets.__file__).with_name(f"{self.name}.toml")

    def sweep(self, overrides: Iterable[str] = (), *, reduced: bool = False) -> Sweep:
        """Load the sweep. For a figure, overrides may change its lists but not add one."""
        sweep = load_sweep(self.file, [*(self.reduced if reduced else ()), *overrides])
        for key in () if self.is_tournament else set(sweep.keys) - set(load_sweep(self.file).keys):
            if len({repr(cell.values[key]) for cell in sweep.cells}) > 1:
                raise InputError(
                    f"{self.name} cannot draw several values of {key}. Give one, "
                    f"or use: fl-robust sweep {self.file}"
                )
        return sweep

    def size(self, *, reduced: bool = False) -> tuple[int, int]:
        """Return the number of runs, and their rounds."""
        if self.runs and not reduced:
            return self.runs, read_values(self.file)["rounds"]
        sweep = self.sweep(reduced=reduced)
        return len(sweep.cells), sweep.base.rounds


_ONE_SETTING = ("partition=dirichlet(beta=0.1)", "byzantine=5")
_CNN = ("seed=0", "rounds=300")

# A shorter least-squares run keeps rounds x lr, so that it trains as far.
PRESETS = {
    preset.name: preset
    for preset in (
        Preset(
            "allouah-1",
            "mg: losses and trajectories under four attacks",
            ("rounds=2000", "lr=0.02", "eval_every=5"),
        ),
        Preset(
            "allouah-2",
            "MNIST: the breakdown point of four rules",
            ("seed=0", "samples=2000", "data_fraction=1"),
        ),
        Preset("allouah-3", "MNIST: the bounds with and without B", ("seed=0",)),
        Preset(
            "allouah-4",
            "mg: Corollary 1's formula and the measured error",
            ("rounds=1000", "lr=0.004", "eval_every=25"),
        ),
        Preset("allouah-theorem-1", "The hard instance: each defence errs", ("rounds=50",)),
        Preset("ls-1", "MNIST, IID", _CNN),
        Preset("ls-2", "MNIST, three classes a client, 40% Byzantine", _CNN),
        Preset("ls-3", "MNIST, Dirichlet 0.1", _CNN),
        Preset("ls-4", "SVHN, three classes a client", ("seed=0", "rounds=1000")),
        Preset("ls-5", "MNIST, Dirichlet 0.01", _CNN),
        Preset("ls-6", "Fashion-MNIST, Dirichlet 0.01", _CNN),
        Preset("ls-7", "MNIST, three classes a client", _CNN),
        Preset("ls-8", "CIFAR-10, three classes a client", (*_CNN, "batch_size=8")),
        Preset("ls-9", "Fashion-MNIST, Dirichlet 0.1", _CNN),
        Preset(
            "tournament",
            "Every defence, attack, setting and learning rate",
            (*_ONE_SETTING, "data=mnist", "seed=4", "lr=0.1"),
            runs=104_832,
        ),
        Preset("tournament-tuning", "A learning rate for each defence", _ONE_SETTING),
        Preset("tournament-heats", "Every defence against every attack", _ONE_SETTING),
        Preset(
            "tournament-final",
            "The leaders, on held-out splits",
            ("data=mnist", "seed=4", "byzantine=5"),
            runs=5_472,
        ),
        Preset("tournament-cnn", "The leaders, with a CNN", ("attack=[none, label_flip]",)),
    )
}


def find(name: str) -> Preset:
    """Return the preset of this name.

    >>> find("LS_5").title
    'MNIST, Dirichlet 0.01'
    """
    key = name.strip().lower().replace("_", "-").removesuffix(".toml")
    if key not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[key]
