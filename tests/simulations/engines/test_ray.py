"""The `ray` engine on a real cluster of two nodes, each with one core and one logical GPU."""

import contextlib

import pytest
import ray
from ray.cluster_utils import Cluster

from fl_robust import InputError
from simulations.engines import ray_cluster
from simulations.engines.private import keep_ray_private
from simulations.engines.processes import no_processes_left
from simulations.engines.ray_cluster import place, ray_session, reserved
from simulations.runner import Run
from tests.simulations.deploy.programs import until
from tests.simulations.runs import results, run, small
from tests.simulations.test_extensions import MOD

pytestmark = pytest.mark.slow

NOISY = """
from torch import nn

def build():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(),
        nn.Flatten(), nn.Linear(144, 10)
    )
"""


@pytest.fixture(scope="module")
def cluster():
    keep_ray_private()
    with no_processes_left():
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, num_gpus=1, memory=8e9, include_dashboard=False)
            with ray_session(cluster.address):
                yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def address(cluster):
    return cluster.address


@pytest.fixture
def take(cluster, monkeypatch):
    """Return a function with which another job takes bundles, each on a machine of its own."""
    monkeypatch.setattr(ray_cluster, "_GRANT_SECONDS", 1)
    monkeypatch.setattr(ray_cluster, "_REGRANT_SECONDS", 2)
    with contextlib.ExitStack() as stack:

        def take(*bundles):
            group = ray.util.placement_group(list(bundles), strategy="STRICT_SPREAD")
            stack.callback(ray.util.remove_placement_group, group)
            assert group.wait(60)
            for kind in ("CPU", "GPU"):  # Ray's figures lag a little
                left = pytest.approx(2 - sum(bundle.get(kind, 0) for bundle in bundles))
                until(lambda kind=kind, left=left: ray.available_resources().get(kind, 0) == left)

        yield take


@pytest.fixture
def lose_the_only_free_machine(cluster, take):
    """Take both machines, and add a third. Return the function that removes it."""
    take({"CPU": 1}, {"CPU": 1})
    third = cluster.add_node(num_cpus=1, memory=8e9)

    def lose():
        if third in cluster.worker_nodes:
            cluster.remove_node(third)

    yield lose
    lose()


def test_any_number_of_workers_gives_one_model(address, tmp_path):
    (tmp_path / "net.py").write_text(NOISY)
    keys = {"model": f"{tmp_path}/net.py:build", "augment": True, "clients_per_round": 6}
    run(tmp_path / "expected", workers=1, **keys)
    run(tmp_path / "threads", workers=3, **keys)
    assert results(tmp_path / "threads") == results(tmp_path / "expected")
    for rounds, workers in ((7, 1), (12, 3)):
        run(
            tmp_path / "ray",
            engine="ray",
            ray_address=address,
            rounds=rounds,
            workers=workers,
            **keys,
        )
    assert results(tmp_path / "ray") == results(tmp_path / "expected")


@pytest.mark.parametrize(
    "keys", [{}, {"algorithm": "fedavg", "attack": "halve", "aggregator": "midrange"}, MOD]
)
def test_a_dead_actor_is_replaced_to_the_same_result(address, tmp_path, keys, plugin):
    keys = keys | {"plugins": [str(plugin)]}
    run(tmp_path / "expected", **keys)
    job = Run.of(small(engine="ray", ray_address=address, **keys), tmp_path / "ray")

    def kill(progress):
        if progress.round == 6:
            actors = job.engine.grid.actors
            places = ray.get([actor.describe.remote() for actor in actors])
            assert len({place["node"] for place in places}) == 2
            ray.kill(actors[1])

    job.execute(on_round=kill, report=False)
    assert results(tmp_path / "ray") == results(tmp_path / "expected")


def test_actors_share_the_gpus(address):
    engine = Run.of(small(engine="ray", ray_address=address, device="auto", workers=4)).engine
    with engine.start() as grid:
        places = ray.get([actor.describe.remote() for actor in grid.actors])
    assert [place["resources"] for place in places] == [{"CPU": 0.5, "GPU": 0.5}] * 4
    assert all(len(place["gpus"]) == 1 and place["threads"] == 1 for place in places)
    assert len({place["node"] for place in places}) == 2


def test_more_workers_than_memory_allows_are_refused(address, tmp_path):
    with pytest.raises(InputError, match="would not fit in memory"):
        run(tmp_path, engine="ray", ray_address=address, clients=100, workers=90)


def shares(**keys):
    """Return what each actor would get on the cluster as it is."""
    options = {"jobs": 5, "workers": None, "device": "auto", "actor_bytes": 0} | keys
    with reserved(place(**options)) as slots:
        return [(slot.placement.cpus, slot.placement.gpus) for slot in slots]


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
def test_a_taken_cluster_is_refused(address, take, kind, tmp_path):
    take({kind: 1}, {kind: 0.9999})  # as three actors' shares of one
    with pytest.raises(InputError, match=f"no free {kind}: all 2 are taken"):
        run(tmp_path, engine="ray", ray_address=address, device="auto")


def test_a_partly_taken_cluster_gives_the_same_result(address, take, tmp_path):
    take({"CPU": 1})
    run(tmp_path / "expected")
    run(tmp_path / "ray", engine="ray", ray_address=address)
    assert results(tmp_path / "ray") == results(tmp_path / "expected")


@pytest.mark.parametrize(
    ("taken", "expected"),
    [
        ([{"GPU": 1}, {"GPU": 0.5}], [(1, 0.25)]),
        ([{"CPU": 0.5}, {"CPU": 0.5}], [(0.5, 0.5)]),
    ],
)
def test_actors_shrink_to_what_is_free(take, taken, expected):
    take(*taken)
    assert shares() == expected


def test_an_actor_that_fits_on_no_one_machine_is_refused(take):
    take({"GPU": 1}, {"CPU": 1})
    with pytest.raises(InputError, match=r"No one machine .* CPU, .* GPU"):
        shares()


def test_a_replacement_that_finds_no_machine_stops_the_run(
    address, lose_the_only_free_machine, tmp_path
):
    job = Run.of(small(engine="ray", ray_address=address, checkpoint_seconds=0), tmp_path / "ray")
    with pytest.raises(InputError, match="A machine has left Ray"):
        job.execute(on_round=lambda at: at.round == 6 and lose_the_only_free_machine())
    run(tmp_path / "ray")
    run(tmp_path / "expected")
    assert results(tmp_path / "ray") == results(tmp_path / "expected")
