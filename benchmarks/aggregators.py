"""Time every rule beside ByzFL, byzpy and Flower's strategies, and the adaptive attacks.

    python -m benchmarks.aggregators [--shapes 25x1e6 ...] [--rules median ...] [--device cuda]

Peers that are not installed are left out. docs/speed-rules.md has the method and the figures.
"""

import argparse
import csv
import gc
import importlib.util
import logging
import math
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.aggregators_peers import (
    RADIUS,
    Federation,
    Peer,
    error,
    flower_strategy,
    library_peers,
)
from fl_robust import RULES, InputError, make_aggregator, make_attack

SHAPES = ["10x6", "25x1e6", "25x1e7", "100x250e3", "1000x1e4", "17x61706", "60x333333", "300x2410"]
SPECS = [
    *sorted(RULES),
    "nnm+trimmed_mean",
    "arc+nnm+trimmed_mean",
    "bucketing+median",
    f"clipping({RADIUS:g})+median",
]
FIELDS = ["shape", "spec", "through", "ms", "peer", "peer_ms", "ratio", "difference"]


def updates(n: int, d: int, f: int) -> Tensor:
    """Return float32 rows of uneven spread around a common mean, the last f of them opposed."""
    rng = np.random.default_rng(0)
    x, mean = rng.standard_normal((n, d), np.float32), rng.standard_normal(d, np.float32)
    x *= rng.uniform(0.5, 1.5, (n, 1)).astype(np.float32)
    x[: n - f] += mean
    x[n - f :] -= mean / 2
    return torch.from_numpy(x)


def measure(peer: Peer, x: Tensor, too_slow: float = math.inf) -> tuple[float, Any]:
    """Return the median milliseconds of a call, and its first result.

    A call that takes over a second, or over `too_slow` milliseconds, is not repeated.
    """
    time.sleep(0.12 * x.is_cpu)  # until the BLAS threads of the last peer stop spinning
    times, first, start = [], None, time.perf_counter()
    while len(times) < 4 or time.perf_counter() - start < 0.1:
        given = peer.prepare(x)
        before = _now(x)
        result = peer.run(given)
        times.append(1e3 * (_now(x) - before))
        first = result if first is None else first
        if peer.name != "ours" and times[-1] > min(1000, too_slow):
            return min(times), first
    return statistics.median(times[1:]), first


def _now(x: Tensor) -> float:
    if x.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def fastest(peers: list[Peer], x: Tensor, timeout: float) -> tuple[float, Peer | None, Any]:
    """Return the best time, its peer and its result. With no peer in time, that is `timeout`."""

    def give_up(*_: Any) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    best: tuple[float, Peer | None, Any] = (1e3 * timeout, None, None)
    for peer in peers:
        signal.setitimer(signal.ITIMER_REAL, min(timeout, best[0] / 100 + 0.5) + 1)
        try:
            ms, result = measure(peer, x, 3 * best[0] + 100)
            best = min(best, (ms, peer, result), key=lambda entry: entry[0])
        except (TimeoutError, RuntimeError, MemoryError) as failure:
            print(f"  {peer.name}: {failure!r:.80}", file=sys.stderr)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    return best


def compare(
    spec: str, x: Tensor, f: int, federation: Federation | None, timeout: float
) -> Iterator[dict[str, Any]]:
    """Yield a row of results for each interface."""
    n, d = x.shape
    aggregate = make_aggregator(spec, f)
    if spec == "centered_clipping":  # start where the peers do
        aggregate(torch.zeros_like(x))
    ms, ours = measure(Peer("ours", torch.as_tensor, aggregate), x)
    gathered = 4 * n * n * d if "nnm" in spec else 0  # ByzFL's NNM makes an n x n x d array
    peers = [p for p in library_peers(spec, x, f, ours) if gathered < 3e9 or "ByzFL" not in p.name]
    peers.sort(key=lambda peer: peer.name != "byzpy" or spec not in ("mda", "smea"))
    library = fastest(peers, x, timeout) if peers else None
    flower = None
    if federation and (strategy := flower_strategy(spec, n, f)):
        gc.collect()
        gc.freeze()  # Flower collects garbage for each array: spare it all that we imported
        flower = fastest([federation.strategy_peer("Flower", strategy)], x, timeout)
    row = _row(ms, library, flower)
    if library and library[1] and row["peer"] != "Flower":
        row["difference"] = f"{error(library[2], ours):.0e}"
    yield {"through": "make_aggregator"} | row
    if federation:
        from strategies import RobustFedAvg

        ms, _ = measure(federation.strategy_peer("ours", RobustFedAvg(f=f, aggregator=spec)), x)
        if library and library[1]:
            library = fastest([federation.library_peer(library[1])], x, 2 * timeout)
        yield {"through": "aggregate_train"} | _row(ms, library, flower)


def _row(ms: float, *entries: Any) -> dict[str, Any]:
    if not any(entries):
        return {"ms": f"{ms:.3g}", "peer": ""}
    best, peer, _ = min(filter(None, entries), key=lambda entry: entry[0])
    name = peer.name if peer else "none in time"
    return {"ms": f"{ms:.3g}", "peer": name, "peer_ms": f"{best:.3g}", "ratio": f"{best / ms:.3g}"}


def attack_costs(spec: str, x: Tensor, f: int) -> Iterator[dict[str, Any]]:
    """Yield each optimal attack's time, with one aggregation as its yardstick."""
    aggregate = make_aggregator(spec, f)
    once, _ = measure(Peer("ours", torch.as_tensor, aggregate), x)
    for name in ("optimal_alie", "optimal_foe"):
        attack = make_attack(name, f, aggregator=aggregate)
        ms, _ = measure(Peer("ours", torch.as_tensor, attack.craft), x[: len(x) - f])
        yardstick = {"peer": "aggregations", "peer_ms": f"{once:.3g}", "ratio": f"{ms / once:.2g}"}
        yield {"through": name, "ms": f"{ms:.3g}"} | yardstick


def run(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield all the rows that the options ask for."""
    if importlib.util.find_spec("flwr"):  # a strategy's first round imports more
        tiny = updates(7, 8, 1)
        measure(Federation(tiny).strategy_peer("", flower_strategy("bulyan", 7, 1)), tiny)
    for shape in options.shapes:
        n, d = (int(float(size)) for size in shape.split("x"))
        f = (n - 3) // 4 if n < 15 else n // 5
        x = updates(n, d, f).to(options.device)
        ms, _ = measure(Peer("ours", torch.as_tensor, torch.sum), x)
        yield {"shape": shape, "spec": "one pass", "through": "torch.sum", "ms": f"{ms:.3g}"}
        federated = x.is_cpu and not options.attacks and importlib.util.find_spec("flwr")
        federation = Federation(x) if federated else None
        logging.getLogger("flwr").setLevel(logging.ERROR)
        for spec in options.rules:
            try:
                make_aggregator(spec, f).check(n)
            except InputError as refusal:
                print(f"  {refusal}", file=sys.stderr)
                continue
            rows = (
                attack_costs(spec, x, f)
                if options.attacks
                else compare(spec, x, f, federation, options.patience)
            )
            yield from ({"shape": shape, "spec": spec} | row for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxD")
    parser.add_argument("--rules", nargs="+", default=SPECS, metavar="SPEC")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--attacks", action="store_true", help="time the optimal attacks instead")
    parser.add_argument("--patience", type=float, default=20, help="seconds to wait for a peer")
    parser.add_argument("--csv", type=Path, help="a file to append the rows to")
    options = parser.parse_args()
    ratios: dict[tuple[str, str], list[float]] = {}
    widths = [11, 22, 16, 9, 13, 9, 8, 0]
    print(*map(str.ljust, FIELDS, widths))
    for row in run(options):
        cells = [row.get(field, "") for field in FIELDS]
        print(*map(str.ljust, cells, widths), flush=True)
        if "ratio" in row:
            ratios.setdefault((row["shape"], row["through"]), []).append(float(row["ratio"]))
        if options.csv:
            with options.csv.open("a", newline="") as file:
                csv.writer(file).writerows([cells] if file.tell() else [FIELDS, cells])
    for (shape, through), found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(
            f"{shape} {through}: geometric mean {mean:.3g}, from {min(found):g} to {max(found):g}"
        )


if __name__ == "__main__":
    main()
