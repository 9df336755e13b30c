import csv
import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from fl_robust import InputError, theory
from simulations.cli import app
from simulations.config import Experiment
from simulations.diagnose import diagnose, landscape
from simulations.presets import hard_instance

QUICK = {"model": "logreg", "honest": 10, "rounds": 60, "device": "cpu"}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """A regression table of five sites, each of whose inputs has its own scale."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("sites") / "sites.csv"
    lines = ["site,a,b,y"]
    for site in range(5):
        for a, b in rng.normal(size=(20, 2)) * [1 + site, 1]:
            lines.append(f"s{site},{a},{b},{a + (site - 2) * b / 2}")
    path.write_text("\n".join(lines))
    keys = {"data": str(path), "target": "y", "partition": "column(site)", "model": "linear"}
    return keys | {"device": "cpu"}


def command(keys, *words):
    pairs = [f"{key}={value}" for key, value in keys.items()]
    return CliRunner().invoke(app, ["diagnose", *pairs, *map(str, words)], catch_exceptions=False)


def test_the_closed_form_is_the_problem_that_clients_train_on(sites):
    found = diagnose(Experiment.of(sites | {"weight_decay": 0.1, "dtype": "float64"}))
    theta = torch.tensor([0.3, -2.0, 1.5], dtype=torch.float64)
    real = [g.clone() for g in landscape.gradients(found.plan, (theta,))]
    assert_allclose(torch.stack(real), found.exact.gradients(theta))
    G2, B2 = found.pair
    assert (found.probes.variance <= G2 + B2 * found.probes.norm2 + 1e-9).all()
    assert found.exact.least_G2(B2) == pytest.approx(G2)


def test_a_known_breakdown_point_is_found(tmp_path):
    # Curvatures 0, 0, 0 and 4 about one minimum: the variance is 3 times the mean's square.
    (tmp_path / "four.py").write_text(
        "import numpy as np\n"
        "def load(): return [(np.full((1, 1), x), np.array([x])) for x in (0., 0., 0., 2.)]\n"
    )
    keys = {"data": f"{tmp_path}/four.py:load", "task": "regression", "test_fraction": 0}
    keys |= {"model": "linear(bias=false)", "byzantine": 7, "dtype": "float64", "device": "cpu"}
    exact = diagnose(Experiment.of(keys))
    assert exact.summary()["breakdown_point"] == pytest.approx(0.2)
    assert (exact.summary()["largest_f"], exact.roster.clients) == (2, 11)

    (tmp_path / "loss.py").write_text("def half(out, y): return (out - y) ** 2 / 2\n")
    estimated = diagnose(Experiment.of(keys | {"loss": f"{tmp_path}/loss.py:half", "rounds": 99}))
    assert estimated.exact is None
    assert estimated.summary()["breakdown_point"] == pytest.approx(0.2, rel=1e-3)


def test_stronger_skew_tolerates_fewer_attackers():
    splits = ("iid", "dirichlet(0.5)", "classes(1)")
    found = [diagnose(Experiment.of(QUICK | {"partition": split})) for split in splits]
    floors = [one.floors()[1]["lowest_floor"] for one in found]
    assert floors[0] < floors[1] / 5 < floors[2] / 10
    assert found[0].most_added > found[1].most_added > found[2].most_added
    for one in found:
        for row in one.floors():
            past = isinstance(row["floor"], theory.NoGuarantee)
            assert past == (row["f"] > one.most_added)
            assert past or row["lowest_floor"] <= row["floor"]


def test_identical_clients_break_down_at_one_half(tmp_path):
    (tmp_path / "same.csv").write_text(
        "site,a,y\n" + "".join(f"{s},1,2.5\n{s},2,4\n" for s in "abc")
    )
    keys = {"data": tmp_path / "same.csv", "target": "y", "partition": "column(site)"}
    for model in ("linear", "mlp(4)"):
        out = tmp_path / model
        command(keys | {"test_fraction": 0, "model": model, "rounds": 20}, "--out", out)
        summary = json.loads((out / "diagnosis.json").read_text())
        assert summary["breakdown_point"] == pytest.approx(0.5)
        assert summary["G2"] < 1e-9


def test_the_command_says_what_is_an_estimate(tmp_path):
    text = command(QUICK | {"honest": 40, "rounds": 20}, "--out", tmp_path).stdout
    assert "Estimates" in text and "Exact" not in text and "no guarantee" in text
    assert len((tmp_path / "floors.csv").read_text().splitlines()) == 1 + 40
    assert (tmp_path / "diagnosis.png").read_bytes().startswith(b"\x89PNG")


def test_measuring_sets_real_runs_beside_the_floors(sites, tmp_path):
    keys = sites | {"attack": "sf", "aggregator": "krum", "batch_size": 0, "momentum": 0}
    text = command(keys | {"rounds": 80, "workers": 1}, "--measure", "--out", tmp_path).stdout
    assert "Exact" in text and "f = 3 did not run" in text  # Krum needs n >= 2f + 3
    with (tmp_path / "floors.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["completed"] * 3 + ["impossible"] * 2
    least = [float(row["train_loss"]) - float(row["excess_loss"]) for row in rows[:3]]
    assert_allclose(least, least[0], rtol=1e-5)


def test_a_folder_is_kept_for_its_own_experiment(sites, tmp_path):
    (tmp_path / "floors.csv").write_text("mine")
    with pytest.raises(InputError, match="Choose another --out"):
        command(sites, "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    first, again = (command(sites, "--out", tmp_path / "new").stdout for _ in range(2))
    assert first == again


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr": 1e30, "model": "mlp"}, "Lower lr"),
        ({"honest": 1}, "two or more"),
        ({"aggregator": "medain"}, "median"),
        ({"attack": "none"}, "nothing to measure"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        command(QUICK | keys, "--measure", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_theorem_2_is_quoted_only_where_it_holds():
    keys = {"data": f"{hard_instance.__file__}:load(b2=0)", "task": "regression", "device": "cpu"}
    keys |= {"test_fraction": 0, "model": "linear(bias=false)", "byzantine": 1, "dtype": "float64"}
    found = diagnose(Experiment.of(keys | {"aggregator": "trimmed_mean"}))
    kappa = theory.published_kappa("trimmed_mean", 16, 1)
    assert found.defence_bound() == pytest.approx(kappa * found.exact.variance)
    assert "less than" in diagnose(Experiment.of(keys | {"f": 0})).defence_bound().reason
