"""Models whose batch is a dict of tensors."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from clients import Learner
from clients.batches import Batch, Epoch, InputDict
from clients.replica import call_model
from fl_robust import InputError
from fl_robust.layout import Layout
from simulations.data.newrows import load_model, predictions, prepare
from simulations.experiment.plan import Plan
from tests.simulations.models import dict_plugin
from tests.simulations.runs import results, run, small

PLUGIN = Path(dict_plugin.__file__)
KEYS = {"data": f"{PLUGIN}:load", "model": f"{PLUGIN}:ByName"}


def test_the_plug_in_trains_and_predicts_new_rows(tmp_path):
    assert len(PLUGIN.read_text().splitlines()) < 30
    summary = run(tmp_path, **KEYS, rounds=150, eval_every=150, lr=0.5, partition="iid")
    assert summary["test_accuracy"] > 0.9
    saved = tmp_path / "preprocessing.json"
    new = {
        "age": [-1.0, -1.0],
        "ids": [[0, 0, 3, 4, 5], [1, 2, 3, 0, 0]],
        "mask": [[1, 1, 1, 0, 0]] * 2,
    }
    assert predictions(load_model(tmp_path)(**prepare(new, saved)), saved) == [1, 0]


@pytest.mark.parametrize(
    "keys", [{"attack": "label_flip"}, {"algorithm": "fedavg", "local_steps": 2}]
)
def test_one_dict_and_named_arguments_train_the_same_model(tmp_path, keys):
    run(tmp_path / "named", **KEYS, **keys)
    run(tmp_path / "dict", **KEYS | {"model": f"{PLUGIN}:OneDict"}, **keys)
    assert results(tmp_path / "named") == results(tmp_path / "dict")


@pytest.mark.parametrize("chunk", [7, 4096])
def test_the_gradient_is_plain_autograds(chunk, monkeypatch):
    monkeypatch.setattr("clients.learner.CHUNK", chunk)
    plan = Plan.of(small(**KEYS, dtype="float64"))
    module, x, y = plan.learner.model, plan.data.x_train, plan.data.y_train
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    batch, rows = Batch(Epoch(0, x, y, order), slice(5, 35), ()), order[5:35]
    model = plan.layout.pack(module.state_dict())
    (ours,) = plan.learner.batch_gradient(plan.layout, model, batch, 0.0)
    outputs = module(**{name: tensor[rows] for name, tensor in x.tensors.items()})
    nn.functional.cross_entropy(outputs, y[rows]).backward()
    torch.testing.assert_close(ours, torch.cat([p.grad.flatten() for p in module.parameters()]))


def test_batch_norm_trains_on_a_single_sample():
    class Model(nn.Sequential):
        def forward(self, a):
            return super().forward(a)

    module = Model(nn.Linear(3, 2), nn.BatchNorm1d(2))
    layout, x = Layout.of_module(module), InputDict({"a": torch.ones(1, 3)})
    model, y = layout.pack(module.state_dict()), torch.tensor([1])
    assert Learner(module).gradient(layout, model, x, y, seed=0, weight_decay=0)[0].any()


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda batch: sorted(batch), ["a", "b"]),
        (lambda a: sorted(a), ["a", "b"]),
        (lambda batch, scale=2, **more: (sorted(batch), more), (["a", "b"], {})),
        (lambda b, a: a.item(), 0),
        (lambda c=None, a=None, *, b=None: (c, b.item()), (None, 1)),
        (lambda a, **more: list(more), ["b"]),
        (lambda *args, **more: (args, list(more)), ((), ["a", "b"])),
    ],
)
def test_the_signature_of_forward_decides_how_it_is_called(forward, expected):
    module = nn.Module()
    module.forward = forward
    assert call_model(module, InputDict({"a": torch.zeros(1), "b": torch.ones(1)})) == expected


@pytest.mark.slow
def test_a_compiled_model_is_called_like_the_original():
    model = dict_plugin.OneDict(2)
    x = InputDict(torch.utils.data.default_collate(dict_plugin.load())[0])
    assert call_model(torch.compile(model, backend="eager"), x).equal(call_model(model, x))


def test_a_builder_gets_the_shape_of_each_input(tmp_path):
    (file := tmp_path / "own.py").write_text(
        PLUGIN.read_text() + "def build(input_shape):\n"
        "    assert input_shape == {'ids': (5,), 'mask': (5,), 'age': ()}\n"
        "    return ByName(2)\n"
    )
    assert Plan.of(small(**KEYS | {"model": f"{file}:build"})).layout.sizes[0] == 84


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "mlp"}, "mlp takes one tensor, but this data's inputs are a dict of ids, mask"),
        ({"model": "resnet18"}, "resnet18 takes one tensor"),
        ({"augment": True}, "not a dict of inputs"),
        ({"model": "own.py:Short"}, "forward takes ids, mask .*'age'"),
        ({"model": "own.py:plain"}, r"ids with shape \(2, 5\) and type torch.int64"),
    ],
)
def test_what_cannot_take_a_dict_is_refused(tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(
        PLUGIN.read_text() + "class Short(ByName):\n    def forward(self, ids, mask): ...\n"
        "plain = nn.Linear(5, 2)\n"
    )
    with pytest.raises(InputError, match=message):
        run(tmp_path / "out", **KEYS | keys)


def test_the_container_acts_on_rows_like_a_tensor():
    a = torch.arange(10).view(5, 2)
    x = pickle.loads(pickle.dumps(InputDict({"a": a, "b": torch.ones(5, dtype=torch.bool)})))
    assert (len(x), x.nbytes, x.to("meta").device.type) == (5, 85, "meta")
    torch.testing.assert_close([part.tensors["a"] for part in x.split(2)], a.split(2))
    assert x[::2].clone().tensors["a"].equal(a[::2]) and len(x[:0]) == 0


@pytest.mark.parametrize(
    "tensors", [{}, {"a": torch.ones(2), "b": torch.ones(3)}, {"a": torch.ones(())}, {"a": [1]}]
)
def test_the_container_needs_tensors_of_one_length(tensors):
    with pytest.raises(InputError, match="one row per sample"):
        InputDict(tensors)
