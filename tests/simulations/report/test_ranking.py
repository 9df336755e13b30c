"""The ranking, on outcomes that are made up to have a known answer."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_robust.errors import InputError
from simulations.report import tables
from simulations.report.measures import choose_measure
from simulations.report.ranking import Study
from simulations.report.records import Record, Result
from simulations.report.verdict import verdict
from simulations.sweep import Sweep

GRID = {"aggregator": ["a", "b"], "attack": ["x", "y"], "seed": [0, 1]}
SCORES = {"ax": (0.9, 0.9), "ay": (0.2, 0.4), "bx": (0.5, 0.7), "by": (0.8, 0.6)}


def study_of(outcome, name=None, **lists):
    """`outcome` gives an experiment's summary, and `name` is the score to rank by."""
    sweep = Sweep.of({"sweep": lists})
    results = [Result(c.experiment, outcome(c.experiment), Record(Path())) for c in sweep.cells]
    return Study(sweep.keys, results, name)


def study(score, key="test_accuracy", **lists):
    """`score` gives an experiment's figure, or its status."""

    def outcome(experiment):
        value = score(experiment)
        status = value if isinstance(value, str) else "completed"
        figures = {"completed": {key: value}, "diverged": {key: 0.99}}.get(status, {})
        return {"status": status, **figures}

    return study_of(outcome, **lists)


def declaring(value, higher, share=False, status="completed"):
    metric = {"name": "mine", "label": "odd score", "higher": higher, "share": share}
    return {"status": status, "test_accuracy": 0.5, "mine": value, "metrics": [metric]}


def known(e):
    return SCORES[e.aggregator + e.attack][e.seed]


def ranking(found):
    return [(s.rank, s.aggregator, s.score and round(s.score, 9)) for s in found.standings]


def words(found):
    headline, lines = verdict(found)
    return " ".join([headline, *lines])


def test_the_worst_case_is_the_worst_attacks_mean_over_the_seeds():
    found = study(known, **GRID)
    assert ranking(found) == [(1, "b", 0.6), (2, "a", 0.3)]
    assert "b has the best worst case b has a test accuracy of 60.0% under x" in words(found)
    assert "ahead with each of the 2 seeds" in words(found)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(0, 1), min_size=32, max_size=32),
    st.dictionaries(
        st.integers(0, 31), st.sampled_from(["failed", "impossible", "pending", "diverged"])
    ),
    st.sampled_from(["test_accuracy", "test_rmse"]),
)
def test_no_missing_or_diverged_run_improves_a_defence(scores, gaps, key):
    lists = GRID | {"lr": [0.1, 0.2], "partition": ["iid", "sorted"]}
    values = [score + 0.001 * (key == "test_rmse") for score in scores]
    index = {c.experiment: i for i, c in enumerate(Sweep.of({"sweep": lists}).cells)}
    whole = study(lambda e: values[index[e]], key, **lists)
    holed = study(lambda e: gaps.get(index[e], values[index[e]]), key, **lists)
    before = {standing.aggregator: standing.score for standing in whole.standings}
    for standing in holed.standings:
        assert (standing.rank is None) == (standing.score is None)
        if standing.score is not None and len(holed.compared) == len(whole.compared):
            bad = whole.measure.badness
            assert bad(standing.score) >= bad(before[standing.aggregator]) - 1e-12
    assert verdict(holed)[0] and tables.latex_table(tables.overview(holed))


@pytest.mark.parametrize("status", ["failed", "impossible", "pending", "stopped"])
def test_a_defence_that_lacks_one_run_is_not_ranked(status):
    found = study(lambda e: status if known(e) == 0.5 else known(e), **GRID)
    assert ranking(found) == [(1, "a", 0.3), (None, "b", None)]
    assert f"b ({status})" in words(found)
    assert [box.value for box in tables.overview(found).rows[1].boxes] == [None, None, 0.7]


@pytest.mark.parametrize("left_out", [{"attack": "y"}, {"seed": 0}, {"attack": "y", "seed": 0}])
def test_neither_is_one_that_was_spared_a_run(left_out):
    found = study(known, **GRID, exclude=[{"aggregator": "a", **left_out}])
    assert ranking(found) == [(1, "b", 0.6), (None, "a", None)]


def test_a_diverged_run_counts_as_the_worst():
    def score(e):
        return "diverged" if known(e) == 0.5 else known(e)

    assert ranking(study(score, **GRID)) == [(1, "b", 0.35), (2, "a", 0.3)]
    assert ranking(study(score, "test_rmse", **GRID)) == [(1, "a", 0.9), (2, "b", float("inf"))]
    assert verdict(study(lambda e: "diverged", **GRID))[0] == "No defence held"


def test_one_tuning_must_serve_against_all_attacks():
    scores = {(0.1, "x"): 0.9, (0.1, "y"): 0.1, (0.2, "x"): 0.3, (0.2, "y"): 0.8}
    found = study(
        lambda e: scores[e.lr, e.attack], aggregator=["a"], attack=["x", "y"], lr=[0.1, 0.2]
    )
    assert ranking(found) == [(1, "a", 0.3)]
    assert found.settings[0].entries[0].label == "a (lr=0.2)" and "optimistic" in words(found)


def test_keys_that_go_with_a_defence_or_an_attack_make_no_gap():
    defences = [{"aggregator": "a", "lr": 0.3}, {"aggregator": "b"}]
    attacks = [{"attack": "x", "f": 2}, {"attack": "y", "f": 3}]
    found = study(known, defence=defences, threat=attacks, seed=[0, 1])
    assert ranking(found) == [(1, "b", 0.6), (2, "a", 0.3)]


def test_settings_are_ranked_apart_and_then_averaged():
    scores = {"aiid": 0.9, "asorted": 0.3, "biid": 0.8, "bsorted": 0.6}
    found = study(lambda e: scores[e.aggregator + e.partition], **GRID, partition=["iid", "sorted"])
    assert [setting.entries[0].aggregator for setting in found.settings] == ["a", "b"]
    assert ranking(found) == [(1, "b", 0.7), (2, "a", 0.6)]
    assert "60.0%, under x where partition = sorted" in words(found)


@pytest.mark.parametrize(
    "baseline", [{"aggregator": "mean"}, {"aggregator": "mean", "byzantine": 0}]
)
def test_a_clean_baseline_is_shown_and_never_wins(baseline):
    also = [{"attack": "none", **baseline}]
    found = study(lambda e: 1.0 if e.attack == "none" else known(e), **GRID, also=also)
    assert ranking(found) == [(1, "b", 0.6), (2, "a", 0.3)]
    last = tables.overview(found).rows[-1]
    assert (last.rank, last.label, last.boxes[1].value) == (None, "mean", 1.0)


def test_no_attack_counts_only_if_every_defence_met_it():
    def score(e):
        return (
            0.1
            if (e.aggregator, e.attack) == ("b", "none")
            else 1.0
            if e.attack == "none"
            else known(e)
        )

    assert ranking(study(score, **GRID, also={"attack": "none"}))[1] == (2, "b", 0.1)
    assert ranking(study(score, **GRID, also={"attack": "none", "aggregator": "b"}))[0][1] == "b"


def test_a_setting_without_attackers_is_no_worst_case():
    found = study(lambda e: known(e) if e.byzantine else 1.0, **GRID, byzantine=[0, 5])
    assert ranking(found) == [(1, "b", 0.6), (2, "a", 0.3)] and "Left out" in words(found)
    clean = study(lambda e: len(e.aggregator) / 9, aggregator=["a", "bb"], attack=["none"])
    assert verdict(clean)[0] == "bb does best without an attack"


def test_ties_close_calls_and_single_seeds_are_said():
    assert verdict(study(lambda e: 0.5, **GRID))[0] == "A tie between a and b"
    scores = {"a": (0.5, 0.7), "b": (0.6, 0.5)}
    assert "only 1 of the 2 seeds" in words(study(lambda e: scores[e.aggregator][e.seed], **GRID))
    assert "may be chance" in words(study(known, **GRID | {"seed": [0]}))


def test_the_score_is_one_that_all_runs_have():
    classes = {"status": "completed", "test_accuracy": 0.5, "train_loss": 1}
    numbers = {"status": "completed", "test_accuracy": None, "test_rmse": None, "train_loss": 1}
    assert choose_measure([numbers]).name == "test_rmse"
    mixed = study_of(lambda e: {"status": "failed"} if e.seed else numbers, **GRID)
    assert mixed.measure.name == "test_rmse"
    assert choose_measure([classes, numbers]).name == "train_loss"
    with pytest.raises(InputError, match="Choose among test_accuracy, train_loss"):
        choose_measure([classes], "test_rmse")


@pytest.mark.parametrize(
    ("higher", "name", "expected"),
    [
        (True, "mine", [(1, "b", 0.6), (2, "a", 0.3)]),
        (False, "mine", [(1, "b", 0.7), (2, "a", 0.9)]),
        (None, "high_mine", [(1, "b", 0.6), (2, "a", 0.3)]),
        (None, "low_mine", [(1, "b", 0.7), (2, "a", 0.9)]),
    ],
)
def test_a_declared_metric_ranks_in_its_direction(higher, name, expected):
    found = study_of(lambda e: declaring(known(e), higher), name, **GRID)
    assert ranking(found) == expected and "b has an odd score of" in words(found)


def test_a_declared_metric_is_never_the_default_and_needs_a_direction():
    assert choose_measure([declaring(1, True)]).name == "test_accuracy"
    with pytest.raises(InputError, match="--score high_mine or --score low_mine"):
        choose_measure([declaring(1, None)], "mine")
    with pytest.raises(InputError, match="Did you mean 'mine'"):
        choose_measure([declaring(1, True)], "mien")


def test_a_share_to_keep_low_is_at_its_worst_at_one():
    def outcome(e):
        status = "diverged" if (e.aggregator, e.partition) == ("a", "iid") else "completed"
        return declaring(0.1 if e.partition == "iid" else 0.4, False, True, status)

    found = study_of(outcome, "mine", **GRID, partition=["iid", "sorted"])
    assert ranking(found) == [(1, "b", 0.25), (2, "a", 0.7)]
    goodness = tables.overview(found).goodness()
    assert goodness(0.1) == 1 > goodness(0.4) > goodness(1.0) == 0


def test_attacks_that_lack_the_metric_are_left_out_but_no_single_run_is():
    plain = {"status": "completed", "test_accuracy": 0.5}

    def outcome(e):
        return declaring(known(e), False, True) if e.attack == "y" and e.byzantine else plain

    found = study_of(outcome, "mine", **GRID, byzantine=[0, 5])
    assert ranking(found) == [(1, "a", 0.3), (2, "b", 0.7)]
    assert "record no odd score: 12 runs (no attackers, x)" in words(found)
    failed = study_of(
        lambda e: {"status": "failed"} if known(e) == 0.2 else outcome(e),
        "mine",
        **GRID,
        byzantine=[5],
    )
    assert ranking(failed) == [(1, "b", 0.7), (None, "a", None)]
    with pytest.raises(InputError, match="Only some of the runs with attack = y"):
        study_of(lambda e: outcome(e) if e.seed else plain, "mine", **GRID, byzantine=[5])
