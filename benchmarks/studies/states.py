"""In a linear MDP, regret should depend on the dimension d and not on the number of states S.

`lsvi_ucb` has a constant beta, since its default width has a term in S. It is tuned once, at the
smallest S, whereas the table that it is compared with is tuned at every S.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import jaxopt_rl as rl
from benchmarks.studies.study import (
    Study,
    draw,
    exponent,
    final,
    legend,
    mean_text,
    panels,
    print_table,
)

SCALES = [0, 0.001, 0.003, 0.01, 0.03, 0.1]
STATES, DIMS = [12, 48, 192, 768], [2, 4, 8, 16, 32]
ACTIONS, HORIZON = 3, 8
Family = Callable[[int], rl.MDP]


def family(states: int = 48, dim: int = 4) -> Family:
    return lambda seed: rl.envs.linear_mdp(states, ACTIONS, dim, HORIZON, seed)


@jax.jit
def uniform_gap(mdp: rl.MDP) -> jax.Array:
    """What an episode of random actions loses, which shows whether there is less to learn."""
    uniform = jnp.full((HORIZON, mdp.num_states, ACTIONS), 1 / ACTIONS)
    return rl.solve(mdp).value - rl.evaluate(mdp, uniform).value


def main() -> None:
    study = Study("states", __doc__)
    count, episodes = (1024, 20_000) if study.large else (64, 1000)
    reported = range(count // 2, count)
    by_states = {f"S={size}": family(states=size) for size in STATES}
    by_dim = {f"d={dim}": family(dim=dim) for dim in DIMS}

    def sweep(part: str, agents: dict, envs: dict, seeds: range = range(count)) -> xr.Dataset:
        return study.sweep(part, agents, envs, seeds=seeds, num_episodes=episodes, records=1)

    def linear(scale: float | list[float]) -> dict:
        return rl.grid(rl.agents.lsvi_ucb, beta=HORIZON, scale=scale)

    scale = rl.best(
        sweep("tuning", linear(SCALES), {"first": family(STATES[0])})
    ).agent_scale.item()
    # A table's episode costs S^2, so the largest size is left out.
    smaller = dict(list(by_states.items())[:-1])
    tabular = rl.best(sweep("tabular", rl.grid(rl.agents.ucbvi, scale=SCALES), smaller))

    figure, row = panels(2)
    row[0].sharey(row[1])
    series = [("dimension d", DIMS, by_dim), ("states S", STATES, by_states)]
    for axes, (label, sizes, envs) in zip(row, series, strict=True):
        gaps = [[uniform_gap(make(seed)) for seed in reported] for make in envs.values()]
        curves = {
            "lsvi_ucb": final(sweep(label.split()[0], linear(scale), envs, reported))[0],
            "random actions": episodes * np.array(gaps, float),
        }
        if envs is by_states:
            curves["tabular ucbvi, tuned"] = final(tabular)[0]
        draw(axes, sizes, curves, label)
        rows = ([k, *map(mean_text, x), exponent(sizes[: len(x)], x)] for k, x in curves.items())
        print_table(["Agent", *envs, "Exponent"], rows)
    legend(figure)
    study.save(figure)
    print(f"Scales: lsvi_ucb {scale:g}; ucbvi {tabular.agent_scale.values.ravel()}")


if __name__ == "__main__":
    main()
