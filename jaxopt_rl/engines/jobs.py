"""The work that an engine is given: runs that advance together, and how to cut them apart."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from jaxopt_rl.engines.contract import Engine, Group, Leaves, Process, ceil_div
from jaxopt_rl.engines.hardware import CPU, Device


class Part(Protocol):
    """A group whose arrays are fetched only when it starts, since states are large."""

    @property
    def shared(self) -> Leaves: ...

    def __len__(self) -> int: ...

    def __getitem__(self, runs: slice) -> Self: ...

    def group(self) -> Group: ...

    def sample(self, runs: int) -> Group:
        """Its first runs, from the start."""


class Build(NamedTuple):
    """What is compiled once, for any number of jobs."""

    process: Process
    ending: Process | None  # one more step, from the last state
    engine: Engine
    device: Device

    @property
    def movable(self) -> bool:
        """Whether it is for a GPU, and a core would give its runs the same bits."""
        return self.device.kind != "cpu" and self.engine.identity is None

    def on_cores(self) -> "Build":
        return self._replace(device=CPU) if self.movable else self


P = TypeVar("P", bound=Part)


class Job(NamedTuple, Generic[P]):
    """Parts that advance together on one device."""

    build: Build
    done: int  # episodes
    parts: list[P]
    groups: list[Group] | None = None  # the parts' arrays, once they have been fetched

    def runs(self, grain: int = 1) -> int:
        """With each part padded to a multiple of `grain`."""
        return grain * sum(ceil_div(len(part), grain) for part in self.parts)

    def cut(self, runs: int, grain: int = 1) -> tuple["Job[P]", "Job[P]"]:
        """The first runs, counted as `runs` counts them, and the rest. Either may have no parts."""
        first, rest = [], []
        for k, size in enumerate(map(len, self.parts)):
            taken = min(size, max(runs, 0))
            first += [(k, slice(0, taken))] * (taken > 0)
            rest += [(k, slice(taken, size))] * (taken < size)
            runs -= grain * ceil_div(size, grain)
        return self._only(first), self._only(rest)

    def moved(self, states: Sequence[Leaves]) -> "Job[P]":
        """The same runs, with the states that their device has given back."""
        pairs = zip(self.groups or [], states, strict=True)
        return self._replace(groups=[x._replace(state=state) for x, state in pairs])

    def _only(self, slices: list[tuple[int, slice]]) -> "Job[P]":
        def of(part: P, runs: slice) -> P:
            return part if runs == slice(0, len(part)) else part[runs]

        groups = self.groups and [self.groups[k].only(runs) for k, runs in slices]
        return self._replace(parts=[of(self.parts[k], runs) for k, runs in slices], groups=groups)
