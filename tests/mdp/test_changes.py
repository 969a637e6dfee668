"""Changed and traced MDPs: the planner's model and the simulator's stay one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.support import keys, random_tables, values_of

P, R = random_tables(0, states=4, actions=2)
BY_OUTCOME = np.random.default_rng(1).random(P.shape)


def assert_simulator_agrees(mdp, value):
    solution = rl.solve(mdp)
    assert solution.value == pytest.approx(value, rel=1e-5)
    returns = jax.vmap(lambda key: rl.rollout(key, mdp, solution.policy))(keys(4000)).rewards.sum(1)
    assert returns.mean() == pytest.approx(value, abs=5 * float(returns.std()) / 4000**0.5 + 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, "bernoulli"])
@pytest.mark.parametrize(
    "change", [{"initial": 3}, {"initial": jnp.array([0, 0.5, 0, 0.5])}, {"rewards": 7 * R - 2}]
)
def test_replace_equals_building_anew(change, noise):
    old = {"transitions": P, "rewards": BY_OUTCOME, "horizon": 3, "reward_noise": noise}
    expected = rl.MDP.from_arrays(**old | change)
    value = np.asarray(expected.initial) @ values_of(expected)[0]
    mdp = rl.MDP.from_arrays(**old)
    for new in mdp.replace(**change), jax.jit(lambda change: mdp.replace(**change))(change):
        assert_simulator_agrees(new, value)
        assert 0 <= new.spec(1).rewards.min() <= new.spec(1).rewards.max() <= 1


def test_a_deviation_makes_the_noise_gaussian():
    mdp = rl.envs.river_swim().replace(reward_std=2)
    assert (mdp.reward_noise, mdp.reward_std) == ("gaussian", 2)
    assert mdp.replace(reward_noise="gaussian").reward_std == 2
    assert mdp.replace(reward_noise=None).reward_std == 0


def test_replace_in_a_stack_and_in_a_tree_of_axes():
    mdp = rl.envs.river_swim(3, 4)
    stack = rl.stack_mdps([mdp, mdp]).replace(initial=jnp.eye(3)[1:])
    assert jax.vmap(rl.MDP.reset)(stack, keys(2)).tolist() == [1, 2]
    with pytest.raises(ValueError, match="sums to 2"):
        stack.replace(initial=np.array([[1, 0, 0], [1, 1, 0]]))
    assert jax.tree.map(lambda _: None, mdp).replace(rewards=0).rewards == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"initial": [1, 1, 0, 0]}, "must be a distribution"),
        ({"rewards": R.T}, r"expected \[S, A\]"),
        ({"rewards": R * np.nan}, "NaN"),
        ({"reward_range": (0, 0.01)}, "outside reward_range"),
        ({"available": np.zeros((4, 2))}, "leaves no action"),
        ({"features": 2 * np.eye(4)}, "norms must be at most 1"),
        ({"horizon": 4}, "have 3 stages"),
        ({"observations": np.ones((2, 2))}, "each of the 4 states"),
        ({"state_names": ["a", "b"]}, "4 different names"),
        ({"action_names": ["a", "a"]}, "2 different names"),
        ({"reward_std": -1}, "reward_std must be a finite number of at least 0"),
        ({"reward_noise": "bernoulli", "reward_std": 1}, "that of Gaussian noise"),
        ({"terminal": [4]}, "from 0 to 3"),
        ({"initial_edges": np.ones(4)}, "Did you mean 'initial'"),
    ],
)
def test_replace_checks_as_building_does(change, message):
    with pytest.raises(ValueError, match=message):
        rl.MDP.from_arrays(P, np.stack([R] * 3), horizon=3).replace(**change)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("rewards", [5 * R - 1, BY_OUTCOME, R[:, 0]])
def test_a_traced_model_equals_a_concrete_one(rewards):
    arrays = {"transitions": P, "rewards": rewards, "initial": 2, "available": P[..., 0] < 2}
    expected = rl.MDP.from_arrays(**arrays, horizon=3)
    for name, array in arrays.items():
        mdp = jax.jit(lambda x, n=name: rl.MDP.from_arrays(**arrays | {n: x}, horizon=3))(array)
        np.testing.assert_allclose(mdp.reward_range, expected.reward_range, rtol=1e-6)
        assert_simulator_agrees(mdp, values_of(expected)[0, 2])


@pytest.mark.slow
def test_the_gradient_in_the_model_is_occupancy_times_value():
    mdp = rl.MDP.from_arrays(P, R, horizon=3)
    pairs = np.asarray(rl.occupancy(mdp, rl.solve(mdp).policy))
    by_p, by_r = jax.grad(lambda *x: rl.solve(rl.MDP.from_arrays(*x, horizon=3)).value, (0, 1))(
        P, R
    )
    np.testing.assert_allclose(by_r, pairs.sum(0), atol=1e-6)
    np.testing.assert_allclose(by_p, np.einsum("hsa,ht->sat", pairs, values_of(mdp)[1:]), atol=1e-5)


def test_a_factored_model_for_each_key():
    def draw(key):
        factors = jax.random.dirichlet(key, jnp.ones(4), (2, 4))
        return factors, rl.solve(rl.MDP.from_factors(np.eye(4), factors, R.T, horizon=3)).value

    for factors, value in zip(*jax.jit(jax.vmap(draw))(keys(3)), strict=True):
        mdp = rl.MDP.from_arrays(factors, R, horizon=3, layout="ass")
        assert value == pytest.approx(values_of(mdp)[0, 0], rel=1e-5)
