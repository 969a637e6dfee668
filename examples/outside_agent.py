"""An agent that knows only Gymnasium learns in one of our MDPs, and we give its exact regret."""

import numpy as np

import jaxopt_rl as rl

mdp = rl.envs.river_swim(num_states=3, horizon=5)
env, optimal = rl.to_gymnasium(mdp), rl.solve(mdp).value

q = np.full((6, 3, 2), 5.0)  # Q-learning with a bonus, by stage, state and action
q[-1], visits = 0, np.zeros_like(q)
for episode in range(1001):
    if episode % 250 == 0:
        regret = optimal - rl.evaluate(mdp, q[:-1].argmax(-1)).value
        print(f"episode {episode}: the greedy policy's regret is {regret:.3f}")
    (state, info), done = env.reset(seed=episode), False
    while not done:
        row = info["stage"], state, q[info["stage"], state].argmax()
        state, reward, done, _, info = env.step(row[-1])
        visits[row] += 1
        target = reward + q[info["stage"], state].max() + 0.3 / visits[row] ** 0.5
        q[row] += 6 / (5 + visits[row]) * (target - q[row])
