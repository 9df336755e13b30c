"""Plug-ins as people first write them: they repeat exactly, or the mistake is named."""

import pytest

from fl_robust import InputError
from tests.simulations.runs import results, run

CARELESS = """
import numpy as np
import torch

import fl_robust
from strategies import RobustSGD

def attack(name, **methods):
    fl_robust.named(fl_robust.ATTACKS, name)(type(name, (fl_robust.Attack,), methods))

attack("shuffles", poison=lambda self, x, y, classes: (x, y[torch.randperm(len(y))]))
attack("overwrites", forge=lambda self, view: view.honest.x.neg_().mean(0))
attack("too_many", forge=lambda self, view: view.honest.x.numpy())
attack("misspelt", poisen=lambda self, x, y, classes: (x, y))
attack("only_x", poison=lambda self, x, y, classes: x)
attack("beyond", poison=lambda self, x, y, classes: (x, y + 1))

@fl_robust.register_attack("lagging")
def lagging(honest, f, state, generator):
    last, state["last"] = state.get("last", honest[0]), honest.mean(0)
    return -last.numpy() * generator.random()

@fl_robust.register_attack("lagging_alone", omniscient=False)
def lagging_alone(own, f, state):
    return state.setdefault("first", own[0])

@fl_robust.register_rule("any_row")
def any_row(x, f):
    return x[np.random.randint(len(x))] + torch.randn(x.shape[1]) / 100

@fl_robust.register_rule("past_the_end")
def past_the_end(x, f):
    return x[100]

class Counting(RobustSGD):
    scale = 1 / 3

    def configure_train(self, server_round, arrays, config, grid):
        self.lr = self.scale = self.scale * 0.9
        return super().configure_train(server_round, arrays, config, grid)

    def state_dict(self):
        return super().state_dict() | {"scale": self.scale, "unused": np.ones(2)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.scale = float(state["scale"])

class NoSuper(RobustSGD):
    def state_dict(self):
        return {"mine": 1}

class OwnOptions(RobustSGD):
    def __init__(self, **options):
        super().__init__(f=2, lr=0.5)

class Legacy(RobustSGD):
    def aggregate_fit(self, server_round, results, failures): ...

def no_reply(message, context, call_next):
    call_next(message, context)

def wrong_key(message, context, call_next):
    return message.content["weights"]
"""


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    """Return the keys with which a run takes these names from a file of careless code."""
    (file := tmp_path_factory.mktemp("careless") / "careless.py").write_text(CARELESS)
    return lambda keys: (
        {"plugins": [str(file)]}
        | {
            key: f"{file}:{name}" if key in ("strategy", "mods") else name
            for key, name in keys.items()
        }
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"attack": "shuffles", "model": "lenet5", "workers": 3},
        {"attack": "noisy(lagging)"},
        {"aggregator": "any_row"},
        {"strategy": "Counting"},
    ],
)
def test_random_draws_and_state_in_plug_ins_resume_exactly(tmp_path, careless, keys):
    run(tmp_path / "whole", **careless(keys))
    run(tmp_path / "cut", **careless(keys), rounds=7)
    run(tmp_path / "cut", **careless(keys))
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"attack": "overwrites"}, "overwrites wrote to the honest updates"),
        ({"attack": "too_many"}, r"returned shape \(5, 650\). It must return shape \(650,\) or"),
        ({"attack": "misspelt"}, "Give its class a forge or a poison method"),
        ({"attack": "only_x"}, "must return two tensors"),
        ({"attack": "beyond"}, "labels outside the classes 0 to 9"),
        ({"attack": "lagging_alone"}, "only an omniscient attack can"),
        ({"aggregator": "past_the_end"}, r"Round 1 failed at careless.py, line \d+: IndexError"),
        ({"strategy": "NoSuper"}, r"must include super\(\).state_dict"),
        ({"strategy": "OwnOptions"}, r"pass \*\*options on"),
        ({"strategy": "Legacy"}, "aggregate_fit belongs to Flower's legacy strategies"),
        ({"mods": "no_reply"}, "A mod returned NoneType"),
        ({"mods": "wrong_key"}, r"KeyError: 'weights' \(.*careless.py, line"),
    ],
)
def test_a_mistake_in_a_plug_in_is_named(tmp_path, careless, keys, words):
    with pytest.raises(InputError, match=words):
        run(tmp_path, **careless(keys))
