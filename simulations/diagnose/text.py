"""A diagnosis in words."""

import textwrap
from collections.abc import Sequence

from fl_robust.theory import NoGuarantee
from simulations.data.partitions import describe
from simulations.diagnose.diagnosis import SCORES, Diagnosis, Row
from simulations.report.wording import count
from simulations.storage.metrics import METRICS, format_value

_HEADINGS = {
    "f": "f",
    "n": "n",
    "floor": "floor",
    "lowest_floor": "lowest floor",
    "gradient_norm2": "measured",
    "loss_floor": "loss floor",
    "excess_loss": "excess loss",
} | {name: METRICS[name].label for name in SCORES}


def findings(diagnosis: Diagnosis) -> str:
    """Return the figures, and say which are exact and which are estimates."""
    experiment, data, found = diagnosis.experiment, diagnosis.plan.data, diagnosis.summary()
    exact, pair, bound = diagnosis.exact, diagnosis.pair, diagnosis.defence_bound()
    if exact:
        method = f"Exact, since this is least squares: mu = {exact.mu:.3g}, L = {exact.L:.3g}."
        trade = f"A larger G allows a smaller B, down to B^2 = {exact.B2_min:.3g}."
        source = "from that least B"
    else:
        off_path = len(diagnosis.probes.norm2) - diagnosis.on_path
        method = (
            f"Estimates, from full gradients at {diagnosis.on_path} points of a run without "
            f"attackers and {off_path} in random directions. Other points can only raise G and B."
        )
        trade = (
            f"A larger G allows a smaller B: with B = 0, these points need G^2 = "
            f"{found['G2_hat']:.3g}. So the probes alone cannot prove a breakdown."
        )
        source = "estimated from that B"
    bound_text = str(bound)
    if not isinstance(bound, NoGuarantee):
        size = f"{'' if exact else 'an estimated '}{bound:.3g}"
        bound_text = f"{size} as a bound on the squared gradient norm, for full steps of 1/L"
    lines = {
        "Data": f"{experiment.data}: {len(data.x_train):,} rows among {found['honest']} honest "
        f"clients, {describe(data, experiment)}; model {experiment.model}",
        "Method": method,
        "Terms": "After Allouah et al. (2023): the honest gradients' variance is at most G^2 + B^2 "
        "times their mean's squared norm. B limits the share of attackers, and G sets the error.",
        "G and B": f"G^2 = {pair.G2:.3g}, B^2 = {pair.B2:.3g}. {trade}",
        "Breakdown": f"{found['breakdown_point']:.1%} Byzantine, {source}.",
        "Largest f": f"{found['largest_f']} of n = {found['clients']} clients; or "
        f"{found['most_added']} added to the {found['honest']} honest ones, as in the table.",
        "Defence": f"{experiment.aggregator}, f = {diagnosis.roster.f}. "
        f"Theorem 2 gives {bound_text}.",
    }
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=f"{name:<11}", subsequent_indent=" " * 11)
        for name, text in lines.items()
    )


def floors_table(diagnosis: Diagnosis, rows: Sequence[Row]) -> str:
    """Return the floors, with whatever was measured beside them, and how to read them."""
    shown = [rows[f] for f in diagnosis.shown()]
    keys = [key for key in _HEADINGS if any(row.get(key) is not None for row in shown)]
    cells = [[_HEADINGS[key] for key in keys], *([_cell(row, k) for k in keys] for row in shown)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    table = ["  ".join(map(str.rjust, line, widths)) for line in cells]
    note = (
        "floor: for the G and B above, no defence can guarantee a smaller squared gradient norm. "
        "lowest floor: the same, with the G and B that give the lowest floor at each f. A floor "
        f"above the untrained model's {diagnosis.probes.norm2[0]:.3g} guarantees no progress. "
        "no guarantee: f/n is at or past the breakdown point. These are worst cases over all "
        "attacks, and over all data as dissimilar as yours. "
    )
    if "status" in rows[0]:
        attack = diagnosis.experiment.attack
        note += f"measured: the squared gradient norm after training against {attack}."
    else:
        note += "Add --measure to see what your attack does."
    reasons = [f"f = {row['f']} did not run: {row['reason']}" for row in shown if row.get("reason")]
    verdict = textwrap.fill(_verdict(diagnosis, rows), 100)
    return "\n".join([*table, "", textwrap.fill(note, 100), *reasons[:1], "", verdict])


def _verdict(diagnosis: Diagnosis, rows: Sequence[Row]) -> str:
    """Say up to how many attackers progress can be guaranteed, and up to how many any bound."""
    untrained = diagnosis.probes.norm2[0]
    useful = [
        row["f"]
        for row in rows[: diagnosis.most_added + 1]
        if not isinstance(row["lowest_floor"], NoGuarantee) and row["lowest_floor"] < untrained
    ]
    return (
        f"In short: with more than {count(max(useful, default=0), 'attacker')} added to your "
        f"{diagnosis.roster.honest} honest clients, no defence can guarantee a smaller gradient "
        f"than the untrained model's. With more than {diagnosis.most_added}, no bound holds at all"
        f"{'' if diagnosis.exact else ' (both are estimates)'}. A given attack may do less harm."
    )


def _cell(row: Row, key: str) -> str:
    value = row.get(key)
    if isinstance(value, NoGuarantee):
        return "no guarantee"
    if value is None:
        return row["status"] if key == "gradient_norm2" else ""
    if key in METRICS:
        return format_value(METRICS[key], value)
    return format(value, "d" if isinstance(value, int) else ".3g")
