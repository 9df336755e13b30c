import numpy as np
import pytest
import torch

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.dataset import Data
from simulations.data.partitions import describe, split

SPECS = [
    "auto",
    "iid",
    "sorted",
    "gamma(0.3)",
    "dirichlet(0.01)",
    "dirichlet(1e-300)",
    "classes(4)",
]


def labelled(y, classes=10, **more):
    y = torch.as_tensor(y)
    return Data(torch.zeros(len(y), 1), y, torch.zeros(0, 1), y[:0], classes, **more)


BALANCED = labelled(np.arange(6000) % 10)


def counts(spec, clients, seed=0):
    parts = split(BALANCED, DataSettings(partition=spec, seed=seed), clients)
    return np.array([np.bincount(BALANCED.y_train[part], minlength=10) for part in parts])


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("clients", [3, 20, 100])
def test_every_row_goes_to_one_client_and_none_is_empty(spec, clients):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        for data in labelled(rng.integers(10, size=701)), labelled(rng.normal(size=701), None):
            parts = split(data, DataSettings(partition=spec, seed=seed), clients)
            assert len(parts) == clients
            assert min(map(len, parts)) > 0
            assert torch.cat(parts).sort().values.tolist() == list(range(701))


@pytest.mark.parametrize("spec", SPECS)
def test_the_seed_alone_fixes_the_split(spec):
    one, again, other = (
        torch.cat(split(BALANCED, DataSettings(partition=spec, seed=seed), 7)) for seed in (1, 1, 2)
    )
    assert torch.equal(one, again)
    assert not torch.equal(one, other)


@pytest.mark.parametrize("spec", ["auto", "iid", "sorted", "dirichlet(0.01)"])
def test_as_many_clients_as_rows(spec):
    parts = split(labelled(np.linspace(0, 1, 7), None), DataSettings(partition=spec), 7)
    assert sorted(part.item() for part in parts) == list(range(7))


def test_dirichlet_has_the_spread_of_its_distribution():
    for beta in (0.1, 1, 10):
        shares = np.array([counts(f"dirichlet({beta})", 5, seed) for seed in range(30)]) / 600
        assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * beta + 1), rel=0.15)


def test_filling_empty_clients_keeps_the_split_skewed():
    held = counts("dirichlet(0.01)", 100)
    assert np.mean(held.max(axis=1) / held.sum(axis=1)) > 0.9


@pytest.mark.parametrize(("k", "clients"), [(1, 10), (3, 20), (3, 4), (10, 3)])
def test_classes_gives_exactly_k_and_shares_each_class_evenly(k, clients):
    held = counts(f"classes({k})", clients)
    assert ((held > 0).sum(axis=1) == k).all()
    assert np.ptp((held > 0).sum(axis=0)) <= 1
    assert all(np.ptp(column[column > 0]) <= 1 for column in held.T)


def test_gamma_runs_from_sorted_to_iid():
    assert (counts("sorted", 10) == 600 * np.eye(10)).all()
    assert (counts("iid", 10).sum(axis=1) == 600).all()
    assert counts("iid", 10).min() > 30
    assert np.diag(counts("gamma(0.5)", 10)).mean() == pytest.approx(330, rel=0.05)


def test_sites_are_the_default_clients():
    data = labelled([0, 1, 0], sites=("a", "b"), site_train=torch.tensor([1, 0, 1]))
    assert [part.tolist() for part in split(data, DataSettings(), 2)] == [[1], [0, 2]]
    assert describe(data, DataSettings()) == "by site"
    assert describe(BALANCED, DataSettings()) == "dirichlet(beta=0.5)"
    with pytest.raises(InputError, match="2 sites"):
        split(data, DataSettings(), 3)


@pytest.mark.parametrize(
    ("spec", "clients", "message"),
    [
        ("iid", 6001, "6000 training rows"),
        ("classes(1)", 4, "k from 3 to 10"),
        ("classes(11)", 4, "k from 3 to 10"),
        ("classes(10)", 601, "too few rows"),
        ("dirichlet(0)", 4, "above 0"),
        ("gamma(2)", 4, "from 0 to 1"),
        ("dirichlett", 4, "Did you mean 'dirichlet'"),
        ("column('site')", 4, "needs a table"),
    ],
)
def test_an_impossible_split_is_refused(spec, clients, message):
    with pytest.raises(InputError, match=message):
        counts(spec, clients)
