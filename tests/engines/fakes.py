"""Engines and runs that cost nothing, for the tests of who plays what."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxopt_rl.engines.contract import Group
from jaxopt_rl.engines.hardware import CPU, Device
from jaxopt_rl.engines.jobs import Build, Job

GPU, SECOND_GPU = (Device("gpu", "a GPU", number) for number in range(2))
SHARED = []


@dataclasses.dataclass(frozen=True)
class Seeds:
    """A `Part`. A run's one array is its seed."""

    seeds: range
    shared = SHARED

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, runs):
        return Seeds(self.seeds[runs])

    def group(self):
        return Group(SHARED, [np.array(self.seeds)])

    def sample(self, runs):
        return self[:runs].group()


class Engine(NamedTuple):
    devices: tuple = (GPU, CPU)
    width: int = 64
    compile: object = None
    identity = None


def job_of(process, engine, *parts, device=GPU, ending=None):
    return Job(Build(process, ending, engine, device), 0, [Seeds(x) for x in parts])
