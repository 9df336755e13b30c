"""No run or sweep returns, or goes on from, the result of code that has changed."""

import json
import sys

import pytest

import fl_robust
from fl_robust import InputError
from simulations.data.newrows import load_model
from simulations.plugins.imports import imported_files
from simulations.sweep import Sweep, run_sweep
from tests.simulations.plugins.test_loading import write
from tests.simulations.runs import SMALL, run

RULE = """
import fl_robust
{imports}

@fl_robust.register_rule("signed")
def signed(x, f):
    return {sign} * x.median(0).values
"""
# How the plug-in reaches the sign, and the file that holds it.
WAYS = {
    "neighbour": ("import leaf", "leaf.SIGN", "leaf"),
    "two deep": ("from middle import SIGN", "SIGN", "leaf"),
    "package": ("import parts", "parts.SIGN", "parts__in__leaf"),
    "no __init__": ("from loose import leaf", "leaf.SIGN", "loose__in__leaf"),
    "in a function": (
        "def sign():\n    from . import leaf\n    return leaf.SIGN",
        "sign()",
        "leaf",
    ),
    "by name": ("import importlib", "importlib.import_module('leaf').SIGN", "leaf"),
    "computed": (
        "from importlib import import_module\nWHICH = 'leaf'",
        "import_module(f'loose.{WHICH}').SIGN",
        "loose__in__leaf",
    ),
    "another folder": (
        "import sys\nsys.path.append(__file__[:-7] + 'lib')\nimport far",
        "far.SIGN",
        "lib__in__far",
    ),
}


@pytest.fixture(autouse=True)
def own_imports_and_rules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for registry in (fl_robust.RULES, fl_robust.ATTACKS):
        monkeypatch.setattr(registry, "_factories", dict(registry))
    yield
    for name in ("leaf", "loose", "loose.leaf", "far"):
        sys.modules.pop(name, None)


def plugin(folder, imports="import leaf", sign="leaf.SIGN", holder="leaf"):
    write(folder, mine=RULE.format(imports=imports, sign=sign), middle="from leaf import *")
    write(folder, parts__in____init__="from .leaf import SIGN", **{holder: "SIGN = +1"})
    return {"plugins": str(folder / "mine.py"), "aggregator": "signed", "rounds": 2}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_an_edited_import_is_named_and_its_new_code_runs(tmp_path, way):
    keys = plugin(tmp_path, *way)
    first = run(tmp_path / "a", **keys)
    write(tmp_path, unrelated="raise SystemExit")
    assert run(tmp_path / "a", **keys) == first
    write(tmp_path, **{way[2]: "SIGN = -1"})
    for rounds in (2, 3):
        with pytest.raises(InputError, match=r"The module \S*(leaf|far) has changed"):
            run(tmp_path / "a", **keys | {"rounds": rounds})
    assert run(tmp_path / "b", **keys)["train_loss"] > first["train_loss"]
    write(tmp_path, **{way[2]: "SIGN = +1\r\n"})
    assert run(tmp_path / "a", **keys) == first


def test_a_module_that_the_program_imported_before_its_edit_is_loaded_again(tmp_path):
    keys = plugin(tmp_path, "import far", "far.SIGN", "lib__in__far")
    sys.path.append(str(tmp_path / "lib"))
    __import__("far")
    write(tmp_path, lib__in__far="SIGN = -0")
    assert run(tmp_path / "a", **keys)["train_loss"] > 2.3


def test_an_edited_plugin_runs_as_it_is_now(tmp_path):
    keys = plugin(tmp_path, "", "+1")
    first = run(tmp_path / "a", **keys)
    write(tmp_path, mine=RULE.format(imports="", sign="-1").replace("def signed", "def other"))
    assert run(tmp_path / "b", **keys)["train_loss"] > first["train_loss"]
    write(tmp_path, mine="")
    with pytest.raises(InputError, match="Unknown rule"):
        run(tmp_path / "c", **keys)


def test_a_models_edit_keeps_the_plugin_beside_it(tmp_path):
    net = "from torch.nn import *\ndef build(): return Sequential(Flatten(), Linear(64, 10))"
    keys, losses = plugin(tmp_path) | {"model": f"{tmp_path}/net.py:build"}, set()
    for i, source in enumerate((net, net.replace("10)", "10), Tanh()"))):
        write(tmp_path, net=source)
        losses.add(run(tmp_path / str(i), **keys)["train_loss"])
    assert len(losses) == 2


def test_a_saved_model_is_not_loaded_into_edited_code(tmp_path):
    net = "from torch.nn import *\nimport act\nbuild = Sequential(Flatten(), Linear(64, 10), act.A)"
    write(tmp_path, net=net, act="import torch\nA = torch.nn.ReLU()")
    run(tmp_path / "a", model=f"{tmp_path}/net.py:build", **plugin(tmp_path))
    (tmp_path / "mine.py").unlink()
    assert str(load_model(tmp_path / "a")[-1]) == "ReLU()"
    write(tmp_path, act="import torch\nA = torch.nn.Tanh()")
    with pytest.raises(InputError, match="The module act has changed"):
        load_model(tmp_path / "a")


def test_only_the_users_own_modules_count(tmp_path):
    write(tmp_path, leaf="", script="", nets__in____init__="", nets__in__a="from .. import leaf")
    write(tmp_path, net="import os, torch.nn, fl_robust, absent, nets.a\nfrom clients import *")
    write(tmp_path, leaf="import net\nif __name__ == '__main__':\n    import script")
    assert imported_files(tmp_path / "net.py").keys() == {".nets", ".nets.a", ".leaf"}


CELL = """
import dataclasses, functools, torch, fl_robust
SCALE, OPTIONS, SHIFT, LOG = 1, {"power": 1}, torch.zeros(1), []

@functools.cache
def factor():
    return 1.0

def scaled(by):
    return lambda x: by * x

inner = scaled(1)

@fl_robust.register_rule("mine")
def mine(x, f, tau: float = 1.0):
    LOG.append(len(x))
    return inner(x.median(0).values) * SCALE * tau * factor() * OPTIONS["power"] + SHIFT

@fl_robust.named(fl_robust.ATTACKS, "theirs")
@dataclasses.dataclass
class Theirs(fl_robust.Attack):
    def forge(self, view):
        return view.mean() * -3
"""
IN_NOTEBOOK = {"aggregator": "nnm+mine", "attack": "noisy(theirs)", "rounds": 2}


def run_cell(source, names=None):
    exec(source, names := names or {"__name__": "__main__"})
    return names


@pytest.mark.parametrize(
    "cell",
    [
        *(CELL.replace(*edit) for edit in [("median(0)", "max(0)"), ("-3", "-4")]),
        *(CELL.replace(*edit) for edit in [("= 1.0)", "= 2.0)"), ("return 1.0", "return 2.0")]),
        *("SCALE = 2", "OPTIONS['power'] = 2", "SHIFT += 1", "inner = scaled(2)"),
    ],
    ids=["body", "attack", "default", "helper", "global", "dict", "tensor", "closure"],
)
def test_a_rule_that_a_notebook_has_changed_does_not_return_the_old_result(tmp_path, cell):
    names = run_cell(CELL)
    first = run(tmp_path, **IN_NOTEBOOK)
    assert names["LOG"] and run(tmp_path, **IN_NOTEBOOK) == first
    run_cell("\n\n" + CELL, names)
    assert run(tmp_path, **IN_NOTEBOOK) == first
    run_cell(cell, names)
    with pytest.raises(InputError, match=r"The (rule mine|attack theirs) has changed"):
        run(tmp_path, **IN_NOTEBOOK)


def sweep(folder, **keys):
    return run_sweep(Sweep.of(SMALL | keys | {"workers": 1, "sweep": {"seed": [0, 1]}}), folder)


def test_a_finished_sweep_notices_an_edited_import_or_rule(tmp_path):
    keys, names = plugin(tmp_path), run_cell(CELL)
    for folder, own in (("a", keys), ("b", IN_NOTEBOOK)):
        rows = sweep(tmp_path / folder, **own)
        assert sweep(tmp_path / folder, **own) == rows and "code_fingerprints" not in rows[0]
    write(tmp_path, leaf="SIGN = -1")
    run_cell("SCALE = 2", names)
    for folder, own in (("a", keys), ("b", IN_NOTEBOOK)):
        with pytest.raises(InputError, match=r"(module leaf|rule mine) has changed"):
            sweep(tmp_path / folder, **own)


def test_a_sweep_with_all_new_cells_notices_an_edited_import(tmp_path):
    keys = plugin(tmp_path)
    sweep(tmp_path / "a", **keys)
    write(tmp_path, leaf="SIGN = -1")
    with pytest.raises(InputError, match="module leaf has changed"):
        run_sweep(Sweep.of(SMALL | keys | {"sweep": {"seed": [2]}}), tmp_path / "a")


def test_a_sweep_does_not_go_on_with_code_that_was_edited_under_it(tmp_path):
    def edit(progress):
        if progress.cell:
            write(tmp_path, leaf="SIGN = -1")

    keys = plugin(tmp_path)
    grid = Sweep.of(SMALL | keys | {"workers": 1, "sweep": {"seed": [0, 1]}})
    first, second = run_sweep(grid, tmp_path / "a", on_progress=edit)
    assert (first["status"], second["status"]) == ("completed", "failed")
    assert "module leaf is not as it was" in second["reason"]
    write(tmp_path, leaf="SIGN = +1")
    assert [row["status"] for row in run_sweep(grid, tmp_path / "a")] == ["completed"] * 2


def test_a_finished_sweep_notices_other_data_from_its_function(tmp_path):
    load = "import leaf, torch\ndef load(): return torch.eye(leaf.N), torch.arange(leaf.N) % 2"
    write(tmp_path, rows=load, leaf="N = 80")
    keys = {"data": f"{tmp_path}/rows.py:load", "partition": "iid", "rounds": 1}
    assert sweep(tmp_path / "a", **keys) == sweep(tmp_path / "a", **keys)
    write(tmp_path, leaf="N = 90")
    with pytest.raises(InputError, match=r"rows\.py has changed"):
        sweep(tmp_path / "a", **keys)


def test_a_sweep_restores_a_deleted_model(tmp_path):
    rows = sweep(tmp_path, rounds=2)
    (model := tmp_path / "runs" / rows[0]["run"] / "model.safetensors").unlink()
    assert sweep(tmp_path, rounds=2) == rows and model.exists()


def test_a_run_that_recorded_no_imports_goes_on_and_records_them(tmp_path):
    keys = plugin(tmp_path)
    summary = run(tmp_path / "a", **keys)
    recorded = summary.pop("code_fingerprints")
    (tmp_path / "a/summary.json").write_text(json.dumps(summary))
    assert run(tmp_path / "a", **keys) == summary
    assert run(tmp_path / "a", **keys | {"rounds": 3})["code_fingerprints"] == recorded
