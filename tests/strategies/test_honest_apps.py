"""Apps that Flower's FedAvg serves, each run beside it."""

import copy

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedProx
from torch import nn

from clients import byzantine_mod
from fl_robust import InputError
from simulations.engines.local import LocalGrid
from strategies import RobustFedAvg
from tests.strategies.federation import record
from tests.strategies.scripted import Nodes, trained

W = {"w": np.zeros(2, np.float32)}
MASK = nn.Transformer.generate_square_subsequent_mask(3).numpy()


def halfway(model, name="w"):
    return {name: (model[name] + 1) / 2}


APPS = {
    "causal mask": (W | {"m": MASK}, lambda m: halfway(m) | {"m": MASK}),
    "nan buffer": (W | {"m": np.array([np.nan, 1])}, lambda m: m | halfway(m)),
    "observer": (W | {"lo": np.float32(np.inf)}, lambda m: halfway(m) | {"lo": np.float32(-3)}),
    "resized": (W | {"lo": np.zeros(0)}, lambda m: halfway(m) | {"lo": np.array([-3.0, -1])}),
    "empty": (W | {"e": np.zeros((0, 3))}, lambda m: m | halfway(m)),
    "float counter": (W | {"3": np.float64(2)}, lambda m: halfway(m) | {"3": np.int64(m["3"]) + 1}),
    "float flags": (W | {"on": np.ones(2)}, lambda m: halfway(m) | {"on": m["on"].astype(bool)}),
    "all as floats": (W | {"n": np.int64(2)}, lambda m: halfway(m) | {"n": np.float32(m["n"] + 1)}),
    "trained part": ({"base": np.ones(3)} | W, halfway),
    "more arrays": (W, lambda m: halfway(m) | {"bn.running_mean": np.full(2, 4.0)}),
    "numbered": (W, lambda m: {"0": (next(iter(m.values())) + 1) / 2}),
}
each_app = pytest.mark.parametrize(("start", "train"), APPS.values(), ids=APPS)


def assert_as_fedavg(ours, start, train):
    theirs = trained(FedAvg(), Nodes(4, lambda node, model: train(model)), start, 3)
    assert ours.keys() == theirs.keys() or ours.keys() == start.keys()
    for name, value in ours.items():
        np.testing.assert_allclose(value, theirs.get(name, start.get(name)), rtol=1e-6)


@each_app
@pytest.mark.parametrize("silent", [(), (0,)], ids=["all reply", "thin"])
def test_it_gives_fedavgs_model(start, train, silent):
    strategy, grid = RobustFedAvg(f=1), Nodes(3, lambda node, model: train(model), silent=silent)
    assert_as_fedavg(trained(strategy, grid, start, 3), start, train)
    assert {incident.node for incident in strategy.incidents} == set(silent)


@each_app
@pytest.mark.parametrize(
    "spoil",
    [
        lambda reply, model: model,
        lambda reply, model: {name: np.full(np.shape(v), np.nan) for name, v in reply.items()},
        lambda reply, model: {name: np.full(np.shape(v), -np.inf) for name, v in reply.items()},
        lambda reply, model: {name: np.full_like(v, 99) for name, v in reversed(reply.items())},
        lambda reply, model: {"other": np.zeros(7)},
    ],
    ids=["echo", "nan", "inf", "poison", "another form"],
)
def test_f_nodes_choose_neither_the_form_nor_the_values(start, train, spoil):
    grid = Nodes(5, lambda node, model: spoil(train(model), model) if node < 2 else train(model))
    ours = trained(RobustFedAvg(f=2, aggregator="median"), grid, start, 3)
    assert_as_fedavg(ours, start, train)


@each_app
@pytest.mark.parametrize("attack", ["ipm(10)", "silent"])
def test_the_mod_attacks_such_an_app(start, train, attack):
    grid = Nodes(5, lambda node, model: train(model), mods=[byzantine_mod(attack, [0])])
    strategy = RobustFedAvg(f=1, aggregator="mean", fraction_evaluate=0)
    end = trained(strategy, grid, start)
    np.testing.assert_allclose(end.get("w", end.get("0")), 0.5 if attack == "silent" else -0.6)
    assert len(strategy.incidents) == (attack == "silent")


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training():
    from torch.ao import quantization

    torch.manual_seed(0)
    net = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), nn.BatchNorm1d(3))
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    net, x, y = quantization.prepare_qat(net), torch.randn(30, 4), torch.randint(3, (30,))

    def train(node, model):
        own = copy.deepcopy(net)
        own.load_state_dict({name: torch.tensor(value) for name, value in model.items()})
        nn.functional.cross_entropy(own(x), y).backward()
        torch.optim.SGD(own.parameters(), lr=0.1).step()
        return {name: value.numpy() for name, value in own.state_dict().items()}

    start = {name: value.numpy() for name, value in net.state_dict().items()}
    ours = trained(RobustFedAvg(f=1), Nodes(4, train), start, 3)
    for name, value in trained(FedAvg(), Nodes(4, train), start, 3).items():
        np.testing.assert_allclose(ours[name], value, atol=1e-6)


def test_an_observer_stays_out_of_the_server_step_once_it_is_finite():
    def train(node, model):
        return halfway(model) | {"lo": np.minimum(model["lo"] - 1, -1)}

    strategy = RobustFedAvg(f=1, server_momentum=0.5)
    end = trained(strategy, Nodes(3, train), W | {"lo": np.float32(np.inf)}, 3)
    assert (end["lo"], end["w"][0]) == (-3, 1.25)


def test_nodes_may_train_another_part_each_round():
    def train(node, model):
        return halfway(model, "a" if model["a"][0] <= model["b"][0] else "b")

    strategy = RobustFedAvg(f=1, aggregator="centered_clipping", server_momentum=0.5)
    end = trained(strategy, Nodes(3, train), {"a": np.zeros(2), "b": np.zeros(3)}, 4)
    assert [*end["a"], *end["b"]] == [0.75] * 5


class OwnRequests:
    def configure_train(self, server_round, arrays, config, grid):
        for node in (1, 2, 4):
            yield Message(RecordDict({"arrays": arrays}), node, "train")

    def configure_evaluate(self, server_round, arrays, config, grid):
        return [Message(RecordDict({"arrays": arrays}), node, "evaluate") for node in (0, 1, 2)]


class FewerRequests:
    def configure_train(self, server_round, arrays, config, grid):
        messages = super().configure_train(server_round, arrays, config, grid)
        return [m for m in messages if m.metadata.dst_node_id in (1, 2, 4) and server_round != 2]


@pytest.mark.parametrize("mixin", [OwnRequests, FewerRequests])
def test_a_subclass_may_choose_its_requests(mixin):
    def result(strategy):
        grid = Nodes(5, lambda node, m: {"w": m["w"] + node}, lambda node: {"loss": node})
        return strategy.start(grid, record(W), 3)

    strategy = type("Own", (mixin, RobustFedAvg), {})(f=1, aggregator="mean")
    ours, theirs = result(strategy), result(type("Stock", (mixin, FedAvg), {})())
    np.testing.assert_allclose(ours.arrays["w"].numpy(), theirs.arrays["w"].numpy(), rtol=1e-6)
    assert ours.evaluate_metrics_clientapp[3]["loss"] == pytest.approx(
        theirs.evaluate_metrics_clientapp[3]["loss"]
    )
    assert not strategy.incidents


def test_a_stock_strategys_requests_can_be_mixed_in():
    class Proximal(RobustFedAvg, FedProx):
        def configure_train(self, server_round, arrays, config, grid):
            return FedProx.configure_train(self, server_round, arrays, config, grid)

    grid = Nodes(3, lambda node, model: halfway(model))
    assert trained(Proximal(f=1, proximal_mu=0.1), grid, W, 2)["w"][0] == 0.75


def test_a_run_that_only_evaluates_needs_no_step():
    grid = Nodes(3, evaluate=lambda node: {"loss": 2})
    result = RobustFedAvg(f=1, fraction_train=0).start(grid, record(W), 1)
    assert result.evaluate_metrics_clientapp[1]["loss"] == 2


def test_a_numpy_client_is_told_that_it_needs_the_message_api():
    class Legacy(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    grid = LocalGrid(ClientApp(client_fn=lambda context: Legacy().to_client()), 3)
    with pytest.raises(InputError, match=r"NumPyClient.*Message API"):
        trained(RobustFedAvg(f=1), grid, W)


@pytest.mark.parametrize("strategy", [FedAvg, lambda: RobustFedAvg(f=1, aggregator="mean")])
def test_local_nodes_share_no_request_and_no_reply(strategy):
    app, kept = ClientApp(), MetricRecord({"num-examples": 1})

    @app.train()
    def train(message, context):
        arrays, steps = message.content.pop("arrays"), message.content["config"]["steps"]
        arrays["w"].data = Array(arrays["w"].numpy() + steps.pop()).data
        kept["node"] = context.node_id
        return Message(RecordDict({"arrays": arrays, "metrics": kept}), reply_to=message)

    start = ArrayRecord({"w": Array(np.zeros(1))})
    config = ConfigRecord({"steps": [9, 1]})
    result = strategy().start(LocalGrid(app, 5), start, 1, train_config=config)
    assert (result.arrays["w"].numpy(), start["w"].numpy()) == (pytest.approx(1), 0)
    assert result.train_metrics_clientapp[1]["node"] == pytest.approx(2)
