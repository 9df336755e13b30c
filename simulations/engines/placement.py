"""How Ray's actors share the cores, GPUs and memory at hand."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from fl_robust.errors import InputError
from simulations.experiment.memory import PROCESS_BYTES

CUDA_BYTES = 1.5e9
"""What one more process takes on a GPU: its context, and room for activations."""


@dataclass(frozen=True)
class Placement:
    """How many Ray actors there are, and what each one gets."""

    actors: int
    cpus: float
    gpus: float
    device: str
    memory: float = field(default=0, repr=False)

    @classmethod
    def of(
        cls,
        cluster: Mapping[str, float],
        *,
        jobs: int,
        workers: int | None,
        device: str,
        actor_bytes: float,
        gpu_bytes: float = math.inf,
        cores_a_machine: float = 1,
    ) -> "Placement":
        """Share the free resources of a `cluster` among at most `jobs` actors.

        Each needs `actor_bytes` beyond an idle process, and one GPU has `gpu_bytes`.

        >>> Placement.of({"CPU": 8, "GPU": 2, "memory": 64e9}, jobs=20, workers=None,
        ...              device="cuda", actor_bytes=3e9, gpu_bytes=16e9)
        Placement(actors=6, cpus=1, gpus=0.3333, device='cuda')
        """
        cores, gpus = cluster.get("CPU", 1), cluster.get("GPU", 0)
        if device.startswith("cuda") and not gpus:
            raise InputError(f'device = "{device}", but Ray has no GPU. Set device = "cpu".')
        gpus *= device != "cpu"
        memory = PROCESS_BYTES + actor_bytes
        fit = cluster.get("memory", math.inf) / memory
        if gpus:
            fit = min(fit, gpus * max(1, int(min(gpu_bytes / (CUDA_BYTES + actor_bytes), 1e3))))
        actors = max(1, int(min(jobs, workers or min(cores, fit))))
        if actors > max(1, fit):
            raise InputError(
                f"workers = {workers} would not fit in memory: each needs about "
                f"{memory / 1e9:.1f} GB. Set workers = {max(1, int(fit))}."
            )
        if actors > cores:
            cpus = _share(math.ceil(actors / cores))
        else:
            cpus = 1 if gpus else int(min(cores // actors, cores_a_machine))
        memory = min(memory, cluster.get("memory", 0))  # one actor may try in any case
        if not gpus:
            return cls(actors, cpus, 0, "cpu", memory)
        return cls(actors, cpus, _share(math.ceil(actors / gpus)), device.partition(":")[0], memory)


def _share(ways: int) -> float:
    """Ray counts resources in ten-thousandths, and shares must not add up to more than one."""
    return 10_000 // ways / 10_000
