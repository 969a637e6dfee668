"""Sharing tiles among devices, and compiling for each."""

import collections
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxopt_rl.engines.contract import Executable, Group
from jaxopt_rl.engines.kernel import cpu, cuda
from jaxopt_rl.engines.kernel.driver import DriverError
from jaxopt_rl.sweeps.hardware import CPU, Device
from jaxopt_rl.sweeps.plans import processor
from jaxopt_rl.sweeps.programs import Program
from jaxopt_rl.sweeps.work import Tile, Work

_FULL_GPU = 2**18  # threads
_TRIAL_RUNS, _TRIAL_EPISODES = 4, 3


class Code(NamedTuple):
    """What a compilation is for."""

    program: Program
    device: Device
    width: int | None  # on XLA


class Launch(NamedTuple):
    """Tiles of one program that have played equally long, on one device."""

    code: Code
    tiles: list[Tile]


def launches(tiles: Iterable[Tile]) -> list[Launch]:
    """Every device gets an equal share of each program's runs, since programs differ in cost."""
    peers, found = collections.defaultdict(list), []
    turns = itertools.count()
    for tile in tiles:
        peers[tile.program, tile.part.engine, tile.part.devices[0], tile.done].append(tile)
    for (program, engine, device, _), group in peers.items():
        devices = group[0].part.devices
        if engine == "xla":
            for piece in (piece for tile in group for piece in tile.cut(tile.part.width)):
                code = Code(program, devices[next(turns) % len(devices)], piece.part.width)
                found.append(Launch(code, [piece]))
        elif device is CPU:
            found += on_cpu(group)
        else:
            warps = sum(-(-len(tile.rows) // cuda.WARP) for tile in group)
            for share in _bundles(group, -(-warps // len(devices))):
                code = Code(program, devices[next(turns) % len(devices)], None)
                found += [Launch(code, x) for x in _bundles(share, _room(code, share))]
    return found


def on_cpu(tiles: Iterable[Tile]) -> list[Launch]:
    return [Launch(Code(x.program, CPU, None), [y]) for x in tiles for y in x.cut(x.part.width)]


def _bundles(tiles: list[Tile], warps: int) -> Iterator[list[Tile]]:
    """The same runs in order, in lists of that many warps."""
    bundle: list[Tile] = []
    left = warps * cuda.WARP
    for tile in tiles:
        while len(tile.rows):
            bundle.append(tile.take(slice(left)))
            tile = tile.take(slice(left, None))
            left += -len(bundle[-1].rows) // cuda.WARP * cuda.WARP
            if not left:
                yield bundle
                bundle, left = [], warps * cuda.WARP
    yield from filter(None, [bundle])


def _room(code: Code, tiles: list[Tile]) -> int:
    """Warps in one launch. The driver's stacks, the records and JAX need the other half."""
    kernel = code.program.kernel(cuda.TARGET)
    warps = min(-(-len(tile.rows) // cuda.WARP) for tile in tiles)
    each = cuda.WARP * (kernel.run_bytes() + 4 * kernel.record_words)
    each += 4 * kernel.memory.table_words // warps
    try:
        free = code.device.free_bytes() or 0
    except (DriverError, MemoryError):  # the trial will say so
        free = 0
    return int(np.clip(free // 2 // each, 1, _FULL_GPU // cuda.WARP))


def build(code: Code, work: Work, sample: Tile) -> Executable | None:
    """None if the GPU cannot be trusted with this program."""
    program, device, width = code
    if width:
        return program.on_xla(width, device.handle)
    members = [cell.shared for cell in work.job.cells if program in cell.programs.values()]
    reference = cpu.executable(
        program.kernel(processor(program).target), members, processor(program)
    )
    if device is CPU:
        return reference
    try:
        executable = cuda.executable(program.kernel(cuda.TARGET), members, device.handle)
        group = work.group(Tile(sample.part, sample.kind, sample.rows[:_TRIAL_RUNS]))
        edges = np.array([0, min(_TRIAL_EPISODES, work.job.num_episodes)])
        if _trial(executable, group, edges) == _trial(reference, group, edges):
            return executable
        problem = "its first episodes differ from the CPU's"
    except (DriverError, MemoryError) as error:
        problem = str(error)
    warnings.warn(
        f"The GPU {device.name} is not used for {sample.part.cell}: {problem}. The CPU takes over, "
        "with the same results. `jaxopt-rl doctor` checks the device.",
        stacklevel=2,
    )
    return None


def _trial(executable: Executable, group: Group, edges: np.ndarray) -> list[bytes]:
    batch = executable([group])
    try:
        return [x.tobytes() for x in (*batch.advance(edges)[0], *batch.states()[0])]
    finally:
        batch.close()
