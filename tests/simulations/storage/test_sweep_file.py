import pytest

from fl_robust.errors import InputError
from simulations.sweep import Sweep, load_sweep

DEFENCES = [{"aggregator": "median", "lr": 0.3}, {"aggregator": "krum", "lr": [0.1, 0.2]}]


def cells(overrides=(), base=None, **lists):
    sweep = Sweep.of((base or {}) | {"sweep": lists}, overrides)
    return [tuple(cell.values.values()) for cell in sweep.cells]


def test_the_grid_is_the_product_with_the_first_list_slowest():
    assert cells(attack=["sf", "ipm"], seed=[0, 1]) == [
        ("sf", 0),
        ("sf", 1),
        ("ipm", 0),
        ("ipm", 1),
    ]


def test_tables_vary_keys_together():
    assert cells(defence=DEFENCES) == [("median", 0.3), ("krum", 0.1), ("krum", 0.2)]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("aggregator=median", [("median", 0.3)]),
        ("aggregator=[median, mda]", [("median", 0.3), ("mda", 0.1)]),
        ("lr=0.5", [("median", 0.5), ("krum", 0.5)]),
        ("LR=[1, 2]", [("median", 1), ("median", 2), ("krum", 1), ("krum", 2)]),
    ],
)
def test_an_override_chooses_tables_by_their_first_key_and_replaces_the_others(override, expected):
    assert cells([override], defence=DEFENCES) == expected


def test_overrides_pin_replace_and_add_lists():
    assert cells(["seed=7"], seed=[0, 1]) == [(7,)]
    assert cells(["seed=[2,3]", "rounds=5"], seed=[0]) == [(2,), (3,)]
    assert cells(['attack=[sf, "alie(z=1)", gaussian(1, mean=2),]'], seed=[0]) == [
        (0, "sf"),
        (0, "alie(z=1)"),
        (0, "gaussian(1, mean=2)"),
    ]


def test_also_adds_cells_and_exclude_takes_them_out():
    assert cells(
        aggregator=["mean", "median"],
        attack=["sf", "ipm"],
        also=[{"attack": "none", "aggregator": "mean"}, {"attack": "sf"}],
        exclude=[{"aggregator": "mean", "attack": ["sf", "ipm"]}],
    ) == [("median", "sf"), ("median", "ipm"), ("mean", "none")]


def test_lists_can_be_values_and_an_empty_text_unsets():
    assert cells(lr_milestones=[[1], [1, 2]]) == [([1],), ([1, 2],)]
    assert cells(schedule=[{"lr_milestones": [1, 2]}]) == [([1, 2],)]
    assert cells(["lr_milestones=[3, 4]"], lr_milestones=[[1], [2]]) == [([3, 4],)]
    assert cells(["lr_milestones=[[3], [4, 5]]"]) == [([3],), ([4, 5],)]
    assert cells(base={"f": 2}, f=["", 3]) == [(None,), (3,)]


def test_a_swept_head_count_replaces_the_other():
    sweep = Sweep.of({"clients": 9, "sweep": {"honest": [4, 5]}})
    assert [(c.experiment.clients, c.experiment.honest) for c in sweep.cells] == [
        (None, 4),
        (None, 5),
    ]
    assert sweep.base.clients is None
    assert cells(base={"clients": 9}, seed=[0], also=[{"honest": 4}]) == [
        (0, None, 9),
        (0, 4, None),
    ]


def test_a_name_depends_on_the_experiment_alone():
    one = Sweep.of({"lr": 0.3, "rounds": 5, "sweep": {"seed": [1]}})
    other = Sweep.of({"seed": 1, "workers": 3, "sweep": {"lr": [0.1, 0.3, 0.3]}})
    assert len(other.cells) == 2 and one.cells[0].name == other.cells[1].name
    assert len({cell.name for cell in Sweep.of({"sweep": {"rounds": [5, 6]}}).cells}) == 2


def test_paths_are_relative_to_the_file_or_to_where_the_command_runs(tmp_path, monkeypatch):
    (tmp_path / "study").mkdir()
    file = tmp_path / "study/a.toml"
    file.write_text('[sweep]\ndata = ["a.csv", "digits"]\nnet = [{model = "n.py:build"}]')
    monkeypatch.chdir(tmp_path)
    assert load_sweep(file).cells[0].values == {
        "data": str(tmp_path / "study/a.csv"),
        "model": f"{tmp_path}/study/n.py:build",
    }
    found = [cell.values["data"] for cell in load_sweep(file, ["data=[b.csv,mnist]"]).cells]
    assert found == [str(tmp_path / "b.csv"), "mnist"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "nothing to sweep"),
        ({"seed": [0, 1]}, "move it under"),
        ({"sweep": [1]}, r"says \[sweep\]"),
        ({"sweep": {"seed": []}}, "seed is empty"),
        ({"sweep": {"seeds": [0]}}, "Did you mean 'seed'"),
        ({"sweep": {"lr": [0.1, -1]}}, "lr = -1"),
        ({"sweep": {"device": ["cpu", "cuda"]}}, "whole sweep"),
        ({"sweep": {"lr": [1], "defence": DEFENCES}}, "lr is swept twice"),
        ({"sweep": {"seed": [0], "also": ["none"]}}, "takes tables"),
        ({"sweep": {"seed": [0], "exclude": [{"sed": 0}]}}, "Did you mean 'seed'"),
        ({"sweep": {"seed": [0], "exclude": [{"seed": 0}]}}, "leaves no cell"),
        ({"sweep": {key: list(range(1, 99)) for key in ("seed", "f", "rounds")}}, "Split it"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(InputError, match=message):
        Sweep.of(values)
