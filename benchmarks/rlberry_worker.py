"""Times rlberry 0.5.0, in its own environment. One JSON request a line in, one rate a line out."""

import functools
import json
import sys
import time
from typing import Any

import numpy as np
from rlberry.agents import LSVIUCBAgent, OptQLAgent, PSRLAgent, RLSVIAgent, UCBVIAgent
from rlberry.agents.features import FeatureMap
from rlberry.envs.benchmarks.generalization.twinrooms import TwinRooms
from rlberry.envs.finite import FiniteMDP

MODEL_BASED = {
    "ucbvi": UCBVIAgent,
    "greedy_ucbvi": functools.partial(UCBVIAgent, real_time_dp=True),
    "psrl": PSRLAgent,
    "rlsvi": RLSVIAgent,
}


class OneBlockPerAction(FeatureMap):
    """State features in the block of their action: the same model as one regression for each."""

    def __init__(self, features: np.ndarray, num_actions: int) -> None:
        self.table = np.einsum("ab,sd->sabd", np.eye(num_actions), features)
        self.shape = (num_actions * features.shape[1],)

    def map(self, observation: int, action: int) -> np.ndarray:
        return self.table[observation, action].ravel()


class Bumps(FeatureMap):
    """The Gaussian features of `rl.envs.twin_rooms(5)`, in the block of their action."""

    centers = np.stack(np.meshgrid(np.linspace(0, 2, 10), np.linspace(0, 1, 5)), -1).reshape(-1, 2)

    def __init__(self) -> None:
        self.shape = (4 * 50,)

    def map(self, observation: np.ndarray, action: int) -> np.ndarray:
        bumps = np.exp(-(((observation - self.centers) / (0.6 * 0.24)) ** 2).sum(-1) / 2)
        blocks = np.zeros((4, 50))
        blocks[action] = bumps / np.linalg.norm(bumps)
        return blocks.ravel()


def normalized(transitions: np.ndarray) -> np.ndarray:
    """rlberry wants rows that sum to 1 within 1e-15; on a binary grid they do so exactly."""
    units = np.round(transitions * 2.0**30)
    largest = units.argmax(-1)[..., None] == np.arange(units.shape[-1])
    return (units + largest * (2.0**30 - units.sum(-1, keepdims=True))) / 2.0**30


def build(request: dict[str, Any]) -> Any:
    options = {"gamma": 1.0, "horizon": request["horizon"]}
    if "rewards" not in request:
        agent = LSVIUCBAgent(TwinRooms(), feature_map_fn=lambda env: Bumps(), **options)
        agent.set_writer(None)
        return agent
    rewards = np.array(request["rewards"])
    env = FiniteMDP(rewards, normalized(np.array(request["transitions"])), 0)
    env.reward_range = (0, 1)
    if request["agent"] == "lsvi_ucb":
        features = OneBlockPerAction(np.array(request["features"]), rewards.shape[1])
        agent = LSVIUCBAgent(env, feature_map_fn=lambda env: features, **options)
    elif request["agent"] == "ucb_q":
        agent = OptQLAgent(env, **options)
    else:
        agent = MODEL_BASED[request["agent"]](env, stage_dependent=not request["pooled"], **options)
    agent.set_writer(None)
    return agent


def rate(request: dict[str, Any]) -> float:
    """Over `episodes`, or else over about a second."""
    build(request).fit(2)  # numba compiles here
    agent, played, start = build(request), 0, time.process_time()
    while not played or (not request["episodes"] and time.process_time() - start < 1):
        more = request["episodes"] or played // 2 + 2
        agent.fit(more)
        played += more
    return played / (time.process_time() - start)


if __name__ == "__main__":
    for line in sys.stdin:
        print("rate", rate(json.loads(line)), flush=True)
