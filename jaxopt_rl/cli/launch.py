"""Starting a sweep from the command line, and saying what came of it."""

import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxopt_rl.cli import interruptions
from jaxopt_rl.engines.kernel.driver import DriverError
from jaxopt_rl.storage.folders import Folder
from jaxopt_rl.sweeps.hardware import in_words
from jaxopt_rl.sweeps.jobs import prepare
from jaxopt_rl.sweeps.plans import Plan
from jaxopt_rl.sweeps.sweeping import complete, plan_for


def start_jax(distributed: bool) -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxopt_rl"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        warnings.showwarning = functools.partial(_mend_cache, cache, warnings.showwarning)
    if distributed:
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM
        jax.distributed.initialize(local_device_ids=own_gpus(os.environ))


def own_gpus(environment: Any) -> list[int] | None:
    """JAX takes the GPU with the task's number, but Slurm numbers each task's own from 0."""
    visible = environment.get("CUDA_VISIBLE_DEVICES", "")
    bound = "SLURM_GPUS_PER_TASK" in environment or "," not in visible
    if visible and bound and "JAX_LOCAL_DEVICE_IDS" not in environment:
        return list(range(visible.count(",") + 1))
    return None


def _mend_cache(cache: Path, show: Any, message: Any, *details: Any) -> None:
    """JAX warns of an entry that a killed job left half written, and would keep it for good."""
    if found := re.match(
        r"Error reading persistent compilation cache entry for '(\w+)'", str(message)
    ):
        for entry in cache.glob(f"{found[1]}-*-cache"):
            entry.unlink(missing_ok=True)
    else:
        show(message, *details)


def launch(
    request: dict[str, Any],
    out: Path | None,
    overwrite: bool,
    shard: str | None,
    checkpoint_seconds: float,
    dry_run: bool,
) -> None:
    """Run `sweep(**request)`, print the table and write the plot."""
    part = _parse_shard(shard)
    if part and out is None and not dry_run:
        raise ValueError("--shard needs --out, the folder in which the parts meet.")
    job, leader = prepare(**request, shard=part), jax.process_index() == 0
    if dry_run:
        print(_size(plan_for(job, Folder(out.expanduser(), job.shard) if out else None, overwrite)))
        return

    def begin(line: str) -> None:
        again = "the same command again" + (", without --overwrite," if overwrite else "")
        advice = f"Run {again} to resume from {out}." if out else "With --out, a sweep can resume."
        interruptions.advise(f"Interrupted. {advice}")
        print(line, flush=True)

    try:
        data = complete(job, out, overwrite, checkpoint_seconds, announce=begin)
    except DriverError as error:
        raise ValueError(error) from None
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()  # now, while all processes are here together
    if part and part[1] > 1:
        print(f"Shard {shard} is done. Once all are, run: jaxopt-rl report {out}")
    elif leader:
        from jaxopt_rl.reports.report import write_summary

        print(write_summary(data, out))
        if out:
            print(f"\nThe results, summary.csv and regret.png are in {out}.")
        else:
            print("\nNothing was saved. Add --out FOLDER for a plot and the results.")


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d+)/(\d+)", text):
        return int(match[1]), int(match[2])
    raise ValueError(f"--shard takes I/N, such as 0/8, not '{text}'.")


def _size(plan: Plan) -> str:
    job, estimate = plan.job, plan.estimate()
    runs = sum(len(part.positions) for part in plan.parts)
    steps = sum(len(part.positions) * part.cell.models.mdps[0].horizon for part in plan.parts)
    codes = {(x.cell.programs[0], x.engine == "xla" and x.width) for x in plan.parts}
    factors = (
        f"{len(job.envs)} environment(s) x {len(job.agents)} agent(s) x {len(job.seeds):,} seeds"
    )
    rows = {
        "device": plan.places(),
        "runs": f"{runs:,} ({'this shard, of ' * (job.shard[1] > 1)}{factors})",
        "episodes": f"{runs * job.num_episodes:,}",
        "steps": f"{steps * job.num_episodes:,}",
        "compilations": f"{len(codes)}",
        "tile size": ", ".join(map(str, sorted({part.width for part in plan.parts}))),
        "memory": f"about {in_words(estimate.total)} (results {in_words(estimate.results)}, "
        f"tiles {in_words(estimate.tiles)}, the rest libraries)",
    }
    return "\n".join(f"{name:<14}{value}" for name, value in rows.items())
