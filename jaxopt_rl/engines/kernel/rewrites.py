"""Rarer primitives, written in JAX over the common ones."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.extend.random import threefry_prng_impl as fry

from jaxopt_rl.core.threefry import rounds
from jaxopt_rl.engines.contract import Unsupported
from jaxopt_rl.engines.jaxprs import trace

_HINTS = {"accuracy", "out_sharding", "unroll"}  # parameters that change no result of ours


def rewritten(eqn: Any) -> Any:
    """A jaxpr that does what the equation does."""
    name = eqn.primitive.name
    # Newer releases of JAX bring their own definitions of some operations.
    function = eqn.primitive.to_lojax if name == "call_hi_primitive" else REWRITES.get(name)
    if function is None:
        raise Unsupported(name)
    params = {key: value for key, value in eqn.params.items() if key not in _HINTS}
    try:
        inspect.signature(function).bind(*eqn.invars, **params)
    except TypeError:
        raise Unsupported(f"{name} with {', '.join(params)}") from None
    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return trace(functools.partial(function, **params), *shapes)[0]


# Element by element


def _integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y == 1 else jnp.ones_like(x)
    half = _integer_pow(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def _round(x: Array, *, rounding_method: Any) -> Array:
    low = lax.floor(abs(x))
    if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO:
        tie_up: Array | bool = True
    else:  # to the even neighbour
        tie_up = lax.floor(low / 2) != low / 2
    return jnp.copysign(low + ((abs(x) - low > 0.5) | (abs(x) - low == 0.5) & tie_up), x)


def _nextafter(x: Array, y: Array) -> Array:
    bits = x.view(jnp.int32) + jnp.where((y > x) == (x > 0), 1, -1)
    step = jnp.where(x == 0, y.view(jnp.int32) & np.int32(-(2**31)) | 1, bits).view(x.dtype)
    return jnp.where((x < y) | (x > y), step, jnp.where(x == y, y, jnp.nan))


def _sinpi(x: Array) -> Array:
    whole = jnp.round(x)
    return jnp.where(whole / 2 == lax.floor(whole / 2), 1, -1) * jnp.sin(np.pi * (x - whole))


def _mulhi(x: Array, y: Array) -> Array:
    if x.dtype != jnp.uint32:
        raise Unsupported(f"mulhi of {x.dtype}")
    (a, b), (c, d) = ((z >> 16, z & 0xFFFF) for z in (x, y))
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)


def _ordered(x: Array) -> Array:
    """Integers in the total order of IEEE 754: -NaN is first, -0 is below 0, and NaN is last."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = x.view(jnp.int32)
    return jnp.where(bits < 0, bits ^ (2**31 - 1), bits)


def _sort_key(x: Array) -> Array:
    """For a sort, unlike `top_k`, zeros are equal and every NaN is last."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return _ordered(jnp.where(x == 0, 0, jnp.where(x != x, jnp.nan, x)))


# Along an axis


def _arg_extreme(best_of: Callable[..., Array]) -> Callable[..., Array]:
    def first(x: Array, *, axes: tuple[int], index_dtype: Any) -> Array:
        best = (x == best_of(x, axes, keepdims=True)) | (x != x)
        positions = lax.broadcasted_iota(index_dtype, x.shape, axes[0])
        return jnp.where(best, positions, x.shape[axes[0]] - 1).min(axes)

    return first


def _cumulative(op: Callable[[Array, Array], Array], neutral: Any = None) -> Callable[..., Array]:
    def step(total: Array, row: Array) -> tuple[Array, Array]:
        total = op(total, row)
        return total, total

    def running(x: Array, *, axis: int, reverse: bool) -> Array:
        if op is lax.add and x.shape[axis] == 1:
            return x  # as in XLA, a lone -0 stays
        rows = jnp.moveaxis(x, axis, 0)
        first = rows[-1 if reverse else 0] if neutral is None else jnp.full_like(rows[0], neutral)
        _, totals = lax.scan(step, first, rows, reverse=reverse)
        return jnp.moveaxis(totals, 0, axis)

    return running


def _sort(*xs: Array, dimension: int, num_keys: int, is_stable: bool) -> list[Array]:
    """A bitonic network, whose comparisons are the same for every run."""
    xs = tuple(jnp.moveaxis(x, dimension, -1) for x in xs)
    size = xs[0].shape[-1]
    # In each pass an entry is compared with the one at its position xor a mask.
    place, levels = jnp.arange(size), range((size - 1).bit_length())
    masks = [m for k in levels for m in [2 ** (k + 1) - 1, *(2**j for j in reversed(range(k)))]]

    def exchange(keys: list[Array], mask: Array) -> tuple[list[Array], None]:
        partner = jnp.where(place ^ mask < size, place ^ mask, place)
        others = [jnp.take(key, partner, -1, mode="clip") for key in keys]
        less = others[-1] < keys[-1]
        for key, other in zip(keys[-2::-1], others[-2::-1], strict=True):
            less = (other < key) | (other == key) & less
        swap = less == (place < partner)
        return [jnp.where(swap, b, a) for a, b in zip(keys, others, strict=True)], None

    # Equal integers cannot be told apart, so a stable sort need not track their positions.
    if len(xs) == 1 and jnp.issubdtype(xs[0].dtype, jnp.integer):
        (ordered,), _ = lax.scan(exchange, [*xs], jnp.array(masks, jnp.int32))
        return [jnp.moveaxis(ordered, -1, dimension)]
    keys = [*map(_sort_key, xs[:num_keys]), jnp.broadcast_to(place, xs[0].shape)]
    order = lax.scan(exchange, keys, jnp.array(masks, jnp.int32))[0][-1]
    return [jnp.moveaxis(jnp.take_along_axis(x, order, -1, mode="clip"), -1, dimension) for x in xs]


def _top_k(x: Array, *, k: int, axis: int = -1, **_: Any) -> list[Array]:
    axis %= x.ndim
    keys = ~_ordered(x), lax.broadcasted_iota(jnp.int32, x.shape, axis)
    ranked = _sort(*keys, x, dimension=axis, num_keys=1, is_stable=True)
    return [lax.slice_in_dim(ranked[which], 0, k, axis=axis) for which in (2, 1)]


def _split(x: Array, *, sizes: tuple[int, ...], axis: int) -> list[Array]:
    ends = np.cumsum(sizes).tolist()
    return [
        lax.slice_in_dim(x, end - n, end, axis=axis) for n, end in zip(sizes, ends, strict=True)
    ]


def _tile(x: Array, *, reps: tuple[int, ...]) -> Array:
    wide = [n for pair in zip(reps, x.shape, strict=True) for n in pair]
    repeated = lax.broadcast_in_dim(x, wide, range(1, len(wide), 2))
    return repeated.reshape([n * m for n, m in zip(reps, x.shape, strict=True)])


# Linear algebra, one matrix at a time


def _cholesky(a: Array) -> Array:
    rows = jnp.arange(len(a))

    def column(k: Array, low: Array) -> Array:
        rest = a[:, k] - low @ low[k]
        return low.at[:, k].set(jnp.where(rows >= k, rest / jnp.sqrt(rest[k]), 0))

    low = lax.fori_loop(0, len(a), column, jnp.zeros_like(a))
    return jnp.where((jnp.diag(low) > 0).all(), low, jnp.nan)


def _substitute(a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Array:
    rows = jnp.arange(len(a))

    def row(x: Array, k: Array) -> tuple[Array, None]:
        rest = b[k] - jnp.where(rows < k if lower else rows > k, a[k], 0) @ x
        return x.at[k].set(rest if unit_diagonal else rest / a[k, k]), None

    return lax.scan(row, jnp.zeros_like(b), rows, reverse=not lower)[0]


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, **options: bool
) -> Array:
    flipped = transpose_a == left_side
    one = functools.partial(
        _substitute, lower=lower != flipped, unit_diagonal=options["unit_diagonal"]
    )
    solve = jnp.vectorize(one, signature="(n,n),(n,m)->(n,m)")
    a = a.mT if flipped else a
    return solve(a, b) if left_side else solve(a, b.mT).mT


def _lu(a: Array) -> tuple[Array, Array, Array]:
    rows, columns = jnp.arange(a.shape[0]), jnp.arange(a.shape[1])

    def eliminate(both: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        pivot = jnp.where(rows >= k, abs(both[0][:, k]), -1).argmax()
        swapped = jnp.where(rows == k, pivot, jnp.where(rows == pivot, k, rows))
        a, order = (x[swapped] for x in both)
        factors = (a[:, k] / jnp.where(a[k, k] == 0, 1, a[k, k]))[:, None]
        below = jnp.where(columns == k, factors, jnp.where(columns > k, a - factors * a[k], a))
        return (jnp.where(rows[:, None] > k, below, a), order), pivot

    (a, order), pivots = lax.scan(eliminate, (a, rows), jnp.arange(min(a.shape)))
    return a, pivots, order


def _linear_solve(*xs: Array, const_lengths: Any, jaxprs: Any) -> Any:
    start = const_lengths.matvec + const_lengths.vecmat
    return jaxpr_as_fun(jaxprs.solve)(*xs[start:][: const_lengths.solve], *xs[sum(const_lengths) :])


# Random numbers: JAX's own definitions, on the keys' words


def _for_each_key(function: Callable[..., Any], keys: Array, *others: Array) -> Any:
    for _ in keys.shape:
        function = jax.vmap(function)
    return function(jax.random.key_data(keys), *others)


def _key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _fold_in(keys: Array, data: Array) -> Array:
    shape = jnp.broadcast_shapes(keys.shape, data.shape)
    return _key(_for_each_key(fry.fold_in, *(jnp.broadcast_to(x, shape) for x in (keys, data))))


def _counter(*, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The high and the low word of each element's position."""
    positions = jnp.arange(math.prod(shape)).reshape(shape)
    return jnp.zeros(shape, jnp.uint32), positions.astype(jnp.uint32)


def _bits(keys: Array, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1) -> Any:
    if num_streams == 1:
        return _for_each_key(lambda key: fry.random_bits(key, bit_width, shape), keys)
    if num_streams > 2 or not jax.threefry_partitionable.value:
        raise Unsupported(f"random_bits with {num_streams} streams")
    both = _for_each_key(lambda key: rounds(tuple(key), *_counter(shape=shape)), keys)
    return [x.astype(f"uint{bit_width}") for x in both]


def _gamma(keys: Array, alpha: Array, *, log_space: bool) -> Array:
    """Marsaglia & Tsang (2000), with the keys that JAX gives each draw."""

    def draw(key: Array, alpha: Array) -> Array:
        d = jnp.where(alpha >= 1, alpha, alpha + 1) - 1 / 3
        c = 1 / 3 / jnp.sqrt(d)

        def normal(state: Any) -> Any:
            key, subkey = jax.random.split(state[0])
            x = jax.random.normal(subkey)
            return key, x, 1 + x * c

        def propose(state: Any) -> Any:
            key, first, second = jax.random.split(state[0], 3)
            _, x, v = lax.while_loop(lambda state: state[2] <= 0, normal, (first, 0.0, -1.0))
            return key, x * x, v * v * v, jax.random.uniform(second)

        def rejected(state: Any) -> Array:
            _, square, cube, u = state
            exact = jnp.log(u) >= square / 2 + d * (1 - cube + jnp.log(cube))
            return (u >= 1 - 0.0331 * square * square) & exact

        key, subkey = jax.random.split(key)
        cube = lax.while_loop(rejected, propose, (key, 0.0, 1.0, 2.0))[2]
        boost = jnp.where(alpha >= 1, 0, jnp.log1p(-jax.random.uniform(subkey)) / alpha)
        return jnp.log(d * cube) + boost if log_space else d * cube * jnp.exp(boost)

    count = math.prod(alpha.shape[keys.ndim :])
    keys = jax.vmap(lambda key: jax.random.split(key, count))(keys.ravel()).ravel()
    return lax.map(lambda pair: draw(*pair), (keys, alpha.ravel())).reshape(alpha.shape)


def _poisson(keys: Array, rates: Array, *, dtype: Any) -> Array:
    """Knuth's method below 10 and Hormann's (1993) from there, with JAX's keys."""

    def by_products(key: Array, rate: Array) -> Array:
        def multiply(state: Any) -> Any:
            (key, subkey), (count, total) = jax.random.split(state[0]), state[1:]
            factor = jax.random.uniform(subkey, rate.shape)
            return key, count + (total > -rate), total + jnp.log(factor)

        first = key, jnp.full_like(rate, -1), jnp.zeros_like(rate)
        return lax.while_loop(lambda state: (state[2] > -rate).any(), multiply, first)[1]

    def by_rejection(key: Array, rate: Array) -> Array:
        b = 0.931 + 2.53 * jnp.sqrt(rate)
        a = 0.02483 * b - 0.059

        def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
            key, *subkeys = jax.random.split(state[0], 3)
            u, v = (jax.random.uniform(x, rate.shape) for x in subkeys)
            edge = 0.5 - abs(u - 0.5)
            k = jnp.floor((2 * a / edge + b) * (u - 0.5) + rate + 0.43)
            height = jnp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b))
            below = height <= k * jnp.log(rate) - rate - lax.lgamma(k + 1)
            surely = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
            accepted = surely | below & (k >= 0) & ((edge >= 0.013) | (v <= edge))
            return key, jnp.where(accepted & (state[1] < 0), k, state[1])

        first = key, jnp.full_like(rate, -1)
        return lax.while_loop(lambda state: (state[1] < 0).any(), propose, first)[1]

    def draw(words: Array, rate: Array) -> Array:
        large = (rate >= 10) & (rate < jnp.inf)
        few = by_products(_key(words), jnp.where(rate < 10, rate, 0))
        many = by_rejection(_key(words), jnp.where(large, rate, 1e5))
        return jnp.where(rate == 0, 0, jnp.where(large, many, few)).astype(dtype)

    return _for_each_key(draw, keys, rates)


REWRITES: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "empty": lambda *, shape, dtype, **_: jnp.zeros(shape, dtype),
    "empty2": lambda *, dtype, **_: jnp.zeros((), dtype),
    "fmuladd": lambda x, y, z: x * y + z,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "eq_to": lambda x, y: _ordered(x) == _ordered(y),
    "le_to": lambda x, y: _ordered(x) <= _ordered(y),
    "lt_to": lambda x, y: _ordered(x) < _ordered(y),
    "mulhi": _mulhi,
    "nextafter": _nextafter,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": lambda x, *cs: functools.reduce(lambda total, c: total * x + c, cs[::-1]),
    "round": _round,
    "sign": lambda x: jnp.where((x > 0) | (x < 0), (x > 0).astype(x.dtype) - (x < 0), x),
    "sinpi": _sinpi,
    "square": lambda x: x * x,
    "argmax": _arg_extreme(jnp.max),
    "argmin": _arg_extreme(jnp.min),
    "cumlogsumexp": _cumulative(jnp.logaddexp, -np.inf),
    "cummax": _cumulative(lax.max),
    "cummin": _cumulative(lax.min),
    "cumprod": _cumulative(lax.mul, 1),
    "cumsum": _cumulative(lax.add, 0),
    "sort": _sort,
    "split": _split,
    "stack": lambda *xs, axis: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
    "tile": _tile,
    "top_k": _top_k,
    "unstack": lambda x, *, axis: [
        lax.index_in_dim(x, k, axis, False) for k in range(x.shape[axis])
    ],
    "cholesky": jnp.vectorize(_cholesky, signature="(n,n)->(n,n)"),
    "custom_linear_solve": _linear_solve,
    "lu": jnp.vectorize(_lu, signature="(n,m)->(n,m),(k),(n)"),
    "triangular_solve": _triangular_solve,
    "iota_2x32_shape": _counter,
    "random_bits": _bits,
    "random_fold_in": _fold_in,
    "random_gamma": _gamma,
    "random_poisson": _poisson,
    "random_seed": lambda x, *, impl: _key(jnp.stack([x & 0, x], -1).astype(jnp.uint32)),
    "random_split": lambda keys, *, shape: _key(_for_each_key(lambda k: fry.split(k, shape), keys)),
    "threefry2x32": lambda a, b, x, y: rounds((a, b), x, y),
}
