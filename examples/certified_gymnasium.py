"""Learn in a Gymnasium environment through `reset` and `step` alone, and certify the policy."""

import gymnasium
import jax
import numpy as np

import jaxopt_rl as rl

HORIZON, EPISODES = 6, 8000
env = gymnasium.make("FrozenLake-v1", desc=["SF", "HG"])  # slippery; the goal pays 1
start, _ = env.reset(seed=0)  # always the same here; otherwise give its distribution
spec = rl.Spec.create(env.observation_space.n, env.action_space.n, HORIZON, EPISODES, initial=start)


def play(policy: np.ndarray) -> rl.Trajectory:
    states, actions, rewards = [env.reset()[0]], [], []
    for stage in range(HORIZON):
        actions.append(int(policy[stage, states[-1]]))
        state, reward, terminated, _, _ = env.step(actions[-1])
        states.append(state)
        rewards.append(reward)
        if terminated:
            break
    # A hole or the goal ends the episode early, and pays 0 from then on.
    return rl.Trajectory.from_steps(spec, states, actions, rewards, pad_reward=0.0)


@jax.jit
def learn(state: rl.Counts, episode: int, path: rl.Trajectory) -> tuple[rl.Counts, rl.Plan]:
    key = jax.random.fold_in(jax.random.key(0), episode)
    state = agent.update(key, state, spec, episode, path)
    return state, agent.plan(key, state, spec, episode + 1)


agent = rl.agents.kl_ucrl()
state = agent.init(jax.random.key(0), spec)
plan = rl.Plan(np.zeros((HORIZON, spec.num_states), int))
for episode in range(EPISODES):
    state, plan = learn(state, episode, play(np.asarray(plan.policy)))

bounds = rl.value_bounds(agent, state, spec, plan)
print(f"With probability 0.95, {bounds.lower:.3f} <= its value <= V* <= {bounds.upper:.3f}")
