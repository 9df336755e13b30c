"""What a run's result depends on beside its keys: its data, and the user's code."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fl_robust import ATTACKS, PRE_AGGREGATORS, RULES, InputError
from simulations.config import Experiment
from simulations.plugins.definitions import digest_of
from simulations.plugins.imports import OURS, digest, imported_files
from simulations.plugins.loading import is_loaded_file, load_module
from simulations.storage.run_folder import Fingerprint, first_unlike


def fingerprint(experiment: Experiment, data: str) -> Fingerprint:
    """Return a run's fingerprint, given that of its data."""
    named = hashlib.sha256(data.encode())
    code = code_digests(experiment)
    for file in experiment.code_files():
        named.update(file.path.read_bytes())
    return Fingerprint(named.hexdigest()[:32], code)


def code_digests(experiment: Experiment) -> dict[str, str]:
    """Return a digest of each piece of the user's code that a run uses, by what to call it."""
    own = {label: digest_of(stage)[:16] for label, stage in registered(experiment).items()}
    return file_digests(experiment) | own


def check_copies(experiment: Experiment, expected: dict[str, str]) -> None:
    """Refuse to work for a command that began with other `file_digests` than this process has."""
    if what := first_unlike(expected, file_digests(experiment)):
        raise InputError(f"{what} is not as it was where and when the command began.")


def file_digests(experiment: Experiment) -> dict[str, str]:
    """Return those of the `code_digests` that are of files."""
    digests: dict[str, str] = {}
    for file in dict.fromkeys(file.path for file in experiment.code_files()):
        modules = {f"the module {name}": found for name, found in import_digests(file).items()}
        for label, found in {file.name: digest(file), **modules}.items():
            if found[:16] not in digests.setdefault(label, ""):  # two folders may share a name
                digests[label] += found[:16]
    return digests


def import_digests(file: Path, installed: Collection[str] = ()) -> dict[str, str]:
    """Return a digest of each of the user's modules that `file` imports, by its name."""
    load_module(file)  # it may add to the import path
    modules = sorted(imported_files(file.resolve(), installed).items())
    return {name.lstrip("."): digest(path) for name, path in modules}


def registered(experiment: Experiment) -> dict[str, Any]:
    """Return the user's rules and attacks that the experiment names, but none of its files hold."""
    found = {}
    for spec, registries in (
        (experiment.aggregator, (RULES, PRE_AGGREGATORS)),
        (experiment.attack, (ATTACKS,)),
    ):
        for name in re.findall(r"\w+", spec.lower()):
            for registry in (registry for registry in registries if name in registry):
                module = registry[name].__module__
                in_plugin = experiment.plugins and is_loaded_file(module)
                if module.partition(".")[0] not in OURS and not in_plugin:
                    found[f"the {registry.kind} {name}"] = registry[name]
    return found
