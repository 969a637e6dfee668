"""The network that turns observations into features, and its training."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.core.tables import HIGHEST
from jaxopt_rl.linear.regression import features_of
from jaxopt_rl.mdp.interface import Spec


def inputs_of(spec: Spec) -> Float[Array, "S O"]:
    """Each state's observation, or else its features, in units of their root mean square."""
    table = features_of(spec) if spec.observations is None else spec.observations
    table = table.reshape(spec.num_states, -1)
    table = table / jnp.maximum(jnp.abs(table).max(), 1e-30)  # so that no square overflows
    table = table * lax.rsqrt((table * table).mean() + 1e-30)
    # A constant input gives the first layer random offsets. Without them, an untrained network
    # would map x and 2x to the same features, and 0 to features that earn no bonus.
    return jnp.hstack([table, jnp.ones((spec.num_states, 1))])


class Encoder(linen.Module):
    """One hidden layer of rectified units, then `dim` features of norm 1."""

    width: int
    dim: int

    @linen.compact
    def __call__(self, inputs: Float[Array, "N O"]) -> Float[Array, "N D"]:
        dense = functools.partial(linen.Dense, use_bias=False, precision=HIGHEST)
        last = dense(self.dim)(jnp.maximum(dense(self.width)(inputs), 0))
        return last * lax.rsqrt((last * last).sum(-1, keepdims=True) + 1e-6)


def random_weights(key: Array, encoder: Encoder, inputs: Array) -> Any:
    """LeCun's normal weights, from one draw: flax's key for each layer is slow to compile."""
    shapes, layout = jax.tree.flatten(jax.eval_shape(encoder.init, key, inputs))
    ends = list(itertools.accumulate(x.size for x in shapes))
    draws = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
    layers = (
        w.reshape(x.shape) / math.sqrt(x.shape[0]) for w, x in zip(draws, shapes, strict=True)
    )
    return jax.tree.unflatten(layout, layers)


def descend(
    loss: Callable[[Any, Array], Array], weights: Any, batches: Array, learning_rate: ArrayLike
) -> Any:
    """One step of Adam for each batch. Its moments start afresh, as each loss is a new one."""
    import optax  # here, so that other agents do not wait for it

    adam = optax.adam(learning_rate)

    def step(carry: tuple[Any, Any], batch: Array) -> tuple[tuple[Any, Any], None]:
        weights, moments = carry
        changes, moments = adam.update(jax.grad(loss)(weights, batch), moments)
        return (optax.apply_updates(weights, changes), moments), None

    return lax.scan(step, (weights, adam.init(weights)), batches)[0][0]
