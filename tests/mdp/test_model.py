import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_rl as rl
from tests.support import awkward_mdp, keys, random_tables, staged, values_of

P, R = random_tables(0)


@given(st.integers(0, 10**6), st.sampled_from(["sas", "ass", "ssa", "hsas", "hass", "hssa"]))
def test_arrays_survive_any_layout(seed, layout):
    stages = (4,) * layout.startswith("h")
    transitions, rewards = random_tables(seed, branching=3 + 4 * (seed % 2), stages=stages)
    given = np.moveaxis(transitions, -2, layout.index("a"))
    back = rl.MDP.from_arrays(given, rewards, horizon=4, layout=layout).to_arrays()
    np.testing.assert_allclose(back[0], transitions, atol=1e-7)
    np.testing.assert_allclose(back[1], rewards, atol=1e-7)


def test_rewards_may_depend_on_the_stage_alone():
    rewards = np.random.default_rng(0).random((4, 7, 3))
    mdp = rl.MDP.from_arrays(P, rewards, horizon=4)
    assert not mdp.stationary
    assert mdp.to_arrays()[0].shape == (4, 7, 3, 7)
    assert rl.solve(mdp).value == pytest.approx(values_of(mdp)[0, 0])


def test_rewards_of_next_states_are_paid_as_they_fall():
    paid = np.broadcast_to(np.arange(7.0) - 2, P.shape)
    mdp = rl.MDP.from_arrays(P, paid, horizon=2)
    np.testing.assert_allclose(mdp.rewards, (P * paid).sum(-1), atol=1e-6)
    np.testing.assert_array_equal(mdp.reward_range, [-2, 4])
    state, action = np.unravel_index(P.max(-1).argmin(), R.shape)
    states, rewards = jax.vmap(lambda key: mdp.step(key, 0, state, action))(keys(50))
    assert len(set(states.tolist())) > 1
    np.testing.assert_array_equal(rewards, states - 2)


def with_row(*row):
    table = np.full((2, 2, 2), 0.5)
    table[1, 0] = row
    return {"transitions": table, "rewards": np.zeros((2, 2))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_row(0.9, 0.9), r"state 1, action 0 sum to 1\.8"),
        (with_row(1.5, -0.5), r"state 1, action 0 have the negative probability -0\.5"),
        (with_row(np.nan, 1), "state 1, action 0 sum to NaN"),
        ({"rewards": np.where(R[2, 1] == R, np.nan, R)}, "reward of state 2, action 1 is NaN"),
        ({"rewards": R[:, :2]}, r"rewards has shape \(7, 2\)"),
        ({"transitions": P.swapaxes(0, 1)}, r"shape \(3, 7, 7\), but layout='sas'"),
        ({"transitions": [[1], [1, 2]]}, "rectangular"),
        ({"layout": "sass"}, "Did you mean"),
        ({"horizon": 0}, "horizon must be a whole number"),
        ({"horizon": 2.5}, "horizon must be a whole number"),
        ({"initial": 7}, "initial must be a whole number from 0 to 6"),
        ({"initial": np.ones(7)}, "sums to 7"),
        ({"reward_range": (0, 0.5)}, "outside reward_range"),
        ({"reward_noise": "gaussian"}, "reward_noise"),
        ({"reward_noise": -1}, "reward_noise"),
        ({"available": np.arange(7)[:, None].repeat(3, 1) != 4}, "no action in state 4"),
        ({"state_names": "aabcdef"}, "7 different names"),
        (with_row(1, 0) | {"rewards": np.zeros((2, 2, 2)), "horizon": 2}, "reward_layout='hsa'"),
        ({"transitions": np.broadcast_to(0.0, (10**5, 4, 10**5))}, "the limit is"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        rl.MDP.from_arrays(**{"transitions": P, "rewards": R, "horizon": 4, **change})


def test_float32_dirichlet_rows_are_accepted():
    rows = np.random.default_rng(0).dirichlet(np.ones(200), (200, 2)).astype(np.float32)
    rows /= rows.sum(-1, keepdims=True)
    mdp = rl.MDP.from_arrays(rows, np.ones((200, 2)), horizon=3)
    assert rl.solve(mdp).value == pytest.approx(3, abs=1e-5)


def test_rollouts_follow_the_occupancy_and_earn_the_value():
    mdp, count = awkward_mdp(), 40_000
    available = staged(mdp)[2]
    policy = available * np.random.default_rng(0).random(available.shape)
    policy /= policy.sum(-1, keepdims=True)
    paths = jax.jit(jax.vmap(lambda key: rl.rollout(key, mdp, policy)))(keys(count))
    seen = np.zeros(available.shape)
    np.add.at(seen, (np.arange(4), paths.states[:, :-1], paths.actions), 1 / count)
    occupancy = np.asarray(rl.occupancy(mdp, policy))
    # Five standard errors; impossible pairs get none.
    assert (np.abs(seen - occupancy) <= 5 * np.sqrt(occupancy / count)).all()
    assert set(np.unique(paths.rewards)) == {-3, 2}
    value = np.asarray(mdp.initial) @ values_of(mdp, policy)[0]
    assert paths.rewards.sum(1).mean() == pytest.approx(value, abs=5 * 5 / count**0.5)
    slots = mdp.spec(1).successors[
        np.arange(4)[None], paths.states[:, :-1], paths.actions, paths.slots
    ]
    np.testing.assert_array_equal(slots, paths.states[:, 1:])


def test_reset_and_gaussian_steps():
    mdp = rl.MDP.from_arrays(P, R, horizon=2, reward_noise=2.0, initial=np.arange(7) / 21)
    starts = jax.vmap(mdp.reset)(keys(20_000))
    np.testing.assert_allclose(np.bincount(starts) / 20_000, np.arange(7) / 21, atol=0.015)
    rewards = jax.vmap(lambda key: mdp.step(key, 1, 3, 2)[1])(keys(20_000))
    assert (rewards.mean(), rewards.std()) == pytest.approx((R[3, 2], 2), abs=0.06)
    assert mdp.spec(1).reward_spread == 2


def test_stacked_mdps_keep_their_values():
    mdps = [rl.MDP.from_arrays(*random_tables(b, branching=b), horizon=5) for b in (1, 3, 7)]
    mdps.append(rl.MDP.from_arrays(P, np.random.default_rng(0).random(P.shape), horizon=5))
    values = jax.vmap(rl.solve)(rl.stack_mdps(mdps)).value
    np.testing.assert_allclose(values, [values_of(mdp)[0, 0] for mdp in mdps], rtol=1e-6)
    with pytest.raises(ValueError, match="agree in horizon"):
        rl.stack_mdps([mdps[0], rl.MDP.from_arrays(P, R, horizon=4)])


def test_a_spec_shows_no_probabilities():
    other = P * np.random.default_rng(1).random(P.shape)
    specs = [rl.MDP.from_arrays(p / p.sum(-1)[..., None], R, horizon=3).spec(9) for p in (P, other)]
    assert jax.tree.all(jax.tree.map(np.array_equal, *specs))
