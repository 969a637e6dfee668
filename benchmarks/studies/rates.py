"""The talk's table: how regret grows with episodes, states and horizon.

Rates are about the worst case, so each point is the worst of several `hard_tree` gaps. As the rates
assume, `scale` is 1, counts are kept for each stage, and the five sets use closed-form bounds. A
plan is kept until some count has doubled, as in UCRL2.
"""

import numpy as np

import jaxopt_rl as rl
from benchmarks.studies.study import Study, exponent, legend, mean_text, panels, print_table

GAPS = [0.01, 0.02, 0.04, 0.08, 0.16, 0.32]
DEPTH, HORIZON, ACTIONS = 2, 8, 2
# Each bound is `S^a H^b sqrt(c A K)`, without constants and logarithms. c is the branching for
# `ucrl2b`. These are (a, b, c).
BOUNDS = {
    "ucrl2": (1, 2, 1),
    "ucrl2b": (0.5, 1.5, 2),
    "kl_ucrl": (1, 1.5, 1),
    "forward_kl_ucrl": (1, 1.5, 1),
    "chi2_ucrl": (1, 1.5, 1),
    "ucbvi": (0.5, 2, 1),
}


def states(depth: int) -> int:
    return 2 ** (depth + 1) + 1


def main() -> None:
    study = Study("rates", __doc__)
    seeds, episodes = (1024, 10**8) if study.large else (16, 10**7)
    marks = np.geomspace(episodes / 10**4, episodes, 17).round().astype(int)
    agents = {
        name: getattr(rl.agents, name)(
            pooled=False, bonus="hoeffding" if name == "ucbvi" else "bound", replan=2
        )
        for name in BOUNDS
    }

    def worst(depth: int, horizon: int, records: np.ndarray) -> np.ndarray:
        """Regret [agent, record, seed], at the gap with the highest mean at each record."""
        envs = rl.grid(rl.envs.hard_tree, depth=depth, horizon=horizon, gap=GAPS)
        sizes = {"seeds": seeds, "num_episodes": records[-1], "budget": episodes}
        regret = study.sweep(f"{depth}-{horizon}", agents, envs, records=records, **sizes).regret
        gaps = regret.mean("seed").argmax("env")
        return regret.isel(env=gaps).transpose("agent", "episode", ...).values

    base, decade = worst(DEPTH, HORIZON, marks), slice(-5, None)
    larger = {
        "S": ([states(DEPTH), states(DEPTH + 1)], worst(DEPTH + 1, HORIZON, marks[:-4])),
        "H": ([HORIZON, 2 * HORIZON], worst(DEPTH, 2 * HORIZON, marks[:-4])),
    }
    figure, (left, right) = panels(2)
    rows = []
    for index, (name, (a, b, c)) in enumerate(BOUNDS.items()):
        regret = base[index]
        share = regret.mean(-1) / (states(DEPTH) ** a * HORIZON**b * np.sqrt(c * ACTIONS * marks))
        left.loglog(marks, regret.mean(-1), label=name)
        right.loglog(marks, share, label=name)
        others = [
            f"{exponent(sizes, np.stack([regret[-5], x[index, -1]]))}; {power}"
            for (sizes, x), power in zip(larger.values(), (a, b), strict=True)
        ]
        growth = exponent(marks[decade], regret[decade])
        rows.append([name, mean_text(regret[-1]), growth, f"{share[-1]:.2f}", *others])
    slope = base[:, -1].mean(-1).min() / 2 * np.sqrt(marks[8:] / episodes)
    for axes, values in (left, slope), (right, []):
        axes.plot(marks[8:][: len(values)], values, "k:", label="square root of K")
        axes.set_xlabel("episodes K")
        axes.grid(alpha=0.3)
    left.set_ylabel("regret, at the worst gap")
    right.set_ylabel("as a share of the bound")
    legend(figure)
    study.save(figure)
    header = "Regret", "Exponent of K", "Share of the bound", "Of S; bound's", "Of H; bound's"
    print_table(["Agent", *header], rows)


if __name__ == "__main__":
    main()
