"""Ranking a sweep's defences by their worst case.

The defender chooses the aggregator and its hyperparameters, and the attacker then chooses the
attack. Scores are averaged over the seeds. Any other swept key, such as the partition, makes a
setting, and runs are compared only within one setting.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.report.measures import Measure, choose_measure, deviation, mean
from simulations.report.records import Result
from simulations.report.wording import NO_ATTACK, value_text

T = TypeVar("T")
R = TypeVar("R", bound="Ranked")

TUNING = Experiment.keys_with("tuning")
_NO_SETTING = {"aggregator", "attack", "seed", *Experiment.keys_with("tuning", "placement")}
_CLIENT_COUNTS = ("byzantine", "clients", "honest")


class Trial:
    """The runs of one defence against one attack, over the seeds."""

    def __init__(
        self, attack: str, results: list[Result], measure: Measure, seeds: list[int]
    ) -> None:
        self.attack, self.results = attack, results
        self.seeds = {result.experiment.seed for result in results}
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


class Ranked:
    """A row of a ranking."""

    aggregator: str
    score_so_far: float | None = None
    """The worst case over the runs that have ended."""
    incomplete: str = ""
    """Why it has no final score. One missing run is enough, since it might be the worst."""
    rank: int | None = None

    @property
    def score(self) -> float | None:
        return None if self.incomplete else self.score_so_far


class Entry(Ranked):
    """One aggregator with one choice of hyperparameters, in one setting."""

    worst_so_far: Trial | None = None
    worst: Trial | None = None
    """The attack with the worst mean, once every run has ended."""

    def __init__(self, aggregator: str, tuning: str, trials: dict[str, Trial]) -> None:
        self.aggregator, self.tuning, self.trials = aggregator, tuning, trials
        self.label = f"{aggregator} ({tuning})" if tuning else aggregator
        clean = trials.get(NO_ATTACK)
        self.score_without_attack = clean.score if clean and not clean.incomplete else None

    def find_worst(self, attacks: list[str], measure: Measure) -> None:
        trials = [self.trials.get(attack) for attack in attacks]
        self.incomplete = _first_reason(trials)
        if scored := [trial for trial in trials if trial and trial.ended]:
            self.worst_so_far = max(scored, key=lambda trial: measure.badness(trial.score or 0))
            self.score_so_far = self.worst_so_far.score
            self.worst = None if self.incomplete else self.worst_so_far

    def worst_with_seed(self, attacks: list[str], seed: int, measure: Measure) -> float:
        runs = (r for a in attacks for r in self.trials[a].ended if r.experiment.seed == seed)
        return max((measure.of(run.outcome) for run in runs), key=measure.badness)


class Setting:
    """Runs that differ only in the defence, the attack and the seed.

    Attributes:
        counted: The attacks over which the worst case is taken.
        entries: Each aggregator with its best hyperparameters, the best first.
        others: The hyperparameters that did less well.
        baselines: The entries that ran only without an attack.
    """

    def __init__(self, values: dict[str, str], results: list[Result], measure: Measure) -> None:
        self.values = values
        self.label = ", ".join(f"{key} = {value}" for key, value in values.items())
        self.attacks = sorted(grouped(results, lambda r: r.attack), key=lambda a: a != NO_ATTACK)
        self.attacked = any(r.attack != NO_ATTACK and r.experiment.byzantine != 0 for r in results)
        real = [attack for attack in self.attacks if attack != NO_ATTACK] or self.attacks
        self.seeds = sorted({r.experiment.seed for r in results if r.attack in real})
        all_entries = _entries(results, real, self.seeds, measure)
        entries = [entry for entry in all_entries if entry.trials.keys() & set(real)]
        self.baselines = [entry for entry in all_entries if entry not in entries]
        # Attackers may also behave honestly. That counts as an attack if every defence ran so.
        clean = [entry.trials.get(NO_ATTACK) for entry in entries]
        all_ran = all(trial and trial.seeds == set(self.seeds) for trial in clean)
        self.counted = self.attacks if all_ran else real
        for entry in entries:
            entry.find_worst(self.counted, measure)
        self.entries = _rank(entries, measure)
        self.others = [entry for entry in entries if entry not in self.entries]


class Standing(Ranked):
    """One aggregator over all the settings, with its entry in each where it has one."""

    def __init__(self, aggregator: str, settings: list[Setting], measure: Measure) -> None:
        self.aggregator = aggregator
        self.entries = [
            next((e for e in s.entries if e.aggregator == aggregator), None) for s in settings
        ]
        self.incomplete = _first_reason(self.entries)
        known = [e.score_so_far for e in self.entries if e and e.score_so_far is not None]
        self.score_so_far = measure.average(known) if len(known) == len(settings) else None
        shared_seeds = set.intersection(*(set(setting.seeds) for setting in settings))
        pairs = [(e, s.counted) for e, s in zip(self.entries, settings, strict=True) if e]
        self.by_seed = {
            seed: measure.average([e.worst_with_seed(a, seed, measure) for e, a in pairs])
            for seed in (() if self.incomplete else shared_seeds)
        }


class Study:
    """The ranking of a sweep over `keys`, by the measure that `score` names.

    Attributes:
        scored: The results in the ranking.
        unscored: The others, whose attack does not record the measure.
        compared: The settings behind the standings: those with attackers in which anything can run.
    """

    def __init__(self, keys: Iterable[str], results: list[Result], score: str | None) -> None:
        self.results = results
        self.measure = measure = choose_measure([r.outcome for r in results if r.ended], score)
        self.scored, self.unscored = _split_by_metric(results, measure) if score else (results, [])
        keys = _varying(self.scored, [key for key in keys if key not in _NO_SETTING])
        groups = _by_setting(self.scored, keys)
        texts = [_texts([values[i] for values in groups]) for i in range(len(keys))]
        shown = [i for i in range(len(keys)) if len(texts[i]) > 1]
        self.settings = settings = [
            Setting({keys[i]: texts[i][values[i]] for i in shown}, group, measure)
            for values, group in groups.items()
        ]
        possible = [s for s in settings if any(e.incomplete != "impossible" for e in s.entries)]
        self.compared = (
            [setting for setting in possible if setting.attacked] or possible or settings
        )
        names = dict.fromkeys(entry.aggregator for s in self.compared for entry in s.entries)
        self.standings = _rank([Standing(name, self.compared, measure) for name in names], measure)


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


def _values(result: Result, keys: list[str]) -> tuple:
    return tuple(getattr(result.experiment, key) for key in keys)


def _by_setting(results: list[Result], keys: list[str]) -> dict[tuple, list[Result]]:
    """Group the runs by setting.

    A group with no attack and no attackers is a baseline. It joins the attacked settings that
    differ from it only in the numbers of clients, unless a second baseline fits them too.
    """
    groups = grouped(results, partial(_values, keys=keys))
    other_keys = [key for key in keys if key not in _CLIENT_COUNTS]
    for similar in grouped(groups, lambda v: _values(groups[v][0], other_keys)).values():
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
        for runs in grouped(own, partial(_values, keys=free)).values():
            keys = [key for key in dict.fromkeys([*tuned, *free]) if not _varying(runs, [key])]
            tuning = ", ".join(f"{k}={texts[k][getattr(runs[0].experiment, k)]}" for k in keys)
            trials = {
                attack: Trial(attack, group, measure, seeds if attack in attacks else [])
                for attack, group in grouped(runs, lambda r: r.attack).items()
            }
            entries.append(Entry(aggregator, tuning, trials))
    return entries


def _first_reason(parts: Iterable[Trial | Entry | None]) -> str:
    """Say why the first of these that is incomplete or absent is so."""
    return next(filter(None, (part.incomplete if part else "not run" for part in parts)), "")


def _rank(items: list[R], measure: Measure) -> list[R]:
    """Sort these, the best first and the incomplete last, and rank each aggregator's best.

    Equal scores share a rank, and an item without a score has none.
    """
    items.sort(key=lambda i: (i.score_so_far is None, measure.badness(i.score_so_far or 0)))
    items.sort(key=lambda i: i.score is None)
    best = [group[0] for group in grouped(items, lambda item: item.aggregator).values()]
    scores = [item.score for item in best]
    for item in best:
        item.rank = None if item.score is None else scores.index(item.score) + 1
    return best
