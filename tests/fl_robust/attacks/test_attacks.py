import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm as normal

from fl_robust import ALIE, ATTACKS, InputError, make_aggregator, make_attack
from tests.fl_robust.cases import uneven

NAMES = sorted(name for name in ATTACKS if ATTACKS[name].__module__.startswith("fl_robust."))
NAMES.remove("label_flip")  # it acts on labels, and not on updates
X = uneven(20, 30)
MU, SIGMA = X.mean(0), X.std(0, ddof=1)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("sf", -MU),
        ("foe", -2 * MU),
        ("foe(tau=1.5)", -0.5 * MU),
        ("ipm", -0.1 * MU),
        ("ipm(10)", -10 * MU),
        ("alie", MU - normal.ppf(12 / 20) * SIGMA),
        ("alie(z=-3)", MU + 3 * SIGMA),
        ("mimic", X[0]),
        ("mimic(7)", X[7]),
        ("median_copy", np.median(X, axis=0)),
        ("bf", -X[:5]),
    ],
)
def test_definition(spec, expected):
    assert_allclose(make_attack(spec, 5)(X), np.broadcast_to(expected, (5, 30)))


def test_alie_keeps_a_useful_default_z():
    assert_allclose(make_attack("alie", 1)(X)[0], MU - 0.25 * SIGMA)
    assert_allclose(make_attack("alie", 30)(X)[0], MU - normal.ppf(19 / 20) * SIGMA)
    assert_allclose(make_attack(ALIE(z=1), 1)(X)[0], MU - SIGMA)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shape_kind_and_ownership(name, dtype):
    x = torch.tensor(X).to(dtype)
    before, attack = x.clone(), make_attack(name, 4, aggregator="median")
    rows = attack(x)
    assert (rows.shape, rows.dtype, attack.name) == ((4, 30), dtype, name)
    rows[0] = 7
    assert not (rows[1] == 7).all()
    assert attack.craft(x, count=0).shape == (0, 30)
    for honest in (1, 2):
        attack.craft(x[:honest], count=1).fill_(7)
    assert torch.equal(x, before)


@pytest.mark.parametrize("spec", [*NAMES, "mimic(spread)"])
@pytest.mark.parametrize("value", [0, 3])
def test_equal_honest_rows_give_finite_rows(spec, value):
    rows = make_attack(spec, 2, aggregator="nnm+median")(np.full((6, 4), value, np.float32))
    assert np.isfinite(rows).all() == (spec not in ("nonfinite", "silent"))


@pytest.mark.parametrize("name", [*NAMES, "mimic(spread)"])
@pytest.mark.parametrize("value", [np.nan, 3e38])
def test_diverged_honest_rows_raise_nothing(name, value):
    x = X.astype(np.float32)
    x[:12] = value
    assert make_attack(name, 2, aggregator="nnm+median")(x).shape == (2, 30)


def test_gaussian_noise_is_keyed_by_seed_round_and_client():
    def noise(seed=0, round=0, client=0):
        attack = make_attack("gaussian(sigma=3, mean=1)", 1, seed)
        return attack.craft(torch.zeros(1, 20_000), round=round, ids=[client])

    assert torch.equal(noise(), noise())
    assert not any(torch.equal(noise(), noise(**{key: 1})) for key in ("seed", "round", "client"))
    assert (noise().mean(), noise().std()) == pytest.approx((1, 3), abs=0.1)


def test_nonfinite():
    assert_array_equal(make_attack("nonfinite", 1)(X[:, :4]), [[np.nan, np.inf, -np.inf, np.nan]])
    assert np.isnan(make_attack("nonfinite(nan)", 2)(X)).all()


@pytest.mark.parametrize("spec", ["label_flip", "noisy(label_flip, 0)"])
def test_labels_cannot_be_flipped_in_updates(spec):
    attack, x = make_attack(spec, 5), torch.tensor(X)
    with pytest.raises(InputError, match="acts on the training labels"):
        attack(X)
    assert torch.equal(attack.craft(x), x[:5])  # as a client does, after training on other labels


def test_a_sleeper_falls_silent_when_it_wakes():
    attack = make_attack("sleeper(noisy(silent), 2)", 1)
    assert [attack.is_silent(round_) for round_ in (1, 2, 3)] == [False, False, True]


def test_only_label_flip_relabels():
    y = torch.tensor([0, 3, 9])
    assert make_attack("label_flip", 1).relabel(y, 10).tolist() == [9, 6, 0]
    assert make_attack("bf", 1).relabel(y, 10) is y


def test_fang_lies_beyond_the_extreme_by_up_to_a_factor_of_two():
    x = np.array([[1.0, -1, -1, -9], [2, 9, -2, 1]])  # each sign of the mean and of the extreme
    rows = make_attack("fang", 500)(x)
    assert_allclose(rows.min(0), [0.5, -2, -1, 1], atol=0.02)
    assert_allclose(rows.max(0), [1, -1, -0.5, 2], atol=0.02)


@pytest.mark.parametrize(("honest", "f"), [(8, 1), (8, 2), (9, 1), (9, 4)])
@pytest.mark.parametrize("spec", ["als", "cmls"])
def test_median_copy_takes_all_the_weight(honest, f, spec):
    x = torch.tensor(X[:honest]).float()
    everyone = torch.cat([x, make_attack("median_copy", f)(x)])
    assert make_aggregator(spec, f).aggregate(everyone).weights[honest:].sum() == 1


def test_mimic_follows_ids_and_entropy():
    x, ids = torch.tensor(X[:3]), [1, 4, 5]
    assert torch.equal(make_attack("mimic(4)", 1).craft(x, ids=ids)[0], x[1])
    attack = make_attack("mimic", 1)
    attack.label_entropy = [0.0, 0.9, 0.1, 0.1, 0.8, 0.5]
    assert torch.equal(attack.craft(x, ids=ids)[0], x[2])


def test_mimic_finds_the_most_distant_client_then_keeps_it():
    attack, resumed = (make_attack("mimic(spread, warmup=3)", 1) for _ in range(2))
    for round in range(6):
        x = uneven(8, 30, round)
        x[5 if round < 3 else 2] += 10 * (1 + round)
        assert_array_equal(attack(x)[0], x[5])
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(attack.state_dict())))
    assert_array_equal(resumed(x)[0], x[5])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("alei", "Did you mean 'alie'"),
        ("alie(zz=1)", "Did you mean 'z'"),
        ("mimic(entropy)", "needs the clients' labels"),
        ("mimic(20)", "below 20"),
        ("mimic(-1)", "0 or more"),
        ("gaussian(-1)", "0 or more"),
    ],
)
def test_bad_specs_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        make_attack(spec, 2)(X)
