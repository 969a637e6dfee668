"""From a sweep to a paper: tune three agents, then write a column-wide figure and a table."""

from pathlib import Path

import matplotlib.pyplot as plt

import jaxopt_rl as rl


def explored(state: rl.Counts, mdp: rl.MDP) -> dict:
    """The share of state-action pairs that have been tried at least 20 times."""
    return {"explored": (state.visits >= 20).mean()}


bonuses = ["exact", "bound"]
agents = (
    rl.grid(rl.agents.ucbvi, scale=[0.0003, 0.003, 0.03, 0.3], bonus=["hoeffding", "bernstein"])
    | rl.grid(rl.agents.ucrl2, scale=[0.01, 0.1, 0.3, 1.0], bonus=bonuses)
    | rl.grid(rl.agents.ucrl2b, scale=[0.01, 0.1, 0.3, 1.0], bonus=bonuses)
)
envs = {"Garnet": rl.envs.garnet(8, 3, branching=3, horizon=8, reward_noise="bernoulli")}
data = rl.sweep(agents, envs, seeds=64, num_episodes=500, measure=explored)
tuned = rl.best(data, over=["scale", "bonus"])  # chosen on 32 seeds, reported on the others

names = {"ucbvi": "UCB-VI", "ucrl2": r"UCRL2 ($\ell_1$)", "ucrl2b": "UCRL2B"}
plt.rcParams.update({"font.family": "STIXGeneral", "mathtext.fontset": "stix", "font.size": 9})
figure, (left, right) = plt.subplots(1, 2, figsize=(3.25, 1.9), layout="constrained")
rl.plot(tuned, ax=left, labels=names)
rl.plot(tuned, "explored", ax=right, labels=names)
figure.savefig("figure.pdf")

table = rl.summary(tuned).drop(columns=["q05", "median", "q95", "exponent", "difference"])
Path("table.tex").write_text(rl.to_latex(table, labels=names), encoding="utf-8")
print(table[["agent", "agent_scale", "agent_bonus", "mean", "mean_margin"]])
