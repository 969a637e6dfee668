"""The devices that this process may use, and the cores and memory that it was granted."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from jaxopt_rl import preallocation
from jaxopt_rl.engines.kernel import driver

_ROOT = Path("/")


@dataclasses.dataclass(frozen=True)
class Device:
    kind: str  # "cpu", "gpu" or "tpu"
    name: str
    handle: Any = None  # JAX's, or the kernel engine's `Gpu`

    def __str__(self) -> str:
        number = getattr(self.handle, "number", getattr(self.handle, "id", 0))
        if self.kind == "cpu" and not number:
            return "CPU"
        return f"{self.kind.upper()} {number}: {self.name}"

    def free_bytes(self) -> int | None:
        """None where the device is the host."""
        if isinstance(self.handle, driver.Gpu):
            return self.handle.free_bytes()
        return ((self.handle and self.handle.memory_stats()) or {}).get("bytes_limit")


CPU = Device("cpu", "cpu")


def xla_devices(platform: str | None = None) -> list[Device]:
    """By default the devices of JAX's first backend."""
    try:
        return [Device(x.platform, x.device_kind, x) for x in jax.local_devices(backend=platform)]
    except RuntimeError:
        if platform is None:
            raise
        return []


class Gpus(NamedTuple):
    usable: list[Device]
    reason: str = ""  # why there are none
    fixable: bool = False  # whether there is a GPU that an install would make usable


def gpus() -> Gpus:
    """The GPUs that the kernel engine may use."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return Gpus([], f"JAX_PLATFORMS is {platforms}.")
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()[:1] in ("", "-"):
        return Gpus([], "CUDA_VISIBLE_DEVICES hides every GPU.")
    found, chosen = _all_gpus(), jax.config.values.get("jax_cuda_visible_devices", "all")
    if chosen == "all" or len(found.usable) < 2:
        return found
    # Under jax.distributed, the processes of one host have divided its GPUs among them.
    numbers = {int(number) % len(found.usable) for number in chosen.split(",")}
    return Gpus([found.usable[number] for number in sorted(numbers)])


@functools.cache
def _all_gpus() -> Gpus:
    version = driver.version()
    if version is None:
        return Gpus([], "No NVIDIA driver is installed.")
    if version < 12000:
        return Gpus([], "Its driver is older than CUDA 12: install driver 525 or later.", True)
    cure = f'pip install "cuda-bindings{">=12.9.1,<13" if version < 13000 else ">=13"}"'
    try:
        return Gpus([Device("gpu", gpu.name, gpu) for gpu in driver.gpus()])
    except ImportError:
        return Gpus([], f"The package cuda-bindings is missing. Run: {cure}", True)
    except MemoryError:  # as under a limit on virtual memory
        return Gpus([], "Its driver ran out of memory as it started: check `ulimit -v`.", True)
    except RuntimeError as error:
        if "NO_DEVICE" in str(error):
            return Gpus([], "The NVIDIA driver finds no GPU.")
        return Gpus([], f"{error}. Check that nvidia-smi works, and run: {cure}", True)


def reservation() -> str:
    """A warning, if JAX has reserved most of the GPUs' memory for itself."""
    if not (preallocation.is_default() and xla_devices("gpu")):
        return ""
    return (
        "JAX has reserved three quarters of the GPU's memory, so the kernel gets smaller "
        f"launches. Set {preallocation.SWITCH}=false before JAX starts."
    )


def xla_advice() -> str:
    return f'pip install "jax[cuda{12 if (driver.version() or 13000) < 13000 else 13}]"'


@functools.cache
def _quotas() -> list[list[int]]:
    return [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]


def cores() -> int:
    """A scheduler may grant fewer than the machine has, as a set of cores or as a quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([count or 1, *(math.ceil(time / period) for time, period in _quotas())])


def host_memory() -> int:
    """In bytes."""
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(size for (size,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files of our cgroup and of each one above it, where they set a limit.

    loky and dask read only the top one, and Slurm sets its limits further down.
    """
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            top = _ROOT / "sys/fs/cgroup" / (controllers and controller)
            for group in (Path(place), *Path(place).parents):
                with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                    texts = [(top / group.relative_to("/") / name).read_text() for name in files]
                    numbers = [int(word) for text in texts for word in text.split()]
                    if numbers and numbers[0] > 0:
                        yield numbers


def describe(devices: Sequence[Device]) -> str:
    """Such as "2 x NVIDIA H100", or "the CPU, 8 cores, with 2 x NVIDIA H100 where that gains"."""
    others = [x for x in devices if x.kind != "cpu"]
    cpu = f"the CPU, {cores()} {'core' if cores() == 1 else 'cores'}"
    if not others:
        return cpu
    cards = f"{len(others)} x {others[0].name}"
    return f"{cpu}, with {cards} where that gains" if CPU in devices else cards


def in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def check_memory(needed: float, present: int | None, where: str, advice: str) -> None:
    if present is not None and needed > present:
        raise ValueError(
            f"This sweep needs about {in_words(needed)} of memory, and the {where} has "
            f"{in_words(present)}. {advice}"
        )
