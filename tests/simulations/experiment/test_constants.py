"""Frozen weights are neither sent, aggregated nor checkpointed."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from fl_robust import InputError
from simulations.runner import Run
from tests.simulations.runs import results, run, small, words
from tests.simulations.test_extensions import FOLDER, FROZEN

NET = """
import numpy as np
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self, in_features, num_classes, follow_from=None, unseeded=False):
        super().__init__(in_features, num_classes)
        self.teacher = nn.Parameter(self.weight.detach().clone(), requires_grad=False)
        if unseeded:
            self.teacher += np.random.default_rng().normal() + 10
        self.follow_from = follow_from
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += self.training
        if self.training and self.follow_from and self.calls >= self.follow_from:
            self.teacher.data.lerp_(self.weight.data, 0.5)
        return super().forward(x.flatten(1)) + x.flatten(1) @ self.teacher.T / 10
"""

PEAK = """
import sys
from pathlib import Path
from simulations.runner import run_experiment
from simulations.storage.experiment_file import load_experiment

run_experiment(load_experiment(None, sys.argv[1:]), "run")
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return lambda options="": f"{tmp_path}/net.py:Net({options})"


def test_a_frozen_layer_is_in_the_model_and_not_in_the_checkpoint(tmp_path):
    assert (
        run(tmp_path, **FROZEN, attack="none", rounds=300, weight_decay=0.01)["test_accuracy"] > 0.5
    )
    first = Run.of(small(**FROZEN)).plan.learner.model.state_dict()
    assert torch.equal(load_file(tmp_path / "model.safetensors")["0.1.weight"], first["0.1.weight"])
    saved = load_file(tmp_path / "checkpoint.safetensors")
    assert {key: len(saved[key]) for key in saved if key.startswith("model.")} == {"model.0": 330}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_frozen_layer_of_64_mb_with_30_clients_takes_under_1400_mb(tmp_path):
    model = f"{FOLDER}/frozen_model.py:build(width=4000, depth=2)"
    keys = words(model=model, clients=30, byzantine=6, rounds=3, workers=8)
    done = subprocess.run([sys.executable, "-c", PEAK, *keys], cwd=tmp_path, capture_output=True)
    assert int(done.stdout) * 1024 < 1.4e9
    assert (tmp_path / "run/model.safetensors").stat().st_size > 64e6
    assert (tmp_path / "run/checkpoint.safetensors").stat().st_size < 5e6


def test_a_frozen_parameter_that_training_moves_is_a_buffer(tmp_path, net):
    plan = Run.of(small(model=net("follow_from=1"))).plan
    assert plan.layout.buffers == ("teacher", "calls")
    run(tmp_path / "run", model=net("follow_from=1"))
    saved = load_file(tmp_path / "run/model.safetensors")
    first = plan.learner.model.teacher
    assert (saved["teacher"] - saved["weight"]).norm() < (first - saved["weight"]).norm() / 2


def test_a_frozen_parameter_that_moves_only_later_is_refused(tmp_path, net):
    with pytest.raises(InputError, match=r"the frozen parameter 'teacher'.*register_buffer"):
        run(tmp_path / "run", model=net("follow_from=11"))


def test_a_run_does_not_go_on_with_other_frozen_weights(tmp_path, net):
    run(tmp_path / "run", model=net("unseeded=true"), rounds=2)
    before = results(tmp_path / "run")
    with pytest.raises(InputError, match="The frozen parameter 'teacher' differs"):
        run(tmp_path / "run", model=net("unseeded=true"))
    assert results(tmp_path / "run") == before
