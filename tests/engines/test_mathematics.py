"""The kernel's own `exp`, `log` and their kin, against float64's."""

import numpy as np
import pytest
import scipy.special

from jaxopt_rl.engines.kernel.mathematics import FUNCTIONS
from tests.engines.driving import case_of, on_kernel
from tests.engines.functions import arguments, operation

EXACT = {
    **{name: getattr(np, name.replace("a", "arc", 1)) for name in FUNCTIONS if name[0] == "a"},
    **{name: getattr(scipy.special, name) for name in ("erf", "erfc")},
    "digamma": lambda x: np.where(x == 0, np.nan, scipy.special.digamma(x)),  # as in JAX
    "erf_inv": lambda x: np.copysign(scipy.special.erfinv(x), x),
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "logistic": scipy.special.expit,
    "pow": np.power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def errors(name, xs):
    """In units in the last place. Infinities, NaN and the signs of zeros must be exact."""
    found = on_kernel(case_of(operation(name), [], xs))[0][:, 0]
    with np.errstate(all="ignore"):
        exact = (EXACT.get(name) or getattr(np, name))(*(x.astype(float) for x in xs))
        rounded = exact.astype(np.float32)
        unit = np.spacing(np.minimum(abs(rounded), np.float32(3e38)))
        error = np.where(found == rounded, 0, abs(found - exact) / unit)
    error[np.isnan(found) & np.isnan(exact)] = 0
    error[(exact == 0) & (np.signbit(found) != np.signbit(exact))] = np.inf
    return error


@pytest.mark.parametrize("count", [2**15, pytest.param(2**21, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_units_in_the_last_place(name, count):
    xs = arguments(name, count)
    error = errors(name, xs)
    worst = error.argmax()
    assert error[worst] <= 4, [x[worst] for x in xs]
