import jax
import numpy as np
import pytest

import jaxopt_rl as rl

LOCK = rl.envs.linear_lock(dim=6, num_actions=3, states_per_level=2)


def tenths(agent, mdp, num_episodes):
    """Regret in each tenth of the episodes, as a mean of three seeds."""
    keys = map(jax.random.key, range(3))
    runs = [rl.run(key, agent, mdp, num_episodes=num_episodes, records=10).regret for key in keys]
    return np.diff(np.mean(runs, axis=0), prepend=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (rl.agents.lsvi_ucb, {}),
        (rl.agents.eleanor, {"starts": 4, "steps": 2}),
    ],
)
def test_a_tuned_agent_learns(make, options):
    # The two MDPs have one shape, so they share a compiled program.
    random = rl.envs.linear_mdp(12, 3, 6, 5, seed=1)
    for mdp, scale, num_episodes in ((LOCK, 0.03, 300), (random, 0.15, 5000)):
        regret = tenths(make(ridge=1.0, scale=scale, **options), mdp, num_episodes)
        assert regret[-1] < regret[0] / 5


def test_a_uniformly_random_policy_does_not_open_the_lock():
    optimal = float(rl.solve(LOCK).value)
    uniform = rl.evaluate(LOCK, np.full((5, 12, 3), 1 / 3)).value
    assert optimal >= 0.95**5
    assert uniform == pytest.approx(optimal / 3**5, rel=1e-4)
