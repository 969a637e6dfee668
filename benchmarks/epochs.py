"""Planning rarely beside planning in every episode, on one core, through `rl.sweep`.

    python -m benchmarks.epochs [speed] [steps] [regret]

Rates are episodes per CPU-second, without compilation. A kept plan is timed over the whole of
10^6 episodes, since its early epochs are short.
"""

import argparse
from typing import Any

import numpy as np

import jaxopt_rl as rl
from benchmarks.common import machine, players_of, steady_rate, sweep_rate, use_cores

EPISODES, SEEDS = 10**6, 16
AGENTS = "ucbvi", "kl_ucrl", "psrl"
AIMS = {"tiapkin_pooled": (20, 150, 150), "river30": (5, 45, 35)}
GROWTHS = [1.1, 1.5, 2, 4]


def speed() -> None:
    print(f"\n| Workload | {' | '.join(AGENTS)} |\n|---|{'--:|' * len(AGENTS)}")
    for workload in (*AIMS, "menard", "tiapkin"):
        cells = []
        # With counts for each stage plans take most of the time, so only `ucbvi` is timed there.
        for name, aim in zip(AGENTS, AIMS.get(workload, [0]), strict=False):
            agent, mdp = players_of(name, workload)
            rarely = sweep_rate(rl.Epochs(agent), mdp, SEEDS, EPISODES)()
            ratio = rarely / steady_rate(agent, mdp)()
            cells.append(f"{rarely:,.0f} ({ratio:.1f} times{f', aim: {aim}' * (ratio < aim)})")
        print(f"| {workload} | {' | '.join(cells)} |", flush=True)


def steps() -> None:
    print("\n| MDP | ns a step, in episodes | With no episodes |\n|---|--:|--:|")
    for workload in ("river_swim", "river30"):
        agent, mdp = players_of("ucrl2", workload)
        episodic = (
            sweep_rate(rl.Epochs(agent), mdp, SEEDS, 6 * 10**7 // mdp.horizon)() * mdp.horizon
        )
        continuing = sweep_rate(agent, mdp.continuing(), SEEDS, 10 * EPISODES)()
        print(f"| {workload} | {1e9 / episodic:.1f} | {1e9 / continuing:.1f} |", flush=True)


def regret() -> None:
    """Over that of a plan in every episode, with the mean number of plans."""

    def plans(state: Any, mdp: rl.MDP) -> dict[str, Any]:
        return {"plans": getattr(state, "epochs", 0)}

    print(f"\n| Agent | Workload | {' | '.join(map(str, GROWTHS))} |\n|---|---|{'--:|' * 4}")
    for name, episodes in zip(AGENTS, (100_000, 5000, 5000), strict=True):
        for workload in AIMS:
            agent, mdp = players_of(name, workload)
            agents = {"every": agent} | {f"{x}": rl.Epochs(agent, float(x)) for x in GROWTHS}
            sizes = {"seeds": SEEDS, "num_episodes": episodes, "records": 1}
            data = rl.sweep(agents, {"e": mdp}, measure=plans, progress=False, **sizes).mean("seed")
            lost, made = np.ravel(data.regret), np.ravel(data.plans)
            cells = [f"{x / lost[0]:.2f} ({n:,.0f})" for x, n in zip(lost, made, strict=True)]
            print(f"| {name} | {workload} | {' | '.join(cells[1:])} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (speed, steps, regret)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    use_cores(1)
    print(machine())
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
