"""Twin rooms: linear agents in the simulator, beside a table on its discretization.

The table's regret is exact, for its own MDP. All curves are drawn as mean returns.
"""

import numpy as np

import jaxopt_rl as rl
from benchmarks.studies.study import Study, legend, margin, panels, print_table

SCALES = [0, 0.0001, 0.0003, 0.001, 0.003, 0.01]
TABULAR_SCALES = [0, 0.0001, 0.001, 0.01, 0.1]
WINDOW = 128  # episodes over which returns are averaged


def main() -> None:
    study = Study("rooms", __doc__)
    seeds, episodes = (256, 8192) if study.large else (6, 2048)
    rooms, records = rl.envs.twin_rooms(), np.arange(WINDOW, episodes + 1, WINDOW)
    sizes = {"num_episodes": episodes, "records": records}
    sums, scales = {}, {}
    for name in "lsvi_ucb", "lsvi_phe":
        # A run's cost grows with its history, so the scale is chosen on short runs of other seeds.
        make, envs = getattr(rl.agents, name), {"rooms": rooms}
        short = {"seeds": [seeds, seeds + 1], "num_episodes": episodes // 4, "budget": episodes}
        tried = study.sweep(f"{name}-tuning", rl.grid(make, scale=SCALES), envs, records=1, **short)
        scales[name] = SCALES[tried.returns.mean("seed").values.argmax()]
        agents = {name: make(scale=scales[name])}
        sums[name] = study.sweep(name, agents, envs, seeds=seeds, **sizes).returns
    for counts in (20, 10), (40, 20):
        name = f"ucbvi, {counts[0]} x {counts[1]} cells"
        agents = rl.grid(rl.agents.ucbvi, scale=TABULAR_SCALES)
        mdp = rl.discretize(rooms, 0, (2, 1), counts)
        tuned = rl.best(study.sweep(str(counts[0]), agents, {"rooms": mdp}, seeds=16, **sizes))
        sums[name] = tuned.optimal_value * tuned.episode - tuned.regret
        scales[name] = tuned.agent_scale.item()
        print(f"{name}: V* = {tuned.optimal_value.item():.3f}")

    figure, (axes,) = panels(1)
    rows = []
    for name, total in sums.items():
        total = total.squeeze().transpose("episode", "seed").values
        returns = np.diff(total, axis=0, prepend=0) / WINDOW
        mean, half = returns.mean(-1), margin(returns)
        axes.plot(records, mean, label=name)
        axes.fill_between(records, mean - half, mean + half, alpha=0.15)
        rows.append([name, scales[name], *(f"{mean[i]:.2f} ± {half[i]:.2f}" for i in (3, 7, -1))])
    axes.axhline(rooms.optimal_value, color="k", linestyle=":", label="the simulator's optimum")
    axes.set(xlabel="episodes", ylabel=f"mean return of the last {WINDOW}", ylim=(0, 3.1))
    axes.grid(alpha=0.3)
    legend(figure)
    study.save(figure)
    print_table(["Agent", "Scale", *records[[3, 7, -1]].astype(str)], rows)


if __name__ == "__main__":
    main()
