"""Osband et al.'s RiverSwim table, and the grids of Menard et al. and of Tiapkin et al."""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import xarray as xr
from jax import Array
from matplotlib.figure import Figure

import jaxopt_rl as rl
from benchmarks import peers
from benchmarks.common import FIGURES
from benchmarks.studies.study import Study, final, mean_text, print_table
from jaxopt_rl.cli.experiments import read

EXAMPLES = Path(__file__).parents[2] / "examples"
OSBAND_EPISODES, DELTA = 500, 0.05


class Experiment(NamedTuple):
    panels: dict[str, list[str]]  # the curves in each of the paper's figures
    pooled: bool  # whether its agents with a model pool their counts
    charged_as: dict[str, str]  # each curve's agent in rlberry, or else the nearest cheaper one


SAMPLES = [f"OPSRL {samples} sample" for samples in (1, 4, 8, 16, 32)]
VARIANTS = ["Randomized QL", "Scheduled RandQL", "Sampled RandQL"]
EXPERIMENTS = {
    "menard": Experiment(
        panels={"Baselines": ["UCBVI", "Greedy-UCBVI", "UCBMQ", "OptQL"]},
        pooled=False,
        charged_as={
            "UCBVI": "ucbvi",
            "Greedy-UCBVI": "greedy_ucbvi",
            "UCBMQ": "ucb_q",
            "OptQL": "ucb_q",
        },
    ),
    "opsrl": Experiment(
        panels={
            "Baselines": ["UCBVI", "UCBVI-B", "RLSVI", "PSRL", "OPSRL 8 sample"],
            "Samples": SAMPLES,
            "Priors": ["PSRL", "PSRL 8 sample", "OPSRL 1 sample", "OPSRL 8 sample"],
        },
        pooled=True,
        charged_as={
            "UCBVI": "ucbvi",
            "UCBVI-B": "ucbvi",
            "RLSVI": "rlsvi",
            # Most of its Gamma draws have shape 0, so it may cost less than PSRL.
            "OPSRL 1 sample": "ucbvi",
            **dict.fromkeys(["PSRL", "PSRL 8 sample", *SAMPLES[1:]], "psrl"),
        },
    ),
    "randql": Experiment(
        panels={
            "Baselines": ["UCBVI", "Greedy UCBVI", "RLSVI", "PSRL", "OptQL", "Randomized QL"],
            "Variants": VARIANTS,
        },
        pooled=True,
        charged_as={
            "UCBVI": "ucbvi",
            "Greedy UCBVI": "greedy_ucbvi",
            "RLSVI": "rlsvi",
            "PSRL": "psrl",
            **dict.fromkeys(["OptQL", *VARIANTS], "ucb_q"),
        },
    ),
}


def jaksch_radius(visits: Array, num_states: int, log_term: Array) -> Array:
    """UCRL2's own `sqrt(14 S ln(2 A t/delta)/N)`, with t fixed at its last value."""
    return jnp.sqrt(14 * num_states * jnp.log(2 * 2 * 20 * OSBAND_EPISODES / DELTA) / visits)


def osband(study: Study) -> None:
    agents = {
        "psrl, normal-gamma": rl.agents.psrl(reward_prior="normal_gamma"),
        "psrl, Beta": rl.agents.psrl(),
        "ucrl2, Jaksch's radius": rl.agents.optimistic(rl.confidence.L1(jaksch_radius)),
        "ucrl2, our radius": rl.agents.ucrl2(),
    }
    seeds = 65_536 if study.large else 1024
    envs = {"river_swim": rl.envs.river_swim()}
    data = study.sweep("river", agents, envs, seeds=seeds, num_episodes=OSBAND_EPISODES)
    rows = zip(data.agent.values, map(mean_text, final(data)[:, 0]), strict=True)
    print_table([data.env.item(), "Regret"], rows)


def timed_sweep(job: dict[str, Any], folder: Path) -> tuple[xr.Dataset, dict[str, float]]:
    """The results, and each agent's CPU-seconds over all the calls that computed its runs."""
    path = folder.with_suffix(".seconds.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    clocks = json.loads(path.read_text()) if path.exists() and folder.exists() else {}
    size = [job["seeds"], job["num_episodes"]]

    def note(label: str, seconds: float, finished: list[int] | None) -> None:
        clocks[label] = {"seconds": seconds, "finished": finished}
        path.write_text(json.dumps(clocks, indent=1))

    for label, agent in job["agents"].items():
        earlier = clocks.get(label, {"seconds": 0.0, "finished": None})
        alone = job | {"agents": {label: agent}, "out": folder}
        if earlier["finished"] == size:
            rl.sweep(**alone)  # it computes nothing, but refuses an agent that has changed
            continue
        note(label, math.nan, None)  # after a kill the time is unknown, not short
        start, finished = time.process_time(), None
        try:
            rl.sweep(**alone)
            finished = size
        finally:
            note(label, earlier["seconds"] + time.process_time() - start, finished)
    labels = list(job["agents"])
    return rl.load_results(folder).sel(agent=labels), {x: clocks[x]["seconds"] for x in labels}


def rlberry_seconds(python: str, experiment: Experiment, job: dict[str, Any]) -> dict[str, float]:
    (mdp,), names = job["envs"].values(), sorted(set(experiment.charged_as.values()))
    rates = peers.rlberry_rates(python, mdp, experiment.pooled, names)
    episodes = job["seeds"] * job["num_episodes"]
    return {label: episodes / rates[experiment.charged_as[label]] for label in job["agents"]}


def draw(data: xr.Dataset, panels: dict[str, list[str]]) -> Figure:
    figure = Figure(figsize=(max(5.0 * len(panels), 7), 4.6), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, labels) in zip(row, panels.items(), strict=True):
        rl.plot(data.sel(agent=labels), ax=axes)
        axes.set_title(title)
    return figure


def repeat(name: str, job: dict[str, Any], folder: Path, rlberry: str | None) -> Figure:
    """Print one experiment's table, and return its figure."""
    experiment = EXPERIMENTS[name]
    data, ours = timed_sweep(job, folder)
    columns = {"CPU-seconds": ours}
    if rlberry:
        columns["rlberry's, from its rates"] = rlberry_seconds(rlberry, experiment, job)
    rows = [
        [label, mean_text(regret), *(f"{column[label]:,.0f}" for column in columns.values())]
        for label, regret in zip(ours, final(data)[:, 0], strict=True)
    ]
    totals = ["All", "", *(f"{sum(column.values()):,.0f}" for column in columns.values())]
    print_table([name, "Regret", *columns], [*rows, totals])
    return draw(data, experiment.panels)


def main() -> None:
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--only", choices=["osband", *EXPERIMENTS], help="run just this experiment")
    flags.add_argument("--rlberry", metavar="PYTHON", help="one that has rlberry 0.5.0 and numba")
    study = Study("published", __doc__, flags)
    options = study.arguments
    if options.only in (None, "osband"):
        osband(study)
    for name in (x for x in EXPERIMENTS if options.only in (None, x)):
        job = read(EXAMPLES / f"{name}.toml") | ({"seeds": 1024} if study.large else {})
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.out or Path(scratch)) / study.name / name
            figure = repeat(name, job, folder, options.rlberry)
        figure.savefig(FIGURES / f"{name}{'_large' if study.large else ''}.png", dpi=100)


if __name__ == "__main__":
    main()
