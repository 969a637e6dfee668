"""Learned features against frozen random ones and a table, on a lock with many observations."""

import numpy as np

import jaxopt_rl as rl
from benchmarks.studies.study import Study, draw, legend, margin, mean_text, panels, print_table

SCALES = [0.001, 0.01, 0.1]
NETWORK = rl.agents.neural_lsvi_ucb
FROZEN = {"frozen": True}
CONTENDERS = {
    "trained, 16 features": (NETWORK, {}),
    "frozen, 16 features": (NETWORK, FROZEN),
    "frozen, 64 features": (NETWORK, FROZEN | {"dim": 64, "width": 128}),
    "tabular ucbvi": (rl.agents.ucbvi, {}),
}


def main() -> None:
    study = Study("neural", __doc__)
    seeds, episodes = (512, 10_000) if study.large else (64, 1000)
    sizes = [4, 16, 64, 256] if study.large else [4, 16, 64]
    envs = rl.grid(rl.envs.observed_lock, states_per_level=sizes)
    tuned = {}
    for index, (name, (make, options)) in enumerate(CONTENDERS.items()):
        agents = rl.grid(make, **options, scale=SCALES)
        options = {"seeds": seeds, "tile_size": seeds, "num_episodes": episodes, "records": 50}
        data = study.sweep(str(index), agents, envs, **options)
        tuned[name] = rl.best(data).regret.isel(agent=0).transpose("env", "episode", "seed")
    figure, (over_time, over_size) = panels(2)
    for regret in tuned.values():
        mean, spread = regret.values[-1].mean(-1), margin(regret.values[-1])
        over_time.plot(regret.episode, mean)
        over_time.fill_between(regret.episode, mean - spread, mean + spread, alpha=0.2)
    over_time.set(xlabel="episode", ylabel="regret", title=f"{sizes[-1]} observations a level")
    finals = {name: np.asarray(regret[:, -1], float) for name, regret in tuned.items()}
    draw(over_size, sizes, finals, "observations a level")
    legend(figure)
    study.save(figure)
    rows = ([name, *map(mean_text, x)] for name, x in finals.items())
    print_table(["Observations a level", *map(str, sizes)], rows)


if __name__ == "__main__":
    main()
