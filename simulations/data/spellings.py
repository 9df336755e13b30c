"""Detecting sites that spell the same labels or categories differently, such as `yes` and `Y`.

Sites may also really hold different classes, and in both cases some names never occur together
at one site. Two such names are taken for the same if they are synonyms (`yes`, `Y`, `1`), differ
only in punctuation, or one abbreviates the other. Labels are also suspect if one site has numbers
and another words, or if a site or the test set has as many classes as the rest but other ones.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from fl_robust.errors import InputError
from simulations.data.dataset import Samples, Source
from simulations.data.names import fold, label_name, natural_order, some
from simulations.data.preprocessing import Preprocessing

Held = Mapping[str, Collection[str]]
"""The labels or categories that each site holds."""
Names = frozenset[str]

TEST, NEW = "the test rows", "the new rows"
"""These rows may come from any site, so two names that occur in them may still be one class."""

_OPPOSITES = [
    tuple(map(str.split, sides))
    for sides in (
        (
            "no n false f 0 -1 negative neg - absent nein non nee nej nie não нет falsch faux",
            "yes y true t 1 positive pos + present ja j oui si sí tak sim да wahr vrai",
        ),
        ("healthy well", "ill sick diseased"),
        ("female f w woman", "male m man"),
    )
]
_NUMBER = re.compile(r"[-+]?\d{1,15}(\.\d+)?", re.ASCII)
_JOINER = re.compile(r"(?<=[^\W\d])[ _-]+(?=\w)|(?<=\d)[ _-]+(?=[^\W\d])")
_MOST_COMPARED = 20
"""Each site is compared with this many of the commonest sets of names."""
_CONSENSUS = 3
"""If this many sites have exactly the same classes, those are taken to be all the classes."""


def held_by_site(source: Source, column: Callable[[Samples], np.ndarray]) -> dict[str, set[str]]:
    """Return the values of one column at each site and in the test rows, without empty cells."""
    held: dict[str, set[str]] = {site: set() for site in source.sites or ["the training rows"]}
    sites, values = list(held), column(source.train).tolist()
    owners = [0] * len(values) if source.train.site is None else source.train.site.tolist()
    for owner, value in set(zip(owners, values, strict=True)):
        held[sites[owner]].add(label_name(value))
    if source.test is not None:
        held[TEST] = set(map(label_name, set(column(source.test).tolist())))
    return {site: names - {""} for site, names in held.items()}


def check_source(
    source: Source, classify: bool, given: Preprocessing | None, distinct: Collection[str]
) -> None:
    """Refuse sites or test rows that seem to spell the labels or a column differently.

    With a `given` preprocessing the labels are not checked, and the columns are also compared
    with its categories.
    """
    if classify and not given:
        check_labels(held_by_site(source, lambda rows: rows.y), distinct)
    x, known = source.train.x, {c.name: c for c in (given and given.columns) or ()}
    if isinstance(x, np.ndarray) or not (given or source.sites or source.test):
        return
    for name in (name for name in x if x[name].dtype == object):
        held = held_by_site(source, lambda rows: rows.x[name].to_numpy())  # noqa: B023
        check_categories(name, held, distinct, known[name].categories if given else None)


def check_labels(held: Held, distinct: Collection[str]) -> None:
    """Refuse labels that may be the same classes under other names, unless listed in `distinct`."""
    names = _SiteNames(held, distinct)
    names.compare("The labels", lambda *pair: names.misspelt(*pair) or names.recoded(*pair))
    trained = frozenset().union(*(own for site, own in held.items() if site != TEST))
    tested = frozenset(held.get(TEST, ()))
    replaced = len(tested) == len(trained) or not tested & trained
    if replaced and min(len(tested), len(trained)) > 1 and tested - trained - names.distinct:
        raise _mismatch("The labels", {trained: ["the training rows"], tested: [TEST]})
    # Yes and no can also be mixed within one table, if it was put together from several.
    unlisted = names.every - names.distinct
    if len(unlisted) > 2 and not all(map(_NUMBER.fullmatch, unlisted)):
        for no, yes in _OPPOSITES:
            if set(map(fold, unlisted)) <= {*no, *yes}:
                raise _mismatch("The labels", names.sites)


def check_categories(
    column: str, held: Held, distinct: Collection[str], known: Collection[str] | None = None
) -> None:
    """Refuse categories that seem to be spelt unlike other sites', or unlike the `known` ones."""
    held = {"the preprocessing": known, **held} if known else held
    names = _SiteNames({site: set(map(fold, own)) for site, own in held.items()}, distinct)
    names.compare(f"The categories of {some([column])}", names.misspelt)


class _SiteNames:
    """The names of one column at all the sites."""

    def __init__(self, held: Held, distinct: Collection[str]) -> None:
        self.sites: dict[Names, list[str]] = defaultdict(list)
        self._holders: dict[str, set[str]] = defaultdict(set)
        for site, own in held.items():
            self.sites[frozenset(own)].append(site)
            for name in own:
                self._holders[name] |= {site} - {TEST, NEW}
        self.every, listed = frozenset(self._holders), set(map(fold, distinct))
        self.distinct = {name for name in self.every if fold(name) in listed}
        # N and 1 mean no and yes only if no other single letters or numbers occur.
        short = {fold(name) for name in self.every if len(name) == 1 or _NUMBER.fullmatch(name)}
        self._meanings = {name: {_normal_form(name)} for name in self.every}
        for no, yes in _OPPOSITES:
            words = {*no, *yes} if short <= {*no, *yes} else {*no, *yes} - short
            for name in (name for name in self.every if fold(name) in words):
                self._meanings[name].add(f"={(no if fold(name) in no else yes)[0]}")
        self._mixed = any(len(_types(own)) > 1 for site, own in held.items() if site != TEST)

    def compare(self, what: str, differs: Callable[[Names, Names], bool]) -> None:
        """Refuse a set of names for which `differs(names, more_common_names)` is true."""
        order = sorted(self.sites, key=lambda own: -len(self.sites[own]))
        for i, usual in enumerate(order[:_MOST_COMPARED]):
            if odd := [own for own in order[i + 1 :] if differs(own, usual)]:
                raise _mismatch(what, {own: self.sites[own] for own in (usual, *odd)})

    def misspelt(self, own: Names, usual: Names) -> bool:
        """Tell whether a site has a synonym of a usual name, or abbreviates the usual names."""
        extra, lacking = own - usual, usual - own
        meant = {meaning: name for name in extra for meaning in self._meanings[name]}
        for name in usual if extra else ():
            for other in (meant[meaning] for meaning in self._meanings[name] & meant.keys()):
                # -1 and 0 are both "no" only as the opposite of 1.
                if self._disjoint(name, other) and ({name, other} != {"-1", "0"} or own & usual):
                    return True
        single = len(extra) == 1
        if not 0 < len(extra) <= len(lacking) <= len(extra) + 1 or (single and len(own) > 1):
            return False
        return all(
            any(
                _abbreviates(name, other, single) and self._disjoint(name, other)
                for other in lacking
            )
            for name in extra
        )

    def recoded(self, own: Names, usual: Names) -> bool:
        """Tell whether a site uses numbers for words, or other words for all the classes."""
        if not own - self.distinct or not usual - self.distinct or own & usual:
            return False
        if _types(own) != _types(usual):
            return not self._mixed
        others = sum(map(len, self.sites.values())) - len(self.sites[usual])
        agreed = len(self.sites[usual]) >= max(_CONSENSUS, others + 1)
        complete = agreed or _are_opposites(own) or _are_opposites(usual)
        return complete and len(own) == len(usual) > 1 and _types(own) == {"word"}

    def _disjoint(self, one: str, other: str) -> bool:
        together = self._holders[one] & self._holders[other]
        return not together and not self.distinct & {one, other}


def _are_opposites(names: Names) -> bool:
    """Tell whether the names are two opposites, which leave no room for further classes."""
    words = set(map(fold, names)) if all(len(name) > 1 for name in names) else set()
    return len(names) == 2 and any(all(words & {*side} for side in pair) for pair in _OPPOSITES)


def _types(names: Collection[str]) -> set[str]:
    return {"number" if _NUMBER.fullmatch(name) else "word" for name in names}


def _normal_form(name: str) -> str:
    """Return a name without its case and the marks between its words, or a number's zeros.

    >>> _normal_form("Non-Smoker"), _normal_form("007"), _normal_form("A-"), _normal_form("1-2")
    ('nonsmoker', '7.0', 'a-', '1-2')
    """
    return str(float(name)) if _NUMBER.fullmatch(name) else _JOINER.sub("", fold(name))


def _abbreviates(one: str, other: str, initial_only: bool) -> bool:
    """Tell whether the shorter name is the start of the longer, or its last words.

    >>> [_abbreviates(*pair, False) for pair in [("B", "benign"), ("Iris-x", "x"), ("v1", "v10")]]
    [True, True, False]
    """
    short, long = sorted(map(fold, (one, other)), key=len)
    if initial_only:
        return len(short) == 1 and len(long) > 2 and long.isalpha() and long[0] == short
    starts = long.startswith(short) and long[len(short) : len(short) + 1].isalpha()
    return starts or (long.endswith(short) and long[-len(short) - 1 : -len(short)] in " _-")


def _mismatch(what: str, sites: Mapping[Names, list[str]]) -> InputError:
    """Return the error that lists each site's names. `sites` starts with the usual ones."""
    first, *others = sites
    parts = [f"{some(sorted(own, key=natural_order))} in {some(sites[own])}" for own in sites]
    odd = sorted(frozenset().union(*others) - first or first, key=natural_order)
    return InputError(
        f"{what} may be the same ones spelt in different ways: {'; '.join(parts[:10])}. Spell "
        f"them alike. If they really differ, list {some(odd)} in the key distinct."
    )
