"""An MDP's dynamics. Each kind can take expectations, push a distribution forward and sample.

A table that depends on the stage has one more axis, in front.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxopt_rl.core.tables import at_stage, einsum, inverse_cdf, take


def cumulate(probabilities: Any) -> Any:
    """Distribution functions that end on exactly 1, so that nothing impossible is ever drawn."""
    edges = probabilities.cumsum(axis=-1, dtype=float)
    return edges / edges[..., -1:]


def at_slots(values: Array, successors: Array | None, stage: ArrayLike) -> Array:
    """The value of the state in each slot: [S, A, G], or [1, 1, S] where slots are states."""
    if successors is None:
        return values[None, None]
    return take(values, at_stage(successors, stage, 3))


def to_states(slots: Array, successors: Array | None, num_states: int) -> Array:
    """A table over slots [..., G] as one over next states [..., S]."""
    if successors is None:
        return slots
    # Positions are scattered once for all runs; each run then only looks its entries up.
    positions = jnp.put_along_axis(
        jnp.full((*slots.shape[:-1], num_states), -1, jnp.int32),
        jnp.broadcast_to(successors, slots.shape),
        jnp.arange(slots.size, dtype=jnp.int32).reshape(slots.shape),
        axis=-1,
        inplace=False,
    )
    return jnp.where(positions >= 0, take(slots.ravel(), jnp.maximum(positions, 0)), 0)


class Sparse(struct.PyTreeNode):
    """Successor lists. A row's G slots hold distinct states in increasing order."""

    successors: Int[Array, "... S A G"] | None  # None: G = S, and slot i is state i
    probabilities: Float[Array, "... S A G"]
    edges: Float[Array, "... S A G"]  # cumulative probabilities
    payoffs: Float[Array, "... S A G"] | None  # mean rewards, if they depend on the next state

    @classmethod
    def create(cls, successors: Any, probabilities: Any, payoffs: Any) -> Self:
        return cls(
            None if successors is None else jnp.asarray(successors, jnp.int32),
            jnp.asarray(probabilities, float),
            jnp.asarray(cumulate(probabilities), float),
            None if payoffs is None else jnp.asarray(payoffs, float),
        )

    @property
    def stationary(self) -> bool:
        return self.probabilities.ndim == 3

    def expect(self, values: Float[Array, " S"], stage: ArrayLike) -> Float[Array, "S A"]:
        probabilities = at_stage(self.probabilities, stage, 3)
        if self.successors is None:
            return einsum("sat,t->sa", probabilities, values)
        return (probabilities * at_slots(values, self.successors, stage)).sum(-1)

    def drift(self, values: Float[Array, " S"], stage: ArrayLike) -> Float[Array, "S A"]:
        """`E values(next) - values(state)`, which large values do not round as they do `expect`."""
        changes = at_slots(values, self.successors, stage) - values[:, None, None]
        states = jnp.arange(len(values), dtype=jnp.int32)
        stays = at_slots(states, self.successors, stage) == states[:, None, None]
        return (jnp.where(stays, 0, at_stage(self.probabilities, stage, 3)) * changes).sum(-1)

    def push(self, occupancy: Float[Array, "S A"], stage: ArrayLike) -> Float[Array, " S"]:
        flow = occupancy[..., None] * at_stage(self.probabilities, stage, 3)
        if self.successors is None:
            return flow.sum((0, 1))
        return jnp.zeros(len(flow), flow.dtype).at[at_stage(self.successors, stage, 3)].add(flow)

    def sample(
        self, uniform: Array, stage: ArrayLike, state: Array, action: Array
    ) -> tuple[Array, Array]:
        """The next state and its slot."""
        row = stage, state, action
        slot = inverse_cdf(lambda i: take(self.edges, *row, i), self.edges.shape[-1], uniform)
        return slot if self.successors is None else take(self.successors, *row, slot), slot

    def dense(self) -> Float[Array, "... S A S"]:
        return to_states(self.probabilities, self.successors, self.probabilities.shape[-3])

    def absorbing(self, terminal: Bool[Array, " S"]) -> Self:
        """With every row of these states staying put and paying 0."""
        num_states, _, width = self.probabilities.shape[-3:]
        states = jnp.arange(num_states, dtype=jnp.int32)[:, None, None]
        slots = jnp.minimum(states, num_states - width) + jnp.arange(width)[None, None]

        def changed(old: Any, new: Any) -> Any:
            if old is None:
                return None
            rows = jnp.broadcast_to(terminal[:, None, None], old.shape)
            return jnp.where(rows, jnp.broadcast_to(new, old.shape).astype(old.dtype), old)

        return self.replace(
            successors=changed(self.successors, slots),
            probabilities=changed(self.probabilities, slots == states),
            edges=changed(self.edges, slots >= states),
            payoffs=changed(self.payoffs, 0),
        )


class Factored(struct.PyTreeNode):
    """`P(.|s, a) = (1 - mixing) features[s, a] @ factors[a] + mixing other(.|s, a)`.

    Slots are states. `features` and `factors` have an action axis of length A or 1.
    """

    features: Float[Array, "S #A D"]  # noqa: F821
    factors: Float[Array, "... #A D S"]
    edges: Float[Array, "... #A D S"]  # `factors`, cumulated over next states
    other: Sparse | None = None  # the part that is not linear
    mixing: Float[Array, ""] | None = None  # its weight

    successors = None
    payoffs = None

    @property
    def stationary(self) -> bool:
        return self.factors.ndim == 3 and (self.other is None or self.other.stationary)

    @property
    def probabilities(self) -> Float[Array, "... S A S"]:
        return self.dense()

    def _mix(self, linear: Array, other: Array) -> Array:
        assert self.mixing is not None
        return (1 - self.mixing) * linear + self.mixing * other

    def expect(self, values: Float[Array, " S"], stage: ArrayLike) -> Float[Array, "S A"]:
        weights = einsum("adt,t->ad", at_stage(self.factors, stage, 3), values)
        linear = einsum("sad,ad->sa", self.features, weights)
        return linear if self.other is None else self._mix(linear, self.other.expect(values, stage))

    def drift(self, values: Float[Array, " S"], stage: ArrayLike) -> Float[Array, "S A"]:
        """Each factor measures the values from that of the next state that it weighs the most."""
        factors = at_stage(self.factors, stage, 3)
        states, heaviest = jnp.arange(len(values)), jnp.abs(factors).argmax(-1)
        origins, others = take(values, heaviest), states[None, None] != heaviest[..., None]
        around = (others * factors * (values[None, None] - origins[..., None])).sum(-1)
        moves = factors.sum(-1)[None] * (heaviest[None] != states[:, None, None])
        changes = around[None] + moves * (origins[None] - values[:, None, None])
        linear = (self.features * changes).sum(-1)
        return linear if self.other is None else self._mix(linear, self.other.drift(values, stage))

    def push(self, occupancy: Float[Array, "S A"], stage: ArrayLike) -> Float[Array, " S"]:
        weights = einsum("sa,sad->ad", occupancy, self.features)
        linear = einsum("ad,adt->t", weights, at_stage(self.factors, stage, 3))
        if self.other is None:
            return linear
        return self._mix(linear, self.other.push(occupancy, stage))

    def sample(
        self, uniform: Array, stage: ArrayLike, state: Array, action: Array
    ) -> tuple[Array, Array]:
        """The next state, twice: it is its own slot."""
        num_states, by_action, dim = self.features.shape
        axis = jnp.arange(dim)
        weights = take(self.features, state, action % by_action, axis)

        def cdf(index: ArrayLike) -> Array:
            edges = take(self.edges, stage, action % self.edges.shape[-3], axis, index)
            return (weights * edges).sum()

        # The part of the unit interval that picks a kernel is stretched to sample from it.
        mixing = 0.0 if self.mixing is None else self.mixing
        share = (uniform - mixing) / (1 - mixing)
        following = inverse_cdf(cdf, num_states, share * cdf(num_states - 1))
        if self.other is not None:
            stray, _ = self.other.sample(uniform / mixing, stage, state, action)
            following = jnp.where(uniform < mixing, stray, following)
        return following, following

    def dense(self) -> Float[Array, "... S A S"]:
        linear = jnp.maximum(einsum("sad,...adt->...sat", self.features, self.factors), 0)
        if self.other is None:
            return linear
        return self._mix(*jnp.broadcast_arrays(linear, self.other.dense()))


def at_rest(mdp: Any) -> np.ndarray:
    """Which of an MDP's states are never left and never pay."""
    still = (_staying(mdp.dynamics) >= 1) & (np.asarray(mdp.rewards) == 0)
    rows = still | ~np.asarray(mdp.available)
    return rows.reshape(-1, mdp.num_states, mdp.num_actions).all(axis=(0, 2))


def _staying(kernel: Sparse | Factored) -> np.ndarray:
    """P(s | s, a)."""
    if isinstance(kernel, Factored):
        linear = np.einsum("sad,...ads->...sa", kernel.features, kernel.factors)
        if kernel.other is None:
            return linear
        return linear + np.asarray(kernel.mixing) * (_staying(kernel.other) - linear)
    chances = np.asarray(kernel.probabilities)
    states = np.arange(chances.shape[-3])
    slots = states if kernel.successors is None else np.asarray(kernel.successors)
    return np.sum(chances, axis=-1, where=slots == states[:, None, None])
