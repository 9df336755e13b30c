import random
import sys

import numpy as np
import pytest
import torch

from fl_robust.errors import InputError
from simulations.plugins.loading import load_module, load_object, seeded


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('__in__', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_a_file_runs_once_and_takes_bound_arguments(tmp_path):
    write(tmp_path, **{"my net.v2": "def build(a=1, b=2):\n    return a, b"})
    path = tmp_path / "my net.v2.py"
    assert load_module(path) is load_module(str(path))
    assert load_object(f"{path}:build(5, b='x')")() == (5, "x")


def test_neighbours_are_found_by_every_form_of_import(tmp_path):
    write(
        tmp_path,
        net="import importlib, parts.deep\nfrom helper import A\nfrom . import helper\n"
        "from loose.leaf import D\n"
        "def values():\n    import late\n"
        "    return A, helper.A, parts.B, late.C, D, importlib.import_module('by_name').E",
        helper="A = 1",
        parts__in____init__="from parts.deep import B",
        parts__in__deep="from helper import A\nB = A + 1",
        late="C = 3",
        loose__in__leaf="D = 4",
        by_name="E = 5",
    )
    assert load_object(f"{tmp_path}/net.py:values")() == (1, 1, 2, 3, 4, 5)


def test_two_folders_keep_their_own_neighbours(tmp_path):
    for name in "ab":
        write(tmp_path / name, net="from utils import WHO", utils="from loose.who import WHO")
        write(tmp_path / name, loose__in__who=f"from json import loads\nWHO = {name!r}")
        (tmp_path / name / "json").mkdir()
    assert [load_object(f"{tmp_path}/{name}/net.py:WHO") for name in "ab"] == ["a", "b"]


def test_neighbours_with_our_names_serve_the_user_and_replace_nothing(tmp_path):
    write(tmp_path, net="from clients import MINE", clients="from strategies import MINE")
    write(tmp_path, strategies="MINE = 7")
    assert load_object(f"{tmp_path}/net.py:MINE") == 7
    assert not any(hasattr(__import__(name), "MINE") for name in ("clients", "strategies"))


def test_our_names_are_still_found_beside_a_neighbour_called_the_same(tmp_path):
    write(tmp_path, plugin="from simulations import plugins", simulations="OTHER = 1")
    assert load_object(f"{tmp_path}/plugin.py:plugins") is sys.modules["simulations.plugins"]


def test_errors_name_the_users_line_and_a_repaired_file_loads(tmp_path):
    write(tmp_path, net="import broken", broken="\n1 / 0")
    with pytest.raises(InputError, match=r"broken\.py, line 2: ZeroDivisionError"):
        load_module(tmp_path / "net.py")
    write(tmp_path, net="def build(): ...")
    with pytest.raises(InputError, match="Did you mean 'build'"):
        load_object(f"{tmp_path}/net.py:biuld")
    with pytest.raises(InputError, match="no file"):
        load_object(f"{tmp_path}/absent.py:build")
    with pytest.raises(InputError, match=r"file\.py:name"):
        load_object("mse")


def test_seeded_repeats_and_leaves_the_global_streams_alone():
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    with seeded(1):
        expected = draw(), draw()
    with seeded(1):
        first = draw()
        with seeded(2):
            assert draw() != expected[1]
        assert (first, draw()) == expected
