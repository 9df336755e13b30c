"""Time a whole training round beside ByzFL and Flower's simulation.

    python benchmarks/rounds.py [CASE ...] [--data-dir DIR] [--device cuda]

Each figure is the median round, after warm-up. Neither side evaluates or saves checkpoints.
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchvision.datasets import MNIST as MNISTDataset

from simulations.config import Experiment
from simulations.engines.private import keep_ray_private
from simulations.runner import Run

COMMON = {"aggregator": "nnm+trimmed_mean", "attack": "alie", "lr": 0.01, "partition": "iid"}
MNIST = COMMON | {"data": "mnist", "clients": 25, "byzantine": 5}
HERE = Path(__file__).resolve()


def median_round(step, device="cpu", seconds=4.0, warm_up=3):
    times = []
    while len(times) < warm_up + 2 or sum(times[warm_up:]) < seconds:
        start = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def ours(run):
    with run.started() as loop:
        return median_round(loop.train_round, run.plan.device.type, warm_up=5)


def byzfl(run, model, attack, own_loader=False):
    """ByzFL's training loop: on our tensors, or with MNIST loaded as its own benchmark does."""
    import byzfl
    from torch.utils.data import DataLoader, Subset, TensorDataset

    plan, device = run.plan, run.plan.device.type
    if model is None:  # it has no such model, so it gets ours
        model = "ours"
        byzfl.fed_framework.models.ours = lambda: torch.nn.Sequential(
            copy.deepcopy(plan.learner.model), torch.nn.LogSoftmax(1)
        )
    shared = {"model_name": model, "device": device, "weight_decay": 0.0}
    rows = TensorDataset(plan.data.x_train, plan.data.y_train)
    if own_loader:
        rows = Pictures(plan.data.x_train, plan.data.y_train)
    loaders = [DataLoader(Subset(rows, range(s.start, s.stop)), 32, True) for s in plan.spans]
    training = {"loss_name": "NLLLoss", "LabelFlipping": False, "nb_labels": 10, "momentum": 0.9}
    clients = [
        byzfl.Client(
            shared | training | {"training_dataloader": loader, "store_per_client_metrics": False}
        )
        for loader in loaders
    ]
    defence = {
        "aggregator_info": {"name": "TrMean", "parameters": {"f": 5}},
        "pre_agg_list": [{"name": "NNM", "parameters": {"f": 5}}],
    }
    steps = {
        "optimizer_name": "SGD",
        "learning_rate": 0.01,
        "milestones": [],
        "learning_rate_decay": 1.0,
    }
    server = byzfl.Server(shared | defence | steps | {"test_loader": loaders[0]})
    attacker = byzfl.ByzantineClient({"name": attack, "f": 5, "parameters": defence | {"f": 5}})

    def step():
        model = server.get_dict_parameters()
        for client in clients:
            client.set_model_state(model)
            client.compute_gradients()
        honest = [client.get_flat_gradients_with_momentum() for client in clients]
        server.update_model_with_gradients(honest + attacker.apply_attack(honest))

    return median_round(step, device, warm_up=1)


class Pictures(MNISTDataset):
    """torchvision's MNIST with ByzFL's transform, over rows that are already in memory."""

    def __init__(self, x, y):
        from byzfl.benchmark.train import transforms_mnist

        self.data = ((x[:, 0] - x.min()) / (x.max() - x.min()) * 255).round().byte()
        self.targets, self.transform, self.target_transform = y, transforms_mnist, None


def flower(run):
    """Flower's simulation with its cheapest strategy, and clients that only keep a momentum."""
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client, server, stamps = ClientApp(), ServerApp(), []
    size, nodes = run.plan.layout.sizes[0], run.plan.roster.clients

    @client.train()
    def train(message, context):
        (weights,) = message.content["arrays"].to_numpy_ndarrays()
        momentum = context.state["m"].to_numpy_ndarrays()[0] if "m" in context.state else 0
        context.state["m"] = ArrayRecord([0.9 * momentum + 0.1 * weights])
        content = {"arrays": context.state["m"], "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    @server.main()
    def main(grid, context):
        FedAvg(fraction_evaluate=0, min_train_nodes=nodes).start(
            grid,
            ArrayRecord([np.ones(size, np.float32)]),
            num_rounds=15,
            evaluate_fn=lambda *_: stamps.append(time.perf_counter()),
        )

    keep_ray_private()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"logging_level": logging.ERROR},
    }
    run_simulation(server, client, nodes, backend_config=backend)
    return statistics.median(np.diff(stamps)[3:])


class Idle(torch.nn.Module):
    """A million parameters, and next to no work."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1_000_000))

    def forward(self, x):
        return self.weight[:10].expand(len(x), 10)


class OwnCNN(torch.nn.Module):
    """ByzFL's MNIST CNN, as a user would write it."""

    def __init__(self):
        super().__init__()
        self.c1, self.c2 = torch.nn.Conv2d(1, 20, 5), torch.nn.Conv2d(20, 50, 5)
        self.f1, self.f2 = torch.nn.Linear(800, 500), torch.nn.Linear(500, 10)

    def forward(self, x):
        for convolution in (self.c1, self.c2):
            x = torch.nn.functional.max_pool2d(convolution(x).relu(), 2)
        return self.f2(self.f1(x.flatten(1)).relu())


def pass_on(message, context, call_next):
    return call_next(message, context)


def noise(*shape, classes=10):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator)
    y = torch.randint(classes, shape[:1], generator=generator) if classes else x.sum(1)
    return torch.utils.data.TensorDataset(x, y)


def points():
    return noise(7, 6, classes=0)


def images():
    return noise(2000, 3, 32, 32)


ALIE = "ALittleIsEnough"
VGG = MNIST | {"data": f"{HERE}:images", "model": "vgg11"}
CNN = MNIST | {"model": "cnn(hidden=500)"}
TINY = {"data": f"{HERE}:points", "model": "linear(bias=false)", "test_fraction": 0}
CASES = {
    "cnn": (CNN, partial(byzfl, model="cnn_mnist", attack=ALIE)),
    "cnn-own": (CNN | {"model": f"{HERE}:OwnCNN"}, partial(byzfl, model="cnn_mnist", attack=ALIE)),
    "cnn-optimal": (
        CNN | {"attack": "optimal_alie"},
        partial(byzfl, model="cnn_mnist", attack=f"Optimal_{ALIE}"),
    ),
    "logreg": (MNIST | {"model": "logreg"}, partial(byzfl, model="logreg_mnist", attack=ALIE)),
    "logreg-mod": (
        MNIST | {"model": "logreg", "mods": f"{HERE}:pass_on"},
        partial(byzfl, model="logreg_mnist", attack=ALIE),
    ),
    "logreg-loader": (
        MNIST | {"model": "logreg"},
        partial(byzfl, model="logreg_mnist", attack=ALIE, own_loader=True),
    ),
    "tiny": (COMMON | TINY | {"clients": 10, "byzantine": 3}, flower),
    "million-ray": (MNIST | {"data": "digits", "model": f"{HERE}:Idle", "engine": "ray"}, flower),
    "vgg11": (VGG, partial(byzfl, model=None, attack=ALIE)),
    "vgg11-ray": (VGG | {"engine": "ray", "workers": 2}, partial(byzfl, model=None, attack=ALIE)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES)[:8], help=", ".join(CASES))
    parser.add_argument("--data-dir")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    print("| Case | Ours, ms | Peer | Peer, ms | Ratio |\n| --- | --- | --- | --- | --- |")
    for name in options.cases:
        keys, peer = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            data_dir = options.data_dir if keys["data"] == "mnist" else None
            place = {"data_dir": data_dir, "device": options.device}
            run = Run.of(Experiment.of(keys | place), Path(folder))
            mine, theirs = ours(run), peer(run)
        who = "Flower" if peer is flower else "ByzFL"
        print(
            f"| {name} | {mine * 1e3:.1f} | {who} | {theirs * 1e3:.1f} | {theirs / mine:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
