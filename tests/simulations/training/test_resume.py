import errno
import random
import re
import shutil
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest

from fl_robust import InputError
from simulations.data.newrows import load_model
from simulations.runner import Run, run_experiment
from simulations.storage.experiment_file import load_experiment
from simulations.storage.files import locked
from simulations.storage.run_folder import LOGS
from tests.simulations.runs import COMMAND, command, results, run, small, wait_for, words

STATEFUL = [
    {"aggregator": "bucketing+centered_clipping", "clients": 12, "attack": "mimic(target=spread)"},
    {"algorithm": "fedavg", "local_steps": 2, "server_momentum": 0.5, "attack": "bf"},
    {
        "clients": 10,
        "clients_per_round": 7,
        "drop_rate": 0.2,
        "augment": True,
        "attack": "gaussian",
    },
]


@pytest.mark.parametrize("keys", STATEFUL)
def test_raising_rounds_gives_the_run_that_was_never_stopped(tmp_path, keys):
    run(tmp_path / "whole", **keys)
    for rounds in (3, 5, 11, 12):
        run(tmp_path / "pieces", rounds=rounds, **keys)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


@pytest.mark.parametrize("seconds", [0, 1000])
def test_a_stopped_run_resumes_to_the_same_files(tmp_path, seconds):
    def stop(progress):
        round_ = progress.round
        if round_ == 10:
            raise KeyboardInterrupt

    run(tmp_path / "whole", **STATEFUL[2])
    with pytest.raises(KeyboardInterrupt):
        Run.of(small(checkpoint_seconds=seconds, **STATEFUL[2]), tmp_path / "cut").execute(
            on_round=stop
        )
    run(tmp_path / "cut", **STATEFUL[2])
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


@pytest.mark.slow
def test_sigkill_at_any_moment_loses_nothing(tmp_path):
    keys = STATEFUL[0] | {"rounds": 400}
    run(tmp_path / "whole", **keys)
    arguments = ["run", *words(checkpoint_seconds=0, **keys), "--out", tmp_path / "cut"]
    metrics, generator = tmp_path / "cut/metrics.csv", random.Random(0)
    for rows in (2, 20, 40):
        with subprocess.Popen([COMMAND, *arguments], stdout=subprocess.DEVNULL) as process:
            wait_for(
                lambda n=rows: metrics.exists() and metrics.read_text().count("\n") > n, process
            )
            time.sleep(generator.random() / 50)
            process.kill()
    assert command(*arguments).returncode == 0
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch):
    run(tmp_path / "whole")
    run(tmp_path / "start", rounds=5)
    replace, room = Path.replace, 0

    def fill(self, target):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(self, target)

    for writes in range(6):
        folder, room = shutil.copytree(tmp_path / "start", tmp_path / str(writes)), writes
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(Path, "replace", fill)
            run(folder)
        assert not list(folder.glob("*partial*")) and (folder / "model.safetensors").stat().st_size
        run(folder)
        assert results(folder) == results(tmp_path / "whole")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"seed": 1}, "its seed is 0, not 1"), ({"rounds": 4}, "already trained 12")],
)
def test_another_experiments_folder_is_left_alone(tmp_path, keys, message):
    summary = run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        run(tmp_path, **keys)
    assert run(tmp_path, workers=3) == summary
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["metrics.csv", "summary.json", "model.safetensors", "experiment.toml"]
)
def test_a_strangers_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="Choose another --out"):
        run(tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_two_commands_cannot_share_a_folder(tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="Another command"):
        run(tmp_path)


def test_changed_data_is_not_resumed(tmp_path):
    rows = [f"{i % 2} 1:{i / 50} 2:{i % 2}\n" for i in range(50)]
    (data := tmp_path / "rows.svm").write_text("".join(rows))
    run(tmp_path / "out", data=str(data), rounds=2)
    data.write_text("".join(rows[1:]))
    with pytest.raises(InputError, match="has changed"):
        run(tmp_path / "out", data=str(data), rounds=4)


def test_a_damaged_checkpoint_is_named(tmp_path):
    run(tmp_path, rounds=2)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"\0" * 20)
    with pytest.raises(InputError, match="is damaged"):
        run(tmp_path)


def test_a_change_to_any_byte_of_a_checkpoint_is_found_or_harmless(tmp_path):
    run(tmp_path / "whole", rounds=3)
    run(tmp_path / "start", rounds=2)
    whole, generator = (tmp_path / "start/checkpoint.safetensors").read_bytes(), random.Random(0)
    places = [*generator.sample(range(2000), 8), *generator.sample(range(len(whole)), 8)]
    for place in [*places, whole.index(b'2, \\"seconds'), len(whole) - 1]:
        folder = shutil.copytree(tmp_path / "start", tmp_path / "damaged", dirs_exist_ok=True)
        damaged = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        (folder / "checkpoint.safetensors").write_bytes(damaged)
        before = contents(folder)
        try:
            run(folder, rounds=3)
        except InputError as error:
            assert "is damaged" in str(error) and contents(folder) == before
        else:  # the checksum's own key
            assert results(folder) == results(tmp_path / "whole")


@pytest.mark.parametrize("name", ["model.safetensors", "clients.csv", "preprocessing.json"])
@pytest.mark.parametrize("keys", [{}, {"aggregator": "mean", "attack": "ipm(1e38)"}])
def test_a_deleted_result_is_restored(tmp_path, name, keys):
    summary, expected = run(tmp_path, **keys), results(tmp_path)
    assert summary["status"] == ("diverged" if keys else "completed")
    saved = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    assert run(tmp_path, **keys)["model_sha256"] == summary["model_sha256"]
    assert results(tmp_path) == expected and (tmp_path / name).read_bytes() == saved


def test_another_model_is_neither_passed_off_nor_overwritten(tmp_path):
    run(tmp_path)
    model = tmp_path / "model.safetensors"
    model.write_bytes(changed := model.read_bytes()[:-40] + bytes(40))
    for use in (run, lambda folder: run(folder, rounds=20), load_model):
        with pytest.raises(InputError, match="not the model that the run saved"):
            use(tmp_path)
    assert model.read_bytes() == changed


@pytest.mark.parametrize("rounds", [12, 20])
def test_an_edit_to_the_runs_own_experiment_file_is_named(tmp_path, rounds):
    run(tmp_path)
    file = tmp_path / "experiment.toml"
    file.write_text(file.read_text().replace("\nlr = 0.1", "\nlr = 0.5"))
    with pytest.raises(InputError, match=r"edited: the run's lr is 0\.1, not 0\.5"):
        run_experiment(load_experiment(file, [f"rounds={rounds}"]), tmp_path)


def test_a_run_goes_on_when_its_data_has_moved_and_its_file_says_where(tmp_path):
    (data := tmp_path / "rows.svm").write_text("".join(f"{i % 2} 1:{i}\n" for i in range(50)))
    run(tmp_path / "out", data=str(data), rounds=2)
    moved, file = data.rename(tmp_path / "out/rows.svm"), tmp_path / "out/experiment.toml"
    file.write_text(file.read_text().replace(str(data), str(moved)))
    assert run(tmp_path / "out", data=str(moved))["rounds"] == 12


def test_another_runs_checkpoint_is_refused(tmp_path):
    for lr in (0.1, 0.2):
        run(tmp_path / str(lr), lr=lr, rounds=2)
    shutil.copy(tmp_path / "0.2/checkpoint.safetensors", tmp_path / "0.1")
    with pytest.raises(InputError, match="belongs to another run"):
        run(tmp_path / "0.1")


SAVED_AGAIN = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "no last newline": lambda text: text.rstrip(),
    "blank lines": lambda text: text.replace(b"\n", b"\n\n") + b",,,\n",
    "fewer digits": lambda text: re.sub(rb"(\.\d{3})\d+", rb"\1", text),
    "quoted": lambda text: re.sub(rb"[^,\n]+", rb'"\g<0>"', text),
}


@pytest.mark.parametrize("save", SAVED_AGAIN.values(), ids=SAVED_AGAIN)
def test_logs_that_were_saved_again_go_on(tmp_path, save):
    run(tmp_path / "whole", **STATEFUL[2])
    run(tmp_path / "cut", rounds=7, **STATEFUL[2])
    for name in LOGS:
        (tmp_path / "cut" / name).write_bytes(save((tmp_path / "cut" / name).read_bytes()))
    run(tmp_path / "cut", **STATEFUL[2])
    for name in LOGS:
        found, expected = (pd.read_csv(tmp_path / folder / name) for folder in ("cut", "whole"))
        pd.testing.assert_frame_equal(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda lines: [line.replace(",", ";") for line in lines], "other columns or separators"),
        (lambda lines: [f"{line},note" for line in lines], "other columns"),
        (lambda lines: lines[:1] + lines[2:], "lost rows"),
        (lambda lines: lines[:1] + lines[:0:-1], "their order"),
        (lambda lines: [], "lost rows"),
    ],
)
def test_a_log_that_was_edited_is_named_and_left_alone(tmp_path, edit, cause):
    run(tmp_path, eval_every=1, rounds=5)
    metrics = tmp_path / "metrics.csv"
    metrics.write_text("\n".join(edit(metrics.read_text().splitlines())))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"metrics.csv has .*{cause}"):
        run(tmp_path, eval_every=1)
    assert contents(tmp_path) == before
