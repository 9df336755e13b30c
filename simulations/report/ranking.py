"""Ranking a sweep's defences by their worst case.

The defender chooses the aggregator and its hyperparameters, and the attacker then chooses the
attack. Scores are averaged over the seeds. Any other swept key, such as the partition, makes a
setting, and runs are compared only within one setting.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fl_robust.errors import InputError
from simulations.config import PLACEMENT_KEYS
from simulations.report.measures import Measure, choose_measure, deviation, mean
from simulations.report.records import Result
from simulations.report.wording import NO_ATTACK, value_text

T = TypeVar("T")

TUNING = (
    *("lr", "lr_milestones", "lr_decay", "momentum", "dampen", "batch_size", "weight_decay"),
    *("f", "algorithm", "local_steps", "server_lr", "server_momentum", "plugins"),
)
_NO_SETTING = {"aggregator", "attack", "seed", *TUNING, *PLACEMENT_KEYS}
_CLIENT_COUNTS = ("byzantine", "clients", "honest")


class Trial:
    """The runs of one defence against one attack, over the seeds."""

    def __init__(
        self, attack: str, results: list[Result], measure: Measure, seeds: Iterable[int]
    ) -> None:
        self.attack, self.results = attack, results
        self.ended = [result for result in results if result.ended]
        scores = [measure.of(result.outcome) for result in self.ended]
        self.score, self.deviation = mean(scores) if scores else None, deviation(scores)
        self.diverged = sum(result.status == "diverged" for result in results)
        self.incomplete = ""
        """Why some run, or one of the required `seeds`, has no score."""
        done = {result.experiment.seed for result in self.ended}
        if len(done) < len(results) or not done.issuperset(seeds):
            statuses = {result.status for result in results}
            reasons = ("impossible", "failed", "pending", "stopped")
            self.incomplete = next((reason for reason in reasons if reason in statuses), "not run")


@dataclass(eq=False)
class Entry:
    """One aggregator with one choice of hyperparameters, in one setting."""

    aggregator: str
    tuning: str
    trials: dict[str, Trial]
    worst_so_far: Trial | None = None
    """The counted attack with the worst mean over the runs that have ended."""
    incomplete: str = ""
    """Why it has no worst case. One missing run is enough, since it might be the worst."""
    rank: int | None = None

    @property
    def label(self) -> str:
        return f"{self.aggregator} ({self.tuning})" if self.tuning else self.aggregator

    @property
    def worst(self) -> Trial | None:
        return None if self.incomplete else self.worst_so_far

    @property
    def score_so_far(self) -> float | None:
        return self.worst_so_far.score if self.worst_so_far else None

    @property
    def score(self) -> float | None:
        return None if self.incomplete else self.score_so_far

    @property
    def score_without_attack(self) -> float | None:
        trial = self.trials.get(NO_ATTACK)
        return trial.score if trial and not trial.incomplete else None


@dataclass
class Setting:
    """Runs that differ only in the defence, the attack and the seed."""

    values: dict[str, str]
    attacks: list[str]
    counted: list[str]
    """The attacks over which the worst case is taken."""
    seeds: list[int]
    entries: list[Entry]
    """Each aggregator with its best hyperparameters, the best first."""
    others: list[Entry]
    """The hyperparameters that did less well."""
    baselines: list[Entry]
    """The entries that ran only without an attack."""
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
    score_so_far: float | None = None
    incomplete: str = ""
    by_seed: dict[int, float] = field(default_factory=dict)
    rank: int | None = None


class Study:
    """The ranking of a sweep over `keys`, by the measure that `score` names."""

    def __init__(
        self, keys: Iterable[str], results: list[Result], score: str | None = None
    ) -> None:
        self.results = results
        self.measure = measure = choose_measure([r.outcome for r in results if r.ended], score)
        self.scored, self.unscored = _split_by_metric(results, measure) if score else (results, [])
        """The runs in the ranking, and those whose attack does not record the measure."""
        keys = _varying(self.scored, [key for key in keys if key not in _NO_SETTING])
        groups = _by_setting(self.scored, keys)
        texts = [_texts([values[i] for values in groups]) for i in range(len(keys))]
        shown = [i for i in range(len(keys)) if len(texts[i]) > 1]
        self.settings = [
            _setting({keys[i]: texts[i][values[i]] for i in shown}, group, measure)
            for values, group in groups.items()
        ]
        possible = [
            s for s in self.settings if any(e.incomplete != "impossible" for e in s.entries)
        ]
        self.compared = [s for s in possible if s.attacked] or possible or self.settings
        """The settings behind the standings: those with attackers in which something can run."""
        self.standings = _standings(self.compared, measure)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _split_by_metric(results: list[Result], measure: Measure) -> tuple[list[Result], list[Result]]:
    """Set aside the attacks whose runs never record the measure, such as another attack's metric.

    Whole attacks are set aside, so that the defences are still compared on the same ones.
    """

    def threat(result: Result) -> tuple[str, bool]:
        return result.attack, result.experiment.byzantine == 0

    ended = [result for result in results if result.ended]
    lacking = {threat(r) for r in ended if not measure.recorded_in(r.outcome)}
    if mixed := [r for r in ended if threat(r) in lacking and measure.recorded_in(r.outcome)]:
        raise InputError(
            f"Only some of the runs with attack = {mixed[0].attack} have a {measure.name}, so "
            "they cannot be compared by it. Choose another --score."
        )
    split = grouped(results, lambda result: threat(result) in lacking)
    return split[False], split.get(True, [])


def _texts(values: Sequence[Any]) -> dict[Any, str]:
    """Name each value briefly, unless two would then look alike."""
    texts = {value: value_text(value) for value in values}
    return texts if len(set(texts.values())) == len(texts) else {v: str(v) for v in texts}


def _varying(results: list[Result], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({getattr(r.experiment, key) for r in results}) > 1]


def _by_key(results: list[Result], keys: list[str]) -> dict[tuple, list[Result]]:
    return grouped(results, lambda result: result.values(keys))


def _by_setting(results: list[Result], keys: list[str]) -> dict[tuple, list[Result]]:
    """Group the runs by setting.

    A group with no attack and no attackers is a baseline. It joins the attacked settings that
    differ from it only in the numbers of clients, unless a second baseline fits them too.
    """
    groups = _by_key(results, keys)
    other_keys = [key for key in keys if key not in _CLIENT_COUNTS]
    for similar in grouped(groups, lambda values: groups[values][0].values(other_keys)).values():
        attacked = [v for v in similar if all(r.attack != NO_ATTACK for r in groups[v])]
        baselines = [
            values
            for values in similar
            if all(r.attack == NO_ATTACK and r.experiment.byzantine == 0 for r in groups[values])
        ]
        if attacked and len(baselines) == 1:
            baseline = groups.pop(baselines[0])
            for values in attacked:
                groups[values] += baseline
    return groups


def _setting(values: dict[str, str], results: list[Result], measure: Measure) -> Setting:
    attacks = sorted(dict.fromkeys(r.attack for r in results), key=lambda a: a != NO_ATTACK)
    real = [attack for attack in attacks if attack != NO_ATTACK] or attacks
    seeds = sorted({r.experiment.seed for r in results if r.attack in real})
    all_entries = _entries(results, real, seeds, measure)
    entries = [entry for entry in all_entries if entry.trials.keys() & set(real)]
    baselines = [entry for entry in all_entries if entry not in entries]
    # Attackers may also behave honestly, so that counts as an attack if every defence ran with it.
    clean = [entry.trials.get(NO_ATTACK) for entry in entries]
    all_ran = all(t and {r.experiment.seed for r in t.results} == set(seeds) for t in clean)
    counted = attacks if all_ran else real
    for entry in entries:
        trials = [
            entry.trials.get(attack) or Trial(attack, [], measure, seeds) for attack in counted
        ]
        scored = [trial for trial in trials if trial.ended]
        entry.worst_so_far = max(scored, key=lambda t: measure.badness(t.score or 0), default=None)
        entry.incomplete = next((trial.incomplete for trial in trials if trial.incomplete), "")
    _sort(entries, measure)
    best = [group[0] for group in grouped(entries, lambda entry: entry.aggregator).values()]
    _assign_ranks(best)
    others = [entry for entry in entries if entry not in best]
    attacked = any(r.attack != NO_ATTACK and r.experiment.byzantine != 0 for r in results)
    return Setting(values, attacks, counted, seeds, best, others, baselines, attacked)


def _entries(
    results: list[Result], attacks: list[str], seeds: list[int], measure: Measure
) -> list[Entry]:
    """Return an entry for each aggregator and tuning. These `attacks` need all the `seeds`."""
    tuned = _varying([r for r in results if r.attack in attacks], TUNING)
    tuned = [key for key in tuned if key != "plugins"]
    texts = {key: _texts([getattr(r.experiment, key) for r in results]) for key in TUNING}
    entries = []
    for aggregator, own in grouped(results, lambda r: r.experiment.aggregator).items():
        # A key that has one value for each attack goes with the attack, and is not tuned.
        by_attack = grouped(own, lambda r: r.attack).values()
        free = [key for key in _varying(own, TUNING) if any(_varying(g, [key]) for g in by_attack)]
        for runs in _by_key(own, free).values():
            keys = [key for key in dict.fromkeys([*tuned, *free]) if not _varying(runs, [key])]
            tuning = ", ".join(f"{k}={texts[k][getattr(runs[0].experiment, k)]}" for k in keys)
            trials = {
                attack: Trial(attack, group, measure, seeds if attack in attacks else ())
                for attack, group in grouped(runs, lambda r: r.attack).items()
            }
            entries.append(Entry(aggregator, tuning, trials))
    return entries


def _sort(items: list[Entry] | list[Standing], measure: Measure) -> None:
    """Put the best first, and the incomplete last."""
    items.sort(
        key=lambda item: (item.score_so_far is None, measure.badness(item.score_so_far or 0))
    )
    items.sort(key=lambda item: item.score is None)


def _assign_ranks(items: Sequence[Entry | Standing]) -> None:
    """Equal scores share a rank, and an item without a score has none."""
    scores = [item.score for item in items]
    for item in items:
        item.rank = None if item.score is None else scores.index(item.score) + 1


def _standings(settings: list[Setting], measure: Measure) -> list[Standing]:
    tables = [{entry.aggregator: entry for entry in setting.entries} for setting in settings]
    standings = []
    for aggregator in dict.fromkeys(name for table in tables for name in table):
        standing = Standing(aggregator, [table.get(aggregator) for table in tables])
        reasons = (entry.incomplete if entry else "not run" for entry in standing.entries)
        standing.incomplete = next(filter(None, reasons), "")
        entries = [entry for entry in standing.entries if entry]
        known = [entry.score_so_far for entry in entries if entry.score_so_far is not None]
        if len(known) == len(settings):
            standing.score_so_far = measure.average(known)
        if not standing.incomplete:
            standing.score = standing.score_so_far
            for seed in sorted(set.intersection(*(set(setting.seeds) for setting in settings))):
                pairs = zip(entries, settings, strict=True)
                standing.by_seed[seed] = measure.average(
                    [_worst_of_seed(e, setting.counted, seed, measure) for e, setting in pairs]
                )
        standings.append(standing)
    _sort(standings, measure)
    _assign_ranks(standings)
    return standings


def _worst_of_seed(entry: Entry, attacks: list[str], seed: int, measure: Measure) -> float:
    runs = (
        r for attack in attacks for r in entry.trials[attack].ended if r.experiment.seed == seed
    )
    return max((measure.of(run.outcome) for run in runs), key=measure.badness)
