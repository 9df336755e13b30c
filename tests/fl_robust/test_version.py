import tomllib
from pathlib import Path

import fl_robust


def test_pyproject_repeats_the_version_because_flower_refuses_a_dynamic_one():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert tomllib.loads(text)["project"]["version"] == fl_robust.__version__
