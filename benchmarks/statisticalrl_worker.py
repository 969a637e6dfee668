"""Prints the steps per CPU-second of statisticalrl-learners' UCRL2, in its own environment."""

import sys
import time

from statisticalrl_environments.MDPs_discrete.envs.RiverSwim import RiverSwim
from statisticalrl_learners.MDPs_discrete.UCRL2 import UCRL2

if __name__ == "__main__":
    steps, env = int(sys.argv[1]), RiverSwim(6, rightProbaright=0.35, rewardL=0.005)
    agent, (state, _) = UCRL2(6, 2, delta=0.05), env.reset()
    start = time.process_time()
    agent.reset(state)
    for _ in range(steps):
        action = agent.play(state)
        following, reward, *_ = env.step(action)
        agent.update(state, action, reward, following)
        state = following
    print("rate", steps / (time.process_time() - start))
