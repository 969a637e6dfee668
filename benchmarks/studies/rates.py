"""The talk's table: how regret grows with episodes, states and horizon.

Rates are about the worst case, so each point is the worst of several `hard_tree` gaps. As the rates
assume, `scale` is 1, counts are kept for each stage, and the five sets use closed-form bounds.
"""

import numpy as np

import jaxopt_rl as rl
from benchmarks.studies.study import Study, draw, exponent, legend, panels, print_table

GAPS = [0.05, 0.1, 0.2, 0.4]
# Each agent's exponents of K, S and H, with T = K H and at most two successors.
RATES = {
    "ucrl2": (0.5, 1, 2),
    "ucrl2b": (0.5, 0.5, 1.5),
    "kl_ucrl": (0.5, 1, 1.5),
    "forward_kl_ucrl": (0.5, 1, 1.5),
    "chi2_ucrl": (0.5, 1, 1.5),
    "ucbvi": (0.5, 0.5, 2),
}


def main() -> None:
    study = Study("rates", __doc__)
    seeds, episodes = (1024, 512_000) if study.large else (64, 32_000)
    marks = [episodes // 2**k for k in (4, 3, 2, 1, 0)]
    depths, horizons = [1, 2, 3], [8, 16, 32]
    agents = {
        name: getattr(rl.agents, name)(
            pooled=False, bonus="hoeffding" if name == "ucbvi" else "bound"
        )
        for name in RATES
    }

    def worst(depth: int, horizon: int) -> np.ndarray:
        """Regret [agent, record, seed], at the gap with the highest mean."""
        envs = rl.grid(rl.envs.hard_tree, depth=depth, horizon=horizon, gap=GAPS)
        options = {"seeds": seeds, "num_episodes": episodes, "records": marks}
        regret = study.sweep(f"{depth}-{horizon}", agents, envs, **options).regret
        return (
            regret.isel(env=regret.mean("seed").argmax("env"))
            .transpose("agent", "episode", ...)
            .values
        )

    series = {
        "episodes K": (marks, worst(2, 16)),
        "states S": (
            [2 ** (d + 1) + 1 for d in depths],
            np.stack([worst(d, 16)[:, -1] for d in depths], 1),
        ),
        "horizon H": (horizons, np.stack([worst(2, h)[:, -1] for h in horizons], 1)),
    }
    figure, row = panels(3)
    for axes, (label, (sizes, regret)) in zip(row, series.items(), strict=True):
        draw(axes, sizes, dict(zip(agents, regret, strict=True)), label)
    legend(figure)
    study.save(figure)
    rows = []
    for index, (name, rates) in enumerate(RATES.items()):
        fits = [exponent(sizes, regret[index]) for sizes, regret in series.values()]
        rows.append([name, *(x for pair in zip(fits, rates, strict=True) for x in pair)])
    print_table(["Agent", *(x for label in series for x in (label, "bound"))], rows)


if __name__ == "__main__":
    main()
