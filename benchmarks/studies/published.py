"""The RiverSwim experiment of Osband et al. (2013), and the grid of Menard et al. (2021)."""

import jax.numpy as jnp
from jax import Array

import jaxopt_rl as rl
from benchmarks.studies.late_bonus import LateBonusQ
from benchmarks.studies.study import Study, final, mean_text, print_table

OSBAND_EPISODES, DELTA = 500, 0.05
GRID = "/".join(["S....", *["....."] * 8, "....G"])


def jaksch_radius(visits: Array, num_states: int, log_term: Array) -> Array:
    """UCRL2's own `sqrt(14 S ln(2 A t/delta)/N)`, with t fixed at its last value."""
    return jnp.sqrt(14 * num_states * jnp.log(2 * 2 * 20 * OSBAND_EPISODES / DELTA) / visits)


def main() -> None:
    study = Study("published", __doc__)
    agents = {
        "psrl, normal-gamma": rl.agents.psrl(reward_prior="normal_gamma"),
        "psrl, Beta": rl.agents.psrl(),
        "ucrl2, Jaksch's radius": rl.agents.optimistic(rl.confidence.L1(jaksch_radius)),
        "ucrl2, our radius": rl.agents.ucrl2(),
    }
    seeds = 65_536 if study.large else 1024
    envs = {"river_swim": rl.envs.river_swim()}
    river = study.sweep("river", agents, envs, seeds=seeds, num_episodes=OSBAND_EPISODES)

    agents = {
        "ucbvi": rl.agents.ucbvi("simplified", pooled=False),
        "ucbmq": rl.agents.ucbmq(),
        "ucb_q": rl.agents.ucb_q("simplified"),
        "Q-learning, bonus after averaging": LateBonusQ(),
    }
    chain = study.sweep("chain", agents, envs, seeds=seeds // 4, num_episodes=5000)
    envs = {"10 x 5 grid": rl.envs.grid_world(GRID, slip=0.15, horizon=100)}
    grid = study.sweep("grid", agents, envs, seeds=1024 if study.large else 16, num_episodes=50_000)
    for data in river, chain, grid:
        rows = zip(data.agent.values, map(mean_text, final(data)[:, 0]), strict=True)
        print_table([data.env.item(), "Regret"], rows)
    study.save(rl.plot(grid))


if __name__ == "__main__":
    main()
