"""Optimistic exploration in episodic reinforcement learning, with exact regret, in JAX.

Names load on first use, so importing the package is instant and changes no JAX setting.
"""

import lazy_loader

# Importing `source` notes the package's files as they are now.
from jaxopt_rl import forks, preallocation, signatures, source  # noqa: F401

forks.watch()
__version__ = "0.4.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    # A sweep would be too late for this, since making its MDP starts JAX.
    if name in __all__:
        preallocation.decline()
    signatures.shorten(found := _load(name))
    return found
