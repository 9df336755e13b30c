import pytest

collect_ignore = ["extensions"]  # plug-ins, which the experiments load by their paths

PLUGIN = """
import fl_robust

@fl_robust.register_rule("midrange")
def midrange(x, f):
    ordered = x.sort(0).values
    return (ordered[f] + ordered[-f - 1]) / 2

@fl_robust.register_attack("halve", omniscient=False)
def halve(own, f):
    return own[0] / 2
"""


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    """A user's file that registers the rule `midrange` and the attack `halve`."""
    path = tmp_path_factory.mktemp("plugin") / "mine.py"
    path.write_text(PLUGIN)
    return path
