import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from fl_robust import wire
from fl_robust.layout import Layout, all_finite, stack_rows


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


@pytest.mark.parametrize("native", [False, True])
def test_a_model_survives_the_wire(model, native):
    layout = Layout.of_module(model)
    record = (wire.TensorRecord if native else wire.write)(layout, layout.pack(model.state_dict()))
    torch.testing.assert_close(record.to_torch_state_dict(), model.state_dict())
    received = pickle.loads(pickle.dumps(record))
    assert wire.layout_of(received) == layout
    torch.testing.assert_close(layout.unpack(wire.read(received, layout)), dict(model.state_dict()))


def test_a_tensor_record_is_not_copied(model):
    layout = Layout.of_module(model)
    parts = layout.pack(model.state_dict())
    assert wire.read(wire.TensorRecord(layout, parts), layout)[0] is parts[0]


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [1, 2], [3], [0, 2], [1, 0], [2, 2]])
def test_only_successive_rows_are_stacked_in_place(rows):
    matrix = torch.arange(12.0).view(4, 3)
    stacked = stack_rows([matrix[i] for i in rows])
    assert torch.equal(stacked, matrix[rows])
    successive = rows == list(range(rows[0], rows[0] + len(rows)))
    assert (stacked.data_ptr() == matrix[rows[0]].data_ptr()) == successive


def test_a_sum_that_overflows_is_not_a_bad_row():
    rows = torch.tensor([[3e38, 3e38], [1, torch.nan], [torch.inf, -torch.inf], [0, 0]])
    assert list(map(all_finite, rows)) == [True, False, False, True]


def test_the_mathematics_stands_alone():
    loaded = "{name.partition('.')[0] for name in sys.modules}"
    code = f"import sys; from fl_robust import *; print(*{loaded})"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "torch" in modules
    assert not {"flwr", "ray", "numba", "clients", "strategies", "simulations"} & set(modules)


def test_a_header_that_writes_a_side_as_true_does_not_raise():
    layout = wire.vector_layout(torch.ones(1))
    record = wire.write(layout, (torch.ones(1),))
    record["vector"].data = record["vector"].data.replace(b"(1,), }   ", b"(True,), }")
    assert b"True," in record["vector"].data
    assert wire.read(record, layout)[0].tolist() == [1]
