"""One preprocessing for all sites, merged from each site's description of its own data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import mode
from typing import TypeVar

import numpy as np

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.fitting import class_names
from simulations.data.loading import fit_preprocessing
from simulations.data.names import column_key, fold, label_name, natural_order, some
from simulations.data.preprocessing import Column, Preprocessing, Scaling, Target
from simulations.data.sampling import train_and_test
from simulations.data.sources import read_source
from simulations.data.spellings import check_categories, check_labels, check_source
from simulations.data.unused import CELL_KEYS
from strategies.incidents import printable

S = TypeVar("S", bound=Scaling)

MOST_OWN_NAMES = 1000
"""The most classes, or categories of a column, that one site may have and no other."""


def describe(settings: DataSettings, without: str | None = None) -> Preprocessing:
    """Fit a preprocessing to one site's data, `without` a column. One class is enough."""
    source = read_source(settings, None, shared=CELL_KEYS)  # They may be meant for other sites.
    labels = np.concatenate([rows.y for rows in (source.train, source.test) if rows is not None])
    classes: tuple[str, ...] | None = None
    if settings.task != "regression":
        single = (label_name(labels[0]),) if len(np.unique(labels)) == 1 else None
        classes = source.class_names or single or class_names(labels, settings)
    check_source(source, classes is not None, None, settings.distinct)
    train, _ = train_and_test(source, classes is not None, settings)
    fitted = fit_preprocessing(source, train, classes, settings)
    if fitted.columns is None or without is None:
        return fitted
    kept = tuple(c for c in fitted.columns if column_key(c.name) != column_key(without))
    return fitted.model_copy(update={"columns": kept})


def merge(
    reports: Mapping[str, Preprocessing], f: int, distinct: Collection[str] = ()
) -> tuple[Preprocessing, list[str]]:
    """Return what all sites are to apply, and notes on what was left out.

    Names are united and numbers take the median, so that f false reports cannot skew a column
    that every site has. Where reports cannot be reconciled, the error names the odd sites.
    `distinct` is the experiment's key.
    """
    forms = {site: _form(report) for site, report in reports.items()}
    _agree(forms, "its data", "Prepare all sites' data alike.")
    target = _target({site: report.target for site, report in reports.items()}, distinct)
    if scalings := [report.scaling for report in reports.values() if report.scaling]:
        return Preprocessing(target=target, scaling=_scaling(scalings)), []
    if dicts := [report.inputs for report in reports.values() if report.inputs]:
        inputs = {name: _scaling([own[name] for own in dicts]) for name in dicts[0]}
        return Preprocessing(target=target, inputs=inputs), []
    found: dict[str, dict[str, Column]] = defaultdict(dict)
    for site, report in reports.items():
        for column in report.columns or ():
            found[column_key(column.name)][site] = column
    columns = tuple(_column(found[key], distinct) for key in sorted(found) if len(found[key]) > f)
    if not columns:
        raise InputError(f"No column has values at more than {f} of the sites. Name them alike.")
    rare: dict[str, list[str]] = defaultdict(list)
    notes = []
    for holders in found.values():
        name = next(iter(holders.values())).name
        if len(holders) <= f:
            rare[some(holders)].append(name)
        values = [column.categories or () for column in holders.values()]
        if len(set(values)) > max(1, f) and all(len(own) == 1 for own in values):
            hint = "one value a site, so it tells the model the site. Consider ignore."
            notes.append(f"{some([name])}: {hint}")
    left_out = [f"{some(names)}: left out, with values only at {at}" for at, names in rare.items()]
    return Preprocessing(target=target, columns=columns), left_out + notes


def _agree(said: Mapping[str, str], what: str, fix: str) -> None:
    """Refuse a site that says something else about `what` than most sites do."""
    usual = mode(said.values())
    for site, own in said.items():
        if own != usual:
            others = some([name for name in said if said[name] == usual])
            raise InputError(
                f"At {site}, {what} holds {printable(own)}, but at {others} "
                f"{printable(usual)}. {fix}"
            )


def _form(report: Preprocessing) -> str:
    """Describe a site's samples, in words that must be the same at every site."""
    inputs, scaling = report.inputs or {}, report.scaling
    if fault := report.scaling_fault():
        return f"samples that their statistics do not fit ({fault})"
    if inputs:
        return ", ".join(f"{k} ({v.dtype or 'float'}, shape {v.shape})" for k, v in inputs.items())
    if scaling is None:
        return "a table"
    kind = "indices" if scaling.indices else "bytes" if scaling.pixel_max != 1 else "numbers"
    kept = f", features {scaling.keep}" if scaling.keep else ""
    return f"{kind} of shape {scaling.shape}{kept}"


def _target(targets: Mapping[str, Target], distinct: Collection[str]) -> Target:
    tasks = {site: "numbers" if t.classes is None else "classes" for site, t in targets.items()}
    _agree(tasks, "its target", "Set task.")
    name = mode(target.name for target in targets.values())
    if "numbers" in tasks.values():
        mean, std = _pooled([(target.mean, target.std) for target in targets.values()])
        return Target(name=name, mean=float(mean), std=float(std))
    held = {site: target.classes or () for site, target in targets.items()}
    # Case does not count, unless a site tells classes apart by it, as with the letters A and a.
    key = str if any(len(set(map(fold, own))) < len(set(own)) for own in held.values()) else fold
    classes = _united(held, "classes", key)
    spelt = {key(label): label for label in classes}
    check_labels({site: {spelt[key(n)] for n in own} for site, own in held.items()}, distinct)
    if len(classes) < 2:
        raise InputError(f"Every site's target is {some(classes)}: there is nothing to learn.")
    # Where a site has them all, their order is the one that a simulation would give them.
    orders = Counter(
        t.classes for t in targets.values() if t.classes and len(t.classes) == len(classes)
    )
    whole = (order for order, _ in orders.most_common() if set(order) == set(classes))
    return Target(name=name, classes=next(whole, classes))


def _column(columns: Mapping[str, Column], distinct: Collection[str]) -> Column:
    name = mode(column.name for column in columns.values())
    kinds = {site: "numbers" if c.categories is None else "words" for site, c in columns.items()}
    fix = "Spell it alike, or add it to categorical or ignore."
    _agree(kinds, f"the column {some([name])}", fix)
    if "words" in kinds.values():
        names = {site: column.categories or () for site, column in columns.items()}
        categories = _united(names, f"categories of {some([name])}", fold)
        check_categories(name, names, distinct)
        return Column(name=name, categories=categories)
    mean, std = _pooled([(column.mean, column.std) for column in columns.values()])
    fill = np.median([column.fill for column in columns.values()])
    return Column(name=name, fill=float(fill), mean=float(mean), std=float(std))


def _scaling(scalings: Sequence[S]) -> S:
    width = max(len(values) for s in scalings for values in (s.mean, s.std))
    mean, std = _pooled([[np.broadcast_to(v, width) for v in (s.mean, s.std)] for s in scalings])
    pixel_max = float(np.median([scaling.pixel_max for scaling in scalings]))
    numbers = {"mean": tuple(mean.tolist()), "std": tuple(std.tolist()), "pixel_max": pixel_max}
    return scalings[0].model_copy(update=numbers)


def _pooled(pairs: Iterable[Sequence[object]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the median of the sites' means, and that of their spreads about it."""
    means, stds = np.array(list(pairs), dtype=np.float64).swapaxes(0, 1).clip(-1e300, 1e300)
    mean = np.median(means, axis=0)
    return mean, np.median(np.hypot(stds, means - mean), axis=0)


def _united(
    names: Mapping[str, Sequence[str]], what: str, key: Callable[[str], str]
) -> tuple[str, ...]:
    holders = Counter(name for own in names.values() for name in set(map(key, own)))
    for site, own in names.items():
        if (alone := sum(holders[key(name)] == 1 for name in own)) > MOST_OWN_NAMES:
            raise InputError(
                f"{site} reports {alone:,} {what} that no other site has. "
                "Agree on a preprocessing.json, and set preprocessing to it."
            )
    spelt = {key(name): name for own in reversed(list(names.values())) for name in own}
    return tuple(sorted(spelt.values(), key=natural_order))
