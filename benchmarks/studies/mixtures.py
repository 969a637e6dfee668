"""In a linear mixture, regret should follow the number of kernels D and not the states S.

`ucrl_vtr` is tuned once, at the smallest S, whereas the table beside it is tuned at every S.
"""

from collections.abc import Callable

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
STATES, DIMS = [8, 16, 32, 64], [2, 4, 8, 16]


def family(states: int = 16, dim: int = 4) -> Callable[[int], rl.MDP]:
    return lambda seed: rl.envs.linear_mixture(states, 3, dim, 8, seed)


def main() -> None:
    study = Study("mixtures", __doc__)
    count, episodes = (1024, 20_000) if study.large else (64, 2000)
    by_states = {f"S={size}": family(states=size) for size in STATES}
    by_dim = {f"D={dim}": family(dim=dim) for dim in DIMS}

    def sweep(part: str, agents: dict, envs: dict, seeds: range = range(count)) -> xr.Dataset:
        return study.sweep(part, agents, envs, seeds=seeds, num_episodes=episodes, records=1)

    tuning = sweep(
        "tuning", rl.grid(rl.agents.ucrl_vtr, scale=SCALES), {"first": family(STATES[0])}
    )
    scale = rl.best(tuning).agent_scale.item()
    agents = {
        "ucrl_vtr, scale 1": rl.agents.ucrl_vtr(),
        "ucrl_vtr, tuned": rl.agents.ucrl_vtr(scale=scale),
    }
    figure, row = panels(2)
    row[0].sharey(row[1])
    series = [("kernels D", DIMS, by_dim), ("states S", STATES, by_states)]
    for axes, (label, sizes, envs) in zip(row, series, strict=True):
        data = sweep(label.split()[0], agents, envs, range(count // 2, count))
        curves = dict(zip(agents, final(data), strict=True))
        if envs is by_states:
            tabular = sweep("tabular", rl.grid(rl.agents.ucbvi, scale=SCALES), envs)
            curves["tabular ucbvi, tuned"] = final(rl.best(tabular))[0]
        draw(axes, sizes, curves, label)
        rows = ([k, *map(mean_text, x), exponent(sizes, x)] for k, x in curves.items())
        print_table(["Agent", *envs, "Exponent"], rows)
    legend(figure)
    study.save(figure)
    print(f"The scale of ucrl_vtr is {scale:g}.")


if __name__ == "__main__":
    main()
