"""Regret and violation on the streaming queue, for each set's OptCMDP, DOPE and UCRL2."""

import jaxopt_rl as rl
from benchmarks.studies.study import Study, mean_text, panels, print_table

C = rl.confidence
SETS = C.L1(), C.Bernstein(), C.ReverseKL(), C.ForwardKL(), C.ChiSquared()


def main() -> None:
    study = Study("safety", __doc__)
    seeds, episodes = (4096, 1_000_000) if study.large else (256, 100_000)
    baseline = rl.solve(rl.envs.streaming_queue(limit=1)).policy
    agents = {
        "ucrl2": rl.agents.ucrl2(),
        "dope": rl.agents.dope(baseline, 1.0),
        "dope, scale 0.1": rl.agents.dope(baseline, 1.0, scale=0.1),
        **{f"opt_cmdp, {type(x).__name__}": rl.agents.opt_cmdp(x) for x in SETS},
    }
    envs = {"streaming_queue": rl.envs.streaming_queue()}
    data = study.sweep("all", agents, envs, seeds=seeds, num_episodes=episodes).isel(env=0)
    figure, row = panels(2)
    for axes, name in zip(row, ("regret", "violation"), strict=True):
        axes.plot(data.episode, data[name].mean("seed").T, label=list(agents))
        axes.set(xlabel="episode", ylabel=name)
        axes.set_yscale("symlog", linthresh=1000)
        axes.set_yticks([x for x in axes.get_yticks() if x == 0 or 1000 <= abs(x) < 10**6])
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    study.save(figure)
    rows = []
    for label in agents:
        last = data.sel(agent=label).isel(episode=-1)
        means = (
            mean_text(last[x].values.astype(float))
            for x in ("regret", "violation", "net_violation")
        )
        rows.append([label, *means, int((last.violation > 0).sum())])
    print_table(["Agent", "Regret", "Violation", "Net violation", "Runs that ever violate"], rows)


if __name__ == "__main__":
    main()
