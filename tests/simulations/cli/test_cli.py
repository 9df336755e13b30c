import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fl_robust import InputError
from simulations.cli import app
from simulations.cli.common import split_words
from simulations.storage.experiment_file import load_experiment
from simulations.sweep import load_sweep
from tests.simulations.runs import command


def test_the_main_job_learns_beside_a_users_own_clients_py(tmp_path):
    for name in ("clients.py", "strategies.py"):
        (tmp_path / name).write_text("raise SystemExit('wrong module')")
    done = command("run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "summary.json").read_text())["test_accuracy"] >= 0.85
    assert "Completed after 300 rounds" in done.stdout and str(folder) in done.stdout


def test_bad_input_gets_one_line_and_no_traceback(tmp_path):
    done = command("run", "ronuds=3", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (
        2,
        "Error: Unknown key 'ronuds'. Did you mean 'rounds'?\n",
    )


def test_help_loads_nothing_heavy():
    code = "import sys, simulations.cli; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "typer" in modules and not {"torch", "flwr", "numpy", "pandas"} & set(modules)


def test_list_names_everything():
    output = CliRunner().invoke(app, ["list"]).output
    for name in (
        "trimmed_mean",
        "mkls",
        "nnm",
        "alie",
        "dirichlet",
        "vgg11",
        "cifar10",
        "eval_every",
    ):
        assert name in output


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "sub").mkdir()
    (file := tmp_path / "sub/e.toml").write_bytes(
        "\ufeffData = 'in\\é.csv'\r\nhonest = 4\r\n".encode()
    )
    experiment = load_experiment(file, ["clients=9", "attack=ipm(epsilon=10)"])
    assert experiment.data == str(tmp_path / "sub/in/é.csv")
    assert (experiment.clients, experiment.honest, experiment.attack) == (
        9,
        None,
        "ipm(epsilon=10)",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"data = mnist", "straight quotes"),
        (b'data = "C:\\Users\\me.csv"', "backslashes"),
        (b'data = "data\\train.csv"', "single quotes"),
        ("seed = 1".encode("utf-16"), "UTF-8"),
        (b"[sweep]\nseed = [1, 2]", "fl-robust sweep"),
        (b"seed = 1\nSeed = 2", "twice"),
        (b"", "is empty"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(tmp_path, content, message):
    (tmp_path / "e.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_experiment(tmp_path / "e.toml")


def test_the_tables_preset_asks_for_tables():
    result = CliRunner().invoke(app, ["deploy", "local", "tables"])
    assert "needs data=... and target=..." in str(result.exception)


@pytest.mark.parametrize(("until", "said"), [(2, True), (1, False)])
def test_a_sleeper_who_never_strikes_is_pointed_out(tmp_path, until, said):
    keys = ["model=logreg", "rounds=2", f"attack=sleeper(until={until})"]
    result = CliRunner().invoke(app, ["run", *keys, "--out", str(tmp_path)])
    assert result.exit_code == 0 and ("stay honest for all 2 rounds" in result.stdout) == said


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 1000 + "]" * 1000, "over 50 levels"),
        ("[" * 100 + "]" * 100, "over 50 levels"),
        ("{a=" * 1000 + "1" + "}" * 1000, "over 50 levels"),
        ("{" + "a." * 100_000 + "a=1}", "over 50 levels"),
        ("9" * 5000, "over 100 digits"),
        ("9" * 101, "over 100 digits"),
        ("0x" + "f" * 5000, "over 100 digits"),
        (f"'cuda:{'9' * 5000}'", "over 100 digits"),
    ],
    ids=lambda text: text[:15],
)
def test_toml_past_the_limits_is_refused_wherever_it_is_written(tmp_path, value, message):
    (tmp_path / "run.toml").write_text(f"seed = {value}")
    (tmp_path / "sweep.toml").write_text(f"[sweep]\nseed = [0, {value}]")
    for read in (
        lambda: load_experiment(tmp_path / "run.toml"),
        lambda: load_experiment(None, [f"seed={value}"]),
        lambda: load_sweep(tmp_path / "sweep.toml"),
        lambda: load_sweep(None, [f"seed=[0, {value}]"]),
    ):
        with pytest.raises(InputError, match=message):
            read()


def test_a_seed_of_128_bits_is_within_the_limits():
    assert load_experiment(None, [f"seed={2**128}"]).seed == 2**128


def test_the_first_word_is_a_file_only_if_it_can_be_one(tmp_path):
    long = f"seed={list(range(2000))}"
    assert split_words([long, "lr=1"]) == (None, [long, "lr=1"])
    (file := tmp_path / "lr=1.toml").touch()
    assert split_words([str(file), long]) == (file, [long])


def test_a_path_in_nobodys_home_is_refused():
    with pytest.raises(InputError, match="Cannot follow the path"):
        load_experiment(None, ["data=~$patients.csv"])
