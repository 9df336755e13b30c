"""A dict of tensors as the batch, on every engine and in a deployment."""

import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

from clients import HonestClient, Training, make_client_app
from fl_robust import InputError
from simulations.deploy import survey
from simulations.engines.local import LocalGrid
from strategies import RobustSGD
from tests.simulations.deploy.hospitals import model_in
from tests.simulations.deploy.programs import commands, needs_haproxy
from tests.simulations.models import dict_plugin
from tests.simulations.runs import command, results, run, small, words
from tests.simulations.sweep.sweeps import sweep

KEYS = {"data": f"{dict_plugin.__file__}:load", "model": f"{dict_plugin.__file__}:ByName"}


def test_an_honest_client_takes_a_dict():
    torch.manual_seed(0)
    x, y = torch.utils.data.default_collate(dict_plugin.load())
    model = dict_plugin.OneDict(2)
    client = HonestClient(model, x=x, y=y, training=Training(batch_size=0, momentum=0))
    grid = LocalGrid(make_client_app(lambda context: client), 2)
    result = RobustSGD(f=0, aggregator="mean", lr=1).start(grid, ArrayRecord(model.state_dict()), 1)
    loss = nn.functional.cross_entropy(model(dict(x)), y)
    loss.backward()
    expected = {name: p.detach() - p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(dict(result.arrays.to_torch_state_dict()), expected)
    assert result.evaluate_metrics_clientapp[1]["loss"] < loss


def test_a_resumed_run_and_a_sweeps_cell_are_the_same_run(tmp_path):
    run(tmp_path / "whole", **KEYS, attack="label_flip")
    for rounds in (5, 12):
        run(tmp_path / "pieces", **KEYS, attack="label_flip", rounds=rounds)
    rows, _ = sweep(tmp_path / "sweep", fixed=KEYS, attack=["alie", "label_flip"])
    cell = tmp_path / "sweep/runs" / rows[1]["run"]
    assert results(tmp_path / "pieces") == results(tmp_path / "whole") == results(cell)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ray", "flower"])
def test_every_engine_gives_the_same_model(tmp_path, engine):
    run(tmp_path / "local", **KEYS)
    done = command("run", *words(**KEYS, engine=engine), "--out", tmp_path / engine)
    assert done.returncode == 0, done.stderr
    assert len({results(tmp_path / name)["model.safetensors"] for name in ("local", engine)}) == 1


@pytest.mark.slow
@needs_haproxy
def test_a_local_deployment_gives_the_simulated_model(tmp_path):
    keys = KEYS | {"clients": 3, "byzantine": 1, "attack": "bf", "rounds": 3}
    run(tmp_path / "simulated", **keys)
    with commands(tmp_path) as start:
        local = start("local", *words(**keys), "--out", tmp_path / "out")
        assert local.status() == 0, local.output
    torch.testing.assert_close(model_in(tmp_path / "out"), model_in(tmp_path / "simulated"))


def test_sites_agree_on_one_preprocessing():
    reports = {str(i): survey.describe(small(**KEYS, seed=i, standardize=True)) for i in range(3)}
    merged, _ = survey.merge(reports, f=1)
    assert merged.inputs["mask"] == reports["0"].inputs["mask"]
    assert merged.inputs["age"].mean == sorted(r.inputs["age"].mean for r in reports.values())[1]
    del reports["2"].inputs["age"]
    with pytest.raises(InputError, match="At 2, its data holds ids"):
        survey.merge(reports, f=1)
