import io
import math
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file
from typer.testing import CliRunner

from fl_robust import InputError
from simulations.cli import app
from simulations.experiment.roster import Roster
from simulations.presets import mg
from simulations.reproduce import PRESETS, find


@pytest.fixture(scope="module")
def mg_like(tmp_path_factory):
    """A folder with made-up rows in mg's shape."""
    folder, x = tmp_path_factory.mktemp("mg"), np.random.default_rng(0).uniform(-1, 1, mg.SHAPE)
    dump_svmlight_file(x, 0.9 + x[:, 0] / 3, str(folder / "mg_scale"), zero_based=False)
    return folder


def command(*words):
    result = CliRunner().invoke(app, ["reproduce", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def table_of(name, out, *words):
    command(name, "workers=1", "device=cpu", *words, "--out", out)
    assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return pd.read_csv(out / f"{name}.csv")


def test_every_file_is_listed_and_every_cell_is_possible():
    listing, folder = command(), PRESETS["ls-1"].file.parent
    assert {file.stem for file in folder.glob("*.toml")} == set(PRESETS)
    for name, preset in PRESETS.items():
        work = [math.prod(preset.size(reduced=reduced)) for reduced in (False, True)]
        assert name in listing and work[1] < work[0]
        for cell in preset.sweep(reduced=True).cells:
            Roster.of(cell.experiment)


def test_figure_1_reaches_the_closed_form_minimum_and_resumes(mg_like, tmp_path):
    words = (f"data_dir={mg_like}", "attack=[none,sf]", "lr=0.4", "eval_every=10")
    assert "ms a round: about" in command(
        "allouah-1", *words, "rounds=9", "--dry-run", "--out", tmp_path
    )
    assert not any(tmp_path.iterdir())
    table_of("allouah-1", tmp_path, *words, "rounds=30")
    last = table_of("allouah-1", tmp_path, *words, "rounds=100").query("round == 100")
    clean, attacked = (last[last["attack"] == attack] for attack in ("none", "sf"))
    assert list(clean["parameters"]) == [6, 2]
    assert_allclose(clean[["theta_0", "theta_1"]], clean[["minimiser_0", "minimiser_1"]], atol=1e-6)
    assert_allclose(clean["train_loss"], clean["least_loss"])
    assert (attacked["train_loss"] > attacked["least_loss"]).all()
    assert "Time" not in command("allouah-1", *words, "rounds=100", "--out", tmp_path)


def test_figure_2_breaks_down_before_one_half(tmp_path):
    words = ("data=digits", "data_fraction=1", "seed=0", "rounds=60", "lr=0.5")
    grid = ("byzantine=[0,6]", "aggregator=nnm+trimmed_mean")
    accuracy = table_of("allouah-2", tmp_path, *words, *grid).set_index("f")["best_accuracy"]
    assert accuracy[0] > 0.85 and accuracy[6] < 0.5


def test_figure_3_has_the_lower_bound_with_b(tmp_path):
    table = table_of("allouah-3", tmp_path, "data=digits", "seed=0", "rounds=100", "lr=0.5")
    assert list(table["f"]) == list(range(1, 10))
    assert (table["with_B"] > 0).all() and (table["with_B"] < table["without_B"]).all()


def test_figure_4_marks_where_the_corollary_fails(mg_like, tmp_path):
    grid = ("byzantine=[1,12]", "attack=[sf,mimic(0)]", "rounds=80", "lr=0.3")
    table = table_of("allouah-4", tmp_path, f"data_dir={mg_like}", *grid)
    assert list(table["kappa_small_enough"]) == [True, True, False, False]
    assert (table["error"] < table["formula"])[table["kappa_small_enough"]].all()
    runs = pd.read_csv(tmp_path / "results.csv")
    assert_allclose(table.groupby("f")["kappa"].min(), runs.groupby("byzantine")["kappa_max"].max())


def test_the_engines_err_on_the_hard_instance(tmp_path):
    table = table_of("allouah-theorem-1", tmp_path, "--reduced", "aggregator=[mean,nnm+median]")
    under, past = table.dropna(), table[table["floor"].isna()]
    assert len(under) == 10 and (under["error"] >= under["floor"]).all()
    assert len(past) == 6 and (past["error"] > past["stretch"] / 1e4).all()


def test_an_ls_figure_keeps_a_diverged_run(tmp_path):
    small = ("data=digits", "model=logreg", "seed=[0,1]", "rounds=20", "eval_every=10")
    grid = ("attack=nonfinite", "aggregator=[mean,mkls,bucketing(strict=false)+aksel]", "lr=0.1")
    last = table_of("ls-2", tmp_path, *small, *grid, "byzantine=5").query("round == 20")
    assert len(last) == 6 and last["test_accuracy"].notna().all()
    assert (last.query("aggregator == 'mkls'")["test_accuracy"] > 0.5).all()
    words = ("attack=ipm(epsilon=1e30)", "aggregator=mean", "model=mlp")
    lost = table_of("ls-2", tmp_path / "lost", *small, *words)
    assert set(lost["status"]) == {"diverged"} and list(lost["round"]) == [0, 10, 20] * 2
    assert lost["test_accuracy"].notna().all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "file"), [("ls-4", "svhn"), ("ls-8", "cifar10")])
def test_the_colour_presets_run_on_real_images(name, file, shared_data, tmp_path):
    small = ("seed=0", "rounds=2", "batch_size=2", "clients=5", "byzantine=1", "samples=60")
    words = (f"data={shared_data / file}_subset.npz", "test_fraction=0.02", "aggregator=mkls")
    table = table_of(name, tmp_path, *small, *words, "attack=mimic(entropy)")
    assert list(table["status"]) == ["completed"] * 2


def test_mistakes_are_named():
    with pytest.raises(InputError, match="Did you mean 'allouah-2'"):
        find("alouah-2")
    with pytest.raises(InputError, match="several values of lr"):
        find("ls-1").sweep(["lr=[0.1,0.2]"])


def test_the_real_mg_has_the_expected_shape(shared_data):
    x, y = mg.load(str(shared_data), features=2)
    assert x.shape == (1385, 2) and y.shape == (1385,)


def test_mg_is_downloaded_once_and_only_if_it_is_whole(mg_like, tmp_path, monkeypatch):
    whole = (mg_like / "mg_scale").read_bytes()
    replies = [URLError("no network"), b"<html>Sign in</html>", whole[:5000], whole]

    def reply(url, timeout):
        if isinstance(content := replies.pop(0), Exception):
            raise content
        return io.BytesIO(content)

    monkeypatch.setattr(mg, "urlopen", reply)
    for message in ("no network.*data_dir", "is not mg_scale", "is not mg_scale"):
        with pytest.raises(InputError, match=message):
            mg.load(str(tmp_path))
        assert not any(tmp_path.iterdir())
    assert mg.load(str(tmp_path))[0].shape == mg.load(str(tmp_path))[0].shape == mg.SHAPE
