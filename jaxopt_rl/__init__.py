"""Optimistic exploration in episodic reinforcement learning, with exact regret, in JAX.

Names load on first use, so importing the package is instant and changes no JAX setting.
"""

import lazy_loader

from jaxopt_rl import forks

forks.watch()
__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
