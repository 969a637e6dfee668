import inspect

import chex
import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from tests.support import FINITE, digest_of, values_of

E = rl.envs
OTHER = {"form": "state_action", "reward_noise": "bernoulli", "layout": "S.#/..G", "horizon": 23}


def other_value(name, default):
    if name in OTHER:
        return OTHER[name]
    return default / 2 + 0.01 if isinstance(default, float) else (default or 1) + 1


@pytest.mark.slow
@pytest.mark.parametrize("name", FINITE)
def test_every_option_changes_the_mdp_and_nothing_else_does(name):
    make = getattr(E, name)
    plain = digest_of(make())
    assert plain == digest_of(make())
    for option, parameter in inspect.signature(make).parameters.items():
        assert digest_of(make(**{option: other_value(option, parameter.default)})) != plain, option
        with pytest.raises(ValueError, match=option):
            make(**{option: "nonsense"})


def test_river_swim_rows():
    transitions, rewards = E.river_swim(4).to_arrays()
    right = [[0.4, 0.6, 0, 0], [0.05, 0.6, 0.35, 0], [0, 0.05, 0.6, 0.35], [0, 0, 0.4, 0.6]]
    np.testing.assert_allclose(transitions[:, 1], right, atol=1e-7)
    np.testing.assert_array_equal(transitions[:, 0], np.eye(4)[[0, 0, 1, 2]])
    np.testing.assert_allclose(rewards, [[0.005, 0], [0, 0], [0, 0], [0, 1]])
    assert [E.river_swim(size).horizon for size in (4, 6, 25)] == [14, 20, 84]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mdp", "optimal", "uniform"),
    [
        (E.deep_sea(7, seed=3), 0.99, 2**-7 - 0.005),
        (E.combination_lock(5, 3, seed=1), 1, 3**-5 + 0.1 * (1 - 3**-5)),
        (E.hard_tree(2, 3, 9, 0.2), 0.7 * 6, (0.5 + 0.2 / 27) * 6),
        (E.grid_world("S.G", slip=0, horizon=3), 1, 1 / 16),
    ],
)
def test_hand_worked_values(mdp, optimal, uniform):
    assert rl.solve(mdp).value == pytest.approx(optimal, abs=1e-6)
    policy = np.full((mdp.horizon, mdp.num_states, mdp.num_actions), 1 / mdp.num_actions)
    assert values_of(mdp, policy)[0, 0] == pytest.approx(uniform, abs=1e-6)


def test_grid_moves_slip_to_open_neighbours_and_walls_hold():
    mdp = E.grid_world("S..\n.#.\n..G", slip=0.2)
    state, action = mdp.state_names.index, mdp.action_names.index
    row = mdp.to_arrays()[0][state("r0c1")]
    assert row[action("down"), state("r0c1")] == 1
    assert row[action("right"), [state("r0c2"), state("r0c0")]] == pytest.approx([0.8, 0.2])
    assert E.grid_world().num_states == 104


def test_garnet_rows_have_their_branching():
    assert ((E.garnet(12, 3, 4).to_arrays()[0] > 0).sum(-1) == 4).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: E.river_swim(10**9),
        lambda: E.deep_sea(10**4),
        lambda: E.garnet(10**6, 4, 10**3),
        lambda: E.hard_tree(30, 4, 40),
        lambda: E.combination_lock(10**5),
        lambda: E.linear_mdp(10**9),
    ],
)
def test_impossible_sizes_are_refused_before_they_are_built(make):
    with pytest.raises(ValueError, match="the limit is"):
        make()


def test_float64_when_it_is_on():
    with jax.enable_x64():
        mdp = E.river_swim()
        assert rl.solve(mdp).value == pytest.approx(values_of(mdp)[0, 0], abs=1e-13)


# Each environment, small, with valid numbers and an invalid one for its real-valued options.
TRACED = {
    "river_swim": (
        {"num_states": 7, "horizon": 12},
        {
            "back": (0.1, 0.9),
            "on": (0.4, -0.1),
            "first_on": (0.5, 1.1),
            "last_back": (0.3, np.nan),
            "small_reward": (0.001, np.inf),
            "large_reward": (2.0, np.nan),
            "reward_noise": (0.5, -1),
        },
    ),
    "double_chain": ({"num_states": 5, "horizon": 4}, {"slip": (0.2, 1.5)}),
    "grid_world": ({"layout": "S../.#./..G/...", "horizon": 6}, {"slip": (0.2, -0.1)}),
    "hard_tree": ({"depth": 1, "horizon": 4}, {"gap": (0.2, 0.6)}),
    "garnet": ({"num_states": 4, "horizon": 2}, {"reward_noise": (0.5, -1)}),
    "linear_mdp": ({"num_states": 4, "horizon": 3}, {"misspecification": (0.2, 2)}),
    "linear_lock": ({"dim": 3}, {"leak": (0.2, -1), "misspecification": (0.1, -1)}),
    "observed_lock": ({"levels": 2, "states_per_level": 2}, {"noise": (0.3, -1)}),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", TRACED)
def test_traced_numbers_give_the_same_tables_their_slopes_or_nan(name):
    sizes, options = TRACED[name]
    valid, invalid = np.array(list(options.values())).T

    def make(numbers):
        return getattr(E, name)(**sizes, **dict(zip(options, numbers, strict=True)))

    def solved(numbers):
        return rl.solve(mdp := make(numbers)).value, mdp

    def exact(numbers):
        with jax.enable_x64():
            return np.asarray((mdp := make(numbers)).initial) @ values_of(mdp)[0]

    points = np.vstack([valid, np.where(np.eye(len(valid)), invalid, valid)])
    (values, mdps), slopes = jax.jit(jax.vmap(jax.value_and_grad(solved, has_aux=True)))(points)
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[0], mdps), make(valid), atol=1e-6)
    assert np.isnan(values[1:]).all()
    steps = 1e-6 * np.eye(len(valid))
    differences = [(exact(valid + step) - exact(valid - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(slopes[0], differences, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_runs_map_over_one_traced_option():
    def regret(on):
        mdp = E.river_swim(3, 4, on=on)
        return rl.run(jax.random.key(0), rl.agents.ucbvi(), mdp, num_episodes=5).regret[-1]

    found = jax.vmap(regret)(np.array([0.5, 0.96]))
    np.testing.assert_allclose(found, [regret(0.5), np.nan], rtol=1e-5)


def test_what_decides_sizes_or_draws_is_not_traced():
    for make in lambda x: E.river_swim(x), lambda x: E.linear_mdp(concentration=x):
        with pytest.raises(ValueError, match=r"whole number|cannot be traced"):
            jax.jit(make)(3)
