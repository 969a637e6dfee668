"""Pure exploration on a double chain: when each bound reaches an accuracy, and how loose it is."""

import numpy as np

import jaxopt_rl as rl
from benchmarks.studies.study import Study, legend, panels, print_table

ACCURACIES = [4, 2, 1, 0.5, 0.25, 0.1]
AGENTS = {
    "rf_ucrl": rl.agents.rf_ucrl(),
    "rf_express": rl.agents.rf_express(),
    "bpi_ucrl, KL": rl.agents.bpi_ucrl(),
    "bpi_ucrl, L1": rl.agents.bpi_ucrl(rl.confidence.L1()),
    "uniform play, KL": rl.agents.offline(None, rl.confidence.ReverseKL(), known_rewards=True),
}


def median_text(times: np.ndarray) -> str:
    """A run that never stopped counts as the slowest."""
    median, never = np.quantile(times, 0.5, method="higher"), np.isinf(times).sum()
    text = f"{median:,.0f}" if np.isfinite(median) else "never"
    return f"{text} ({never} never)" if 0 < never < len(times) else text


def main() -> None:
    study = Study("exploration", __doc__)
    seeds, episodes = (4096, 10**7) if study.large else (32, 10**6)
    chain = rl.envs.double_chain(9, slip=0.1, horizon=12)
    sizes = {"seeds": seeds, "num_episodes": episodes, "records": 241, "spacing": "log"}
    data = study.sweep("all", AGENTS, {"double chain": chain}, **sizes)

    figure, (left, right) = panels(2)
    rl.plot_stopping(data, "error_bound", ACCURACIES, ax=left, title=False)
    rl.plot(data.sel(episode=slice(1000)), "simple_regret", ax=right, title=False)
    left.set_title("Episodes until the bound is that low")
    right.set(title="The exact error", xscale="log", xlim=(1, 1000))
    legend(figure)
    for axes in left, right:
        axes.get_legend().remove()
    study.save(figure)

    data = data.isel(env=0)
    times = rl.stopping_times(data, "error_bound", ACCURACIES)
    # Not a stopping time, since random ties can hit on a good policy early, and lose it again.
    settled = data.episode.where((data.simple_regret > ACCURACIES[-1]).any("seed")).max("episode")
    rows = (
        [
            name,
            *map(median_text, times.sel(agent=name).values.T),
            f"{data.error_bound.sel(agent=name)[:, -1].mean():.2f}",
            f"{settled.sel(agent=name):,.0f}",
        ]
        for name in AGENTS
    )
    print_table(["Agent", *map(str, ACCURACIES), "Last bound", "Last error above 0.1"], rows)
    exceeded = (data.simple_regret > data.error_bound).any("episode").sum().item()
    print(f"V* = {data.optimal_value.item():.2f}. Runs ever above their bound: {exceeded}")


if __name__ == "__main__":
    main()
