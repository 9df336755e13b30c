import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data import csvfiles
from simulations.data.loading import load_data
from simulations.data.newrows import predictions, prepare

CLEAN = """\
site,weight,colour,income,is sick
north,1.5,red,1200,yes
south,2.25,blue,950,no
north,,red,31000,no
south,-4.125,,2500,yes
north,3,dark green,1000,yes
"""
INPUTS = [
    [1, 0, 1.5, 0, 0, 1, 1200],
    [0, 1, 2.25, 1, 0, 0, 950],
    [1, 0, 1.875, 0, 0, 1, 31000],
    [0, 1, -4.125, 0, 0, 0, 2500],
    [1, 0, 3, 0, 1, 0, 1000],
]
HEADER, *LINES = CLEAN.splitlines()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


@pytest.fixture
def table(tmp_path):
    def load(text, name="t.csv", saved_as="utf-8", **more):
        (tmp_path / name).write_bytes(text.encode(saved_as))
        keys = {"target": "is sick", "test_fraction": 0, "standardize": False} | more
        return load_data(DataSettings(data=str(tmp_path / name), **keys))

    return load


SAME = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200").replace("31000", "31.000"),
    "thousands spaces": EUROPEAN.replace("31000", "31\N{NO-BREAK SPACE}000"),
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("31000", '"31,000"'),
    "currency": CLEAN.replace("1200", "$1200").replace("-4.125", "(4.125)"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Patients, 2024\n\n" + CLEAN,
    "padded title": "is sick;;;;\n;;;;\n" + EUROPEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "footnote": CLEAN + "\nSource: the registry\n",
    "header twice": "\n".join([HEADER, *LINES[:2], HEADER, *LINES[2:]]),
    "target spelling": CLEAN.replace("is sick", " IS_Sick "),
    "value spelling": CLEAN.replace("red,31000,no", " RED ,31000,No."),
    "spaces and quotes": each_line(lambda line: '"' + line.replace(",", '", "') + '"'),
    "trailing separator": each_line(lambda line: line + ","),
    "trailing separator below the header": "\n".join([HEADER, *(line + "," for line in LINES)]),
    "empty column": CLEAN.replace("\n", ",\n").replace("sick,", "sick,notes"),
    "missing values": CLEAN.replace("north,,", "north,N/A,").replace("5,,", "5,?,"),
    "row numbers": "\n".join([f",{HEADER}", *(f"{i},{line}" for i, line in enumerate(LINES))]),
    "ids": "\n".join([f"PatientID,{HEADER}", *(f"p{i},{line}" for i, line in enumerate(LINES))]),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_table_as_people_save_it_reads_like_the_clean_one(table, text):
    data = table(text)
    assert data.x_train.tolist() == INPUTS
    assert data.y_train.tolist() == [1, 0, 0, 1, 1]


REFUSED = [
    (CLEAN.replace("2.25", "02.Feb"), {}, "row 3, column 'weight' holds '02.Feb'"),
    ("Title\n\n" + CLEAN.replace("950", "#REF!"), {}, "row 5, column 'income' holds '#REF!'"),
    (CLEAN.replace("950", "inf"), {}, "holds 'inf'"),
    (CLEAN.replace("2.25", '"2,25"'), {}, "holds '2,25'"),
    ("a;is sick\n1.200;yes\n950;no\n", {}, "row 2, column 'a' holds '1.200', which may be"),
    ('a,is sick\n"1,200",yes\n950,no\n', {}, "Set decimal"),
    (CLEAN.replace("dark green", "dark, green"), {}, "row 6 has more cells"),
    (CLEAN.replace("1.5", "1,5"), {}, "row 2 has more cells"),
    ("is sick,a,b\nyes,1,2\nno,3\n", {}, "row 3 has fewer cells"),
    (CLEAN.replace("blue", '"blue'), {}, "quote"),
    (CLEAN.replace("colour", "Weight"), {}, "two columns called"),
    (CLEAN + "Total,2.625,,36650,3\n", {}, "row 7.*summary"),
    ("1,2\n3,4\n", {}, "column names"),
    (HEADER, {}, "no rows"),
    ("", {}, "no header"),
    (CLEAN, {"target": "is sik"}, "Did you mean 'is sick'"),
    (CLEAN, {"target": None}, "Set target"),
    (CLEAN, {"ignore": "wieght"}, "Did you mean 'weight'"),
    (CLEAN, {"task": "regression"}, "row 2, column 'is sick' holds 'yes'"),
    (CLEAN, {"partition": "column('colour')"}, "row 5.*no client"),
    (CLEAN, {"max_data_gb": 1e-7}, "max_data_gb"),
    (CLEAN, {"saved_as": "utf-16"}, "Set encoding"),
    (CLEAN, {"saved_as": "utf-16-le"}, "Set encoding"),
    (CLEAN, {"encoding": "ansi-ish"}, "no text encoding"),
    ("day,is sick\n" + "".join(f"2024-01-{d:02},{d % 2}\n" for d in range(1, 31)), {}, "ignore"),
]


@pytest.mark.parametrize("long_text", [0, 10_000])
@pytest.mark.parametrize(("text", "more", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_damaged_or_ambiguous_table_is_refused_for_its_cause(
    table, text, more, message, long_text, monkeypatch
):
    monkeypatch.setattr(csvfiles, "_LONG_TEXT", long_text)
    with pytest.raises(InputError, match=message):
        table(text, **more)


def test_each_fix_that_a_message_names_works(table):
    assert table(CLEAN, saved_as="utf-16", encoding="utf-16").x_train.tolist() == INPUTS
    for mark, first in (".", 1.25), (",", 1250):
        assert table("a;is sick\n1.250;yes\n9;no\n", decimal=mark).x_train.tolist() == [
            [first],
            [9],
        ]
    for word, missing in ("lost", "lost"), ("-999.0", -999):
        text = CLEAN.replace("north,,", f"north,{word},")
        assert table(text, missing=missing).x_train.tolist() == INPUTS
    assert table(
        CLEAN.replace("950", "x"), features="income", categorical="income"
    ).x_train.shape == (5, 5)
    assert table(CLEAN, ignore="site,colour").x_train.shape == (5, 2)


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_the_quicker_reading_of_long_tables_gives_the_same(table, text, monkeypatch):
    monkeypatch.setattr(csvfiles, "_LONG_TEXT", 0)
    assert table(text).x_train.tolist() == INPUTS
    assert table(text, missing=2.25).x_train[1, 2] == 1.5


def test_damage_far_down_a_long_column_is_found(table):
    rows = [f"{i / 8},{i % 2}" for i in range(50_000)]
    rows[4321] = "1.2.3,1"
    with pytest.raises(InputError, match=re.escape("row 4323, column 'a' holds '1.2.3'")):
        table("a,is sick\n" + "\n".join(rows))


def test_nothing_is_fitted_on_the_test_rows(table, tmp_path):
    (tmp_path / "test.csv").write_text("is sick,income,colour,weight,site\nno,9e9,pink,,south\n")
    alone = table(CLEAN, standardize=True)
    data = table(CLEAN, standardize=True, test_fraction=None, test_data=str(tmp_path / "test.csv"))
    assert data.preprocessing == alone.preprocessing
    assert data.x_test[0, 2:6].tolist() == [alone.x_train[2, 2].item(), 0, 0, 0]
    assert data.x_train[:, 6].mean().item() == pytest.approx(0, abs=1e-6)


def test_a_column_gives_the_clients_and_is_hidden_from_the_model(table):
    data = table(CLEAN, partition="column(name='Site')")
    assert (data.sites, data.site_train.tolist()) == (("north", "south"), [0, 1, 0, 1, 0])
    assert data.x_train.tolist() == [row[2:] for row in INPUTS]
    assert "weight: number, -4.125 to 3; 1 empty cells count as 1.875" in data.notes


def test_a_folder_has_one_client_a_table_however_each_is_saved(tmp_path):
    (tmp_path / "site 2.csv").write_text("\n".join([HEADER, *LINES[:2]]))
    reordered = [line.split(";")[::-1] for line in EUROPEAN.splitlines()]
    (tmp_path / "site 10.TSV").write_text("\n".join(map("\t".join, reordered[:1] + reordered[3:])))
    (tmp_path / "~$site 2.csv").write_text("a lock file")
    keys = {"data": str(tmp_path), "target": "is sick", "test_fraction": 0, "standardize": False}
    keys["decimal"] = ","  # For -4,125. The first table's points need no help.
    data = load_data(DataSettings(**keys))
    assert (data.sites, data.site_train.tolist()) == (("site 2", "site 10"), [0, 0, 1, 1, 1])
    assert data.x_train.tolist() == INPUTS
    assert load_data(DataSettings(**keys, partition="iid")).sites is None
    (tmp_path / "third.csv").write_text("site,is sick\neast,no\n")
    with pytest.raises(InputError, match=r"third\.csv has no column 'weight'"):
        load_data(DataSettings(**keys))


def test_a_folders_test_table_is_no_client(tmp_path):
    for name in "train", "Test":
        (tmp_path / f"{name}.csv").write_text(CLEAN)
    data = load_data(DataSettings(data=str(tmp_path), target="is sick"))
    assert (len(data.x_train), len(data.x_test), data.sites) == (5, 5, None)
    (tmp_path / "train.csv").rename(tmp_path / "north.csv")
    assert load_data(DataSettings(data=str(tmp_path), target="is sick")).sites == ("north",)


def test_a_few_codes_among_words_are_categories_but_measurements_are_not(table):
    def column(cells):
        return "a,is sick\n" + "".join(f"{cell},{i % 2}\n" for i, cell in enumerate(cells))

    assert table(column(["low", "high"] * 20 + [0])).x_train.shape[1] == 3
    with pytest.raises(InputError, match="holds 'not measured'"):
        table(column(["not measured"] * 90 + [*range(10)]))


def test_a_saved_preprocessing_gives_one_site_the_same_inputs(table, tmp_path):
    whole = table(CLEAN, standardize=True)
    saved = tmp_path / "preprocessing.json"
    saved.write_text(json.dumps(whole.preprocessing))
    text = "INCOME;extra;Is Sick;colour;weight;site\n1200;x;YES;Red;1,5;north\n"
    text += "2500;y;yes;pink;-4,125;south"
    site = table(text, target=None, standardize=None, preprocessing=str(saved))
    assert torch.equal(site.x_train, whole.x_train[[0, 3]])
    assert (site.y_train.tolist(), site.classes) == ([1, 1], 2)
    for wrong, message in ("YES", "not among"), ("Red", "knows only blue"):
        with pytest.raises(InputError, match=message):
            table(text.replace(wrong, "other"), standardize=None, preprocessing=str(saved))


def test_new_rows_from_a_file_or_a_dataframe(table, tmp_path):
    data = table(CLEAN, standardize=True)
    frame = pd.read_csv(tmp_path / "t.csv").drop(columns="is sick").iloc[:, ::-1]
    frame.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    for rows in frame, tmp_path / "new.csv":
        assert torch.equal(prepare(rows, data.preprocessing), data.x_train)
    assert predictions(torch.tensor([[0.0, 1], [1, 0]]), data.preprocessing) == ["yes", "no"]


def test_the_real_wine_and_heart_tables(shared_data):
    def load(name, target, **more):
        path = shared_data / "tabular" / name
        return load_data(DataSettings(data=str(path), target=target, **more))

    wine = load("winequality-red.csv", "quality", test_fraction=0, standardize=False)
    plain = pd.read_csv(shared_data / "tabular/winequality-red.csv", sep=";").to_numpy()
    np.testing.assert_allclose(wine.x_train, plain[:, :-1], rtol=1e-7)
    assert (wine.y_train + 3).tolist() == plain[:, -1].tolist()
    assert load("winequality-red.csv", "alcohol").classes is None
    by_site = "column('dataset_location')"
    heart = load("heart_disease_uci.csv", "heart_disease_status", partition=by_site)
    assert heart.sites == ("Cleveland", "Hungary", "Switzerland", "VA Long Beach")
    assert (heart.x_train.shape, len(heart.x_test), heart.classes) == ((736, 25), 184, 5)
    with pytest.raises(InputError, match="Set encoding"):
        load("heart_disease_excel_damaged.csv", "num")
    with pytest.raises(InputError, match=r"row 2, column 'oldpeak' holds '02\."):
        load("heart_disease_excel_damaged.csv", "num", encoding="cp1251")
