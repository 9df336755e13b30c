import subprocess
import sys

from simulations.config import DataSettings
from simulations.storage.experiment_file import absolute_paths


def test_importing_the_settings_loads_nothing_heavy():
    code = "import sys, simulations.config; print({'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_paths_are_anchored_and_names_are_not(tmp_path):
    values = {"data": r"tables\a.csv", "model": r"..\net.py:build(width=2)", "seed": 1}
    assert absolute_paths(values, tmp_path / "study") == {
        "data": str(tmp_path / "study/tables/a.csv"),
        "model": f"{tmp_path / 'net.py'}:build(width=2)",
        "seed": 1,
    }
    names = {"data": "CIFAR-10", "model": "mlp(dropout=0.5)", "data_dir": None}
    assert absolute_paths(names, tmp_path) == names


def test_columns_are_given_as_a_list_a_string_or_a_number():
    settings = DataSettings(ignore="id, full name", features=[1, "b"], missing=-999, target=2020)
    assert settings.ignore == ("id", "full name")
    assert (settings.features, settings.missing, settings.target) == (("1", "b"), ("-999",), "2020")
