"""`runs_last` must mean exactly what `jax.vmap` means."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_rl.core.tables import add_at, dot, sum_over, take
from jaxopt_rl.engines.xla.lanes import runs_last
from tests.engines.driving import quickly

SHARED = jnp.asarray(np.random.default_rng(0).normal(size=(5, 70)), float)


def scans(w, x, i):
    def step(carry, rows):
        own, shared = rows
        fixed = (x.sum(0) * shared).max()
        return (carry[0] + 1, carry[1] * 0.5 + own.sum() + fixed, carry[1]), (carry[0], carry[2])

    return [lax.scan(step, (0, 0.0, 1.0), (x, w), reverse=back) for back in (False, True)]


def costly_value_in_a_loop(w, x, i):
    totals = x.sum(1)
    inside = lax.scan(lambda c, _: (c + (totals[:, None] * w).sum(), None), 0.0, length=2)[0]
    return inside, totals[:, None] + x


def with_a_reference(w, x, i):
    reference = jax.new_ref(x)
    lax.fori_loop(0, 3, lambda k, _: reference.set(reference[...] + w[k, 0]), None)
    return reference[...]


FUNCTIONS = {
    "elementwise": lambda w, x, i: jnp.where(x > w, jnp.exp(x) * i, jnp.clip(w, -1, x[0, 0])),
    "shapes": lambda w, x, i: jnp.stack([x.T[::-2], w.T[1::2]]).reshape(-1, 5)[3:],
    "reductions": lambda w, x, i: (x.sum(), x.max(0), x.min(1), (x > 0).all(0), (x > 2).any(1)),
    "ranks": lambda w, x, i: (x.argmax(1), jnp.sort(x), jnp.cumsum(x, 0), jnp.argsort(x[0])),
    "products": lambda w, x, i: (x @ x.T, w @ x.T, dot(x, w), jnp.tensordot(x, x), x.T @ x[:, 0]),
    "look-ups": lambda w, x, i: (take(x, i, i + 7), take(w, i, 3), take(x[:, 0], i), x[i], w[:, i]),
    "shared indices": lambda w, x, i: (
        x[np.array([4, 0, 4])],
        x.at[np.array([9])].get(fill_value=2),
    ),
    "updates": lambda w, x, i: (add_at(x, x[0, :2], i, jnp.array([1, 1])), x.at[i].set(w[0])),
    "written-out sums": lambda w, x, i: [
        sum_over(lambda a, b: jnp.abs(a - b * x[0, 0]), x[:, :n], w[:, :n]) for n in (1, 5, 70)
    ],
    "bits": lambda w, x, i: (x.view("int32").view("float32"), x.view("uint8")[:, 3::4]),
    "scans": scans,
    "costly value in a loop": costly_value_in_a_loop,
    "loops": lambda w, x, i: [
        lax.fori_loop(0, n, lambda k, c: c + x[k].sum(), 0.0) for n in (i, w.argmax() % 5)
    ],
    "branches": lambda w, x, i: [
        lax.cond(test, lambda: (w, x), lambda: (x, w * 2)) for test in (i > 1, w[0, 0] > 0)
    ],
    "no rule": lambda w, x, i: (jnp.linalg.inv(x[:2, :2] / 9 + jnp.eye(2)), jax.nn.relu(x)),
    "keys": lambda w, x, i: jax.random.normal(jax.random.fold_in(jax.random.key(1), i), (3,)),
    "indices out of range": lambda w, x, i: [
        [take(x, k, 70 * k), take(w, 1, 99 * k), take(x[:, 0], k), add_at(x, 1.0, k, 3 * k)]
        + [x.at[k[None], 1].get(mode=mode) for mode in ("clip", "fill")]
        + [x.at[k[None], k[None]].add(2.0, mode=mode) for mode in ("clip", "drop")]
        for k in [4 * i - 7]
    ],
    "a short table out of range": lambda w, x, i: jnp.array([1, 0.5, 0.1, 0])[x.argmax(1) - 9],
    "windows": lambda w, x, i: [
        *(lax.dynamic_update_slice(y, x[:2, :3], (k, 69)) for y in (w, x) for k in (w.argmax(), i)),
        lax.dynamic_slice_p.bind(x[0, 0], slice_sizes=()),
        lax.slice(x[0, 0], (), (), ()),
    ],
    "bfloat16": lambda w, x, i: [
        (y @ y.T, lax.reduce_sum(y, (1,)), y.max(0), y + y[i, 0], jnp.where(y > 0, y, 0))
        for y in [(8 * x).round().astype(jnp.bfloat16)]
    ],
    "a reference": with_a_reference,
    "unbatched output": lambda w, x, i: w.sum(),
}


def inputs(*batch):
    rng = np.random.default_rng([1, *batch])
    x = rng.normal(size=(*batch, 5, 70))
    return jnp.asarray(x, float), jnp.asarray(rng.integers(5, size=batch), jnp.int32)


def assert_close(actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    actual, expected = jax.tree.map(lambda x: np.asarray(x, float), (actual, expected))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_equals_vmap(name):
    function, arguments = FUNCTIONS[name], (SHARED, *inputs(7))
    ours, theirs = (quickly(jax.vmap(f, (None, 0, 0))) for f in (runs_last(function), function))
    assert_close(ours(*arguments), theirs(*arguments))


@pytest.mark.parametrize("outer", [(None, 0, None), (0, None, None), (0, 0, 0)])
def test_nested_vmap_and_batched_closures(outer):
    def nested(wrap):
        def one(w, x, i):
            return wrap(lambda w, x: (take(x * w, i, 0), (x + w).sum()))(w, x)

        return quickly(jax.vmap(jax.vmap(one, (None, None, 0)), outer))

    w = SHARED if outer[0] is None else inputs(3)[0]
    x = inputs(3)[0] if outer[1] == 0 else inputs()[0]
    i = inputs(3, 4)[1] if outer[2] == 0 else inputs(4)[1]
    assert_close(nested(runs_last)(w, x, i), nested(lambda f: f)(w, x, i))


def test_a_branch_on_a_shared_number_stays_a_branch():
    def function(w, x):
        return lax.cond(w[0, 0] > 0, jnp.sin, jnp.cos, x)

    text = jax.jit(jax.vmap(runs_last(function), (None, 0))).lower(SHARED, inputs(3)[0]).as_text()
    assert "stablehlo.case" in text
