"""Regret against the level of misspecification, with and without an inflated bonus.

The analysis of Jin et al. (2020) adds a term of order `level H sqrt(k d)` to beta. Here it is fixed
at k = K, and tried both in full and at a tuned fraction.
"""

import math

import numpy as np
import xarray as xr

import jaxopt_rl as rl
from benchmarks.studies.study import Study, draw, final, legend, mean_text, panels, print_table

LEVELS = [0, 0.1, 0.2, 0.4, 0.6]
SCALES = [0, 0.001, 0.003, 0.01, 0.03, 0.1]
FRACTIONS = [0, 0.0001, 0.0003, 0.001, 0.003, 0.01, 1]
DIM, HORIZON = 4, 8
NAMES = ["lsvi_ucb", "inflated in full", "inflated by a tuned fraction", "tabular ucbvi, tuned"]


def main() -> None:
    study = Study("misspecification", __doc__)
    seeds, episodes = (4096, 200_000) if study.large else (128, 5000)

    def sweep(part: str, agents: dict, level: float) -> xr.Dataset:
        def env(seed: int) -> rl.MDP:
            return rl.envs.linear_mdp(20, 3, DIM, HORIZON, seed, misspecification=level)

        options = {"seeds": seeds, "num_episodes": episodes, "records": 1}
        return study.sweep(f"{part}-{level}", agents, {f"level {level}": env}, **options)

    candidates = rl.grid(rl.agents.lsvi_ucb, beta=HORIZON, scale=SCALES)
    plain = rl.best(sweep("tuning", candidates, 0))
    scale = plain.agent_scale.item()

    def compare(level: float) -> tuple[list[np.ndarray], str]:
        """The regrets [seed] of `NAMES`, and what was chosen."""

        def inflated(fraction: float) -> rl.Agent:
            extra = fraction * level * HORIZON * math.sqrt(episodes * DIM)
            return rl.agents.lsvi_ucb("scaled", HORIZON + extra / scale, scale=scale)

        # At level 0 there is nothing to add.
        data = sweep("linear", rl.grid(inflated, fraction=FRACTIONS if level else [0]), level)
        # Beta follows the fraction, and would make each point an agent of its own.
        tuned = rl.best(data.drop_vars("agent_beta"), "fraction")
        tabular = rl.best(sweep("tabular", rl.grid(rl.agents.ucbvi, scale=SCALES), level))
        none, full = final(data.sel(seed=tuned.seed))[[0, -1], 0]
        chosen = f"{tuned.agent_fraction.item():g}, {tabular.agent_scale.item():g}"
        return [none, full, final(tuned)[0, 0], final(tabular)[0, 0]], chosen

    columns, choices = zip(*map(compare, LEVELS), strict=True)
    curves = dict(zip(NAMES, np.swapaxes(columns, 0, 1), strict=True))
    figure, (axes,) = panels(1)
    draw(axes, LEVELS, curves, "misspecification", log=False)
    legend(figure)
    study.save(figure)
    print(f"lsvi_ucb's scale, tuned at level 0: {scale:g}")
    rows = [[name, *map(mean_text, x)] for name, x in curves.items()]
    print_table(["Level", *map(str, LEVELS)], [*rows, ["fraction, ucbvi's scale", *choices]])


if __name__ == "__main__":
    main()
