"""`exp`, `log` and their kin, on one float32, in operations that round alike everywhere.

Each is within 4 units in the last place. The common ones work in float32, with polynomials fitted
by least squares at Chebyshev points. The rare ones work in float64, where plain series suffice.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

_fma = Primitive("fma")
_fma.def_abstract_eval(lambda x, y, z: x.update(weak_type=False))
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06  # the first has 16 bits
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB  # times 2^224
_EXP = 0.5, 0.1666654, 0.04166635, 0.008366765, 0.0013941119
_LOG = [-0.49999985, 0.3333396, -0.25002134, 0.1996206]
_LOG += [-0.16562997, 0.14910638, -0.14352755, 0.08808074]
_ERF_INV = (
    [1.5014094, 0.2466403, -0.0041773897, -0.0012527484, 0.00021834692],
    [-4.9597434e-06, -3.4633563e-06, 4.6542874e-07, 2.3285844e-08, -8.739831e-09],
    [2.9583201, 1.0037187, 0.007049102, -0.00530059, 0.0037813028],
    [-0.002523088, 0.0013113961, -0.00031945796, -0.00017421343, 0.00012705722],
)


def fma(x: Array, y: Any, z: Any) -> Array:
    return _fma.bind(x, *(lax.convert_element_type(v, x.dtype) for v in (y, z)))


def _polynomial(x: Array, coefficients: Sequence[Any]) -> Array:
    return functools.reduce(lambda total, c: fma(x, total, c), coefficients[::-1])


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def _power_of_two(n: Array, like: Array) -> Array:
    form = np.finfo(like.dtype)
    return lax.bitcast_convert_type((n + (form.maxexp - 1)) << form.nmant, like.dtype)


def _signed(x: Array, like: Array) -> Array:
    return jnp.where(_bits(like) < 0, -x, x)


def _nearest(x: Array) -> Array:
    return lax.floor(x + 0.5)


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """n and p, with `exp(x) = 2^n (1 + p)`."""
    shift = 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # adding it leaves an integer in the low bits
    rounded = fma(x, 1 / math.log(2), shift)
    r = fma(rounded - shift, -_LN2_LOW, fma(rounded - shift, -_LN2_HIGH, x))
    series = _EXP if x.dtype == np.float32 else [1 / math.factorial(k) for k in range(2, 14)]
    n = _bits(rounded) - _bits(lax.convert_element_type(shift, x.dtype))
    return n, fma(r * r, _polynomial(r, series), r)


def exp(x: Array) -> Array:
    underflows = x < -104  # kept out of the products, since subnormal results are slow
    n, p = _exp_parts(jnp.where(underflows, 0, lax.min(x, x.dtype.type(99))))
    half = _power_of_two(n >> 1, x)
    return jnp.where(underflows, 0, fma(p, half, half) * _power_of_two(n - (n >> 1), x))


def expm1(x: Array) -> Array:
    n, p = _exp_parts(jnp.clip(x, -40, 89 if x.dtype == np.float32 else 99))
    half = _power_of_two(n - 1, x)
    return jnp.where(x == 0, x, jnp.where(n == 0, p, 2 * fma(p, half, half - 0.5)))


def _log_parts(x: Array) -> tuple[Array, Array]:
    """n and f, with `x = 2^n (1 + f)` and `1 + f` between `sqrt(1/2)` and `sqrt(2)`."""
    digits = np.finfo(x.dtype).nmant
    n = (_bits(x) - _bits(lax.convert_element_type(0.5**0.5, x.dtype))) >> digits
    return n, lax.bitcast_convert_type(_bits(x) - (n << digits), x.dtype) - 1


def _log_of_parts(n: Array, f: Array) -> Array:
    if f.dtype == np.float32:
        near = fma(f * f, _polynomial(f, _LOG), f)
    else:
        s = f / (2 + f)
        near = s * _polynomial(s * s, [2 / k for k in range(1, 21, 2)])
    return fma(n.astype(f.dtype), math.log(2), near)


def _with_special_logs(x: Array, result: Array) -> Array:
    return jnp.where(x > 0, jnp.where(x < np.inf, result, x), jnp.where(x == 0, -np.inf, np.nan))


def log(x: Array) -> Array:
    subnormal = x < np.finfo(x.dtype).tiny.item()
    n, f = _log_parts(jnp.where(subnormal, x * 2.0**24, x))
    return _with_special_logs(x, _log_of_parts(jnp.where(subnormal, n - 24, n), f))


def log1p(x: Array) -> Array:
    n, f = _log_parts(1 + x)
    unit = _power_of_two(-jnp.minimum(n, 64), x)
    f = jnp.where(n < 64, fma(x, unit, unit - 1), f)  # with what `1 + x` rounded off
    return jnp.where(x == 0, x, _with_special_logs(1 + x, _log_of_parts(n, f)))


def logistic(x: Array) -> Array:
    small = exp(-abs(x))
    return jnp.where(x < 0, small, 1) / (1 + small)


def erf_inv(x: Array) -> Array:
    """In the variables of Giles (2010)."""
    w = -_quick_log(fma(x, -x, 1))
    body = _polynomial(w - 2.5, _ERF_INV[0] + _ERF_INV[1])
    tail = _polynomial(lax.sqrt(w) - 3.125, _ERF_INV[2] + _ERF_INV[3])
    return x * jnp.where(w < 5, body, tail)


def _pow(x: Array, y: Array) -> Array:
    size = jnp.where((y == 0) | (abs(x) == 1) & ((x == 1) | (y == y)), 1, exp(y * log(abs(x))))
    whole, undefined = lax.floor(y) == y, (x < 0) & (x > -np.inf)
    odd = whole & (lax.floor(y / 2) != y / 2)
    return jnp.where(odd, _signed(size, x), jnp.where(undefined & ~whole, np.nan, size))


def _rem(x: Array, y: Array) -> Array:
    left = abs(x)
    for bits in range(252, -1, -28):  # long division, in steps that are exact
        unit = abs(y) * 2.0**bits
        left = fma(-lax.floor(left / unit), unit, left)
        left = jnp.where(left < 0, left + unit, left)
    return jnp.where((abs(y) == np.inf) & (abs(x) < np.inf), x, _signed(left, x))


def _sin_cos(x: Array) -> tuple[Array, Array]:
    """Whole turns are removed exactly: x has 24 bits, and each piece of `1/(2 pi)` has 28."""
    turns = x * 0
    for k in range(1, 9):
        part = x * ((_TWO_OVER_PI >> 224 - 28 * k) % 2**28 * 2.0 ** (-28 * k - 2))
        turns += part - lax.floor(part + jnp.where(abs(part) < 2.0**51, 0.5, 0))
        turns -= _nearest(turns)
    quarter = _nearest(4 * turns)
    r = (turns - quarter / 4) * (2 * math.pi)
    sin, cos = (
        _polynomial(-r * r, [1 / math.factorial(k) for k in range(first, 18, 2)])
        for first in (1, 0)
    )
    sin, odd = sin * r, abs(quarter) == 1
    sin, cos = jnp.where(odd, quarter * cos, sin), jnp.where(odd, -quarter * sin, cos)
    flip = jnp.where(abs(quarter) == 2, -1, 1).astype(x.dtype)
    return jnp.where(x == 0, x, flip * sin), flip * cos


def _atan2(y: Array, x: Array) -> Array:
    low, high = lax.min(abs(x), abs(y)), lax.max(abs(x), abs(y))
    t = jnp.where(high == 0, 0, jnp.where(low == high, 1, low / high))
    for _ in range(3):
        t = t / (1 + lax.sqrt(1 + t * t))  # halves the angle
    angle = 8 * t * _polynomial(-t * t, [1 / k for k in range(1, 13, 2)])
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _signed(jnp.where(_bits(x) < 0, math.pi - angle, angle), y)


def _erf_erfc(x: Array) -> tuple[Array, Array]:
    """A series up to 3, and a continued fraction from there."""
    size, bell = abs(x), exp(-x * x) / math.sqrt(math.pi)
    terms = [2.0 ** (k + 1) / math.prod(range(1, 2 * k + 2, 2)) for k in range(45)]
    head = bell * size * _polynomial(x * x, terms)
    tail = bell / functools.reduce(lambda rest, k: size + k / 2 / rest, range(20, 0, -1), size)
    beyond = jnp.where(size < 3, 1 - head, tail)
    return _signed(jnp.where(size < 3, head, 1 - tail), x), jnp.where(x < 0, 2 - beyond, beyond)


def _gammas(x: Array) -> tuple[Array, Array]:
    """`lgamma` and `digamma`: Stirling's series at x + 12, and the reflection formula below 0."""
    y = jnp.where(x < 0, 1 - x, x)
    z, steps = y + 12, [lax.min(y, np.float64(1e20)) + k for k in range(12)]
    bernoulli = list(enumerate([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730], 1))
    series = _polynomial(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in bernoulli]) / z
    value = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    value = jnp.where((y == 1) | (y == 2), 0, value - log(math.prod(steps[1:], start=steps[0])))
    slope = log(z) - 0.5 / z - _polynomial(1 / (z * z), [0, *(b / 2 / k for k, b in bernoulli)])
    slope -= sum(1 / step for step in steps)
    sin, cos = _sin_cos(math.pi * (x - _nearest(x)))
    value = jnp.where(x < 0, math.log(math.pi) - log(abs(sin)) - value, value)
    slope = jnp.where(x < 0, slope - math.pi * cos / sin, slope)
    value = jnp.where(abs(x) == np.inf, np.inf, value)
    return value, jnp.where((x <= 0) & (sin == 0), np.nan, slope)


def _tanh(x: Array) -> Array:
    grown = expm1(2 * x)
    return grown / (grown + 2)


def _odd(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: _signed(function(abs(x)), x)


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *xs: function(*(x.astype(np.float64) for x in xs)).astype(np.float32)


_RARE: dict[str, Callable[..., Array]] = {
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "pow": _pow,
    "rem": _rem,
    "cbrt": _odd(lambda x: exp(log(x) / 3)),
    "sin": lambda x: _sin_cos(x)[0],
    "cos": lambda x: _sin_cos(x)[1],
    "tan": lambda x: lax.div(*_sin_cos(x)),
    "asin": lambda x: _atan2(x, lax.sqrt(1 - x * x)),
    "acos": lambda x: _atan2(lax.sqrt(1 - x * x), x),
    "atan": lambda x: _atan2(x, np.float64(1)),  # type: ignore[arg-type]
    "atan2": _atan2,
    "sinh": _odd(lambda x: (expm1(x) - expm1(-x)) / 2),
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "tanh": _odd(_tanh),
    "asinh": _odd(lambda x: log1p(x + x / (1 / x + lax.sqrt(1 + 1 / (x * x))))),
    "acosh": lambda x: jnp.where(x < 1, np.nan, log1p(x - 1 + lax.sqrt(x * x - 1))),
    "atanh": _odd(lambda x: log1p(2 * x / (1 - x)) / 2),
    "erf": lambda x: _erf_erfc(x)[0],
    "erfc": lambda x: _erf_erfc(x)[1],
    "lgamma": lambda x: _gammas(x)[0],
    "digamma": lambda x: _gammas(x)[1],
}


def _ordinary_exp(x: Array) -> Array:
    n, p = _exp_parts(x)
    unit = _power_of_two(n, x)
    return fma(p, unit, unit)


def _quick_exp(x: Array) -> Array:
    """Most vectors need none of the special cases. The bits are the same either way."""
    return lax.cond(~(abs(x) < 87), exp, _ordinary_exp, x)


def _quick_log(x: Array) -> Array:
    unusual = (_bits(x) - 2**23).astype(np.uint32) >= 254 * 2**23  # not a positive normal number
    return lax.cond(unusual, log, lambda x: _log_of_parts(*_log_parts(x)), x)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{function.__name__: function for function in (expm1, log1p, logistic, erf_inv)},
    "exp": _quick_exp,
    "log": _quick_log,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    **{name: _in_float64(function) for name, function in _RARE.items()},
}


@functools.cache
def jaxpr_of(name: str, arity: int) -> Any:
    with jax.enable_x64(name in _RARE), jax.numpy_dtype_promotion("standard"):
        return jax.make_jaxpr(FUNCTIONS[name])(*[np.float32(0)] * arity)
