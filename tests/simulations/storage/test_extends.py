"""Experiment and sweep files that extend one another."""

import pytest

from fl_robust import InputError
from simulations.storage.experiment_file import load_experiment
from simulations.sweep import Sweep, load_sweep

GRID = """
rounds = 5
[sweep]
seed = [0, 1]
defence = [{aggregator = "median", lr = 0.3}, {aggregator = "krum", lr = [0.1, 0.2]}]
attack = ["sf"]
"""


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        file.write_text(text)
        return file

    return write


def test_keys_override_along_a_chain_and_an_empty_text_drops_one(write):
    write("a.toml", "rounds = 5\nlr = 0.5\nf = 1\nclients = 9\nseed = 3")
    write("b.toml", 'extends = "a.toml"\nlr = 0.2\nhonest = 4')
    found = load_experiment(write("c.toml", 'Extends = "b.toml"\nf = ""\nrounds = 6'), ["seed=8"])
    assert found.model_dump(exclude_unset=True) == {"rounds": 6, "lr": 0.2, "honest": 4, "seed": 8}


def test_each_path_is_relative_to_the_file_that_holds_it(write, tmp_path):
    write(
        "base/a.toml",
        'loss = "l.py:f"\n[sweep]\ndata = ["a.csv"]\nplugins = "p.py, q.py"\n'
        'net = [{model = "n.py:f", mods = ["m.py:a", "m.py:b"]}]\nalso = [{data = "b.csv"}]',
    )
    file = write("own/b.toml", "extends = '..\\base\\a.toml'\nmetric = 'm.py:f'")
    first, second = (cell.experiment for cell in load_sweep(file).cells)
    assert (first.data, second.data) == (f"{tmp_path}/base/a.csv", f"{tmp_path}/base/b.csv")
    assert [str(file.path.relative_to(tmp_path)) for file in first.code_files()] == [
        *("base/p.py", "base/q.py", "base/n.py", "base/l.py"),
        *("own/m.py", "base/m.py", "base/m.py"),
    ]


@pytest.mark.parametrize(
    ("text", "keys", "first", "count"),
    [
        ("", "seed aggregator lr attack", (0, "median", 0.3, "sf"), 6),
        ("[sweep]\nseed = [7]", "seed aggregator lr attack", (7, "median", 0.3, "sf"), 3),
        ("[sweep]\nf = [1, 2]", "seed aggregator lr attack f", (0, "median", 0.3, "sf", 1), 12),
        ("seed = 7\nlr = 0.5", "aggregator attack", ("median", "sf"), 2),
        ("aggregator = 'krum'", "seed lr attack", (0, 0.1, "sf"), 4),
        ("seed = ''\n[sweep]\ndefence = ''", "attack", ("sf",), 1),
        ("[sweep]\naggregator = ['krum']", "seed aggregator lr attack", (0, "krum", 0.1, "sf"), 4),
        (
            "[sweep]\naggregator = ['krum', 'mda']\nlr = [1]",
            "seed aggregator attack lr",
            (0, "krum", "sf", 1),
            4,
        ),
        (
            "[sweep]\nattack = ['ipm']\nseed = [7]",
            "attack aggregator lr seed",
            ("ipm", "median", 0.3, 7),
            3,
        ),
    ],
)
def test_lists_are_replaced_added_fixed_and_dropped(write, text, keys, first, count):
    write("a.toml", GRID)
    sweep = load_sweep(write("b.toml", f"extends = 'a.toml'\n{text}"))
    assert sweep.keys == tuple(keys.split()) and sweep.name == "b"
    assert (tuple(sweep.cells[0].values.values()), len(sweep.cells)) == (first, count)


def test_also_and_exclude_are_inherited_or_replaced(write, tmp_path):
    write("a.toml", "[sweep]\nseed = [0, 1]\nalso = [{seed = 2}]\nexclude = [{seed = 0}]")
    for own, seeds in [({}, [1, 2]), ({"also": ""}, [1]), ({"exclude": []}, [0, 1, 2])]:
        sweep = Sweep.of({"extends": "a.toml", "sweep": own}, folder=tmp_path)
        assert [cell.experiment.seed for cell in sweep.cells] == seeds


@pytest.mark.parametrize(
    "text", ["sweep = ''", "seed = 1\naggregator = 'median'\nlr = 1\nattack = 'sf'"]
)
def test_a_single_run_can_extend_a_sweep(write, text):
    write("a.toml", GRID)
    assert load_experiment(write("b.toml", f"extends = 'a.toml'\n{text}")).rounds == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends = 'own.toml'", r"circle: own\.toml -> own\.toml"),
        ("extends = 'back.toml'", r"circle: own\.toml -> back\.toml -> own\.toml"),
        ("extends = 'gone.toml'", r"own\.toml, extends names .*gone\.toml"),
        ("extends = '.'", "no such file"),
        (f"extends = '{'x' * 5000}'", "no such file"),
        ("extends = ['a.toml']", "must name one file"),
        ("extends = '0.toml'", "over 20 files"),
        ("extends = 'a.toml'\nrouds = ''", "Did you mean 'rounds'"),
        ("extends = 'a.toml'\n[sweep]\ndefense = ''", "Did you mean 'defence'"),
        ("[sweep]\nseed = [0]\nextends = 'a.toml'", r"above \[sweep\]"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_named(write, text, message):
    write("a.toml", GRID)
    write("back.toml", "extends = './own.toml'")
    for i in range(30):
        write(f"{i}.toml", f"extends = '{i + 1}.toml'")
    with pytest.raises(InputError, match=message):
        load_sweep(write("own.toml", text))
