"""What can be known before a sweep starts: mistakes, impossible cells, and the memory of a run."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

from fl_robust import ATTACKS, InputError, make_aggregator
from fl_robust.spec import parse_spec
from simulations.config import DataSettings, Experiment
from simulations.data import partitions
from simulations.data.dataset import Data
from simulations.data.loading import load_data
from simulations.data.unused import check_shared
from simulations.experiment import memory
from simulations.experiment.plan import Plan
from simulations.experiment.roster import Roster
from simulations.plugins.loading import load_module
from simulations.runner import Run
from simulations.storage.fingerprints import code_digests, file_digests, fingerprint
from simulations.storage.run_folder import changed_code, changed_files
from simulations.storage.sweep_file import Cell
from simulations.storage.sweep_folder import Outcome, SweepFolder
from simulations.sweep.sources import files_of
from simulations.sweep.worker import alone, failure, prepare

_LOADING_KEYS = tuple(
    key
    for key in DataSettings.model_fields
    if key not in (*DataSettings.keys_with("after_loading"), "seed")
)


def data_key(experiment: Experiment) -> tuple:
    """Return what decides the loaded data, with the seed last."""
    sites = _sites_key(experiment.partition)
    return (*(getattr(experiment, key) for key in _LOADING_KEYS), sites, experiment.seed)


@cache
def _sites_key(partition: str) -> tuple[bool, str | None]:
    settings = DataSettings(partition=partition)
    return partitions.follows_sites(settings), partitions.site_column(settings)


def in_order(cells: Iterable[Cell]) -> list[Cell]:
    """Put together the cells that share their data, and among them those that split it alike."""
    groups: dict[tuple, dict[tuple, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        e = cell.experiment
        split = (
            e.partition,
            e.honest or (e.clients, e.byzantine, e.attack == "none"),
            e.server_samples,
        )
        groups[data_key(e)][split].append(cell)
    return [cell for splits in groups.values() for group in splits.values() for cell in group]


class Loader:
    """Loads data, and keeps the last."""

    def __init__(self) -> None:
        self._kept: dict[tuple, Data] = {}

    def __call__(self, experiment: Experiment) -> Data:
        if (key := data_key(experiment)) not in self._kept:
            self._kept.clear()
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
            if summary["data_fingerprint"] != now.data:
                raise _changed(min(changed), folder)


def check_code(folder: SweepFolder, cells: Iterable[Cell]) -> None:
    """Refuse to mix results from before and after a change to any of the user's code."""
    begun, cells = folder.begun(), list(cells)
    files = {file.path for cell in cells for file in cell.experiment.code_files()}
    others = begun - {cell.name for cell in cells} if files else ()  # a later grid may want them
    earlier = (Cell(name, {}, folder.run(name).experiment()) for name in others)
    sharing = (c for c in earlier if all(f.path in files for f in c.experiment.code_files()))
    for name, code in digests_by_cell(sharing, file_digests).items():
        if what := changed_files(folder.run(name).summary() or {}, code):
            raise _changed(what, folder)
    for name, code in digests_by_cell((c for c in cells if c.name in begun), code_digests).items():
        if code and (what := changed_code(folder.run(name).summary() or {}, code)):
            raise _changed(what, folder)


def digests_by_cell(
    cells: Iterable[Cell], digests: Callable[[Experiment], dict[str, str]]
) -> dict[str, dict[str, str]]:
    """Return each cell's digests of the user's code, taken once for cells that name the same."""
    known, found = dict[tuple, dict[str, str]](), {}
    for cell in cells:
        e = cell.experiment
        if (key := (e.pick("code"), e.aggregator, e.attack)) not in known:
            known[key] = digests(e)
        found[cell.name] = known[key]
    return found


def _changed(what: str, folder: SweepFolder) -> InputError:
    return InputError(
        f"{what} has changed since the runs in {folder.path} were made. Choose another --out."
    )


def survey(
    folder: SweepFolder, cells: Iterable[Cell], load: Loader
) -> tuple[dict[str, Outcome], float]:
    """Return the cells that cannot run, and the most memory that one of the others needs.

    One run of each size is built. Data that does not load, or a model that fits none of the
    sweep's data, is a mistake, and is raised.
    """
    groups: dict[tuple, dict[tuple, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        groups[data_key(cell.experiment)[:-1]][cell.experiment.pick("code", "size")].append(cell)
    problems: dict[str, Outcome] = {}
    most, unused, left_out = 0.0, [], dict[str, None]()
    for sizes in reversed(groups.values()):  # so that the first cell's data stays loaded
        data = load(first := next(iter(sizes.values()))[0].experiment)
        unused.append((first, data.unused))
        left_out |= dict.fromkeys(data.left_out)
        sites = len(data.sites) if data.sites else None
        for group in sizes.values():
            problems |= _check_rosters(group, sites)
            for cell in (cell for cell in group if cell.name not in problems):
                on_cpu = cell.experiment.model_copy(update={"device": "cpu"})  # GPUs are for runs
                job = prepare(on_cpu, load(on_cpu), folder.run(cell.name).path)
                if isinstance(job, Run):
                    # A worker holds the data as loaded, and again in the order of the clients.
                    held = 2 * data.x_train.nbytes + data.x_test.nbytes
                    most = max(most, _most_bytes(job.plan, group, problems) + held)
                    break
                problems[cell.name] = job
    if not folder.begun():  # Its finished runs may be the ones that use a key.
        check_shared(unused)
    for note in left_out:
        logging.getLogger(__name__).warning(note)
    return problems, most


def _most_bytes(built: Plan, cells: list[Cell], problems: Mapping[str, Outcome]) -> float:
    """Return the most memory that one of the cells needs, which have the `built` one's model."""
    plan, sites, most = copy.copy(built), len(built.data.sites or ()) or None, 0.0
    kinds = {
        cell.experiment.pick("roster"): cell.experiment
        for cell in cells
        if cell.name not in problems
    }
    for experiment in kinds.values():
        plan.experiment, plan.roster = alone(experiment), Roster.of(experiment, sites)
        most = max(most, memory.run_bytes(plan))
    return most


def _check_rosters(cells: list[Cell], sites: int | None) -> Mapping[str, Outcome]:
    verdicts: dict[tuple, Outcome | None] = {}
    problems = {}
    for cell in cells:
        key = cell.experiment.pick("roster")
        if key not in verdicts:
            try:
                Roster.of(cell.experiment, sites)
                verdicts[key] = None
            except InputError as error:
                verdicts[key] = failure(error, "impossible")
        if verdict := verdicts[key]:
            problems[cell.name] = verdict
    return problems
