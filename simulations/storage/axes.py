"""The lists under `[sweep]`, and what an override or an extending file does to them."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from fl_robust.errors import InputError, unknown
from simulations.config import Experiment, takes_list

Values = dict[str, Any]
Axis = list[Values]
"""One list under `[sweep]`: alternatives, each of which sets one key or several."""

MOST_CELLS = 200_000
NOT_AXES = ("also", "exclude")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_several(key: str, value: Any) -> bool:
    """Tell alternatives from one value. For a key that takes a list, they are a list of lists."""
    if not isinstance(value, list):
        return False
    return not takes_list(key) or any(isinstance(entry, list) for entry in value)


def not_empty(key: str, entries: list[Any]) -> list[Any]:
    if not entries:
        raise InputError(f"The list of {key} is empty. Give it a value, or leave it out.")
    return entries


def options_in(table: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the alternatives that an inner table gives each of its keys."""
    Experiment.check_keys(table)
    return {k: not_empty(k, v) if is_several(k, v) else [v] for k, v in table.items()}


def axis_of(name: str, entries: Any) -> Axis:
    """Expand a list, whose entries are values of the key `name`, or tables that set any keys."""
    axis = []
    for entry in not_empty(name, as_list(entries)):
        if isinstance(entry, Mapping):
            axis += product([[{k: v} for v in values] for k, values in options_in(entry).items()])
        else:
            axis.append({name: entry})
    return axis


def keys_of(axis: Axis) -> list[str]:
    return list(dict.fromkeys(key for entry in axis for key in entry))


def product(axes: list[Axis]) -> list[Values]:
    entries = list(itertools.islice(itertools.product(*axes), MOST_CELLS + 1))
    if len(entries) > MOST_CELLS:
        raise InputError(f"The grid has over {MOST_CELLS:,} cells. Split it into several sweeps.")
    return [{key: value for part in parts for key, value in part.items()} for parts in entries]


def replaced_by(keys: Iterable[str]) -> set[str]:
    """Return the keys that setting `keys` overrides. `clients` and `honest` replace each other."""
    keys, rivals = set(keys), {"clients", "honest"}
    return keys | rivals if keys & rivals else keys


def overridden(axes: list[Axis], key: str, options: list[Any]) -> list[Axis]:
    """Sweep `key` over `options`. Where it is the first key of tables, they select among those."""
    result = [_select(a, key, options) or _without(a, [key]) for a in axes]
    placed = any(key in keys_of(axis) for axis in result)
    return result if placed else [*result, [{key: option} for option in options]]


def extended(base: Mapping[str, Any], own: Mapping[str, Any], fixed: Values) -> Values:
    """Lay a file's `[sweep]` table and its `fixed` keys over the table of the file it extends.

    The file's lists take the places of those they replace, in the order that it writes them.

    >>> base = {"seed": [0, 1], "lr": [0.1, 0.3], "attack": ["sf"]}
    >>> extended(base, {"seed": [7]}, {"lr": 0.5})
    {'seed': [7], 'attack': ['sf']}
    """
    if strange := [name for name in own if own[name] is None and name not in (*base, *NOT_AXES)]:
        raise unknown("list to drop", strange[0], base)
    new = {n: axis_of(n, own[n]) for n in own if n not in NOT_AXES and own[n] is not None}
    old = {n: axis_of(n, base[n]) for n in base if n not in NOT_AXES and own.get(n, ()) is not None}
    for key, value in fixed.items():
        options = [] if value is None else [value]
        old = {n: _without(_select(a, key, options) or a, [key]) for n, a in old.items()}
    swept = {key for axis in new.values() for key in keys_of(axis)}
    position, places = {name: i for i, name in enumerate(old)}, []
    for name, axis in new.items():
        keys = replaced_by(keys_of(axis))
        gone = [n for n in old if n == name or keys.intersection(keys_of(old[n])[:1])]
        places.append(position[gone[0]] if gone else len(position))
        for replaced in map(old.pop, gone):
            if keys_of(axis) == [name]:  # plain values select among tables, as an override does
                options = [entry.get(name) for entry in axis]
                new[name] = _select(_without(replaced, swept - keys), name, options) or new[name]
    position |= dict(zip(new, sorted(places), strict=True))
    lists = {n: rest for n, axis in old.items() if keys_of(rest := _without(axis, swept))} | new
    order = sorted(lists, key=position.__getitem__)
    table = {n: [entry[n] if [*entry] == [n] else entry for entry in lists[n]] for n in order}
    return table | {name: v for name in NOT_AXES if (v := own.get(name, base.get(name)))}


def _select(axis: Axis, key: str, options: list[Any]) -> Axis:
    """Return the entries for these values of the axis's first key, or none if `key` is another."""
    if keys_of(axis)[:1] != [key]:
        return []
    return [e for v in options for e in [e for e in axis if e.get(key) == v] or [{key: v}]]


def _without(axis: Axis, keys: Iterable[str]) -> Axis:
    """Take `keys` out of each entry, and merge the entries that become equal."""
    gone = replaced_by(keys)
    rest = [{k: v for k, v in entry.items() if k not in gone} for entry in axis]
    return list({repr(entry): entry for entry in rest}.values())
