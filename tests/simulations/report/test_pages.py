"""Reports of real runs, on data whose names would do harm if they were taken for code."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from fl_robust.errors import InputError
from simulations.cli import app
from simulations.report import drawing, run_figures, tables, write_run_report, write_sweep_report
from simulations.report.records import Record
from simulations.storage.metrics import metrics_of
from tests.simulations.runs import run, table
from tests.simulations.sweep.sweeps import sweep

SITES = ["<script>document.title='x'</script>", "=1+1", r"$\oops{$", "_東京 & 50%"]
NASTY = "=$^$<img src=x onerror=alert(1)>_&.csv"

MEASURE = """<script>onload = () => document.body.dataset.found = JSON.stringify({
  headline: document.querySelector("h1").innerText,
  text: document.querySelector("main").textContent,
  pictures: [...document.images].map(image => image.naturalWidth),
  scripts: document.scripts.length,
  overflows: document.documentElement.scrollWidth > innerWidth,
})</script>"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("data"), np.random.default_rng(0).normal(size=240)
    lines = [f"{SITES[i % 4]},{a},{SITES[2 + (a > i % 4 / 3)]},{2 * a}" for i, a in enumerate(x)]
    for name in (NASTY, "plain.csv"):
        (folder / name).write_text("\n".join(["site,a,label,b", *lines]), encoding="utf-8")
    keys = {"data": str(folder / NASTY), "target": "label", "partition": "column(site)"}
    return keys | {"clients": None, "byzantine": 1}


@pytest.fixture(scope="module")
def swept(tmp_path_factory, data):
    out = tmp_path_factory.mktemp("sweep")
    fixed = {key: value for key, value in data.items() if key != "data"}
    files = [data["data"], data["data"].replace(NASTY, "plain.csv")]
    defences = ["trimmed_mean", "mean", "bulyan"]
    sweep(out, fixed=fixed, data=files, aggregator=defences, attack=["sf", "foe(99)"], seed=[0, 1])
    write_sweep_report(out)
    return out


@pytest.fixture(scope="module")
def single(tmp_path_factory, data):
    out = tmp_path_factory.mktemp("run")
    run(out, attack="nonfinite", drop_rate=0.3, **data)
    assert CliRunner().invoke(app, ["report", str(out)]).exit_code == 0
    return out


def test_the_ranking_agrees_with_the_results(swept):
    accuracies = {}
    for row in table(swept / "results.csv"):
        if row["aggregator"] == "trimmed_mean" and row["data"].endswith("plain.csv"):
            accuracies.setdefault(row["attack"], []).append(float(row["test_accuracy"]))
    ranking = table(swept / "ranking.csv")
    assert [(row["rank"], row["aggregator"], row["incomplete"]) for row in ranking] == [
        ("1", "trimmed_mean", ""),
        ("2", "mean", ""),
        ("", "bulyan", "impossible"),
    ]
    worst = min(map(np.mean, accuracies.values()))
    assert float(ranking[0]["data = plain.csv"]) == pytest.approx(worst)
    undefended = table(swept / "settings.csv")[1]
    assert undefended["data"] == f"'{NASTY}"
    assert float(undefended["byzantine_weight"]) == pytest.approx(1 / 5)
    assert float(undefended["minority_weight_lost"]) == pytest.approx(1 / 5)


def test_figures_come_as_png_and_pdf(swept, single):
    names = [
        "ranking",
        *(f"{kind}-{i}" for kind in ("attacks", "curves", "clients") for i in (1, 2)),
    ]
    for folder, stems in ((swept, names), (single, ["curves", "clients"])):
        for stem in stems:
            assert (folder / f"figures/{stem}.png").read_bytes().startswith(b"\x89PNG")
            assert (folder / f"figures/{stem}.pdf").read_bytes().startswith(b"%PDF")


def test_latex_holds_no_users_commands(swept):
    text = (swept / "ranking.tex").read_text()
    assert (
        r"=\$\textasciicircum{}\$\textless{}img" in text and r"1 & trimmed\_mean & \textbf{" in text
    )
    assert {len(re.findall(r"(?<!\\)&", line)) for line in text.splitlines() if "&" in line} == {4}
    assert tables.latex_text("a\n\n%b") == r"a \%b"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "headline", "text", "pictures"),
    [
        ("swept", "trimmed_mean has the best worst case", NASTY, 4),
        ("single", "arc+nnm+trimmed_mean against nonfinite", SITES[0], 2),
    ],
)
def test_in_a_browser(request, tmp_path, folder, headline, text, pictures):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("no chromium on PATH")
    page = (request.getfixturevalue(folder) / "report.html").read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:)', page) and "/tmp" not in re.sub(
        "data:.*", "", page
    )
    # Without its policy, only the escaping stands between the names and the browser.
    unguarded, policies = re.subn(r"<meta http-equiv[^>]*>", "", page)
    (tmp_path / "page.html").write_text(unguarded + MEASURE, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync window-size=500,900 dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/user",
    ]
    dom = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    found = json.loads(html.unescape(re.search(r'data-found="(.*?)"', dom)[1]))
    assert found["headline"] == headline and text in found["text"]
    assert found["pictures"] == [1200] * pictures
    assert (policies, found["scripts"], found["overflows"]) == (1, 1, False)


def test_a_runs_page_counts_the_refused_replies(single):
    page = (single / "report.html").read_text(encoding="utf-8")
    assert re.search(r"attacker 4</th><td>nonfinite</td><td>yes</td><td>12</td><td>1 to 12<", page)
    assert sorted(Record(single).names[:4]) == sorted(SITES)


def test_a_regression_is_ranked_by_its_error(tmp_path, data):
    fixed = data | {"target": "b", "ignore": ["label"], "model": "linear", "attack": "foe(1e30)"}
    sweep(
        tmp_path,
        fixed=fixed,
        aggregator=["mean", "median"],
        partition=["auto", "column(site)"],
        clients=[5],
    )
    write_sweep_report(tmp_path)
    assert (tmp_path / "figures/curves-2.png").exists()
    (tmp_path / "figures/mine.png").touch()
    rows, _ = sweep(tmp_path, fixed=fixed, aggregator=["mean", "median"], clients=[5])
    write_sweep_report(tmp_path)
    first, second = table(tmp_path / "ranking.csv")
    assert (first["aggregator"], float(first["worst_case"])) == ("median", rows[1]["test_rmse"])
    assert (second["worst_case"], second["diverged"]) == ("inf", "1")
    left = {path.stem for path in tmp_path.glob("figures/*.png")}
    assert left == {"ranking", "curves", "clients", "mine"}
    write_run_report(tmp_path / "runs" / rows[0]["run"])
    assert "The model diverged" in (tmp_path / "runs" / rows[0]["run"] / "report.html").read_text()


def test_a_run_without_labels_scores_or_an_end_has_a_page(single, tmp_path):
    for name in ("experiment.toml", "weights.csv"):
        shutil.copy(single / name, tmp_path)
    (tmp_path / "summary.json").write_text('{"format": 1, "status": "unfinished", "train_loss": 7}')
    (tmp_path / "metrics.csv").write_text("round,train_loss,kappa_max\n0,,\n5,,\n10,0.")
    write_run_report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "unfinished" in page and "Client weights" in page and "train loss" not in page
    (tmp_path / "metrics.csv").write_text("round;train_loss\n0;1,5\n")
    with pytest.raises(InputError, match=r"metrics\.csv"):
        write_run_report(tmp_path)


def declare(folder, value, **metric):
    """Add a metric to a stored run, as a user's function or an attack would."""
    summary = json.loads((folder / "summary.json").read_text())
    summary["metrics"] = [*summary.get("metrics", []), metric]
    summary[metric["name"]] = value
    (folder / "summary.json").write_text(json.dumps(summary))
    header, *rows = (folder / "metrics.csv").read_text().splitlines()
    lines = [f"{header},{metric['name']}", *(f"{row},{value}" for row in rows), ""]
    (folder / "metrics.csv").write_text("\n".join(lines))
    return summary


def test_a_runs_page_shows_declared_metrics_with_their_labels_as_text(single, tmp_path):
    shutil.copytree(single, tmp_path, dirs_exist_ok=True)
    declare(tmp_path, 0.875, name="test_f1", label=r"<b>$\oops{$", higher=True, share=True)
    declare(tmp_path, 1234.5, name="test_map", label="mAP", higher=None, share=False)
    summary = declare(tmp_path, 2.0, name="other_map", label="mAP", higher=None, share=False)
    write_run_report(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    tiles = re.findall(r'<b>(.*?)</b><span class="quiet">(.*?)<', page)
    assert {("87.5%", r"&lt;b&gt;$\oops{$"), ("1234", "mAP"), ("2", "mAP")} <= set(tiles)
    assert ">test_f1</th><td>0.875<" in page and "higher" not in page
    with drawing.style():
        panels = run_figures.curves(Record(tmp_path), metrics_of(summary)).axes
    titles = [axes.get_title("left") for axes in panels]
    assert titles == ["Accuracy", "Loss", r"<b>$\oops{$", "mAP", "mAP", "Measured κ"]
    assert set(panels[2].lines[0].get_ydata()) == {0.875}


def test_a_damaged_declaration_is_named(single, tmp_path):
    shutil.copytree(single, tmp_path, dirs_exist_ok=True)
    declare(tmp_path, 1, name="no_label")
    with pytest.raises(InputError, match=r"summary\.json are damaged.*label"):
        write_run_report(tmp_path)


def test_a_sweep_is_ranked_by_one_attacks_metric(swept, tmp_path):
    shutil.copytree(swept, tmp_path, dirs_exist_ok=True)
    for row in table(tmp_path / "results.csv"):
        if row["attack"] == "sf" and row["status"] == "completed":
            value, label = 0.25 if row["aggregator"] == "mean" else 0.75, "<i>$^$ success"
            metric = {"name": "attack_success", "label": label, "higher": False, "share": True}
            declare(tmp_path / "runs" / row["run"], value, **metric)
    printed = CliRunner().invoke(app, ["report", str(tmp_path), "--score", "attack_success"]).stdout
    assert "record no <i>$^$ success: 12 runs (foe(99))" in printed
    first, second, _ = table(tmp_path / "ranking.csv")
    assert (first["aggregator"], first["worst_case"], second["worst_case"]) == (
        "mean",
        "0.25",
        "0.75",
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;$^$ success" in page and "<i>" not in page and "geometric" not in page
    assert (tmp_path / "figures/curves-1.png").exists()


def test_a_stopped_runs_page_has_its_scores_and_says_how_far_it_got(single, tmp_path):
    shutil.copytree(single, tmp_path, dirs_exist_ok=True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    summary |= {"status": "stopped", "rounds": 7, "test_accuracy": 0.625, "skipped_rounds": 2}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    write_run_report(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "stopped this run after 7 rounds of 12" in page and "<b>62.5%</b>" in page
    assert "Skipped rounds: 2." in page and "unfinished" not in page


def test_a_report_needs_only_the_stored_results(single):
    code = (
        "import sys, pathlib, simulations.report as report\n"
        "report.write_run_report(pathlib.Path(sys.argv[1]))\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, single], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("simulations.")}
    assert ours <= {"report", "storage", "config", "plugins"}
    assert not {"torch", "flwr", "pandas"} & set(loaded)


def test_the_minority_is_the_clients_with_the_rarest_labels(tmp_path):
    rows = ["a,0,9,1", "b,0,8,2", "c,0,0,5", "d,0,9,0", "e,1,0,0"]
    (tmp_path / "clients.csv").write_text("\n".join(["name,byzantine,label x,label y", *rows, ""]))
    (tmp_path / "weights.csv").write_text("round,0,1,2,3,4\n30,.3,.3,0,.2,.2\n40,.2,.2,.2,.2,.2\n")
    assert Record(tmp_path).minority.tolist() == [False, False, True, False, False]
    assert Record(tmp_path).minority_loss == pytest.approx(1 - 0.05 * 4)


def test_the_command_points_to_a_folder_with_results(swept):
    with pytest.raises(InputError, match=r"holds no run or sweep.*such as"):
        CliRunner().invoke(app, ["report", str(swept / "runs")], catch_exceptions=False)
