"""Keeping JAX from reserving most of a GPU's memory, which the kernel engine could not use."""

import os

from jaxopt_rl import forks

SWITCH = "XLA_PYTHON_CLIENT_PREALLOCATE"
_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


def decline() -> None:
    """JAX then takes memory as it needs it. It reads the switch once, as its backend starts."""
    if not forks.jax_has_started():
        os.environ.setdefault(SWITCH, "false")


def is_default() -> bool:
    """Whether JAX takes three quarters of each GPU, for want of any other instruction."""
    declined = os.environ.get(SWITCH) in ("false", "False", "0")
    return not declined and not any(map(os.environ.get, _FRACTIONS))
