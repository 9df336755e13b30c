"""What can be known before a sweep starts: mistakes, impossible cells, and the memory of a run."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path

from fl_robust import ATTACKS, InputError, make_aggregator
from fl_robust.spec import parse_spec
from simulations.config import DataSettings, Experiment
from simulations.data import partitions
from simulations.data.dataset import Data
from simulations.data.loading import load_data
from simulations.data.splitter import Splitter
from simulations.data.unused import check_shared
from simulations.experiment import memory
from simulations.experiment.plan import Plan
from simulations.experiment.roster import Roster
from simulations.plugins.loading import load_module
from simulations.runner import Run
from simulations.storage.fingerprints import code_digests, file_digests, fingerprint
from simulations.storage.folders import unusable
from simulations.storage.identity import CODE, DATA, changed_code, changed_files, files_of
from simulations.storage.sweep_file import Cell
from simulations.storage.sweep_folder import Outcome, SweepFolder
from simulations.sweep.worker import failure, in_one_process, prepare

_LOADING_KEYS = tuple(
    key
    for key in DataSettings.model_fields
    if key not in (*DataSettings.keys_with("after_loading"), "seed")
)


def data_key(experiment: Experiment) -> tuple:
    """Return a key that is equal for experiments that load the same data. The seed is last."""
    sites = _sites_key(experiment.partition)
    return (*(getattr(experiment, key) for key in _LOADING_KEYS), sites, experiment.seed)


@cache
def _sites_key(partition: str) -> tuple[bool, str | None]:
    settings = DataSettings(partition=partition)
    return partitions.follows_sites(settings), partitions.site_column(settings)


def in_order(cells: Iterable[Cell]) -> list[Cell]:
    """Order cells so that each data set is loaded once, and each partition is made once."""

    def split(e: Experiment) -> tuple:
        clients = e.honest or (e.clients, e.byzantine, e.attack == "none")
        return e.partition, e.server_samples, clients

    return [cell for same in _groups(cells, data_key) for g in _groups(same, split) for cell in g]


def _groups(cells: Iterable[Cell], key: Callable[[Experiment], Hashable]) -> list[list[Cell]]:
    """Group cells by a key of their experiments, in order of first appearance."""
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell.experiment)].append(cell)
    return list(groups.values())


class Loader:
    """Loads an experiment's data, and caches the most recent, with a `splitter` for it."""

    def __init__(self) -> None:
        self._kept: dict[tuple, Data] = {}
        self.splitter = Splitter()

    def __call__(self, experiment: Experiment) -> Data:
        if (key := data_key(experiment)) not in self._kept:
            self._kept, self.splitter = {}, Splitter()  # free the last data first
            self._kept[key] = load_data(experiment, shared=DataSettings.model_fields)
        return self._kept[key]


def check_names(cells: Iterable[Cell]) -> None:
    """Refuse a misspelt defence, attack or partition, even in a single cell."""
    experiments = [cell.experiment for cell in cells]
    for path in dict.fromkeys(path for e in experiments for path in e.plugins):
        load_module(path)
    for aggregator in dict.fromkeys(e.aggregator for e in experiments):
        make_aggregator(aggregator, f=0)
    for attack in dict.fromkeys(e.attack for e in experiments):
        if [str(call) for call in parse_spec(attack)] != ["none"]:
            ATTACKS.build(attack)
    for partition in dict.fromkeys(e.partition for e in experiments):
        partitions.PARTITIONS.build(partition)


def check_unchanged(folder: SweepFolder, touched: set[str], load: Loader) -> None:
    """Refuse to mix results from before and after a change to the `touched` files."""
    seen = set()
    for run in map(folder.run, sorted(folder.begun()) if touched else ()):
        experiment = run.experiment()
        paths = tuple(files_of(experiment))
        kind = (paths, data_key(experiment)[:-1])
        if kind in seen or not (changed := touched.intersection(paths)):
            continue
        if all(Path(path).exists() for path in paths) and (summary := run.summary()):
            seen.add(kind)
            now = fingerprint(experiment, load(experiment).fingerprint)
            if summary[DATA] != now.data:
                raise _changed(min(changed), folder)


def check_code(folder: SweepFolder, cells: Sequence[Cell]) -> None:
    """Refuse to mix results from before and after a change to any of the user's code."""
    begun = folder.begun()
    files = {file.path for cell in cells for file in cell.experiment.code_files()}
    others = begun - {cell.name for cell in cells} if files else ()  # a later grid may want them
    earlier = (Cell(name, {}, folder.run(name).experiment()) for name in others)
    sharing = (c for c in earlier if all(f.path in files for f in c.experiment.code_files()))
    for name, code in digests_by_cell(sharing, file_digests).items():
        if what := changed_files(folder.run(name).summary() or {}, code):
            raise _changed(what, folder)
    for name, code in digests_by_cell((c for c in cells if c.name in begun), code_digests).items():
        summary = folder.run(name).summary() if code else None
        if summary and (what := changed_code(summary.get(CODE, code), code)):
            raise _changed(what, folder)


def digests_by_cell(
    cells: Iterable[Cell], digests: Callable[[Experiment], dict[str, str]]
) -> dict[str, dict[str, str]]:
    """Return each cell's digests of the user's code, computed once for cells that share it."""
    found: dict[str, dict[str, str]] = {}
    for group in _groups(cells, lambda e: (e.pick("code"), e.aggregator, e.attack)):
        found |= dict.fromkeys((cell.name for cell in group), digests(group[0].experiment))
    return found


def _changed(what: str, folder: SweepFolder) -> InputError:
    return unusable(f"{what} has changed since the runs in {folder.path} were made.")


def check_feasible(
    folder: SweepFolder, cells: Iterable[Cell], load: Loader
) -> tuple[dict[str, Outcome], float]:
    """Return the cells that cannot run, and the most memory that one of the others needs.

    One run of each size is built. Data that does not load is an error in the sweep, and is raised.
    """
    problems: dict[str, Outcome] = {}
    most, unused, left_out = 0.0, [], dict[str, None]()
    # In reverse, so that the first cell's data stays loaded.
    for same_data in reversed(_groups(cells, lambda e: data_key(e)[:-1])):
        data = load(first := same_data[0].experiment)
        unused.append((first, data.unused))
        left_out |= dict.fromkeys(data.left_out)
        for group in _groups(same_data, lambda e: e.pick("code", "size")):
            rosters = []
            for alike in _groups(group, lambda e: e.pick("roster")):
                try:
                    experiment = alike[0].experiment
                    rosters.append((alike, Roster.of(experiment, len(data.sites or ()) or None)))
                except InputError as error:
                    problems |= {cell.name: failure(error, "impossible") for cell in alike}
            for cell in (cell for cell in group if cell.name not in problems):
                on_cpu = cell.experiment.model_copy(update={"device": "cpu"})  # GPUs are for runs
                job = prepare(on_cpu, load(on_cpu), folder.run(cell.name).path)
                if isinstance(job, Run):
                    needs = (
                        _run_bytes(job.plan, alike[-1].experiment, roster)
                        for alike, roster in rosters
                        if alike[-1].name not in problems
                    )
                    most = max(most, *needs)
                    break
                problems[cell.name] = job
    if not folder.begun():  # Its finished runs may be the ones that use a key.
        check_shared(unused)
    for note in left_out:
        logging.getLogger(__name__).warning(note)
    return problems, most


def _run_bytes(built: Plan, experiment: Experiment, roster: Roster) -> float:
    """Return the memory that a worker needs for a run with the data and the model of `built`."""
    plan = copy.copy(built)
    plan.experiment, plan.roster = in_one_process(experiment), roster
    # It holds the training rows as loaded, and again in the order of the clients.
    return memory.run_bytes(plan) + 2 * plan.data.x_train.nbytes + plan.data.x_test.nbytes
