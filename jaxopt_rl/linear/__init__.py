"""Ridge regression that stays accurate in float32 over millions of updates."""

from jaxopt_rl import signatures
from jaxopt_rl.linear.ellipsoid import Ellipsoid
from jaxopt_rl.linear.regression import Estimate, Regression, features_of, predict

__all__ = ["Ellipsoid", "Estimate", "Regression", "features_of", "predict"]
signatures.shorten(Ellipsoid, Estimate, Regression)
