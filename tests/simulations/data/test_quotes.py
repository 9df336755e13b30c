import csv
import io

import numpy as np
import pandas as pd
import pytest

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.loading import load_data
from simulations.data.tables import read_table_files

WORDS = ["tall", "Main St", "see chart", "follow up", "12", "left arm", "5 ft", "Smith"]


def load(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    keys = {"target": "y", "ignore": "note", "test_fraction": 0}
    return load_data(DataSettings(data=str(tmp_path / "t.csv"), **keys))


def random_table(rng):
    """Return rows with a header, in which `note` and `y` may be anywhere."""
    count = rng.integers(8, 150)
    columns = {
        "age": rng.integers(20, 90, count),
        "dose": rng.normal(0, 3, count).round(2),
        "ward": rng.choice(["east", "west", ""], count),
        "note": rng.choice(WORDS, count),
        "y": np.sort(rng.permutation(count) % 2).astype(str),
    }
    columns["y"] = np.array(["ill", "well"])[columns["y"].astype(int)]
    names = rng.permutation(list(columns)[rng.integers(2) :]).tolist()
    return [names, *([str(columns[name][i]) for name in names] for i in range(count))]


@pytest.mark.parametrize("seed", range(60))
def test_two_stray_quotes_are_refused_wherever_they_are(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows, separator = random_table(rng), rng.choice(list(",;\t"))
    first = rng.integers(1, len(rows) - 1)
    last = first + 1 if seed % 3 == 0 else rng.integers(first + 1, len(rows))
    opens, closes = rng.integers(len(rows[0]), size=2) if seed % 2 else [rows[0].index("note")] * 2
    rows[first][opens] = '"' + rows[first][opens]
    rows[last][closes] += '"'
    with pytest.raises(InputError, match=f"row {first + 1}: the quote .* only {last - first} line"):
        load(tmp_path, "\n".join(map(separator.join, rows)))


@pytest.mark.parametrize("seed", range(60))
def test_real_cells_of_several_lines_are_read(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows, text = random_table(rng), io.StringIO()
    clean = load(tmp_path, "\n".join(map(",".join, rows)))
    for row in rows[1::3]:
        lines = (", ".join(rng.choice(WORDS, rng.integers(5))) for _ in range(rng.integers(2, 6)))
        row[rows[0].index("note")] = "\n".join(lines)
    csv.writer(text).writerows(rows)
    assert load(tmp_path, text.getvalue()).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("count", "notes", "row"),
    [
        (100, {20: '"', 21: '"'}, 22),
        (100, {20: '"tall', 60: '"a, quoted cell"'}, 22),
        (100, {-1: '"note', 50: '5ft"'}, 1),
        (40_000, {5: '"tall', 39_000: '5ft"'}, 7),
    ],
    ids=["ditto marks", "closed by a real cell", "in the header", "a long way apart"],
)
def test_other_ways_to_swallow_rows(tmp_path, count, notes, row):
    lines = [f"{'ab'[i % 2]},{i / 8},{notes.get(i, 'x')}" for i in range(count)]
    with pytest.raises(InputError, match=f"row {row}: the quote"):
        load(tmp_path, "\n".join([f"y,age,{notes.get(-1, 'note')}", *lines]))


def test_a_header_of_two_lines_and_inch_marks_are_read(tmp_path):
    lines = [f'{i},{i % 9} ft 3",{"ab"[i % 2]}' for i in range(30)]
    assert len(load(tmp_path, "\n".join(['"age,\nyears",note,y', *lines])).x_train) == 30


@pytest.mark.parametrize("columns", [["speaker", "text"], ["text", "speaker"]])
def test_real_verse_with_its_commas_and_line_breaks(shared_data, tmp_path, columns):
    speeches = pd.read_json(shared_data / "text/shakespeare.jsonl", lines=True)
    speeches[columns].to_csv(tmp_path / "t.csv", index=False)
    (table,) = read_table_files([tmp_path / "t.csv"], ["speaker"], DataSettings())
    assert table.cells.text.tolist() == speeches.text.tolist()
