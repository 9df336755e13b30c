import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fl_robust import ATTACKS, RULES
from fl_robust.spec import parse_spec
from simulations.reproduce import PRESETS
from simulations.storage.experiment_file import read_values
from tests.simulations.reproduce.test_reproduce import command


def lists(name):
    return read_values(PRESETS[name].file)["sweep"]


def built_in(registry):
    return {name for name in registry if registry[name].__module__.startswith("fl_robust.")}


def test_every_rule_meets_every_attack():
    whole = lists("tournament")
    assert {parse_spec(spec)[-1].name for spec in whole["aggregator"]} == built_in(RULES)
    assert {parse_spec(spec)[0].name for spec in whole["attack"]} == {"none", *built_in(ATTACKS)}
    heats = lists("tournament-heats")
    assert [entry["aggregator"] for entry in heats["defence"]] == whole["aggregator"]
    assert lists("tournament-tuning")["aggregator"] == whole["aggregator"]
    assert heats["attack"] == lists("tournament-final")["attack"] == whole["attack"]


def test_the_listed_size_is_the_grids():
    preset, whole = PRESETS["tournament"], lists("tournament")
    part = preset.sweep(["data=mnist", "seed=1", "lr=0.1", "partition=iid"])
    repeats = len(whole["data"]) * len(whole["seed"]) * len(whole["lr"]) * len(whole["partition"])
    assert preset.size() == (repeats * len(part.cells), part.base.rounds)


def test_the_final_has_one_step_size_for_a_leader_and_all_for_a_newcomer():
    final, few = PRESETS["tournament-final"], ["data=mnist", "seed=1", "attack=sf"]
    cells = pd.DataFrame(cell.values for cell in final.sweep(few).cells)
    sizes = cells.groupby(["aggregator", "partition", "byzantine"]).size()
    assert len(sizes) == 5 * 8 and set(sizes.drop("mean")) == {1}
    attacks = len(lists("tournament-final")["attack"])
    assert final.size()[0] == 2 * 3 * (sizes["mean"].sum() + attacks * sizes.drop("mean").sum())
    cells = final.sweep([*few, "aggregator=median", "partition=iid", "byzantine=3"]).cells
    assert [cell.experiment.aggregator for cell in cells] == ["median"] * 3 + ["mean"] * 2
    assert {(cell.experiment.partition, cell.experiment.byzantine) for cell in cells} == {
        ("iid", 3)
    }


def test_the_ranking_follows_from_the_runs(tmp_path):
    printed = command(
        "tournament",
        *("data=digits", "seed=1", "rounds=40", "workers=1", "device=cpu", "byzantine=10"),
        *("partition=[dirichlet(0.1), classes(3)]", "lr=[0.1, 0.3]"),
        *("aggregator=[mean, arc+nnm+trimmed_mean, adaptive_ls]", "attack=[none, sf, label_flip]"),
        *("--out", tmp_path),
    )
    table = pd.read_csv(tmp_path / "tournament.csv", index_col="defence")
    runs = pd.read_csv(tmp_path / "results.csv")
    worst = runs.groupby(["aggregator", "partition", "lr"])["test_accuracy"].min()
    worst = worst.groupby(["aggregator", "partition"]).max().groupby("aggregator").mean()
    clean = runs.query("aggregator == 'mean' and attack == 'none'").groupby("partition")
    assert list(table.index) == list(worst.sort_values(ascending=False).index)
    assert_allclose(table["worst case"], worst[table.index])
    assert_allclose(table["loss"], clean["test_accuracy"].max().mean() - worst[table.index])
    assert (table["no attack"] >= table["worst case"]).all()
    assert table.index[0] == "adaptive_ls"
    assert f"{worst.max():.1%}" in printed and (tmp_path / "report.html").exists()


@pytest.mark.parametrize("attacks", ["sf", "[none, sf]"])
def test_figures_without_their_runs_stay_empty(attacks, tmp_path):
    small = ("data=digits", "seed=1", "rounds=2", "workers=1", "lr=0.1", "clients=11")
    grid = (f"attack={attacks}", "aggregator=[median, bulyan]")
    printed = command("tournament", "--reduced", *small, *grid, "--out", tmp_path)
    row, unranked = pd.read_csv(tmp_path / "tournament.csv").to_dict("records")
    assert unranked["unranked"] == "impossible" and pd.isna(unranked["worst case"])
    assert "impossible" in printed and "Loss" not in printed
    assert pd.isna(row["loss"]) and pd.isna(row["no attack"]) == (attacks == "sf")
