"""Starting a sweep from the command line, and saying what came of it."""

import dataclasses
import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxopt_rl import preallocation
from jaxopt_rl.cli import interruptions
from jaxopt_rl.engines.cache import default_folder
from jaxopt_rl.engines.hardware import in_words
from jaxopt_rl.engines.kernel.driver import DriverError
from jaxopt_rl.sweeps.api import complete, prepare, request_for
from jaxopt_rl.sweeps.placement import Placement


def start_jax(distributed: bool = False, out: Path | None = None) -> None:
    if distributed and out is None:
        raise ValueError("--distributed needs --out, a folder that all processes can reach.")
    preallocation.decline()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = default_folder()
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        warnings.showwarning = functools.partial(_mend_cache, cache, warnings.showwarning)
    if distributed:
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM
        jax.distributed.initialize(local_device_ids=own_gpus(os.environ))


def own_gpus(environment: Any) -> list[int] | None:
    """The numbers of this task's GPUs among those that it sees; None leaves them to JAX.

    JAX takes the GPU with the task's number. But Slurm may show a task only its own, numbered from
    0, or all of the node's, as without `--gpu-bind`.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES", "")
    if not visible or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    seen, asked = visible.count(",") + 1, environment.get("SLURM_GPUS_PER_TASK")
    if asked is None:
        return [0] if seen == 1 else None
    count = min(sum(int(kind.split(":")[-1]) for kind in asked.split(",")), seen)  # as "a100:2"
    first = int(environment.get("SLURM_LOCALID", 0)) % (seen // count) * count
    return list(range(first, first + count))


def _mend_cache(cache: Path, show: Any, message: Any, *details: Any) -> None:
    """JAX warns of an entry that a killed job left half written, and would keep it for good."""
    if found := re.match(
        r"Error reading persistent compilation cache entry for '(\w+)'", str(message)
    ):
        for entry in cache.glob(f"{found[1]}-*-cache"):
            entry.unlink(missing_ok=True)
    else:
        show(message, *details)


def launch(options: dict[str, Any], shard: str | None, dry_run: bool) -> None:
    """Run `sweep(**options)`, print the table and write the plot. The option `tune` is theirs."""
    part, tune = _parse_shard(shard), options.pop("tune", False)
    request, leader = request_for(**options, shard=part), jax.process_index() == 0
    out, overwrite = request.out, request.overwrite
    if part and out is None and not dry_run:
        raise ValueError("--shard needs --out, the folder in which the parts meet.")
    if tune and len(request.seeds) < 2:
        raise ValueError("--tune needs at least 2 seeds: it chooses on half and reports the rest.")
    if dry_run:
        # Plan as with --refresh, so that a dry run lists changed cells and does not refuse them.
        print(_size(prepare(dataclasses.replace(request, refresh=True))[0]))
        return

    def begin(line: str) -> None:
        again = "the same command again" + (", without --overwrite," if overwrite else "")
        advice = f"Run {again} to resume from {out}." if out else "With --out, a sweep can resume."
        interruptions.advise(f"Interrupted. {advice}")
        print(line, flush=True)

    try:
        data = complete(request, announce=begin)
    except DriverError as error:
        raise ValueError(error) from None
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()  # now, while all processes are here together
    if part and part[1] > 1:
        print(f"Shard {shard} is done. Once all are, run: jaxopt-rl report {out}")
    elif leader:
        from jaxopt_rl.reports.report import write_summary

        print(write_summary(data, out, tune))


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d+)/(\d+)", text):
        return int(match[1]), int(match[2])
    raise ValueError(f"--shard takes I/N, such as 0/8, not '{text}'.")


def _size(layout: Placement) -> str:
    request, estimate = layout.request, layout.estimate()
    runs = sum(map(len, layout.seeds.values()))
    mdps = {cell: next(cell.env.models(request.seeds[:1])) for cell in layout.seeds}
    steps = sum(len(seeds) * mdps[cell].horizon for cell, seeds in layout.seeds.items())
    engines = {cell: layout.engine(cell) for cell in layout.cells}
    codes = {(cell.program(request.seeds[0]), x.identity) for cell, x in engines.items()}
    factors = f"{len(request.envs)} environment(s) x {len(request.agents)} agent(s)"
    part = "this shard, of " if request.shard[1] > 1 else ""
    rows = {
        "device": layout.places(layout.cells),
        "runs": f"{runs:,} ({part}{factors} x {len(request.seeds):,} seeds)",
        "episodes": f"{runs * request.num_episodes:,}",
        "steps": f"{steps * request.num_episodes:,}",
        "compilations": f"{len(codes)}",
        "tile size": ", ".join(map(str, sorted({engine.width for engine in engines.values()}))),
        "memory": f"about {in_words(estimate.total)} (results {in_words(estimate.results)}, "
        f"tiles {in_words(estimate.tiles)}, the rest libraries)",
    }
    if mdps and all(mdp.is_continuing for mdp in mdps.values()):
        del rows["episodes"]
    if changed := [str(cell) for cell in layout.cells if cell.changes]:
        rows["changed"] = f"{', '.join(changed)} (--refresh computes them again)"
    return "\n".join(f"{name:<14}{value}" for name, value in rows.items())
