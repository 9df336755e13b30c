"""Tables in each format, and what a folder or an archive holds besides its data."""

import contextlib
import gzip
import json
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from PIL import Image

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.loading import load_data
from simulations.data.newrows import prepare
from simulations.data.preprocessing import read_preprocessing
from simulations.deploy.survey import describe

FORMATS = [".csv.gz", ".tsv.bz2", ".xlsx", ".parquet"]
HEADER, ROWS = ["age", "dose", "y"], [[30 + i, 1.125 + i, "ab"[i % 2]] for i in range(6)]


def patients(seed, rows=20):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": pd.Series(rng.integers(20, 90, rows), dtype="Int64").mask(np.arange(rows) == 3),
            "dose": (rng.integers(1000, 9000, rows) * 2 + 1) / 1000,
            "level": rng.normal(size=rows).round(2).astype(np.float32).astype(str).astype(float),
            "ward": pd.Categorical(rng.choice(["east", "Süd", None], rows)),
            "smoker": rng.random(rows) < 0.5,
            "seen": pd.to_datetime(rng.choice(["2024-01-02", "2024-03-04"], rows)),
            "y": np.arange(rows) % 2,
        }
    )


def save(frame, path):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    elif path.suffix == ".parquet":
        frame.astype({"level": np.float32}).to_parquet(path)
    else:
        frame.to_csv(path, index=False, sep="\t" if ".tsv" in path.name else ",")
    return path


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def load(path, **keys):
    return load_data(DataSettings(**{"data": str(path), "target": "y"} | keys))


def same(one, other):
    return (one.fingerprint, one.preprocessing) == (other.fingerprint, other.preprocessing)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_format_reads_like_csv_to_train_test_describe_and_predict(tmp_path, suffix):
    plain, other = (
        [save(patients(seed), tmp_path / f"{seed}{end}") for seed in (0, 1)]
        for end in (".csv", suffix)
    )
    data = load(plain[0], test_data=str(plain[1]))
    assert same(data, load(other[0], test_data=str(other[1])))
    assert torch.equal(prepare(other[1], data.preprocessing), data.x_test)
    reports = [describe(DataSettings(data=str(path[0]), target="y")) for path in (plain, other)]
    assert reports[0] == reports[1]


def test_a_folder_may_mix_the_formats(tmp_path):
    for seed, name in enumerate(["St. Ann", "b", "c", "Test"]):
        save(patients(seed), tmp_path / "plain" / f"{name}.csv")
        save(patients(seed), tmp_path / "mixed" / f"{name}{FORMATS[seed - 1]}")
    data = load(tmp_path / "mixed")
    assert same(data, load(tmp_path / "plain"))
    assert (data.sites, data.left_out) == (("b", "c", "St. Ann"), [])


def test_a_folder_names_all_that_it_leaves_out(tmp_path):
    for name in "a.csv", "b.csv", "test.csv", "__old.csv", "2023/c.csv", "held.csv", ".d.csv":
        save(patients(0), tmp_path / name)
    for name in "e.xls", "README.txt", "~$b.xlsx":
        (tmp_path / name).touch()
    data = load(tmp_path, test_data=str(tmp_path / "held.csv"))
    named = {note.partition(": left out")[0] for note in data.left_out}
    assert named == {"test.csv", "__old.csv", "2023/", "e.xls", "README.txt"}
    assert data.sites == ("a", "b") and set(data.left_out) <= set(data.notes)
    assert "own test rows: left out" in load(tmp_path, test_fraction=0.5).left_out[-1]
    (tmp_path / "f.csv").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"Cannot read f\.csv"):
        load(tmp_path)


@pytest.mark.parametrize("suffix", FORMATS)
def test_one_name_in_two_formats_counts_once_or_is_refused(tmp_path, suffix):
    for seed, name in enumerate("ab"):
        save(patients(seed), tmp_path / f"{name}.csv")
    alone = load(tmp_path)
    save(patients(0), tmp_path / f"a{suffix}")
    data = load(tmp_path)
    assert same(data, alone) and data.left_out[0].startswith(f"a{suffix}: left out")
    for changed in patients(0).replace({"dose": {patients(0).dose[5]: 0}}), patients(0, 19):
        save(changed, tmp_path / f"a{suffix}")
        with pytest.raises(InputError, match=f"a.csv and a{suffix} have one name"):
            load(tmp_path)


def test_a_workbooks_table_is_found_among_titles_and_other_sheets(tmp_path):
    codebook = [["column", "meaning"], ["age", "years"], ["y", "the outcome"], ["dose", "mg"]]
    table = [["Patients, 2024"], [], HEADER, *ROWS[:3], [], *ROWS[3:], [], ["Source: registry"]]
    path = workbook(tmp_path / "t.xlsx", Codes=codebook, Data=table, Notes=[["Draft"]])
    data = load(path, test_fraction=0, standardize=False)
    assert data.x_train.tolist() == [row[:2] for row in ROWS]
    assert data.left_out[0].startswith("t.xlsx, sheet Codes, t.xlsx, sheet Notes: left out")


def test_a_cell_merged_over_rows_holds_for_each_of_them(tmp_path):
    rows = patients(0).dropna(subset="ward").sort_values(["y", "smoker"])
    rows.set_index(["y", "smoker", "dose"]).to_excel(tmp_path / "t.xlsx", merge_cells=True)
    rows.set_index(["y", "smoker", "dose"]).to_csv(tmp_path / "t.csv")
    assert same(load(tmp_path / "t.xlsx"), load(tmp_path / "t.csv"))


@pytest.mark.parametrize("target", ["y", "misspelt"])
def test_a_second_sheet_of_rows_is_refused(tmp_path, target):
    path = workbook(tmp_path / "t.xlsx", East=[HEADER, *ROWS], West=[[*HEADER[:2], target], *ROWS])
    with pytest.raises(InputError, match="sheets 'East' and 'West'"):
        load(path)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("#DIV/0!", "row 8, column 'dose' holds '#DIV/0!'"),
        (pd.Timestamp("2024-03-02"), "row 8, column 'dose' holds '2024-03-02'"),
        ("=A8*2", "cell B8 holds a formula without its result"),
        ("1,250", "holds '1,250', which may be a fraction or thousands"),
    ],
)
def test_a_damaged_cell_of_a_workbook_is_not_taken_for_an_empty_one(tmp_path, cell, message):
    with pytest.raises(InputError, match=message):
        load(workbook(tmp_path / "t.xlsx", Data=[HEADER, *ROWS, [40, cell, "a"]]))


def test_stored_numbers_keep_their_value_beside_text_with_decimal_commas(tmp_path):
    frame = pd.DataFrame({"a": [1.125, 2.375], "b": ["1,250", "2,500"], "y": ["p", "q"]})
    frame["c"] = [Decimal("3.125"), Decimal("4.625")]
    frame.set_index("y").to_parquet(tmp_path / "t.parquet")
    frame.astype({"c": float}).to_excel(tmp_path / "t.xlsx", index=False)
    for name in "t.parquet", "t.xlsx":
        with pytest.raises(InputError, match="Set decimal"):
            load(tmp_path / name)
        data = load(tmp_path / name, decimal=",", standardize=False)
        assert data.x_train.tolist() == [[1.125, 1.25, 3.125], [2.375, 2.5, 4.625]]
        assert torch.equal(prepare(frame, data.preprocessing, decimal=","), data.x_train)


def test_the_size_limit_counts_what_a_small_file_unpacks_to(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"x,y\n" + b"1,0\n2,1\n" * 100_000))
    (tmp_path / "lines.gz").write_bytes(gzip.compress(b"#" * 2_000_000 + b"\n1 1:1\n0 1:2\n"))
    pd.DataFrame({"x": np.zeros(200_000), "y": 1}).to_parquet(tmp_path / "t.parquet")
    book = openpyxl.load_workbook(workbook(tmp_path / "t.xlsx", Data=[HEADER, *ROWS]))
    book["Data"]["XFD5000"] = 1
    book.save(tmp_path / "t.xlsx")
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 10_000
        with pytest.raises(InputError, match="max_data_gb"):
            load(path, max_data_gb=0.001, target="y" if path.stem != "lines" else None)


def test_images_and_arrays_that_are_left_out_are_named(tmp_path):
    names = "train/a/1.png", "train/b/2.png", "test/a/3.png", "val/a/4.png", "train/5.png"
    for name in *names, "train/a/6.jfif", "train/__background__/7.png", "train/a/.DS_Store":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / name, "png")
    named = [note.partition(": left out")[0] for note in load(tmp_path, target=None).left_out]
    assert named == ["val/, train/__background__/", "train/5.png", "train/a/6.jfif"]
    splits = {f"{v}_{part}": np.arange(8) % 2 for part in ("train", "val", "test") for v in "xy"}
    np.savez(path := tmp_path / "set.npz", **splits)
    assert load(path, target=None).left_out[0].startswith("x_val, y_val: left out")
    train, test = load(path, target=None, test_data=str(path)).left_out
    assert train.startswith("x_val, y_val, x_test, y_test:") and test.startswith("x_train, y_tr")


def whole_file(folder, name):
    """Write a small file of this name, and return the keys that read it."""
    path, x, y = folder / name, np.random.default_rng(0).random((40, 30)), np.arange(40) % 2
    if name.endswith(".npz"):
        (np.savez if name == "plain.npz" else np.savez_compressed)(path, x=x, y=y)
    elif name == "lines.gz":
        path.write_bytes(gzip.compress("".join(f"{i % 2} 1:{i}\n" for i in range(40)).encode()))
    else:
        return {"path": save(patients(0), path)}
    return {"path": path, "target": None}


@pytest.mark.parametrize("name", ["plain.npz", "packed.npz", "lines.gz", "t.csv.gz", "t.xlsx"])
def test_a_damaged_file_is_refused_or_reads_as_before(tmp_path, name):
    keys, rng = whole_file(tmp_path, name), np.random.default_rng(0)
    whole, expected = keys["path"].read_bytes(), load(**keys).fingerprint
    for trial in range(45):
        at, size = rng.integers(min(len(whole), 200) if trial % 2 else len(whole)), 1 + trial % 5
        damage = rng.bytes(size) + whole[at + size :] if trial % 3 else b""
        keys["path"].write_bytes(whole[:at] + damage)
        try:
            assert load(**keys).fingerprint == expected
        except InputError as error:
            assert name in str(error)


def test_a_damaged_shape_and_a_cut_parquet_file_are_refused(tmp_path):
    keys = whole_file(tmp_path, "plain.npz")
    keys["path"].write_bytes(keys["path"].read_bytes().replace(b"(40, 30)", b"(40, 10)"))
    with pytest.raises(InputError, match="CRC"):
        load(**keys)
    path = save(patients(0), tmp_path / "t.parquet")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"Cannot read t\.parquet"):
        load(path)


def test_a_damaged_parquet_footer_never_aborts_the_process(tmp_path):
    pd.DataFrame({"x": [0.5, 1.5], "y": [0, 1]}).to_parquet(path := tmp_path / "t.parquet")
    whole = path.read_bytes()
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    for at in range(footer, footer + 60):
        for bit in 1, 2:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            with contextlib.suppress(InputError):
                load(path)


def scaling(classes=("a", "b"), **parts):
    return json.dumps({"target": {"classes": classes}, "scaling": {"shape": [3]} | parts})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000, "recursion"),
        ('{"format": ' + "9" * 5000 + "}", "digits"),
        (scaling(mean=[10**400]), "scaling.mean"),
        (scaling(shape=[10**50]), "too many"),
        (scaling(shape=[]), "no values"),
        (scaling(keep=[3]), "keep"),
        (scaling(std=[1, 2]), "mean and std"),
        (scaling(classes=["a", "a"]), "each listed once"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_damaged_preprocessing_is_refused(tmp_path, text, message):
    (tmp_path / "preprocessing.json").write_text(text)
    with pytest.raises(InputError, match=f"Cannot read the preprocessing.*{message}"):
        read_preprocessing(tmp_path / "preprocessing.json")
