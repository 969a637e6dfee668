"""What the studies share: their flags, their folders, and how they report."""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

import jaxopt_rl as rl
from benchmarks.common import FIGURES

MARKERS = "osD^v<>P"


class Study:
    """With `--out`, sweeps are kept, so that a second run only draws again."""

    def __init__(self, name: str, description: str | None, *flags: argparse.ArgumentParser) -> None:
        parser = argparse.ArgumentParser(description=description, parents=flags)
        parser.add_argument("--large", action="store_true", help="the setting for a GPU")
        parser.add_argument("--out", type=Path, help="a folder to keep the sweeps in and resume")
        self.arguments = parser.parse_args()
        self.large, self._out = self.arguments.large, self.arguments.out
        self.name = f"{name}_large" if self.large else name

    def sweep(self, part: str, agents: Any, envs: Any, **options: Any) -> xr.Dataset:
        data = rl.sweep(agents, envs, out=self._out and self._out / self.name / part, **options)
        print(f"{self.name}, {part}: {time.process_time():.0f} CPU-seconds so far", file=sys.stderr)
        return data

    def save(self, figure: Figure) -> None:
        figure.savefig(FIGURES / f"{self.name}.png", dpi=100)

    def report_growth(
        self, data: xr.Dataset, names: Sequence[str], sizes: Sequence[int], label: str
    ) -> None:
        """Final regret against the environments' sizes, at scale 1 and tuned."""
        settings = {"scale 1": data.isel(agent=data.agent_scale == 1), "tuned": rl.best(data)}
        figure, row = panels(2)
        rows = []
        for axes, (title, part) in zip(row, settings.items(), strict=True):
            curves = dict(zip(names, final(part), strict=True))
            draw(axes, sizes, curves, label)
            axes.set_title(title)
            for name, regret in curves.items():
                rows.append([title, name, *map(mean_text, regret), exponent(sizes, regret)])
        legend(figure)
        self.save(figure)
        print_table(["Setting", "Agent", *data.env.values, "Exponent"], rows)
        print("Tuned scales:", settings["tuned"].agent_scale.to_pandas().to_string(), sep="\n")


def panels(count: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(4.2 * count, 6), 4.2), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def final(data: xr.Dataset) -> np.ndarray:
    """Final regret [agent, env, seed]."""
    return data.regret.isel(episode=-1).transpose("agent", "env", "seed").values.astype(float)


def margin(samples: np.ndarray) -> np.ndarray:
    """Half of the 95% t interval of the mean over the last axis."""
    return scipy.stats.t.ppf(0.975, samples.shape[-1] - 1) * scipy.stats.sem(samples, axis=-1)


def mean_text(samples: np.ndarray) -> str:
    digits = 0 if abs(samples.mean()) >= 100 else 1
    return f"{samples.mean():,.{digits}f} ± {margin(samples):,.{digits}f}"


def exponent(sizes: Sequence[float], samples: np.ndarray) -> str:
    """The slope of log mean regret [size, seed] on log size, with a 95% bootstrap interval."""
    picks = np.random.default_rng(0).integers(samples.shape[-1], size=(1000, samples.shape[-1]))
    means = np.column_stack([samples.mean(-1), samples[:, picks].mean(-1)])
    slope, *resampled = np.polyfit(np.log(sizes), np.log(means), 1)[0]
    return "{:.2f} ({:.2f} to {:.2f})".format(slope, *np.quantile(resampled, [0.025, 0.975]))


def draw(
    axes: Any, sizes: Any, curves: dict[str, np.ndarray], label: str, log: bool = True
) -> None:
    """Mean regret [size, seed] against size, with 95% intervals. A curve may stop early."""
    for marker, (name, samples) in zip(MARKERS, curves.items(), strict=False):
        known = sizes[: len(samples)]
        axes.errorbar(known, samples.mean(-1), margin(samples), marker=marker, ms=4, label=name)
    axes.set(xlabel=label, ylabel="regret", xscale="log" if log else "linear", yscale="log")
    axes.set_xticks(sizes, [f"{size:,g}" for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)


def legend(figure: Figure) -> None:
    handles, labels = figure.axes[-1].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside lower center", ncols=min(len(labels), 2 * len(figure.axes))
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |")
    print()
