"""Which defence? A sweep's runs, arranged by who chooses each key.

The defender chooses the aggregator and its tuning. The attacker then chooses the attack, and
chance the seed. Every other key makes a setting, and runs are compared only within one.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from simulations.config import PLACEMENT_KEYS, Experiment
from simulations.report.measures import Measure, mean, spread
from simulations.storage.sweep_file import Sweep
from simulations.storage.sweep_folder import Outcome

T = TypeVar("T")

NO_ATTACK = "none"
TUNING = (
    *("lr", "lr_milestones", "lr_decay", "momentum", "dampen", "batch_size", "weight_decay"),
    *("f", "algorithm", "local_steps", "server_lr", "server_momentum", "plugins"),
)
_NO_SETTING = {"aggregator", "attack", "seed", *TUNING, *PLACEMENT_KEYS}
_HEAD_COUNTS = ("byzantine", "clients", "honest")


@dataclass(frozen=True)
class Result:
    """One cell of the sweep, with its score if it has ended."""

    name: str
    experiment: Experiment
    outcome: Outcome
    score: float | None

    @property
    def attack(self) -> str:
        attack = self.experiment.attack
        return NO_ATTACK if attack.strip().lower() == NO_ATTACK else attack

    def pick(self, keys: Iterable[str]) -> tuple:
        return tuple(getattr(self.experiment, key) for key in keys)


@dataclass
class Trial:
    """One defence against one attack, over the seeds."""

    attack: str
    results: list[Result]
    complete: bool

    def __post_init__(self) -> None:
        self.ended = [result for result in self.results if result.score is not None]
        scores = [result.score for result in self.results if result.score is not None]
        self.score, self.spread = mean(scores) if scores else None, spread(scores)
        self.diverged = sum(result.outcome["status"] == "diverged" for result in self.results)

    @property
    def gap(self) -> str:
        """Say why some seed has no score."""
        statuses = {r.outcome["status"] for r in self.results if r.score is None}
        return next((s for s in ("impossible", "failed", "pending") if s in statuses), "not run")


@dataclass
class Entry:
    """One aggregator with one tuning, in one setting."""

    aggregator: str
    tuning: str
    trials: dict[str, Trial]
    worst: Trial | None = None
    """The counted attack with the worst mean over the runs that have ended."""
    gap: str = ""
    """Why it has no worst case. One missing run is enough, since it might be the worst."""
    rank: int | None = None

    @property
    def label(self) -> str:
        return f"{self.aggregator} ({self.tuning})" if self.tuning else self.aggregator

    @property
    def so_far(self) -> float | None:
        return self.worst.score if self.worst else None

    @property
    def score(self) -> float | None:
        return None if self.gap else self.so_far


@dataclass
class Setting:
    """Runs that differ only in the defence, the attack and the seed."""

    values: dict[str, str]
    attacks: list[str]
    counted: list[str]
    """The attacks over which the worst case is taken."""
    seeds: list[int]
    entries: list[Entry]
    """Each aggregator with its best tuning, the best first."""
    others: list[Entry]
    """The tunings that did less well."""
    baselines: list[Entry]
    """Those that met no attack."""
    attacked: bool

    @property
    def label(self) -> str:
        return ", ".join(f"{key} = {value}" for key, value in self.values.items())


@dataclass
class Standing:
    """One aggregator over all the settings."""

    aggregator: str
    entries: list[Entry | None]
    score: float | None = None
    so_far: float | None = None
    gap: str = ""
    by_seed: dict[int, float] = field(default_factory=dict)
    rank: int | None = None


@dataclass
class Study:
    """All that the report says about a sweep."""

    measure: Measure
    results: list[Result]
    settings: list[Setting]
    compared: list[Setting]
    """The settings behind the standings: those with attackers in which something can run."""
    standings: list[Standing]

    @classmethod
    def of(cls, sweep: Sweep, outcomes: Mapping[str, Outcome], measure: Measure) -> "Study":
        results = [
            Result(cell.name, cell.experiment, outcomes[cell.name], measure.of(outcomes[cell.name]))
            for cell in sweep.cells
        ]
        keys = _varying(results, [key for key in sweep.keys if key not in _NO_SETTING])
        groups = _by_setting(results, keys)
        texts = [_texts([values[i] for values in groups]) for i in range(len(keys))]
        shown = [i for i in range(len(keys)) if len(texts[i]) > 1]
        settings = [
            _setting({keys[i]: texts[i][values[i]] for i in shown}, group, measure)
            for values, group in groups.items()
        ]
        possible = [s for s in settings if any(e.gap != "impossible" for e in s.entries)]
        compared = [setting for setting in possible if setting.attacked] or possible or settings
        return cls(measure, results, settings, compared, _standings(compared, measure))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def brief(value: Any) -> str:
    """Write a key's value, with a path cut to its last part.

    >>> brief("/study/net.py:build(scale=1/2)"), brief((100, 200)), brief(None)
    ('net.py:build(scale=1/2)', '[100, 200]', 'default')
    """
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(brief, value))}]"
    if isinstance(value, str):
        path, bracket, rest = value.partition(".py:")
        return re.sub(r"^(/|[A-Za-z]:[\\/])(.*[\\/])?(?=.)", "", path) + bracket + rest
    return "default" if value is None else str(value).lower()


def _texts(values: Sequence[Any]) -> dict[Any, str]:
    """Name each value briefly, unless two would then look alike."""
    texts = {value: brief(value) for value in values}
    return texts if len(set(texts.values())) == len(texts) else {v: str(v) for v in texts}


def _varying(results: list[Result], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({result.pick([key]) for result in results}) > 1]


def _by_setting(results: list[Result], keys: list[str]) -> dict[tuple, list[Result]]:
    """Runs with no attack and no attackers join the settings that they are the baseline of."""
    groups = grouped(results, lambda result: result.pick(keys))
    rest = [key for key in keys if key not in _HEAD_COUNTS]
    clean = [
        values
        for values, group in groups.items()
        if all(r.attack == NO_ATTACK and r.experiment.byzantine == 0 for r in group)
    ]
    hosts = [
        group
        for values, group in groups.items()
        if all(result.attack != NO_ATTACK for result in group)
    ]
    for values in clean:
        like = groups[values][0].pick(rest)
        rivals = sum(groups[other][0].pick(rest) == like for other in clean if other in groups)
        if rivals == 1 and (mine := [host for host in hosts if host[0].pick(rest) == like]):
            for host in mine:
                host += groups[values]
            del groups[values]
    return groups


def _setting(values: dict[str, str], results: list[Result], measure: Measure) -> Setting:
    attacks = sorted(dict.fromkeys(r.attack for r in results), key=lambda a: a != NO_ATTACK)
    real = [attack for attack in attacks if attack != NO_ATTACK] or attacks
    seeds = sorted({r.experiment.seed for r in results if r.attack in real})
    tuned = _varying(
        [r for r in results if r.attack in real], (k for k in TUNING if k != "plugins")
    )
    texts = {key: _texts([r.pick([key])[0] for r in results]) for key in TUNING}
    everyone = []
    for aggregator, own in grouped(results, lambda r: r.experiment.aggregator).items():
        # A key that has one value for each attack goes with the attack, and is no choice.
        by_attack = grouped(own, lambda r: r.attack).values()
        free = [key for key in _varying(own, TUNING) if any(_varying(g, [key]) for g in by_attack)]
        for runs in grouped(own, lambda r, free=free: r.pick(free)).values():  # type: ignore[misc]
            keys = [k for k in dict.fromkeys([*tuned, *free]) if not _varying(runs, [k])]
            tuning = ", ".join(f"{key}={texts[key][runs[0].pick([key])[0]]}" for key in keys)
            trials = {}
            for attack, group in grouped(runs, lambda r: r.attack).items():
                ended = {r.experiment.seed for r in group if r.score is not None}
                whole = len(ended) == len(group) and (attack not in real or ended >= set(seeds))
                trials[attack] = Trial(attack, group, whole)
            everyone.append(Entry(aggregator, tuning, trials))
    entries = [entry for entry in everyone if entry.trials.keys() & set(real)]
    # Attackers may also behave, so that counts as an attack wherever all defences met it.
    clean = [entry.trials.get(NO_ATTACK) for entry in entries]
    even = all(t and {r.experiment.seed for r in t.results} == set(seeds) for t in clean)
    counted = attacks if even else real
    for entry in entries:
        trials = {a: entry.trials.get(a) or Trial(a, [], False) for a in counted}
        scored = [(t.score, t) for t in trials.values() if t.score is not None]
        entry.worst = max(scored, key=lambda pair: measure.badness(pair[0]))[1] if scored else None
        entry.gap = next((trial.gap for trial in trials.values() if not trial.complete), "")
    _sort(entries, measure)
    best = [group[0] for group in grouped(entries, lambda entry: entry.aggregator).values()]
    _number(best)
    others = [entry for entry in entries if not any(entry is chosen for chosen in best)]
    baselines = [entry for entry in everyone if not entry.trials.keys() & set(real)]
    attacked = any(r.attack != NO_ATTACK and r.experiment.byzantine != 0 for r in results)
    return Setting(values, attacks, counted, seeds, best, others, baselines, attacked)


def _sort(items: list[Entry] | list[Standing], measure: Measure) -> None:
    items.sort(key=lambda i: (i.score is None, i.so_far is None, measure.badness(i.so_far or 0)))


def _number(items: Sequence[Entry | Standing]) -> None:
    """Equal scores share a rank, and an item without a score has none."""
    scores = [item.score for item in items]
    for item in items:
        item.rank = None if item.score is None else scores.index(item.score) + 1


def _standings(settings: list[Setting], measure: Measure) -> list[Standing]:
    tables = [{entry.aggregator: entry for entry in setting.entries} for setting in settings]
    standings = []
    for aggregator in dict.fromkeys(name for table in tables for name in table):
        standing = Standing(aggregator, [table.get(aggregator) for table in tables])
        standing.gap = next(
            (e.gap if e else "not run" for e in standing.entries if not e or e.gap), ""
        )
        entries = [entry for entry in standing.entries if entry]
        known = [entry.so_far for entry in entries if entry.so_far is not None]
        if len(known) == len(settings):
            standing.so_far = measure.across(known)
        if not standing.gap:
            standing.score = standing.so_far
            for seed in sorted(set.intersection(*(set(setting.seeds) for setting in settings))):
                pairs = zip(entries, settings, strict=True)
                standing.by_seed[seed] = measure.across(
                    [_worst_of_seed(e, setting.counted, seed, measure) for e, setting in pairs]
                )
        standings.append(standing)
    _sort(standings, measure)
    _number(standings)
    return standings


def _worst_of_seed(entry: Entry, attacks: list[str], seed: int, measure: Measure) -> float:
    results = (result for attack in attacks for result in entry.trials[attack].results)
    scores = (r.score for r in results if r.experiment.seed == seed and r.score is not None)
    return max(scores, key=measure.badness)
