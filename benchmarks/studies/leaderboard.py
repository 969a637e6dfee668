"""Tabular and linear agents in every environment, each tuned on half of the seeds."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

import jaxopt_rl as rl
from benchmarks.studies.study import Study, final, mean_text, print_table

# Each grid starts at 0, below which there is nothing, so only its top can cut a winner off.
FINE = [0, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]
COARSE = [0, 0.001, 0.01, 0.03, 0.1, 0.3, 1]
EPSILONS = [0, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1]
A, E = rl.agents, rl.envs


def contenders(large: bool) -> dict[str, tuple[dict, int]]:
    """Each agent's grid and seeds. The costly agents get fewer of both."""
    many, few = (1024, 1024) if large else (128, 64)
    search = {} if large else {"starts": 4, "steps": 2}
    linear = {"scale": COARSE}
    cheap = A.ucbvi, A.ucrl2, A.ucrl2b, A.ucb_q, A.ucbmq, A.rlsvi, A.greedy_ucbvi
    costly = A.kl_ucrl, A.forward_kl_ucrl, A.chi2_ucrl
    return {
        **{make.__name__: (rl.grid(make, scale=FINE), many) for make in cheap},
        "epsilon_greedy": (rl.grid(A.epsilon_greedy, epsilon=EPSILONS), many),
        "psrl": (rl.grid(A.psrl), many),
        "randql": (rl.grid(A.randql), many),
        "opsrl": (rl.grid(A.opsrl), few),
        **{make.__name__: (rl.grid(make, scale=COARSE), few) for make in costly},
        "lsvi_ucb": (rl.grid(A.lsvi_ucb, **linear), few),
        "lsvi_phe": (rl.grid(A.lsvi_phe, **linear), few),
        "eleanor": (rl.grid(A.eleanor, **linear, **search), few),
    }


def main() -> None:
    study = Study("leaderboard", __doc__)
    episodes = 10_000 if study.large else 1000
    envs = {
        "river_swim": E.river_swim(),
        "deep_sea": E.deep_sea(5),
        "combination_lock": E.combination_lock(6, 3),
        "garnet": E.garnet(12, 3, 3, 8, reward_noise="bernoulli"),
        "grid_world": E.grid_world("S.../.#../..#./...G", horizon=10),
        "hard_tree": E.hard_tree(),
        "linear_mdp": E.linear_mdp(12, 3, 4, 8),
        "linear_lock": E.linear_lock(5, 3, 3),
        "observed_lock": E.observed_lock(3, 3, 6, observation_dim=16),
    }
    results, rows = {}, []
    for name, (agents, count) in contenders(study.large).items():
        # An agent with nothing to tune needs only the seeds that are reported.
        seeds = range(0 if len(agents) > 1 else count // 2, count)
        data = study.sweep(name, agents, envs, seeds=seeds, num_episodes=episodes, records=1)
        if len(agents) > 1:
            over = "epsilon" if name == "epsilon_greedy" else "scale"
            data = rl.best(data, over)
            rows.append([name, *(f"{x:g}" for x in data[f"agent_{over}"].values[:, 0])])
        results[name] = final(data)[0]
    study.save(board(results, list(envs)))
    print_table(["Agent", *envs], rows)


def board(results: dict[str, np.ndarray], envs: list[str]) -> Figure:
    """Agents in order of their geometric mean ratio to each environment's best."""
    means = np.array([regret.mean(-1) for regret in results.values()])
    ratios = means / means.min(0)
    overall = np.exp(np.log(ratios).mean(1))
    order, names = overall.argsort(), list(results)
    figure = Figure(figsize=(12.5, 6.6), layout=ConstrainedLayoutEngine(w_pad=0.15))
    axes = figure.subplots()
    image = axes.imshow(ratios[order], cmap="Oranges", norm=LogNorm(1, 100), aspect="auto")
    for row, index in enumerate(order):
        for column, samples in enumerate(results[names[index]]):
            colour = "white" if ratios[index, column] > 20 else "black"
            axes.text(
                column, row, mean_text(samples), ha="center", va="center", size=9, color=colour
            )
    axes.set_xticks(range(len(envs)), envs, size=9)
    axes.set_yticks(range(len(names)), [f"{names[i]} ({overall[i]:.1f})" for i in order])
    axes.set_title("Final regret with its 95% interval; in brackets, the mean ratio to the best")
    figure.colorbar(image, label="ratio to the column's best", extend="max", pad=0.02)
    return figure


if __name__ == "__main__":
    main()
