"""Optimistic exploration in episodic reinforcement learning, with exact regret, in JAX.

Names load on first use, so importing the package is instant and changes no JAX setting.
"""

import lazy_loader

from jaxopt_rl import forks, preallocation, source  # noqa: F401  # `source` notes the files now

forks.watch()
__version__ = "0.4.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    # A sweep would be too late for this, since making its MDP starts JAX.
    if name in __all__:
        preallocation.decline()
    return _load(name)
