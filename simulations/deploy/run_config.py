"""A run's settings for the sites. They go with every request, so that a node can join late."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import fl_robust
from fl_robust.errors import InputError
from simulations.config import Experiment, split_reference
from simulations.data.names import some
from simulations.data.preprocessing import Preprocessing, read_preprocessing
from simulations.experiment.plan import Plan
from simulations.experiment.roster import Roster
from simulations.plugins.imports import OUR_FOLDER, OURS, digest
from simulations.storage.fingerprints import import_digests

RUN_CONFIG = "fl-robust.run-config"
"""The key of the record that holds the `RunConfig` in a request."""

SITE_DATA = "fl-robust.data"
"""The key of the record that holds the fingerprint of the site's data in a reply."""

SURVEY, PREPARE = "query.survey", "query.prepare"
"""Message types: describe your data, and get ready to train."""


class Refusal(InputError):
    """Why a site cannot take part. The server is told, so the message must quote no data."""


class RunConfig(BaseModel):
    """What the sites are told: no code, no path on the server, and not the server's seed."""

    version: str
    keys: dict[str, Any]
    roster: Roster
    preprocessing: Preprocessing | None = None
    constants: dict[str, list[float]] = {}
    imports: dict[str, dict[str, str]] = {}
    """The digests of the modules that each Python file imports, by the digest of that file."""

    @classmethod
    def of(cls, experiment: Experiment, roster: Roster, plan: Plan | None = None) -> "RunConfig":
        """Build the settings. Without a `plan`, they only let a site describe its data."""
        imports = {}

        def by_digest(file: Path) -> str:
            imports[digest(file)] = import_digests(file)
            return f"{digest(file)}/{file.name}"

        keys = _site_keys(experiment.values(), by_digest) | {"data": Path(experiment.data).name}
        config = cls(version=_version(), keys=keys, roster=roster, imports=imports)
        if plan is not None:
            config.preprocessing = read_preprocessing(plan.data.preprocessing or {})
            config.constants = {name: list(sums) for name, sums in plan.constants.items()}
        return config

    def experiment(self, code: Iterable[Path]) -> Experiment:
        """Return the experiment at a site, which runs no Python files but its own `code`."""
        if self.version != _version():
            raise Refusal(f"It has fl-robust {_version()}. Install the server's, {self.version}.")
        own = {digest(file): file for file in code}

        def own_copy(file: Path) -> str:
            if (wanted := file.parent.name) not in own:
                raise Refusal(
                    f"It needs an exact copy of the server's {file.name}: "
                    f"start its node with --code {file.name}."
                )
            _check_imports(own[wanted], self.imports.get(wanted, {}))
            return str(own[wanted])

        return Experiment.of(_site_keys(Experiment.of(self.keys).values(), own_copy))


def _site_keys(values: Mapping[str, Any], rename: Callable[[Path], str]) -> dict[str, Any]:
    """Return the keys that go to the sites, with each Python file that they name renamed."""

    def renamed(text: str) -> str:
        reference = split_reference(text)
        return f"{rename(Path(reference[0]))}:{reference[1]}" if reference else text

    private = Experiment.keys_with("placement", "server")
    keys = {key: value for key, value in values.items() if key not in private}
    for key in keys.keys() & Experiment.keys_with("code"):
        keys[key] = renamed(keys[key]) if isinstance(keys[key], str) else [*map(renamed, keys[key])]
    return keys


def _check_imports(file: Path, wanted: Mapping[str, str]) -> None:
    own = import_digests(file, installed={name.partition(".")[0] for name in wanted})
    if unlike := [name for name in wanted if own.get(name) != wanted[name]]:
        raise Refusal(
            f"It needs an exact copy of the server's module {some(unlike)}, "
            f"which {file.name} imports."
        )


@cache
def _version() -> str:
    """Return the release and a digest of its source, which may change while the number stays."""
    files = sorted(file for name in OURS for file in (OUR_FOLDER / name).rglob("*.py"))
    source = hashlib.sha256("".join(map(digest, files)).encode()).hexdigest()[:8]
    return f"{fl_robust.__version__}+{source}"
