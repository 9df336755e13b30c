"""A forked child computes what its parent does, on as many threads."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import torch

from fl_robust import make_aggregator, make_attack
from simulations.models.convpool import ConvPool
from simulations.plugins.loading import seeded
from tests.fl_robust.cases import uneven

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, children are spawned"),
]

DEFENCE = "arc+nnm+trimmed_mean"

BEFORE_ANY_RULE = """
import multiprocessing
import torch
import fl_robust

def mean():
    return float(fl_robust.make_aggregator("mean", f=0)(rows).sum())

torch.set_num_threads(2)
rows = torch.ones(25, 100_000) * 2
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(mean).get(60) == 200_000
"""


def rule():
    return make_aggregator(DEFENCE, f=5)(uneven(25, 100_000, dtype=np.float32))


def attack():
    forge = make_attack("optimal_alie(steps=1)", f=5, aggregator=DEFENCE)
    return forge(uneven(20, 100_000, dtype=np.float32))


def model():
    with seeded(0, "model"):
        block, images = ConvPool(1, 20), torch.randn(64, 1, 28, 28)
    loss = block(images).square().sum()
    loss.backward()
    return np.append(block.weight.grad, loss.item())


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("work", [rule, attack, model])
def test_a_child_gets_the_bits_of_its_parent(work, two_threads):
    expected = work()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(work).get(30), expected)
        assert pool.apply(torch.get_num_threads) == 2
    np.testing.assert_array_equal(work(), expected)
    assert torch.get_num_threads() == 2


def test_the_parent_may_have_used_torch_alone():
    subprocess.run([sys.executable, "-c", BEFORE_ANY_RULE], check=True)
