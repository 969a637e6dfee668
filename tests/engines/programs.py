"""Random programs, each from a seed.

Their floats are small whole numbers, both zeros, infinities and NaN. So nothing rounds, every
engine must give exactly the same answer, and any result can go on to decide a branch or an index.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_rl.core.tables import add_at, take
from jaxopt_rl.engines.contract import Process
from tests.engines.driving import RUNS, Case

REAL, INT, WORD, BOOL = map(np.dtype, ("float32", "int32", "uint32", "bool"))
INTEGERS = [INT] * 5 + [WORD, *map(np.dtype, ("int8", "uint8", "int16", "uint16"))]
NUMBERS = [REAL] * 5 + INTEGERS
# Equal extents let loops fuse. Past 64 entries, an array leaves the stack and a sum is in blocks.
SHAPES = [(), (), (1,), (2,), (3,), (3,), (3,), (9,), (3, 3), (3, 3), (3, 3), (2, 3), (3, 1)]
SHAPES += [(3, 2, 3), (3, 3, 9), (9, 9), (70,)]


def is_key(x):
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def numbers(rng, shape, dtype):
    """Mostly small, with a few that are extreme."""
    small = rng.integers(-3, 7, shape)
    if dtype == BOOL:
        return np.asarray(small > 1)
    if dtype == REAL:
        extremes = [np.nan, np.inf, -np.inf, -0.0]
        # Zeros come in crowds, since their signs show only where they meet.
        crowded = rng.random(shape[:1] + (1,) * len(shape[1:])) < 0.25
        small = np.where(crowded, rng.choice([-0.0, -0.0, -0.0, 0.0], shape), small)
    else:
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max, 32, -1]
    return np.where(rng.random(shape) < 0.04, rng.choice(extremes, shape), small).astype(dtype)


def tamed(x):
    """Small enough that sums of products stay exact."""
    return jnp.where(abs(x) < np.inf, lax.clamp(-9.0, x, 9.0), x) if x.dtype == REAL else x


def settled(x):
    """With every NaN positive. The sign that arithmetic gives one differs between processors."""
    return jnp.where(x != x, np.nan, x) if x.dtype == REAL else x


def without_negative_zeros(x):
    """For results whose sign in XLA goes by the shapes, or by its knowing that a term is 0."""
    return jnp.where(x == 0, 0, x) if x.dtype == REAL else x


def plus(x, y):
    return without_negative_zeros(x + y)


def converted(x, dtype):
    if is_key(x):
        x = jax.random.key_data(x)[..., 1]
    if dtype == REAL and x.dtype.kind in "iu":
        x = x.astype(np.int8)
    return lax.convert_element_type(x, dtype)


class Writer:
    """Traces random operations on the arrays of `pool`, and adds their results to it."""

    def __init__(self, seed, pool, depth=0):
        self.rng, self.pool, self.depth = np.random.default_rng(seed), list(pool), depth

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def below(self, limit):
        return int(self.rng.integers(limit))

    def write(self, count):
        families = [self.elementwise, self.viewed, self.folded, self.read, self.updated] * 2
        families += [self.joined, self.along_an_axis, self.product, self.elementwise]
        families += [self.scan, self.scan, self.loop, self.branch] * (self.depth < 2)
        for _ in range(count):
            family = self.drawn if self.chance(0.02) else self.pick(families)
            self.pool += jax.tree.leaves(family())
        return self

    # Operands

    def any(self, wanted=lambda x: True):
        """The recent ones are likelier, which makes chains."""
        fitting = [x for x in self.pool if wanted(x)]
        return self.pick(fitting[-3:] if self.chance(0.5) else fitting) if fitting else None

    def array(self, dtypes=NUMBERS, rank=0):
        x = self.any(lambda x: x.ndim >= rank and x.size and not is_key(x))
        return x if x.dtype in dtypes else converted(x, self.pick(dtypes))

    def like(self, shape, dtype):
        """Something of this shape and type, made from whatever there is."""
        shape = tuple(shape)
        if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            return self.fitted(self.any(lambda x: is_key(x) and x.size), shape)
        if self.chance(0.08):
            return jnp.asarray(numbers(self.rng, shape, dtype))
        if self.chance(0.05) and shape:
            return converted(lax.broadcasted_iota(INT, shape, self.below(len(shape))) - 1, dtype)
        x = self.any(lambda x: x.shape == shape) if self.chance(0.6) else None
        x = self.fitted(self.any(lambda x: x.size), shape) if x is None else x
        return converted(x, dtype)

    def fitted(self, x, shape):
        size = math.prod(shape)
        if x.size == size:
            return (x.T if self.chance(0.5) else x).reshape(shape)
        if x.shape != shape[len(shape) - x.ndim :] and x.shape != shape[: x.ndim]:
            flat = jnp.broadcast_to(x.ravel(), (size // x.size + 1, x.size)).ravel()
            return flat[self.below(flat.size - size + 1) :][:size].reshape(shape)
        first = 0 if x.shape == shape[: x.ndim] else len(shape) - x.ndim
        return lax.broadcast_in_dim(x, shape, range(first, first + x.ndim))

    def index(self, shape=()):
        x = self.like(shape, self.pick([INT] * 6 + [WORD, np.dtype("int8")]))
        return x & 3 if self.chance(0.5) else x

    def signed(self, x):
        """`x` with NaN of either sign, for an operation that can tell them apart."""
        x = settled(x)
        return self.pick([x, -x, lax.select(self.like(x.shape, BOOL), -x, x)])

    def axes(self, x):
        return tuple(k for k in range(x.ndim) if self.chance(0.6))

    # Families of operations

    def elementwise(self):
        x = self.array([*NUMBERS, BOOL])
        y, z = (self.like(x.shape, x.dtype) for _ in range(2))
        options = [
            lambda: self.pick([lax.max, lax.min, lax.lt, lax.le, lax.gt, lax.ge, lax.eq])(x, y),
            lambda: lax.select(self.like(x.shape, BOOL), x, y),
            lambda: lax.select_n(self.like(x.shape, WORD).astype(INT) % 3, x, y, z),
            lambda: converted(x, self.pick([*NUMBERS, BOOL])),
        ]
        if x.dtype != BOOL:
            options += [lambda: plus(x, y), lambda: plus(tamed(x) * tamed(y), z)] * 2
            options += [lambda: x - y, lambda: x - y, lambda: tamed(tamed(x) * tamed(y))]
            options += [lambda: self.pick([lax.neg, lax.sign, jnp.abs])(x), lambda: tamed(x) ** 3]
            options += [lambda: lax.clamp(y, x, z)]
        if x.dtype == REAL:
            rounding = self.pick([lax.floor, lax.ceil, lax.round, jnp.rint])
            options += [lambda: rounding(x / (2 * (y != 0))), lambda: jnp.isfinite(x)]
            options += [lambda: jnp.copysign(y, self.signed(x)), lambda: z / lax.sign(x)]
        else:
            options += [lambda: self.pick([lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor])(x, y)]
            options += [lambda: ~x]
        if x.dtype.kind in "iu":
            shifts = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
            options += [lambda: self.pick([lax.div, lax.rem, *shifts])(x, y)] * 3
            options += [lambda: self.pick([lax.clz, lax.population_count])(x)]
        return self.pick(options)()

    def viewed(self):
        x = self.any()
        starts = [self.below(n + 1) if self.chance(0.3) else 0 for n in x.shape]
        return self.pick(
            [
                lambda: x.transpose(self.rng.permutation(x.ndim).tolist()),
                lambda: lax.rev(x, self.axes(x)),
                lambda: lax.slice(x, starts, x.shape, [self.pick([1, 1, 2]) for _ in x.shape]),
                lambda: x.reshape(x.shape[::-1]),
                lambda: x.ravel(),
                lambda: self.like(self.pick(SHAPES), x.dtype),
            ]
        )()

    def joined(self):
        x = self.any(lambda x: x.ndim and x.size < 100)
        axis, y = self.below(x.ndim), self.like(x.shape, x.dtype)
        if is_key(x) or self.chance(0.5):
            both = jnp.concatenate([x, y], axis)
            return both, jnp.split(both, [self.pick([1, x.shape[axis]]) * bool(x.size)], axis)
        if self.chance(0.5):
            return jnp.stack([x, y], self.below(x.ndim + 1))
        config = [(self.below(3) - (n > 1), self.below(3) - (n > 1), n % 2) for n in x.shape]
        return lax.pad(x, self.like((), x.dtype), config)

    def folded(self):
        x = self.any(lambda x: x.ndim and not is_key(x))
        if x.dtype == REAL:
            options = [lax.reduce_sum, lax.reduce_sum, lax.reduce_max, lax.reduce_min]
            options += [lambda x, axes: lax.reduce_prod(lax.sign(x), axes)]
        else:
            options = [lax.reduce_and, lax.reduce_or, lax.reduce_xor]
            options += [lax.reduce_sum, lax.reduce_prod, lax.reduce_max] * 2 * (x.dtype != BOOL)
        total = self.pick(options)(x, axes := self.axes(x))
        if x.dtype == BOOL or self.chance(0.5):
            return total
        return x - jnp.expand_dims(total, axes)

    def along_an_axis(self):
        x = self.array(rank=1)
        axis, y = self.below(x.ndim), self.like(x.shape, self.pick(NUMBERS))
        running = self.pick([lax.cumsum, lax.cummax, lax.cummin])
        return self.pick(
            [
                lambda: running(x, axis, self.chance(0.5)),
                lambda: self.pick([jnp.argmax, jnp.argmin])(x, axis),
                lambda: lax.sort((self.signed(x), y), axis, True, self.pick([1, 2])),
                lambda: lax.top_k(self.signed(x), self.below(x.shape[-1]) + 1),
                lambda: lax.cumprod(lax.sign(x), axis),
                lambda: jnp.searchsorted(x.ravel().sort(), self.like((3,), x.dtype)),
            ]
        )()

    def product(self):
        x = tamed(self.array([REAL, INT], rank=1))
        summed, *others = self.rng.permutation(x.ndim).tolist()
        paired = others[: self.below(2)]
        shape = (*(x.shape[k] for k in paired), *self.pick([(), (3,)]), x.shape[summed])
        y = tamed(self.like(shape, x.dtype))
        total = lax.dot_general(x, y, (([summed], [y.ndim - 1]), (paired, range(len(paired)))))
        return without_negative_zeros(total)

    def points(self, x):
        """An index for some of the axes of `x`."""
        shape = self.pick([(), (), (3,), (2, 3)] if x.size < 100 else [()])
        return tuple(self.index(shape) if self.chance(0.7) else slice(None) for _ in x.shape)

    def read(self):
        x = self.any(lambda x: x.size and (x.ndim or self.chance(0.1)))
        kind, mode = self.below(4), self.pick(["clip", "fill", "promise_in_bounds"])
        if kind == 0 or not x.ndim:
            sizes = [self.below(n) + 1 for n in x.shape]
            return lax.dynamic_slice(x, [self.index().astype(INT) for _ in sizes], sizes)
        if kind == 1:
            shape = self.pick([(), (3,)])
            return take(x, *(self.index(self.pick([(), shape])).astype(INT) for _ in x.shape))
        if kind == 2 and not is_key(x):
            return jnp.take_along_axis(x, self.index(x.shape).astype(INT), -1, mode=mode)
        return x.at[self.points(x)].get(mode=mode)

    def updated(self, x=None):
        x = self.array(rank=1) if x is None else x
        if self.chance(0.3) or is_key(x) or x.dtype == BOOL:
            new = self.like([self.below(n) + 1 for n in x.shape], x.dtype)
            return lax.dynamic_update_slice(x, new, [self.index().astype(INT) for _ in x.shape])
        if self.chance(0.3):
            shape = self.pick([(), (3,)])
            at = [self.index(shape).astype(INT) for _ in x.shape]
            return add_at(x, self.like(shape, x.dtype), *at)
        at, name = self.points(x), self.pick(["set", "add", "add", "subtract", "min", "max"])
        if name == "set":  # which of two writes to one place wins is left open
            at = tuple(k if isinstance(k, slice) else k.ravel()[0] for k in at)
        name = "multiply" if x.dtype != REAL and self.chance(0.1) else name
        new = self.like(jax.eval_shape(lambda: x[at]).shape, x.dtype)
        return getattr(x.at[at], name)(new, mode=self.pick(["clip", "drop", "promise_in_bounds"]))

    def drawn(self):
        key = self.like((), jax.random.key(0).dtype)
        key = jax.random.fold_in(key, self.like((), WORD))
        return jax.random.split(key, 3), jax.random.bits(key, (3,), self.pick([WORD, np.uint8]))

    # Loops and branches. Each body has a seed, since JAX may trace it twice.

    def inner(self, seed, arguments):
        return Writer(seed, [*self.pool, *arguments], self.depth + 1)

    def carried(self):
        first = [self.any() for _ in range(self.below(3) + 1)]
        first += [self.like(first[0].shape, first[0].dtype)] * self.below(2)
        return [x if is_key(x) else converted(x, x.dtype) for x in first]

    def following(self, old):
        """New values for a loop's: swapped, kept, computed, or updated while the old are read."""
        new = [self.updated(x) if x.size and x.ndim and self.chance(0.4) else None for x in old]
        self.pool += [x for x in new if x is not None and self.chance(0.5)]
        self.write(self.below(4))

        def fresh(x):
            if self.chance(0.3):
                return self.pick([y for y in old if (y.shape, y.dtype) == (x.shape, x.dtype)])
            other = self.like(x.shape, x.dtype)
            return other if is_key(x) or self.chance(0.5) else tamed(plus(other, x))

        return [fresh(x) if y is None else y for x, y in zip(old, new, strict=True)]

    def scan(self):
        seed, length = self.below(2**31), self.pick([0, 1, 2, 3, 3, 3, 3, 9])
        rows = [self.like((length, *self.pick(SHAPES[:10])), self.pick(NUMBERS))]
        rows += [jnp.arange(length)] * self.below(2)

        def body(old, row):
            inner = self.inner(seed, [*row, *old])
            return inner.following(old), inner.any(lambda x: x.size < 100)

        return lax.scan(body, self.carried(), rows, reverse=self.chance(0.3))

    def loop(self):
        seed, passes = self.below(2**31), self.like((), INT) & 3

        def body(state):
            count, _, old = state
            inner = self.inner(seed, [count, *old])
            new = inner.following(old)
            return count + 1, inner.like((), INT) != 1 if seed % 2 else True, new

        first = jnp.int32(0), jnp.bool(True), self.carried()
        count, _, last = lax.while_loop(lambda x: (x[0] < passes) & x[1], body, first)
        return count, last

    def branch(self):
        old, seeds = self.carried(), self.rng.integers(2**31, size=self.pick([2, 2, 3]))
        branches = [lambda seed=seed: self.inner(seed, old).following(old) for seed in seeds]
        return lax.switch(self.index().astype(INT), branches)


def random_case(seed, size=10):
    """Three steps of a process with a state."""
    rng = np.random.default_rng(seed)
    kinds = [((), INT), ((3,), REAL), ((3, 3), INT), ((9, 9), REAL)]
    shared = [numbers(rng, shape, dtype) for shape, dtype in kinds]
    own = [numbers(rng, (RUNS, *shape), dtype) for shape, dtype in kinds]

    def writer(part, *arrays):
        order = np.random.default_rng([seed, part]).permutation(len(arrays))
        return Writer([seed, part], [jax.random.key(7), *(arrays[k] for k in order)])

    def plain(arrays):
        return [jax.random.key_data(x) if is_key(x) else x for x in arrays]

    def tables(shared):
        """The same in both functions, and for all runs."""
        return writer(2, *shared).write(3).pool

    def start(shared, own):
        return plain(writer(0, *tables(shared), *own).write(2).pool[-3:])

    def step(shared, own, state, span):
        common = writer(3, *tables(shared), span).write(2).pool
        inner = writer(1, *common, *own, *state)
        given = len(inner.pool)
        made = inner.write(size).pool[given:]
        # What is recorded is stored, so only some are.
        return inner.following(state), plain([x for x in made if inner.chance(0.4)] + made[-1:])

    process = Process(start, step, shared, [x[0] for x in own])
    return Case(process, shared, own, np.array([0, 1, 3, 4], np.int32))


def seeds(quick, slow):
    """For `parametrize`."""
    later = [pytest.param(k, marks=pytest.mark.slow) for k in range(quick, quick + slow)]
    return [*range(quick), *later]
