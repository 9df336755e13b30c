"""From an experiment's keys to its strategy and the parts of its clients."""

import os
from collections.abc import Callable
from typing import Any

import torch

from clients import ByzantineClient, HonestClient, Learner, Training
from fl_robust import InputError, make_aggregator
from fl_robust.layout import Layout
from fl_robust.seeding import derive_seed
from fl_robust.spec import parse_spec
from simulations.config import Experiment
from simulations.data.augment import build_augment
from simulations.data.dataset import Data
from simulations.experiment.roster import Roster
from simulations.models import MODELS, FlatLinear, build_loss, build_model
from simulations.plugins.loading import load_object, seeded, user_code
from strategies import RobustFedAvg, RobustSGD, RobustStrategy
from strategies.reference import TrainFunction


def choose_device(name: str) -> torch.device:
    """Return the device that `name` asks for, set up to give the same result each time."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise InputError(
            f'device = "{name}", but torch finds {torch.cuda.device_count()} CUDA GPUs here. '
            'Set device = "cpu" or "auto".'
        )
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda", index)


def build_learner(experiment: Experiment, data: Data, device: torch.device) -> Learner:
    model, loss = build_model(experiment, data).to(device), build_loss(experiment, data)
    built_in = not experiment.loss and experiment.model.partition("(")[0].strip().lower() in MODELS
    linear = type(model) is FlatLinear and model.weight.itemsize >= 4
    if built_in and linear and device.type == "cpu":
        from simulations.models.linear_learner import LinearLearner

        return LinearLearner(model, loss)
    if device.type == "cuda" and not built_in:  # some of its layers may otherwise sum in any order
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    return Learner(model, loss, static=built_in)


def build_training(experiment: Experiment, data: Data) -> Training:
    return Training(
        batch_size=experiment.batch_size,
        momentum=experiment.momentum,
        dampen=experiment.dampen,
        weight_decay=experiment.weight_decay,
        local_steps=experiment.local_steps,
        seed=experiment.seed,
        augment=build_augment(experiment, data),
    )


def build_attacker(
    experiment: Experiment, roster: Roster, own: HonestClient | None, **options: Any
) -> ByzantineClient:
    """Build the experiment's Byzantine client. Unless given the real defence, it probes a copy."""
    if "aggregator" not in options:
        options["aggregator"] = make_aggregator(experiment.aggregator, f=roster.f)
    seed = derive_seed(experiment.seed, "attack", own.index if own else "colluders")
    options |= {"f": roster.attackers, "draws": roster.honest, "seed": seed}
    build = ByzantineClient.class_for(parse_spec(experiment.attack)[0].name)
    with seeded(seed, "poison"), user_code("Building the attack"):
        return build(own, experiment.attack, **options)


def build_strategy(
    experiment: Experiment,
    roster: Roster,
    layout: Layout,
    device: torch.device,
    seed: int,
    reference: TrainFunction | None,
) -> RobustStrategy:
    """Build the server's strategy: that of the algorithm, or the user's subclass of it."""
    options: dict[str, Any] = {
        "f": roster.f,
        "aggregator": experiment.aggregator,
        "seed": seed,
        "buffers": layout.buffers,
        "reference": reference,
        "device": device,
        # With so small a fraction, the least number of nodes is the sample's size.
        "fraction_train": 1.0 if roster.per_round == roster.clients else 1e-9,
        "min_train_nodes": roster.per_round,
        "min_available_nodes": roster.per_round,
    }
    if experiment.algorithm == "sgd":
        options["lr"] = experiment.lr_at
    else:
        options |= experiment.model_dump(include={"server_lr", "server_momentum"})
    build = strategy_class(experiment)
    with user_code("Building the strategy"):
        strategy = build(**options)
    spec = make_aggregator(experiment.aggregator, roster.f).spec
    if (strategy.f, strategy.seed, strategy.aggregator.spec) != (roster.f, seed, spec):
        raise InputError(
            "The strategy ignores the experiment's f, seed or aggregator. Have its constructor "
            "pass **options on to super().__init__."
        )
    strategy.quiet = True
    return strategy


def strategy_class(experiment: Experiment) -> Callable[..., RobustStrategy]:
    """Return the strategy's class, with any arguments that the key `strategy` binds."""
    base = RobustSGD if experiment.algorithm == "sgd" else RobustFedAvg
    if experiment.strategy is None:
        return base
    found = load_object(experiment.strategy)
    if not (isinstance(cls := getattr(found, "func", found), type) and issubclass(cls, base)):
        raise InputError(
            f'Under algorithm = "{experiment.algorithm}", strategy must name a subclass of '
            f"strategies.{base.__name__}, and {experiment.strategy} is none."
        )
    if legacy := {"configure_fit", "aggregate_fit"}.intersection(dir(cls)):
        raise InputError(
            f"{min(legacy)} belongs to Flower's legacy strategies, and would never be called. "
            "Override configure_train or aggregate_train."
        )
    return found
