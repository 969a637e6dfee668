"""Offline on garnets: which confidence set gives the best policy in the worst 1% of logs?

A measure recommends with every set and scale from the same log, so that it is gathered only once.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import jaxopt_rl as rl
from benchmarks.studies.study import MARKERS, Study, legend, panels, print_table

STATES, ACTIONS, SUCCESSORS, HORIZON = 50, 4, 4, 10
SIZES, SCALES = [10, 30, 100, 300, 2000], [0.01, 0.03, 0.1, 0.3, 1.0]
SETS = ["L1", "Bernstein", "ReverseKL", "ForwardKL", "ChiSquared"]
BEHAVIOR = np.broadcast_to([0.7, 0.1, 0.1, 0.1], (HORIZON, STATES, ACTIONS))


def garnet(seed: int) -> rl.MDP:
    """Each state's actions are sorted, best first, so that one behavior is decent in all."""
    mdp = rl.envs.garnet(STATES, ACTIONS, SUCCESSORS, HORIZON, seed)
    order = np.arange(STATES)[:, None], np.argsort(-np.asarray(rl.solve(mdp).q_values)[0])
    transitions, rewards = (np.asarray(table)[order] for table in mdp.to_arrays())
    return rl.MDP.from_arrays(
        transitions, rewards, horizon=HORIZON, reward_range=(0, 1), reward_noise="bernoulli"
    )


def errors(counts: rl.Counts, mdp: rl.MDP) -> dict[str, jax.Array]:
    """`V* - V^policy` at each scale, as a share of the behavior's."""
    spec, best = mdp.spec(SIZES[-1]), rl.solve(mdp).value
    unit = best - rl.evaluate(mdp, BEHAVIOR).value
    # Ties must fall at random, since the first action is the best. Each garnet gives its own key.
    key = jax.random.key((mdp.rewards[-1, -1] * 2**24).astype(jnp.int32))

    def error(name: str, scale: jax.Array) -> jax.Array:
        agent = rl.agents.offline(None, getattr(rl.confidence, name)(), scale)
        policy = agent.recommend(key, counts, spec, 0).policy
        return (best - rl.evaluate(mdp, policy).value) / unit

    found = {name: jax.lax.map(functools.partial(error, name), jnp.array(SCALES)) for name in SETS}
    return found | {"plug_in": error("L1", jnp.zeros(()))[None]}


def statistic(data: xr.Dataset, name: str, column: str) -> np.ndarray:
    """A column of the summary, as [scale, size]."""
    tables = (rl.summary(data.sel(episode=[size]), name, worst=0.01) for size in SIZES)
    return np.column_stack([table[column] for table in tables])


def ratio_of_worst(samples: np.ndarray, others: np.ndarray) -> str:
    """Of two worst 1%s on the same seeds, with a 95% bootstrap interval."""
    count = len(samples)
    picks = np.vstack([range(count), np.random.default_rng(0).integers(count, size=(1000, count))])
    first, second = (np.sort(x[picks])[:, -count // 100 :].mean(-1) for x in (samples, others))
    ratio, *resampled = first / second
    return "{:.2f} ({:.2f} to {:.2f})".format(ratio, *np.quantile(resampled, [0.025, 0.975]))


def main() -> None:
    study = Study("offline", __doc__)
    seeds = 60_000 if study.large else 3000
    options = {"seeds": seeds, "num_episodes": SIZES[-1], "records": SIZES, "measure": errors}
    data = study.sweep("all", {"log": rl.agents.offline(BEHAVIOR)}, {"garnet": garnet}, **options)
    tuning, data = data.isel(seed=slice(seeds // 3)), data.isel(seed=slice(seeds // 3, None))

    curves = {"plug-in": ("plug_in", 0)}
    for name in SETS:  # one scale for all sizes, by the geometric mean of the worst 1%
        index = np.log(statistic(tuning, name, "worst_mean")).mean(-1).argmin()
        curves[f"{name}, scale {SCALES[index]:g}"] = name, index
    certified = {f"{name}, scale 1": (name, -1) for name in SETS}

    figure, row = panels(2)
    row[0].sharey(row[1])
    for axes, (column, title) in zip(
        row, [("mean", "Mean"), ("worst_mean", "Worst 1%")], strict=True
    ):
        found = {k: statistic(data, x, column)[i] for k, (x, i) in (curves | certified).items()}
        for marker, label in zip(MARKERS, curves, strict=False):
            axes.plot(SIZES, found[label], marker=marker, ms=4, label=label)
        axes.axhline(1, color="gray", linestyle="--", label="the behavior")
        axes.set(xlabel="episodes in the log", xscale="log", yscale="log", title=title)
        axes.grid(alpha=0.3)
        rows = ([label, *(f"{x:.3f}" for x in values)] for label, values in found.items())
        print_table([title, *map(str, SIZES)], rows)
    row[0].set_ylabel("error, as a share of the behavior's")
    legend(figure)
    study.save(figure)
    tuned = {name: data[name].values[0, 0, ..., index].T for name, index in curves.values()}
    ratios = map(ratio_of_worst, tuned["ReverseKL"], tuned["L1"])
    print_table(["Worst 1%", *map(str, SIZES)], [["ReverseKL over L1", *ratios]])


if __name__ == "__main__":
    main()
