import numpy as np
import pytest
import torch
from numpy.linalg import lstsq, norm
from numpy.testing import assert_allclose, assert_array_equal

from fl_robust import InputError, make_aggregator, make_attack
from tests.fl_robust.cases import uneven

X = uneven(8, 4000)
MU, SIGMA = X.mean(0), X.std(0, ddof=1)


def test_mirror_opposes_the_clients_in_turn():
    assert_allclose(make_attack("mirror(2)", 10)(X), -2 * X[[*range(8), 0, 1]])


def test_a_hidden_spec_needs_no_quotes():
    assert_allclose(
        make_attack("sleeper(disguised(ipm(epsilon=2), 0), 0)", 1).craft(torch.tensor(X), round=1)[
            0
        ],
        -2 * MU,
    )


def test_disguised_borrows_one_deviation_each():
    assert_allclose(make_attack("disguised('sf', 0.5)", 3)(X), -MU + 0.5 * (X[:3] - MU))


def test_blended_keeps_a_blend_of_unit_length_for_each_attacker():
    attack = make_attack("blended('sf', scale=2)", 3)
    blends = lstsq(X.T, (attack(X) + MU).T, rcond=None)[0].T
    assert_allclose(blends.sum(1), 0, atol=1e-9)
    assert_allclose(norm(blends, axis=1), 2)
    assert np.linalg.matrix_rank(blends) == 3
    later = uneven(8, 4000, seed=1)
    assert_allclose(attack(later), blends @ later - later.mean(0), atol=1e-9)


def test_blending_wins_the_weight_that_colluding_loses():
    def share(spec):
        honest = uneven(20, 400) - uneven(20, 400).mean(0)
        x = torch.tensor(np.vstack([honest, make_attack(spec, 5)(honest)]))
        return make_aggregator("adaptive_ls", 5).aggregate(x).weights[20:].sum()

    assert share("blended('alie(0.3)')") > 2 * share("alie(0.3)")


@pytest.mark.parametrize("fresh", [False, True])
def test_noise_is_each_attackers_own_and_lasts_unless_fresh(fresh):
    attack = make_attack(f"noisy('sf', 2, fresh={fresh})", 3)
    first, second = ((attack(X) + MU) / SIGMA for _ in range(2))
    assert_allclose(np.cov(first), 4 * np.eye(3), atol=0.3)
    assert np.array_equal(first, second) != fresh


@pytest.mark.parametrize("fresh", [False, True])
def test_noise_does_not_depend_on_earlier_rounds(fresh):
    """A resumed run has not seen them, and sampling changes the number of attackers."""
    spec, x = f"noisy('gaussian', fresh={fresh})", torch.tensor(X)
    attack = make_attack(spec, 3)
    attack.craft(x, round=1, count=2, ids=range(8))
    expected = make_attack(spec, 3).craft(x, round=2, ids=range(8))
    assert torch.equal(attack.craft(x, round=2, ids=range(8)), expected)


def test_lone_attackers_scale_their_own_noise_by_their_update():
    attack, own = make_attack("noisy('label_flip', 3)", 2), torch.tensor(X[:1])
    assert attack.flips_labels and not attack.omniscient
    assert attack.relabel(torch.tensor([1]), 10).tolist() == [8]
    noises = [((attack.craft(own, count=1, ids=[i]) - own) / own.abs())[0] for i in (4, 5)]
    assert_allclose(np.cov(noises), 9 * np.eye(2), atol=0.6)


@pytest.mark.parametrize(("hidden", "before", "after"), [("sf", MU, -MU), ("bf", X[0], -X[0])])
def test_a_sleeper_strikes_after_its_round(hidden, before, after):
    attack, x = make_attack(f"sleeper('{hidden}', until=5)", 1), torch.tensor(X)
    assert_allclose(attack.craft(x, round=5)[0], before)
    assert_allclose(attack.craft(x, round=6)[0], after)


def test_a_hidden_attack_gets_the_defence_and_keeps_its_state():
    with pytest.raises(InputError, match="aggregator="):
        make_attack("sleeper(optimal_foe)", 2)
    hidden, bare = (
        make_attack(spec, 2, aggregator="median").craft(torch.tensor(X), round=1)
        for spec in ("sleeper(optimal_foe, 0)", "optimal_foe")
    )
    assert torch.equal(hidden, bare)
    attack, resumed = (make_attack("noisy('mimic(spread, warmup=1)', 0)", 1) for _ in range(2))
    attack(X + 10 * (np.arange(8) == 5)[:, None])
    resumed.load_state_dict(attack.state_dict())
    assert_array_equal(resumed(X)[0], X[5])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("noisy(alei)", "Did you mean 'alie'"),
        ("noisy(scale=-1)", "0 or more"),
        ("noisy(0.3)", r"Write noisy\(hide=.*scale="),
        ("noisy(optimal_foe)", "optimal_foe tunes itself"),
        ("mirror(0)", "above 0"),
        ("blended(bf)", "sees the honest updates"),
        ("disguised(label_flip)", "sees the honest updates"),
        ("sleeper(label_flip)", "keeps the labels"),
        ("sleeper(until=-1)", "0 or more"),
    ],
)
def test_bad_specs_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        make_attack(spec, 2)
