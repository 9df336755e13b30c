"""Runs the snippets of the README and the docs.

A page's blocks run in order, in one folder and one namespace. A block whose first line is a
comment with a file's name, such as `# net.py`, is saved under that name and not run. A TOML block
must be a valid experiment. A shell block runs only after the line `<!-- run -->`, and any block
is left out after `<!-- not run: the reason -->`.
"""

import doctest
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from simulations.cli import app
from simulations.config import Experiment
from simulations.storage.experiment_file import anchored, merge, read_values

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*.md")]
BLOCK = re.compile(
    r"(?:<!-- (run|not run)\b.*-->\s*)?^ *```(\w*)\n((?:.*\n)*?) *```$", re.MULTILINE
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def check_experiment(file):
    values = read_values(file)
    sweep = values.pop("sweep", {})
    Experiment.of(values)
    for key, choices in sweep.items():
        for choice in choices:
            cell = choice if isinstance(choice, dict) else {key: choice}
            Experiment.of(merge(values, anchored(cell, file.parent)))


def run_python(code, namespace):
    if not code.startswith(">>>"):
        exec(code, namespace)
        return
    test = doctest.DocTestParser().get_doctest(code, namespace, "snippet", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert not runner.run(test, clear_globs=False).failed
    namespace.update(test.globs)


def run_shell(code):
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["fl-robust"]:  # In this process, which has imported torch already.
            assert not app(words[1:], standalone_mode=False)
        else:
            subprocess.run(line, shell=True, check=True, timeout=120)


@pytest.mark.slow
@each_page
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        mark, language, code = block[1], block[2], textwrap.dedent(block[3])
        if mark == "not run":
            continue
        print(f"{page.name}, line {text.count(chr(10), 0, block.start()) + 1}")
        named = re.match(r"# ([\w-]+\.(?:py|toml))\n", code)
        file = tmp_path / (named[1] if named else "snippet")
        file.write_text(code, encoding="utf-8")
        if language == "toml":
            check_experiment(file)
        elif language == "python" and named:
            compile(code, file.name, "exec")
        elif language == "python":
            run_python(code, namespace)
        elif mark == "run":
            run_shell(code)


@each_page
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []
