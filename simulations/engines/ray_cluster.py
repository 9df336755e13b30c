"""Starting Ray or joining a cluster, taking a share of it, and leaving nothing behind."""

import contextlib
import logging
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fl_robust.errors import InputError
from fl_robust.memory import free_memory
from simulations.engines.placement import Placement
from simulations.engines.private import keep_ray_private
from simulations.engines.processes import no_processes_left
from simulations.engines.signals import signals_held

_GRANT_SECONDS = 3.0
"""Ample time for Ray to grant what is free, or to learn what the last run has given back."""
_REGRANT_SECONDS = 10.0
_LEAST_SHARE = 0.1  # of a CPU or GPU. Less is what other actors' shares have left over
_ADVICE = "Try again when other jobs have ended, or add machines. `ray status` shows what is taken."


@contextlib.contextmanager
def ray_session(address: str | None = None, *, cpus: int | None = None) -> Iterator[None]:
    """Join the cluster at `address`, or start a private one. A running Ray is used as it is.

    Ray can crash the process if its start is interrupted, and it replaces the SIGTERM handler.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    if address is None:
        keep_ray_private()
    else:
        _check_listening(address)
    with no_processes_left(), tempfile.TemporaryDirectory() as empty:
        try:
            # Ray puts the working folder first on its workers' import path, where a user's own
            # clients.py would hide our package.
            with contextlib.chdir(empty), signals_held():
                _start(address, cpus)
            yield
        finally:
            with signals_held():
                ray.shutdown()


def _start(address: str | None, cpus: int | None) -> None:
    import ray

    options: dict[str, Any] = {} if address else {"include_dashboard": False, "num_cpus": cpus}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
    except ConnectionError as error:
        raise InputError(f"No Ray cluster answers at ray_address = {address!r}: {error}") from None


def _check_listening(address: str) -> None:
    """Ray retries a dead address for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address == "auto":
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at ray_address = {address!r} ({error}). "
            "Give its head as HOST:PORT, or leave the key out to use this machine."
        ) from None


def place(*, jobs: int, workers: int | None, device: str, actor_bytes: float) -> Placement:
    """Share what is free of the running Ray. Its GPUs are taken to be like this machine's."""
    gpu_bytes = (
        torch.cuda.mem_get_info()[0] if device != "cpu" and torch.cuda.is_available() else 16e9
    )
    free, machines = free_resources(gpus=device != "cpu")
    return Placement.of(
        free,
        jobs=jobs,
        workers=workers,
        device=device,
        actor_bytes=actor_bytes,
        gpu_bytes=gpu_bytes,
        # Only on one machine is it certain that actors of several cores all find a place.
        cores_a_machine=free["CPU"] if machines == 1 else 1,
    )


def free_resources(*, gpus: bool) -> tuple[dict[str, float], int]:
    """Return what is free for actors, and on how many machines. Raise if that is nothing.

    With `gpus`, and a cluster that has some, only the machines with a GPU count.
    """
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"]]
    needs = ["CPU", "GPU"] if gpus and any("GPU" in n["Resources"] for n in nodes) else ["CPU"]
    on_cpus = ' Or set device = "cpu".' * ("GPU" in needs)
    nodes = [node for node in nodes if all(kind in node["Resources"] for kind in needs)]
    if not nodes:
        raise InputError(f"No machine of Ray's has a {' and a '.join(needs)}. Add one.{on_cpus}")
    for node in nodes:  # Ray knows of no limit but that of a container as a whole
        if node["NodeManagerHostname"] == socket.gethostname():
            node["Resources"]["memory"] = min(node["Resources"].get("memory", 0), free_memory())
    total = {kind: sum(n["Resources"].get(kind, 0) for n in nodes) for kind in (*needs, "memory")}
    end = time.monotonic() + _GRANT_SECONDS
    while True:
        available = ray.available_resources()
        free = {kind: min(amount, available.get(kind, 0)) for kind, amount in total.items()}
        if all(free[kind] == total[kind] for kind in needs) or time.monotonic() > end:
            break
        time.sleep(0.05)
    for kind in needs:
        if free[kind] < _LEAST_SHARE:
            raise InputError(
                f"Ray has no free {kind}: all {total[kind]:g} are taken. {_ADVICE}"
                + on_cpus * (kind == "GPU")
            )
    return free, len(nodes)


@dataclass(frozen=True)
class Slot:
    """One actor's share of one machine. It stays reserved for the actor's replacement."""

    group: Any
    placement: Placement

    def options(self) -> dict[str, Any]:
        """Return the options that start an actor here."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        here = PlacementGroupSchedulingStrategy(self.group)
        share = self.placement
        return {"num_cpus": share.cpus, "num_gpus": share.gpus, "scheduling_strategy": here}

    def release(self) -> None:
        """Give the share back. This ends its actor."""
        import ray

        ray.util.remove_placement_group(self.group)


@contextlib.contextmanager
def reserved(placement: Placement) -> Iterator[list[Slot]]:
    """Reserve a slot for as many of the actors as find one. Ray would let the rest wait for ever.

    What is free may be scattered over the machines, so if no slot is found, smaller ones are tried.
    """
    import ray

    for part in (1, 2, 4):
        cpus, gpus = (round(amount / part, 4) for amount in (placement.cpus, placement.gpus))
        share = replace(placement, cpus=cpus, gpus=gpus, memory=placement.memory // part)
        bundle = {"CPU": share.cpus, "GPU": share.gpus, "memory": share.memory}
        with contextlib.ExitStack() as stack:
            waiting, slots = {}, []
            for _ in range(share.actors):
                slot = Slot(ray.util.placement_group([bundle]), share)
                stack.callback(slot.release)
                waiting[slot.group.ready()] = slot
            while waiting and (granted := ray.wait(list(waiting), timeout=_GRANT_SECONDS)[0]):
                slots.append(waiting.pop(granted[0]))
            if slots:
                for slot in waiting.values():
                    slot.release()
                yield slots
                return
    raise InputError(f"No one machine of Ray's has room for an actor of {_size(share)}. {_ADVICE}")


def require_any(slots: Sequence[Slot]) -> None:
    """Raise if all these slots have lost their machines, and Ray finds none of them another."""
    import ray

    if not ray.wait([slot.group.ready() for slot in slots], timeout=_REGRANT_SECONDS)[0]:
        raise InputError(
            f"A machine has left Ray, and no other has room for its actor of "
            f"{_size(slots[0].placement)}. The same command goes on from the last checkpoint, "
            "with what is free then."
        )


def _size(share: Placement) -> str:
    gpus = f", {share.gpus:g} GPU" if share.gpus else ""
    return f"{share.cpus:g} CPU{gpus} and {share.memory / 1e9:.1f} GB"
