"""Local against global optimism as d grows, with a random linear MDP for each seed."""

import jaxopt_rl as rl
from benchmarks.studies.study import Study

SCALES = [0, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 1.0]


def main() -> None:
    study = Study("dimension", __doc__)
    seeds, episodes, starts = (1024, 20_000, 64) if study.large else (128, 1000, 16)
    dims = [2, 4, 8, 16]
    envs = {f"d={d}": lambda seed, d=d: rl.envs.linear_mdp(20, 2, d, 5, seed) for d in dims}
    agents = rl.grid(rl.agents.lsvi_ucb, scale=SCALES)
    agents |= rl.grid(rl.agents.eleanor, scale=SCALES, starts=starts, steps=3)
    data = study.sweep("all", agents, envs, seeds=seeds, num_episodes=episodes, records=1)
    study.report_growth(data, ["lsvi_ucb", "eleanor"], dims, "dimension d")


if __name__ == "__main__":
    main()
