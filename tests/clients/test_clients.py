import contextlib
import copy

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import nn

import clients
from clients import ByzantineClient, HonestClient, Training, make_client_app
from fl_robust import ATTACKS, InputError, make_aggregator
from simulations.engines.local import LocalGrid
from strategies import RobustFedAvg, RobustSGD


@pytest.fixture
def task():
    torch.manual_seed(0)
    return nn.Linear(4, 3).double(), torch.randn(40, 4).double(), torch.randint(3, (40,))


def train(strategy, client, model, rounds, **config):
    grid = LocalGrid(make_client_app(lambda context: client), 2)
    start = ArrayRecord(model.state_dict())
    result = strategy.start(grid, start, rounds, train_config=ConfigRecord(config))
    return result.arrays.to_torch_state_dict()


def with_torch(model, x, y, steps, **options):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], **options)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


def sgd(lr):
    return RobustSGD(f=0, aggregator="mean", lr=lr, fraction_evaluate=0)


@pytest.mark.parametrize(("dampen", "scale"), [(False, 1), (True, 0.1)])
def test_full_batch_momentum_is_torchs(task, dampen, scale):
    training = Training(batch_size=0, momentum=0.9, dampen=dampen, weight_decay=0.01)
    ours = train(sgd(0.1), HonestClient(*task, training=training), task[0], 5)
    theirs = with_torch(*task, 5, lr=0.1 * scale, momentum=0.9, weight_decay=0.01)
    torch.testing.assert_close(ours, theirs)


def test_local_steps_work_under_flowers_own_fedavg(task):
    client = HonestClient(*task, training=Training(batch_size=0, momentum=0, local_steps=3))
    torch.testing.assert_close(
        train(FedAvg(), client, task[0], 2, lr=0.3), with_torch(*task, 6, lr=0.3)
    )


def test_a_batch_taken_in_pieces_has_the_same_gradient(task, monkeypatch):
    monkeypatch.setattr("clients.learner.CHUNK", 7)
    client = HonestClient(*task, training=Training(batch_size=0, momentum=0))
    torch.testing.assert_close(train(sgd(1), client, task[0], 1), with_torch(*task, 1, lr=1))


def test_batchnorm_and_tied_and_frozen_parameters_train_as_in_torch(task):
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 3)
    layers[2].weight = layers[0].weight
    layers[3].bias.requires_grad_(False)
    task = nn.Sequential(*layers).double(), *task[1:]
    client = HonestClient(*task, training=Training(batch_size=0, momentum=0, weight_decay=0.1))
    theirs = with_torch(*task, 3, lr=0.1, weight_decay=0.1)
    torch.testing.assert_close(train(sgd(0.1), client, task[0], 3), theirs)


def test_batches_and_dropout_follow_from_seed_index_and_round_alone(task):
    model = nn.Sequential(nn.Dropout(0.5), task[0])

    def weights(seed, index):
        client = HonestClient(
            model, *task[1:], index=index, training=Training(batch_size=8, seed=seed)
        )
        torch.seed()
        before = torch.get_rng_state()
        result = train(sgd(0.1), client, model, 3)["1.weight"]
        assert torch.equal(before, torch.get_rng_state())
        return result.tolist()

    assert weights(0, 1) == weights(0, 1)
    assert weights(0, 2) != weights(0, 1) != weights(1, 1)


@pytest.mark.parametrize(
    ("name", "options", "factor"),
    [
        ("SignFlipClient", {}, -1),
        ("BitFlipClient", {}, -1),
        ("FOEClient", {"tau": 4}, -3),
        ("IPMClient", {"epsilon": 0.5}, -0.5),
        ("ALIEClient", {}, 1),
        ("MimicClient", {}, 1),
    ],
)
@pytest.mark.parametrize("strategy", [lambda: sgd(0.1), FedAvg], ids=["gradients", "weights"])
def test_a_lone_attacker_scales_its_own_update(task, name, options, factor, strategy):
    own = HonestClient(*task, training=Training(batch_size=0, momentum=0, lr=0.1))
    start, step = task[0].state_dict(), with_torch(*task, 1, lr=0.1)
    expected = {key: start[key] + factor * (step[key] - start[key]) for key in start}
    attacker = getattr(clients, name)(own, **options)
    torch.testing.assert_close(train(strategy(), attacker, task[0], 1), expected)


@pytest.mark.parametrize(
    "name", [n for n in ATTACKS if ATTACKS[n].__module__.startswith("fl_robust")]
)
def test_each_attack_has_a_public_class_that_works_alone(task, name):
    cls = ByzantineClient.class_for(name)
    assert cls.name == name and getattr(clients, cls.__name__) is cls
    own = HonestClient(*task, training=Training(batch_size=8))
    strategy = sgd(0.1)
    attacker = cls(own, aggregator=make_aggregator("median", f=1))
    if cause := {"nonfinite": "NaN", "silent": "withholds"}.get(name):
        with pytest.raises(InputError, match=cause):
            train(strategy, attacker, task[0], 1)
        return
    attacked = train(strategy, attacker, task[0], 1)
    assert not strategy.incidents
    assert not torch.equal(attacked["weight"], train(sgd(0.1), own, task[0], 1)["weight"])


def test_a_class_makes_its_own_attack_alone(task):
    own = HonestClient(*task)
    assert str(clients.NoisyClient(own, hide="sf", scale=2).attack) == "noisy(hide='sf', scale=2)"
    with pytest.raises(InputError, match="NoisyClient makes noisy, not sf"):
        clients.NoisyClient(own, "sf")
    with pytest.raises(InputError, match='hide="sf"'):
        clients.NoisyClient(clients.SignFlipClient(own))


def test_the_mod_lets_a_sleeper_wait_and_finds_a_hidden_mimic(task):
    own = HonestClient(*task, training=Training(batch_size=0, momentum=0, lr=0.1))
    app = make_client_app(lambda context: own, [clients.byzantine_mod("sleeper(sf, 1)", [0, 1])])
    start, (first, second) = task[0].state_dict(), (with_torch(*task, k, lr=0.1) for k in (1, 2))
    result = FedAvg().start(LocalGrid(app, 2), ArrayRecord(start), 2)
    expected = {key: 2 * first[key] - second[key] for key in start}
    torch.testing.assert_close(result.arrays.to_torch_state_dict(), expected)
    with pytest.raises(InputError, match="none to mimic"):
        clients.byzantine_mod("sleeper('noisy(mimic)')", [0])


@pytest.mark.parametrize(
    ("nodes", "factor"), [([0, 1], -2), ([1], -0.5), (lambda context: False, 1)]
)
def test_the_mod_turns_the_chosen_nodes_of_any_app(task, nodes, factor):
    own = HonestClient(*task, training=Training(batch_size=0, momentum=0, lr=0.1))
    app = make_client_app(lambda context: own, [clients.byzantine_mod("ipm(2)", nodes)])
    start, step = task[0].state_dict(), with_torch(*task, 1, lr=0.1)
    result = FedAvg().start(LocalGrid(app, 2), ArrayRecord(start), 1)
    expected = {key: start[key] + factor * (step[key] - start[key]) for key in start}
    torch.testing.assert_close(result.arrays.to_torch_state_dict(), expected)
    assert "accuracy" in result.evaluate_metrics_clientapp[1]


@pytest.mark.parametrize(
    ("attack", "nodes"), [("sf", ["0"]), ("sf", 2), ("mimic", [0]), ("label_flip", [0])]
)
def test_a_mod_that_could_never_attack_is_refused(attack, nodes):
    with pytest.raises(InputError):
        clients.byzantine_mod(attack, nodes)


@pytest.mark.parametrize(("attack", "node", "cause"), [("alie", 0, "spread"), ("sf", 70, "0 to 1")])
def test_a_mod_that_would_not_attack_says_so(task, attack, node, cause):
    own = HonestClient(*task, training=Training(batch_size=0, momentum=0))
    app = make_client_app(lambda context: own, [clients.byzantine_mod(attack, [node])])
    strategy = sgd(0.1)
    with pytest.raises(InputError, match=cause) if node == 70 else contextlib.nullcontext():
        strategy.start(LocalGrid(app, 2), ArrayRecord(task[0].state_dict()), 1)
    assert cause in strategy.incidents[0].reason


def test_a_grid_that_cannot_grow_is_not_waited_for_and_survives_any_answer(task):
    grid, start = LocalGrid(lambda message, context: "hi", 3), ArrayRecord(task[0].state_dict())
    with pytest.raises(InputError, match="needs 5 nodes"):
        RobustSGD(f=2, lr=1).start(grid, start, 1)
    strategy = sgd(1)
    with pytest.raises(InputError, match="returned str"):
        strategy.start(grid, start, 1)
    assert [incident.kind for incident in strategy.incidents] == ["error"] * 3


class Centred(nn.Linear):
    """Keeps a running mean under a name of its own."""

    def __init__(self):
        super().__init__(4, 3, dtype=torch.float64)
        self.register_buffer("centre", torch.zeros(4, dtype=torch.float64))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.centre)


@pytest.mark.parametrize(
    "strategy",
    [FedAvg, lambda: RobustFedAvg(f=0), lambda: RobustSGD(f=0, lr=0.1, buffers=["centre"])],
)
def test_a_buffer_of_any_name_trains_as_in_torch(task, strategy):
    task = Centred(), *task[1:]
    client = HonestClient(*task, training=Training(batch_size=0, momentum=0))
    torch.testing.assert_close(train(strategy(), client, task[0], 3), with_torch(*task, 3, lr=0.1))


def test_a_changing_buffer_that_the_server_takes_for_a_parameter_is_named(task):
    with pytest.raises(InputError, match=r"'centre'.*buffers="):
        train(sgd(0.1), HonestClient(Centred(), *task[1:]), Centred(), 1)


def test_a_subclass_with_its_own_requests_still_gets_gradients(task):
    class Own(RobustSGD):
        def configure_train(self, server_round, arrays, config, grid):
            return [Message(RecordDict({"arrays": arrays}), node, "train") for node in (0, 1)]

    client = HonestClient(*task, training=Training(batch_size=0, momentum=0))
    ours = train(Own(f=0, lr=0.3), client, task[0], 2)
    torch.testing.assert_close(ours, with_torch(*task, 2, lr=0.3))
