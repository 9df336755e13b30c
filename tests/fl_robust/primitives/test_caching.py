"""A cached kernel lasts no longer than any code that went into it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fl_robust

ROOT = Path(fl_robust.__file__).parents[1]
PACKAGES = ("fl_robust", "strategies", "clients", "simulations")

SUMS = """
import numpy as np
from fl_robust.primitives import linear_kernels as rules
from simulations.models import linear_kernels as models

x, out = np.ones((1, 8)), np.zeros((2, 1, 1))
rules.distances(x, np.zeros(8), out[0], np.empty(0), (64, 0, 1))
models.predict(x[0], x, np.arange(1), out[1])
print(*out.ravel())
"""


@pytest.mark.slow
def test_an_upgrade_of_an_inlined_function_reaches_the_kernels(tmp_path):
    for name in ("fl_robust", "simulations"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))

    def sums():
        return subprocess.check_output([sys.executable, "-c", SUMS], cwd=tmp_path).split()

    assert sums() == [b"8.0"] * 2
    simd = tmp_path / "fl_robust/primitives/simd.py"
    simd.write_text(simd.read_text().replace("value = builder.fadd(*", "value = builder.fsub(*"))
    assert sums() == [b"0.0"] * 2


def test_kernels_use_no_code_that_their_cache_does_not_watch():
    sources = {file: file.read_text() for name in PACKAGES for file in (ROOT / name).rglob("*.py")}
    assert [file.name for file, text in sources.items() if "cache=True" in text] == ["caching.py"]
    kernels = [text for text in sources.values() if re.search(r"@kernel\n|\bcached\(", text)]
    assert len(kernels) > 10
    for module in re.findall(r"^(?:from|import) (\S+)", "".join(kernels), re.MULTILINE):
        assert module.startswith("fl_robust.primitives") or module.split(".")[0] not in PACKAGES
