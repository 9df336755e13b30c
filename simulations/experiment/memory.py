"""How much memory a run needs."""

import torch

from fl_robust import Aggregator, Bucketing, Mimic, MinMax, MinSum, make_aggregator
from fl_robust.memory import TooLarge as TooLarge
from fl_robust.memory import require_memory, square_bytes
from simulations.experiment.plan import Plan

PROCESS_BYTES = 0.6e9
"""What one more Python process with torch takes, before any data."""

_KERNEL_BYTES = 0.2e9  # numba, and its compiler at work
_CLIENT_BYTES = 8e3  # a client's Python objects
_MARGIN = 1.1


def model_bytes(plan: Plan) -> int:
    layout = plan.layout
    return sum(
        size * dtype.itemsize for size, dtype in zip(layout.sizes, layout.dtypes, strict=True)
    )


def constant_bytes(plan: Plan) -> int:
    state = plan.learner.model.state_dict()
    return sum(state[name].nbytes for name in plan.constants)


def run_bytes(plan: Plan) -> float:
    """Estimate what a run adds to main memory and its GPU's together, beyond the loaded data."""
    return sum(_footprint(plan))


def check_memory(plan: Plan) -> None:
    """Refuse a run that cannot fit."""
    on_device, on_host = _footprint(plan)
    what = f"{plan.roster.clients:,} clients of {plan.layout.sizes[0]:,} parameters"
    advice = "Use fewer clients or a smaller model."
    if _square_bytes(plan) > on_device:
        advice = (
            "Most of it is for matrices over all pairs of a round's clients. Use fewer clients, "
            "set clients_per_round, or choose a rule that needs none, such as trimmed_mean alone."
        )
    if plan.experiment.engine == "flower" and plan.experiment.workers:
        workers = min(plan.experiment.workers, plan.roster.clients)
        what += f" on {workers:,} workers"
        if workers * PROCESS_BYTES > on_device + on_host:
            advice = "Lower workers."
        on_host += workers * PROCESS_BYTES
    if plan.device.type == "cuda":
        cached = torch.cuda.memory_reserved(plan.device) - torch.cuda.memory_allocated(plan.device)
        require_memory(on_device, what, advice, torch.cuda.mem_get_info(plan.device)[0] + cached)
    else:
        on_host += on_device
    require_memory(on_host, what, advice)


def _footprint(plan: Plan) -> tuple[float, float]:
    """Return the bytes that a run needs on its device, and those in main memory on any device."""
    roster, x_train = plan.roster, plan.data.x_train
    # The module's constants, the copy that all threads share, and the one that is saved.
    on_device = _vectors(plan) * model_bytes(plan) + 3 * constant_bytes(plan)
    on_host = _square_bytes(plan) + roster.clients * _CLIENT_BYTES
    if (attack := plan.attack) and plan.trainers > roster.honest:
        on_host += roster.attackers * 8 * len(x_train)  # each shuffles all the rows
        if attack.poisons and not attack.flips_labels:
            on_device += roster.attackers * x_train.nbytes
    data = x_train.nbytes if plan.device.type == "cuda" else 0
    return _MARGIN * on_device + data, _MARGIN * on_host + _KERNEL_BYTES


def _vectors(plan: Plan) -> int:
    """Count the vectors of the model's size that a run holds at its peak."""
    experiment, roster = plan.experiment, plan.roster
    n, stages = roster.per_round, _defence(plan).stages
    count = 12 + roster.clients  # the server's and a step's own, and the momenta
    count += 2 * min(roster.attackers, n)  # what they craft
    attackers_train = plan.trainers > roster.honest
    if experiment.algorithm == "fedavg":
        count += 3 * n  # the weights, and this round's and the last round's differences
    elif attackers_train or experiment.drop_rate or n < roster.clients:
        count += 2 * n  # the momenta are not the round's matrix: this round's, and the last
    if experiment.strategy or experiment.mods:
        count += 3 * n  # the replies as messages, and the matrices that they are read into
    if experiment.engine != "local":
        count += roster.clients + 2 * n  # the workers' momenta, and the replies on their way
    elif plan.device.type == "cpu":
        count += 3 * min(experiment.workers or torch.get_num_threads(), n)  # each thread's own
    if not all(stage.samples_columns for stage in stages):
        count += 3 * n  # a user's own rule gets a copy, and its weights are found in float64
    return count + sum(stage.output_n(n) for stage in stages if isinstance(stage, Bucketing))


def _square_bytes(plan: Plan) -> int:
    """Estimate the peak of a round's n x n matrices. The attack's are gone before the defence's."""
    roster = plan.roster
    n, defence = roster.per_round, square_bytes(_defence(plan).stages, roster.per_round)
    if (attack := plan.attack) is None:
        return defence
    honest, hidden = min(roster.honest, n), attack.innermost()
    spread = isinstance(hidden, Mimic) and hidden.target == "spread"
    entries = 3 * honest**2 if spread or isinstance(hidden, MinMax | MinSum) else 0
    if "blended" in str(attack):  # itself, or hidden under another
        entries = max(entries, 3 * honest * min(roster.attackers, n))
    return max(defence, 8 * entries)


def _defence(plan: Plan) -> Aggregator:
    return make_aggregator(plan.experiment.aggregator, f=plan.roster.f)
