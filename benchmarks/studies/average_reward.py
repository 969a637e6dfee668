"""Figure 3 of Bourel, Maillard & Talebi (2020) on RiverSwim, with our sets and PSRL beside it."""

import runpy
from pathlib import Path

import jaxopt_rl as rl
from benchmarks.studies.study import Study, final, mean_text, panels, print_table

EXAMPLE = Path(__file__).parents[2] / "examples" / "papers_constants.py"
OURS = "ucrl2", "ucrl2b", "kl_ucrl", "forward_kl_ucrl", "chi2_ucrl", "psrl"


def main() -> None:
    study = Study("average_reward", __doc__)
    papers = runpy.run_path(str(EXAMPLE))["AGENTS"]
    ours = {name: getattr(rl.agents, name)() for name in OURS}
    seeds, steps = (16_384, 10**8) if study.large else (1024, 990_000)

    river = {"river_swim": rl.envs.river_swim().continuing()}
    agents = papers | {"PSRL": rl.agents.psrl(prior=1.0)}
    data = study.sweep("package", agents, river, seeds=seeds, num_episodes=100_000, records=1)
    rows = zip(agents, map(mean_text, final(data)[:, 0]), strict=True)
    print_table(["Agent", "Regret after 100,000 steps"], rows)

    easier = rl.envs.river_swim(on=0.4, first_on=0.4, last_back=0.05).continuing()
    sizes = {"seeds": seeds, "num_episodes": steps, "spacing": "log"}
    data = study.sweep("figure", papers | ours, {"river_swim": easier}, **sizes)
    figure, row = panels(2)
    titles = "The papers' constants", "Our widths"
    for axes, title, agents in zip(row, titles, (papers, ours), strict=True):
        axes.loglog(data.episode, data.regret.sel(agent=list(agents))[0].mean("seed").T)
        axes.legend(agents, loc="upper left")
        axes.set(title=title, xlabel="steps", ylabel="regret", xlim=(100, steps), ylim=(10, 2e5))
        axes.grid(alpha=0.3)
    study.save(figure)
    rows = zip(data.agent.values, map(mean_text, final(data)[:, 0]), strict=True)
    print_table(["Agent", f"Regret after {steps:,} steps"], rows)


if __name__ == "__main__":
    main()
