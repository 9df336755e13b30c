"""A sweep's result in words, with its caveats."""

from collections import Counter

from simulations.report.measures import mean
from simulations.report.ranking import Standing, Study
from simulations.report.tables import WORST_CLASS
from simulations.report.wording import NO_ATTACK, attack_name, count


def verdict(study: Study) -> tuple[str, list[str]]:
    """Return a headline, and the sentences that explain it."""
    measure, caveats = study.measure, _caveats(study)
    ranked = [standing for standing in study.standings if standing.rank]
    if not ranked:
        why = "Every defence lacks some run, and that run might be its worst case."
        if any(entry.rank for setting in study.settings for entry in setting.entries):
            why = "No defence has all its runs in every setting. See each setting's own ranking."
        return "No defence can be ranked", [why, *caveats]
    best, score = ranked[0], ranked[0].score
    if score == measure.worst_possible:
        line = f"The worst case of every ranked defence is: {measure.text(score)}."
        return "No defence held", [line, *caveats]
    leaders = [standing.aggregator for standing in ranked if standing.rank == 1]
    if len(leaders) > 1:
        headline = f"A tie between {', '.join(leaders[:-1])} and {leaders[-1]}"
    elif len(ranked) == 1:
        headline = f"{best.aggregator} is the only defence ranked"
    elif any(setting.attacked for setting in study.compared):
        headline = f"{best.aggregator} has the best worst case"
    else:
        headline = f"{best.aggregator} does best without an attack"
    lines = [_result(study, best)]
    if len(leaders) == 1 and len(ranked) > 1:
        lines.append(_lead(study, best, ranked[1]))
    runs = (r for e in best.entries if e for t in e.trials.values() for r in t.ended)
    if any(r.outcome.get("guaranteed") is False and r.attack != NO_ATTACK for r in runs):
        lines.append(
            f"No robustness guarantee holds for {best.aggregator} in these runs: "
            "an attack that was not tried may break it."
        )
    return headline, lines + caveats


def _result(study: Study, best: Standing) -> str:
    measure, settings = study.measure, study.compared
    scored = [(entry, s) for entry, s in zip(best.entries, settings, strict=True) if entry]
    entry, setting = max(scored, key=lambda pair: measure.badness(pair[0].score or 0))
    attack = entry.worst.attack if entry.worst else NO_ATTACK
    under = "with no attack" if attack == NO_ATTACK else f"under {attack}"
    if len(settings) > 1:
        return (
            f"The worst-case {measure.label} of {best.aggregator} averages "
            f"{measure.text(best.score)} over {len(settings)} settings. It does worst, at "
            f"{measure.text(entry.score)}, {under} where {setting.label}."
        )
    tried = sum(attack != NO_ATTACK for attack in setting.counted)
    article = "an" if measure.label.startswith(tuple("aeiou")) else "a"
    line = f"{entry.label} has {article} {measure.label} of {measure.text(best.score)} {under}"
    line += f", its worst result against {count(tried, 'attack')}." if setting.counted[1:] else "."
    if measure.name == "test_accuracy" and entry.worst:
        classes = [result.outcome.get(WORST_CLASS.name) for result in entry.worst.ended]
        if len(known := [accuracy for accuracy in classes if accuracy is not None]) == len(classes):
            line += f" Its worst class then has {measure.text(mean(known))}."
    return line


def _lead(study: Study, best: Standing, second: Standing) -> str:
    badness, seeds = study.measure.badness, best.by_seed
    ahead = sum(badness(seeds[seed]) < badness(second.by_seed[seed]) for seed in seeds)
    line = f"Next is {second.aggregator} ({study.measure.text(second.score)})."
    if len(seeds) < 2:
        return f"{line} With one seed, the order may be chance."
    if ahead == len(seeds):
        return f"{line} The leader is ahead with each of the {len(seeds)} seeds."
    return f"{line} The leader is ahead in only {ahead} of the {len(seeds)} seeds: a close call."


def _caveats(study: Study) -> list[str]:
    lines = []
    if unranked := [f"{s.aggregator} ({s.incomplete})" for s in study.standings if s.incomplete]:
        lines.append(f"Not ranked, for lack of some runs: {', '.join(unranked)}.")
    statuses = Counter(result.status for result in study.scored)
    if statuses["pending"]:
        lines.append(f"The sweep is unfinished, with {count(statuses['pending'], 'run')} to go.")
    if statuses["diverged"]:
        lines.append(
            f"{count(statuses['diverged'], 'run')} diverged, which counts as the worst score."
        )
    if any(setting.others for setting in study.compared):
        lines.append(
            "In each setting, a defence is shown with the hyperparameters that gave its best worst "
            "case. They were chosen on these same scores, which are therefore a little optimistic."
        )
    if study.unscored:
        attacks = dict.fromkeys(
            "no attackers" if result.experiment.byzantine == 0 else attack_name(result.attack)
            for result in study.unscored
        )
        lines.append(
            f"Left out, since they record no {study.measure.label}: "
            f"{count(len(study.unscored), 'run')} ({', '.join(attacks)})."
        )
    if left_out := len(study.settings) - len(study.compared):
        lines.append(
            f"Left out of the overall ranking: {count(left_out, 'setting')} without attackers "
            "or in which nothing can run."
        )
    return lines
