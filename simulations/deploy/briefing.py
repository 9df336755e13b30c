"""What the server tells the sites of a run. It goes with each request, so a node can join late."""

import hashlib
import importlib.metadata
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fl_robust.errors import InputError
from simulations.config import PLACEMENT_KEYS, Experiment, split_reference
from simulations.data.names import some
from simulations.data.preprocessing import Preprocessing
from simulations.experiment.roster import Roster
from simulations.plugins.imports import OUR_FOLDER, OURS, digest
from simulations.storage.fingerprints import import_digests

BRIEFING = "fl-robust.briefing"
"""The key of its record in a request."""

SITE_DATA = "fl-robust.data"
"""The key of the record in which each reply names the data that it came from."""

SURVEY, PREPARE = "query.survey", "query.prepare"
"""Message types: describe your data, and get ready to train."""

CODE_KEYS = ("model", "loss", "metric")
_SERVER_KEYS = {*PLACEMENT_KEYS, "plugins", "preprocessing", "test_data"}


class Refusal(InputError):
    """Why a site cannot take part, in words that quote none of its data. The server is told."""


class Briefing(BaseModel):
    """It holds no code, no path on the server, and not the server's seed."""

    version: str
    keys: dict[str, Any]
    roster: Roster
    preprocessing: Preprocessing | None = None
    imports: dict[str, dict[str, str]] = {}
    """For each of `CODE_KEYS` that names a file, the digests of the modules that it imports."""

    @classmethod
    def of(
        cls, experiment: Experiment, roster: Roster, preprocessing: Preprocessing | None = None
    ) -> "Briefing":
        keys = {k: v for k, v in experiment.values().items() if k not in _SERVER_KEYS}
        keys["data"], imports = Path(experiment.data).name, {}
        for key in CODE_KEYS:
            if reference := split_reference(keys.get(key, "")):
                file = Path(reference[0])
                imports[key] = import_digests(file)
                keys[key] = f"{digest(file)}/{file.name}:{reference[1]}"
        return cls(
            version=_version(),
            keys=keys,
            roster=roster,
            preprocessing=preprocessing,
            imports=imports,
        )

    def experiment(self, code: Iterable[Path]) -> Experiment:
        """Return the experiment at a site, which runs no Python files but its own `code`."""
        if self.version != _version():
            raise Refusal(f"It has fl-robust {_version()}. Install the server's, {self.version}.")
        keys = {k: v for k, v in self.keys.items() if k not in _SERVER_KEYS}
        own = {digest(file): file for file in code}
        for key in CODE_KEYS:
            if reference := split_reference(keys.get(key, "")):
                file = Path(reference[0])
                if file.parent.name not in own:
                    raise Refusal(
                        f"It needs an exact copy of the server's {file.name}: "
                        f"start its node with --code {file.name}."
                    )
                _check_imports(own[file.parent.name], self.imports.get(key, {}))
                keys[key] = f"{own[file.parent.name]}:{reference[1]}"
        return Experiment.of(keys)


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
    return f"{importlib.metadata.version('fl-robust')}+{source}"
