"""Beside traced arrays, what is concrete is still refused, and any other fault gives NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.mdp.reference import FINAL, MASK, PAID, START, A, H, P, R, S, optimum, value

ENDS = np.arange(S) == 2
GOOD = {
    "transitions": P,
    "rewards": R,
    "initial": START,
    "available": 1.0 * (MASK | (np.arange(S) == 1)[:, None]),
    "terminal": np.array([2]),
    "terminal_rewards": FINAL,
    "reward_range": np.array([-9.0, 12]),
    "reward_noise": 0.5,
    "features": np.eye(S),
    "observations": np.eye(S),
}
FAULTS = {
    "counts": {"transitions": 20 * P},
    "a short row": {"transitions": P * np.where(np.arange(S) == 3, 0.9, 1)[:, None, None]},
    "a negative chance": {"transitions": P + np.array([2, -2, 0, 0])[None, None]},
    "a NaN chance": {"transitions": P * np.nan},
    "a NaN reward": {"rewards": np.where(np.arange(S)[:, None] == 3, np.nan, R)},
    "an infinite reward": {"rewards": np.abs(R) + np.inf},
    "every action forbidden": {"rewards": np.where(np.arange(S)[:, None] == 3, -np.inf, R)},
    "a start that sums to 2": {"initial": 2 * START},
    "a negative start": {"initial": np.array([2.0, -1, 0, 0])},
    "a start at a paid end": {"initial": ENDS * 1.0},
    "no action": {"available": MASK * (np.arange(S) != 3)[:, None] * 1.0},
    "no mask": {"available": MASK * 0.5},
    "no such end": {"terminal": np.array([7])},
    "a NaN at the end": {"terminal_rewards": FINAL * np.nan},
    "a narrow range": {"reward_range": np.array([0.0, 1])},
    "a vast range": {"reward_range": np.array([-1e37, 1e37])},
    "negative noise": {"reward_noise": -1.0},
    "long features": {"features": 2 * np.eye(S)},
    "NaN observations": {"observations": np.eye(S) * np.nan},
}


def build(**arrays):
    return rl.MDP.from_arrays(**{"transitions": P, "rewards": R, "horizon": H} | arrays)


def results(mdp):
    policy = jnp.broadcast_to(mdp.available / mdp.available.sum(-1, keepdims=True), (H, S, A))
    return [
        rl.solve(mdp).value,
        rl.evaluate(mdp, policy).value,
        rl.occupancy(mdp, policy)[-1].sum(),
        rl.worst_case(mdp, rl.confidence.L1(), 0.1).value,
        rl.run(jax.random.key(0), rl.agents.ucbvi(), mdp, num_episodes=2).regret[-1],
    ]


@pytest.fixture(scope="module")
def traced_results():
    return jax.jit(lambda arrays: results(build(**arrays)))


@pytest.mark.slow
def test_a_sound_model_gives_what_it_gives_when_it_is_concrete(traced_results):
    expected = jax.jit(lambda mdp: results(mdp)[:4])(build(**GOOD))
    found = traced_results(GOOD)
    np.testing.assert_allclose(found[:4], expected, rtol=1e-5)
    assert found[4] > 0


@pytest.mark.parametrize("fault", FAULTS)
def test_what_would_be_refused_gives_nan(traced_results, fault):
    with pytest.raises(ValueError):
        build(**GOOD | FAULTS[fault])
    assert np.isnan(traced_results(GOOD | FAULTS[fault])).all()


def test_one_bad_member_spoils_no_other():
    def from_start(state):
        return [rl.solve(x).value for x in (build(initial=state), build().replace(initial=state))]

    for values in jax.vmap(from_start)(jnp.array([1, 7, -1])):
        assert values[0] == optimum(start=np.eye(S)[1]) and np.isnan(values[1:]).all()


def test_a_start_beyond_the_given_states_is_not_the_added_end():
    solve = jax.vmap(lambda x: rl.solve(rl.MDP.from_arrays([[-1]], [[3]], horizon=2, initial=x)))
    np.testing.assert_array_equal(solve(jnp.arange(2)).value, [3, np.nan])


@pytest.mark.parametrize(
    "change", [{"rewards": R * np.inf}, {"available": MASK & False}, {"reward_std": -1.0}], ids=str
)
def test_a_bad_traced_change_gives_nan(change):
    assert np.isnan(jax.jit(lambda x: rl.solve(build().replace(**x)).value)(change))


@pytest.mark.slow
def test_a_continuing_mdp_with_a_bad_start_has_no_regret():
    def regret(start):
        mdp = rl.envs.river_swim(2).replace(initial=start).continuing()
        return rl.run(jax.random.key(0), rl.agents.ucrl2(), mdp, num_episodes=2).regret[-1]

    assert np.isnan(jax.jit(regret)(7))


@pytest.mark.parametrize(
    ("concrete", "traced", "message"),
    [
        ({"transitions": 20 * P}, {"rewards": R}, "state 0, action 0 sum to 20"),
        ({"rewards": R * np.nan}, {"transitions": P}, "A reward is NaN"),
        ({"initial": 7}, {"transitions": P}, "from 0 to 3"),
        ({"terminal": [7]}, {"rewards": R}, "from 0 to 3"),
        ({"available": MASK & False}, {"rewards": R}, "leaves no action"),
        ({"reward_range": (0, 1)}, {"transitions": P}, "outside reward_range"),
        ({"transitions": np.roll(np.eye(S), 1, 1)[:, None]}, {"rewards": R[:, :1]}, "two models"),
    ],
)
def test_what_is_concrete_is_refused(concrete, traced, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda arrays: build(**concrete, **arrays), traced)


def test_rounded_rows_exits_and_unused_actions_are_read_alike():
    solve = jax.jit(lambda *x: rl.solve(build(transitions=x[0], rewards=x[1], available="nonzero")))
    zeroed = P * MASK[..., None]
    assert solve(zeroed * 0.9996, R * MASK).value == optimum(mask=MASK)
    assert np.isnan(solve(zeroed, R).value)
    mask = MASK | (np.arange(A) == 0)[None]
    mask[:, 1] = False
    mdp = jax.jit(lambda x: build(rewards=x, available=mask))(PAID)
    assert (mdp.action_names, value(mdp)) == (("0", "2"), optimum(P, PAID, mask))


def test_the_gradient_passes_the_checks_and_is_nan_for_a_bad_model():
    slope = jax.jit(
        jax.grad(lambda r, p: rl.solve(build(transitions=p, rewards=r, terminal=2)).value)
    )
    mdp = build(terminal=2)
    expected = rl.occupancy(mdp, rl.solve(mdp).policy).sum(0) * ~ENDS[:, None]
    np.testing.assert_allclose(slope(R, P), expected, atol=1e-6)
    assert np.isnan(slope(R, 2 * P)[0]).all()


def test_traced_factors_are_checked():
    @jax.jit
    def solve(factors):
        return rl.solve(rl.MDP.from_factors(np.eye(S), factors, R.T, horizon=H)).value

    factors = P.swapaxes(0, 1)
    assert solve(factors) == optimum()
    assert np.isnan([solve(2 * factors), solve(factors + np.array([2, -2, 0, 0]))]).all()


def test_a_spec_with_a_bad_traced_part_has_no_start():
    spec = jax.jit(lambda x: rl.Spec.create(S, A, H, 1, **x))
    for part in {"initial": 7}, {"available": MASK & False}, {"features": 2 * np.eye(S)}:
        assert np.isnan(spec(part).initial).all()
