"""Confidence sets around an estimated transition row, and their conjugates."""

from jaxopt_rl import signatures
from jaxopt_rl.confidence.base import ConfidenceSet
from jaxopt_rl.confidence.bernstein import Bernstein
from jaxopt_rl.confidence.chi_squared import ChiSquared
from jaxopt_rl.confidence.f_divergence import FDivergence
from jaxopt_rl.confidence.kl import ForwardKL, ReverseKL
from jaxopt_rl.confidence.l1 import L1
from jaxopt_rl.confidence.rows import Rows

__all__ = [
    "L1",
    "Bernstein",
    "ChiSquared",
    "ConfidenceSet",
    "FDivergence",
    "ForwardKL",
    "ReverseKL",
    "Rows",
]
signatures.shorten(*(globals()[name] for name in __all__))
