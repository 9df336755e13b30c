"""Sites' labels and categories, wherever sites meet: in a simulation and in a survey."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.loading import load_data
from simulations.data.newrows import prepare
from simulations.data.spellings import check_labels
from simulations.deploy.survey import describe, merge


def tables(folder, held, column):
    """Write a table for each site, with its names in `column`. The last site is called odd."""
    frames = {}
    for i, names in enumerate(held):
        rows = pd.DataFrame({"x": np.arange(12) / 4, "y": ["p", "q"] * 6})
        rows[column] = np.resize(names.split(","), 12)
        frames[site := "odd" if i == len(held) - 1 else f"clinic{i}"] = rows
        rows.to_csv(folder / f"{site}.csv", index=False)
    return frames


def found(preprocessing, column):
    columns = {c["name"]: c.get("categories") for c in preprocessing.get("columns") or ()}
    return preprocessing["target"]["classes"] if column == "y" else columns[column]


def from_a_folder(folder, held, column, **keys):
    tables(folder, held, column)
    return found(
        load_data(DataSettings(data=str(folder), target="y", **keys)).preprocessing, column
    )


def from_a_column(folder, held, column, **keys):
    rows = pd.concat(tables(folder, held, column), names=["site"]).reset_index("site")
    rows.to_csv(path := folder / "all.csv", index=False)
    settings = DataSettings(data=str(path), target="y", partition="column(site)", **keys)
    return found(load_data(settings).preprocessing, column)


def from_a_function(folder, held, column, **keys):
    labels = {site: rows.y.tolist() for site, rows in tables(folder, held, column).items()}
    (folder / "own.py").write_text(
        "import numpy as np\ndef load():\n"
        f"    return {{k: (np.ones((12, 2)), np.array(y)) for k, y in {labels}.items()}}"
    )
    return load_data(DataSettings(data=f"{folder}/own.py:load", **keys)).class_names


def from_a_survey(folder, held, column, **keys):
    reports = {
        site: describe(DataSettings(data=f"{folder}/{site}.csv", target="y", **keys))
        for site in tables(folder, held, column)
    }
    return found(merge(reports, 0, keys.get("distinct", ()))[0].model_dump(), column)


WAYS = [from_a_folder, from_a_column, from_a_survey, from_a_function]
RESPELT = [
    "no,yes no,yes N,Y",
    "no,yes N,Y 0,1",
    "0,1 0,1 FALSE,TRUE",
    "no,yes no,yes Y",
    "no,yes no,Y",
    "no,yes nein,ja",
    "no,yes,unknown N,Y,U",
    "female,male F,M",
    "benign,malignant B,M",
    "benign,malignant M",
    "setosa,virginica Iris-setosa,Iris-virginica",
    "smoker,non-smoker smoker,nonsmoker",
    "0,1 0,1 -1,1",
]
RECODED = [
    "benign,malignant 2,4",
    "0,1 0,1 ill,well",
    "no,yes normal,abnormal",
    "good,bad good,bad good,bad gut,schlecht",
]
DIFFERENT = [
    "cat,dog cat,dog bird,fish",
    "cat,dog dog,bird bird,fish",
    "0,1 0,1 0,1 2,3",
    "-1,0 0,1 -1,1",
    "-1 0 1",
    "ill well",
    "no,yes yes no,yes,maybe",
    "F,G N,O T,Y",
    "car,bus cart,bus",
    "smoker non-smoker",
    "A+,B+ A-,B- AB,O",
    "grade1,grade2 grade10,grade20",
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("held", RESPELT + RECODED)
def test_labels_in_another_spelling_are_refused_and_the_site_is_named(tmp_path, way, held):
    with pytest.raises(InputError, match=r"The labels may be the same .* in odd\. Spell"):
        way(tmp_path, held.split(), "y")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("held", DIFFERENT)
def test_sites_may_hold_different_classes(tmp_path, way, held):
    assert set(way(tmp_path, held.split(), "y")) == set(held.replace(" ", ",").split(","))


@pytest.mark.parametrize("way", WAYS[:3])
def test_a_columns_categories_are_checked_as_labels_are(tmp_path, way):
    for held in RESPELT + DIFFERENT + RECODED:
        (folder := tmp_path / held).mkdir()
        if held in RESPELT:
            with pytest.raises(InputError, match=r"The categories of ward .* in odd\. Spell"):
                way(folder, held.split(), "ward", categorical="ward")
        else:
            categories = way(folder, held.split(), "ward", categorical="ward")
            assert set(categories) == set(held.replace(" ", ",").split(","))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("held", ["no,yes N,Y", RECODED[-1]])
def test_distinct_says_that_they_do_differ(tmp_path, way, held):
    assert len(way(tmp_path, held.split(), "y", distinct=held.split()[-1].split(","))) == 4


@pytest.mark.parametrize("seed", range(20))
def test_no_split_of_one_set_of_classes_is_refused(seed):
    rng = np.random.default_rng(seed)
    animals = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship"]
    for classes in animals, range(-3, 40), "ABCDEFGHIJKLMNOPQRSTUVWXYZ":
        names, size = list(map(str, classes)), rng.integers(1, 5)
        check_labels({f"site {i}": set(rng.choice(names, size).tolist()) for i in range(25)}, ())


@pytest.mark.parametrize("held", ["no,yes N,Y", "0,1 1,2", "cat,dog,fish Katze,Hund", "a,b A,B"])
def test_test_rows_in_another_spelling_are_refused(tmp_path, held):
    train, test = (np.array(names.split(",") * 4) for names in held.split())
    arrays = {"x_train": np.ones(len(train)), "x_test": np.ones(len(test))}
    np.savez(tmp_path / "set.npz", **arrays, y_train=train, y_test=test)
    for name in [f"train/{name}" for name in train] + [f"test/{name}" for name in test]:
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / "images" / name / "1.png")
    for read in load_data, describe:
        for name in "set.npz", "images":
            with pytest.raises(InputError, match="in the test rows"):
                read(DataSettings(data=str(tmp_path / name)))


def test_spellings_that_were_pooled_into_one_table_are_refused(tmp_path):
    with pytest.raises(InputError, match="N, no, Y, yes in odd"):
        from_a_folder(tmp_path, ["no,yes,N,Y"], "y")


def test_a_preprocessings_categories_count_as_a_sites(tmp_path):
    frames = tables(tmp_path, ["no,yes", "N,Y"], "smoker")
    fitted = load_data(DataSettings(data=str(tmp_path / "clinic0.csv"), target="y")).preprocessing
    (saved := tmp_path / ".preprocessing.json").write_text(json.dumps(fitted))
    with pytest.raises(InputError, match="n, y in odd"):
        load_data(DataSettings(data=str(tmp_path), preprocessing=str(saved)))
    with pytest.raises(InputError, match="n, y in the new rows"):
        prepare(pd.concat(frames.values()).iloc[12:], saved)
    new = pd.DataFrame({"x": [1, 1], "smoker": ["YES", "former"]})
    assert prepare(new, saved)[:, 1:].tolist() == [[0, 1], [0, 0]]


def test_a_survey_keeps_classes_that_a_site_tells_apart_by_case(tmp_path):
    np.savez(tmp_path / "set.npz", x=np.ones(8), y=np.array(["A", "a"] * 4))
    report = describe(DataSettings(data=str(tmp_path / "set.npz")))
    assert merge({"east": report, "west": report}, 0)[0].target.classes == ("A", "a")


def test_clients_that_number_their_own_classes_are_refused(tmp_path):
    for name in "east/cat", "east/dog", "west/dog", "west/fish":
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / name / "1.png")
    (tmp_path / "own.py").write_text(
        "from torchvision.datasets import ImageFolder\n"
        "def load(data_dir):\n"
        "    return {site: ImageFolder(f'{data_dir}/{site}') for site in ('east', 'west')}"
    )
    with pytest.raises(InputError, match="client west has the label 0 for its class 'dog'"):
        load_data(DataSettings(data=f"{tmp_path}/own.py:load", data_dir=str(tmp_path)))
