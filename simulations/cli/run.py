"""`fl-robust run`."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from simulations.cli.common import Out, Words, progress_bar, split_words
from simulations.storage.metrics import describe_scores, metrics_of

if TYPE_CHECKING:
    from simulations.runner import Run
    from simulations.training.progress import Progress


def run(words: Words = None, out: Out = None) -> None:
    """Run one experiment. The same command again resumes it.

    Keys such as rounds=100 override the file, if there is one. `fl-robust list keys` shows them.
    """
    from simulations.storage.experiment_file import load_experiment

    experiment = load_experiment(*split_words(words))

    from simulations.runner import Run

    job = Run.of(experiment, out)
    print(_opening(job), flush=True)
    execute(job)


def execute(job: "Run") -> None:
    """Train behind a progress bar, and then print the closing summary."""
    rounds, eval_every = job.experiment.rounds, job.experiment.eval_every
    log_every = eval_every * max(1, rounds // eval_every // 10)
    with progress_bar() as bar:
        task, begun = bar.add_task("starting", total=rounds), False

        def show(now: "Progress") -> None:
            nonlocal begun
            if now.round and not begun:
                print(f"Going on from round {now.round}.", file=sys.stderr)
            begun = True
            line = describe_scores(now.scores or {})
            bar.update(task, completed=now.round, description=line or None)
            if now.scores and bar.disable and now.round % log_every == 0:
                print(f"round {now.round}/{rounds}: {line}", file=sys.stderr)

        try:
            summary = job.execute(on_round=show)
        except KeyboardInterrupt:
            bar.console.out("Stopped. The same command goes on from the last checkpoint, if any.")
            raise
    print(closing_summary(summary), f"Results  {job.folder.path}", sep="\n")


def _opening(job: "Run") -> str:
    from fl_robust import make_aggregator
    from simulations.data.partitions import describe

    experiment, data, roster = job.experiment, job.plan.data, job.plan.roster
    attack = f"{roster.attackers} Byzantine ({experiment.attack})"
    if roster.attackers and job.plan.attackers().attack.waits(experiment.rounds):
        attack += f", who stay honest for all {experiment.rounds} rounds"
    place = f"{experiment.engine} engine, {job.plan.device}"
    lines = [
        *data.notes,
        f"Data     {experiment.data}: {len(data.x_train):,} rows, {describe(data, experiment)}",
        f"Model    {experiment.model}: {job.plan.layout.sizes[0]:,} parameters, {place}",
        f"Clients  {roster.clients}, {attack if roster.attackers else 'all honest'}",
        f"Defence  {make_aggregator(experiment.aggregator, roster.f).spec}, f = {roster.f}",
    ]
    return "\n".join(lines)


def closing_summary(summary: Mapping[str, Any]) -> str:
    """Say how a run ended, and whatever in it deserves a look."""
    scores = describe_scores(summary, metrics_of(summary)) or "no finite score"
    lines = [
        f"{summary['status'].capitalize()} after {summary['rounds']} rounds "
        f"({summary['seconds_per_round'] * 1e3:,.1f} ms each): {scores}"
    ]
    if summary["status"] == "diverged":
        lines.append("The model overflowed. If the attack is not the cause, lower lr.")
    if summary["byzantine_weight"]:
        lines.append(f"The attackers had {summary['byzantine_weight']:.1%} of the weight.")
    if summary["refused_replies"] or summary["skipped_rounds"]:
        lines.append(
            f"{summary['refused_replies']} replies were missing or refused, and "
            f"{summary['skipped_rounds']} rounds skipped: see incidents.csv."
        )
    if summary["padded_rounds"]:
        lines.append(
            f"{summary['padded_rounds']} rounds had too few replies for the rule, and took a "
            "cautious step."
        )
    if summary["rounds_over_f"]:
        lines.append(f"{summary['rounds_over_f']} rounds held more than f attackers.")
    if not summary["guaranteed"]:
        lines.append("No robustness guarantee holds for this run.")
    return "\n".join(lines)
