"""A student's mistakes give NaN and a reason, never a regret."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl

AVAILABLE = np.array([[True, True], [True, True], [False, True], [True, False]])
# No state leads to the last one, so no value would show a mistake there.
MDP = rl.MDP.from_arrays(
    np.eye(4)[[[0, 1], [0, 2], [2, 2], [0, 0]]],
    np.array([[0.1, 0], [0, 0], [0, 1], [0, 0]]),
    horizon=3,
    available=AVAILABLE,
)
ACTIONS = np.tile([0, 0, 1, 0], (3, 1))
CHANCES = np.tile(AVAILABLE / AVAILABLE.sum(-1, keepdims=True), (3, 1, 1))
REGRETS = {2: 1 - 0.3, 3: 1 - 0.35}  # of an episode of each, worked by hand


def changed(table, index, value):
    table = table.copy()
    table[index] = value
    return table


ACTION_MISTAKES = [
    (changed(ACTIONS, (0, 0), 2), 0, "out of range"),
    (changed(ACTIONS, (2, 3), -1), 0, "out of range"),
    (changed(ACTIONS, (1, 2), 0), 0, "not available"),
    (changed(ACTIONS, (2, 3), 1), 0, "not available"),
    (ACTIONS, np.nan, "Q-values hold a NaN"),
]
CHANCE_MISTAKES = [
    (CHANCES / 2, 0, "do not sum to 1"),
    (CHANCES * np.nan, 0, "are NaN"),
    (changed(CHANCES, (1, 0), [1.5, -0.5]), 0, "negative"),
    (changed(CHANCES, (2, 3), 0.5), 0, "not available"),
    (CHANCES, np.nan, "Q-values hold a NaN"),
]


class Slipping(rl.Agent):
    """It makes its mistake in the third episode alone."""

    sound: jax.Array
    mistake: jax.Array
    q_value: float

    def init(self, key, spec):
        return ()

    def plan(self, key, state, spec, episode):
        q_values = jnp.where(AVAILABLE, 0.0, jnp.nan)
        q_values = (
            jnp.stack([q_values] * 3).at[1, 1, 1].set(jnp.where(episode == 2, self.q_value, 0))
        )
        return rl.Plan(jnp.where(episode == 2, self.mistake, self.sound), q_values)

    def update(self, key, state, spec, episode, trajectory):
        return state


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", "xla", "rl.run"])
@pytest.mark.parametrize(
    ("sound", "cases"), [(ACTIONS, ACTION_MISTAKES), (CHANCES, CHANCE_MISTAKES)]
)
def test_regret_is_nan_from_the_mistake_on(engine, sound, cases):
    agents = {str(k): Slipping(sound, x, float(q)) for k, (x, q, _) in enumerate(cases)}
    if engine == "rl.run":
        regret = [rl.run(jax.random.key(0), x, MDP, num_episodes=5).regret for x in agents.values()]
    else:
        with pytest.warns(UserWarning) as caught:
            data = rl.sweep(agents, {"e": MDP}, seeds=[7, 9], num_episodes=5, engine=engine)
        messages, regret = sorted(str(x.message) for x in caught), data.regret[0, :, 0]
        for label, message, (*_, cause) in zip(agents, messages, cases, strict=True):
            assert f"'{label}' is broken on 'e', first in seed 7, episode 3" in message
            assert cause in message
    expected = REGRETS[sound.ndim] * np.array([1, 2, np.nan, np.nan, np.nan])
    np.testing.assert_allclose(regret, [expected] * len(cases), rtol=1e-5)


def test_a_nan_bonus_is_reported_again_from_the_folder(tmp_path):
    agents = {"a": rl.agents.ucbvi(lambda visits, *_: jnp.sqrt(3 - visits)), "b": rl.agents.ucbvi()}
    for episodes in 20, 20, 40:
        with pytest.warns(UserWarning, match="'a' is broken.*seed 0, episode [2-5]: its Q-values"):
            data = rl.sweep(
                agents, {"e": MDP}, seeds=3, num_episodes=episodes, budget=40, out=tmp_path
            )
    assert data.regret[0, :, :, -1].isnull().values.tolist() == [[True] * 3, [False] * 3]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["psrl", "opsrl"])
def test_a_nan_reward_does_not_become_a_lost_coin_flip(name):
    sound = getattr(rl.agents, name)()

    class Spoiling(type(sound)):
        def update(self, key, state, spec, episode, trajectory):
            spoilt = trajectory.replace(rewards=trajectory.rewards * jnp.nan)
            return super().update(key, state, spec, episode, spoilt)

    with pytest.warns(UserWarning, match="episode 2: its Q-values hold a NaN"):
        rl.sweep({"a": Spoiling(**vars(sound))}, {"e": MDP}, seeds=1, num_episodes=3)
