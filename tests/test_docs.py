"""Runs the snippets of the README and the docs, and checks their links and generated pages.

A page's blocks run in order, in one empty folder and one Python namespace.

- A block whose first line is a comment with a file's name, such as `# net.py`, is saved under that
  name. A `diff` block with such a line edits that file.
- A `toml` block must be a valid experiment or sweep, unless it is a `pyproject.toml`.
- Any other `python` block is executed.
- Each line of an `sh` block is a command that must succeed.
- In a `console` block, commands start with `$ `. Each other line must be in the command's output.
  `...` stands for any text, a percentage may be off by three points, and other numbers by anything.
- After `<!-- keeps running -->`, the commands run in the background until the page ends.
- A block after `<!-- not run: the reason -->` is left out.
"""

import contextlib
import doctest
import re
import shlex
import socket
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

from simulations.cli import app
from simulations.config import Experiment
from simulations.storage.experiment_file import read_values
from simulations.sweep import load_sweep
from tests.simulations.runs import wait_for
from tests.superlink import flwr_run

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("examples/*.md")]
PAGES += [ROOT / "README.md", ROOT / "CHANGELOG.md"]
BLOCK = re.compile(
    r"(?:<!-- (keeps running|not run)\b.*-->\s*)?^ *```(\w*)\n((?:.*\n)*?) *```$", re.MULTILINE
)
NUMBER = r"\d+(?:[.,]\d+)*"
TUTORIAL_ADDRESS = "127.0.0.1:9443"
PERCENT_TOLERANCE = 3


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    return BLOCK.finditer(page.read_text(encoding="utf-8"))


def check_toml(file):
    if file.name == "pyproject.toml":
        tomllib.loads(file.read_text(encoding="utf-8"))
    elif "sweep" in (values := read_values(file)):
        load_sweep(file)
    else:
        Experiment.of(values)


def apply_diff(file, diff):
    lines = [line if line.strip() else " \n" for line in diff.splitlines(keepends=True)[1:]]
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    text = file.read_text(encoding="utf-8")
    assert text.count(old) == 1
    file.write_text(text.replace(old, new), encoding="utf-8")


def run_python(code, namespace):
    if not code.startswith(">>>"):
        exec(code, namespace)
        return
    test = doctest.DocTestParser().get_doctest(code, namespace, "snippet", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert not runner.run(test, clear_globs=False).failed
    namespace.update(test.globs)


def commands(code, language):
    """Return the words of each command in a block, with the lines of output shown for it."""
    found = []
    for line in code.replace("\\\n", " ").splitlines():
        if language == "sh" or line.startswith("$ "):
            found.append((shlex.split(line.removeprefix("$ "), comments=True), []))
        elif line.strip():
            found[-1][1].append(line)
    return [(words, shown) for words, shown in found if words]


def lines_not_printed(shown, output):
    """Return those lines of a page's output that the real output lacks."""
    output = output.replace(f"{Path.cwd()}/", "")
    printed = [" ".join(line.split()) for line in output.splitlines()]

    def is_printed(line):
        line = " ".join(line.split())
        parts = re.split(rf"(\.\.\.|{NUMBER}%?)", line)
        wildcards = [
            ".*" if part == "..." else f"({NUMBER})%" if part.endswith("%") else NUMBER
            for part in parts[1::2]
        ]
        pattern = "".join(
            re.escape(a) + b for a, b in zip(parts[::2], [*wildcards, ""], strict=True)
        )
        percentages = [float(number) for number in re.findall(rf"({NUMBER})%", line)]
        return any(
            all(
                abs(float(real) - stated) <= PERCENT_TOLERANCE
                for real, stated in zip(match.groups(), percentages, strict=True)
            )
            for candidate in printed
            if (match := re.fullmatch(pattern, candidate))
        )

    return [line for line in shown if not is_printed(line)]


def run_command(words, capfd, tmp_path_factory):
    """Run a command that must succeed, and return its output."""
    capfd.readouterr()
    match words:
        case ["fl-robust", *arguments]:  # In this process, which has imported torch already.
            assert not app(arguments, standalone_mode=False)
        case ["scripts/run", *arguments]:  # Without its installation.
            assert not app(["run", *arguments], standalone_mode=False)
        case ["flwr", "run", folder, "--stream", *options]:
            return flwr_run(folder, tmp_path_factory.mktemp("flwr"), *options)
        case _:
            subprocess.run(words, check=True, timeout=120)
    return "".join(capfd.readouterr())


def start_commands(found, stack, logs):
    """Start commands that run until `stack` closes, and wait for the output shown for each."""
    started = []
    for index, (words, shown) in enumerate(found):
        log = logs / f"{index}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(words, stdout=stream, stderr=subprocess.STDOUT)
        stack.callback(process.wait, timeout=60)
        stack.callback(process.terminate)
        started.append((process, shown, log))
    for process, shown, log in started:
        wait_for(lambda s=shown, f=log: not lines_not_printed(s, f.read_text()), process)


@pytest.mark.slow
@each_page([page for page in PAGES if any(blocks(page))])
def test_the_snippets_run(page, tmp_path, tmp_path_factory, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("COLUMNS", "100")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    namespace = {"__name__": "__main__"}
    with contextlib.ExitStack() as background:
        for block in blocks(page):
            mark, language = block[1], block[2]
            code = textwrap.dedent(block[3]).replace(TUTORIAL_ADDRESS, address)
            if mark == "not run":
                continue
            place = f"{page.name}, line {block.string.count(chr(10), 0, block.start()) + 1}"
            print(place)
            named = re.match(r"# ([\w-]+\.(?:py|toml))\n", code)
            file = tmp_path / (named[1] if named else "snippet")
            if language == "diff":
                apply_diff(file, code)
            elif language == "toml":
                file.write_text(code, encoding="utf-8")
                check_toml(file)
            elif language == "python" and named:
                file.write_text(code, encoding="utf-8")
                compile(code, file.name, "exec")
            elif language == "python":
                run_python(code, namespace)
            elif mark == "keeps running":
                logs = tmp_path_factory.mktemp("logs")
                start_commands(commands(code, language), background, logs)
            elif language in ("sh", "console"):
                for words, shown in commands(code, language):
                    output = run_command(words, capfd, tmp_path_factory)
                    assert not lines_not_printed(shown, output), f"{place} printed:\n{output}"


def test_shown_output_is_compared_with_the_real_output():
    output = "round 25/300:  test accuracy 81.0%, train loss 0.5\nResults runs/a-1f\n"
    shown = ["round 25/300: test accuracy 80.2%, train loss 0.512", "...", "Results runs/a-..."]
    wrong = ["round 25/300: test accuracy 70.0%, ...", "Results", "Result ..."]
    assert lines_not_printed(shown + wrong, output) == wrong


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_the_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []


def test_the_generated_reference_is_up_to_date():
    # In a process of its own, since other tests add rules and attacks to the registries.
    command = [sys.executable, "-m", "scripts.make_reference", "--check"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
