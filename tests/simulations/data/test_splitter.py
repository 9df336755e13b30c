from dataclasses import replace

import torch

from simulations.data.loading import load_data
from simulations.data.splitter import Splitter
from tests.simulations.runs import small


def test_a_split_is_kept_only_for_a_run_that_would_make_the_same():
    data, splitter = load_data(small()), Splitter()
    others = [
        (replace(data), small(), 5),
        (data, small(seed=1), 5),
        (data, small(partition="iid"), 5),
        (data, small(), 4),
    ]
    for other in others:
        first = splitter(data, small(), 5)
        assert splitter(data, small(attack="sf"), 5) is first
        assert splitter(*other) is not first


def test_a_split_that_was_written_to_is_made_again():
    data, splitter = load_data(small()), Splitter()
    rows = splitter(data, small(), 5)[0].x_train
    expected = rows.clone()
    rows[:3].zero_()
    assert torch.equal(splitter(data, small(), 5)[0].x_train, expected)
