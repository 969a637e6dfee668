"""Gains and biases of a known model that never resets.

A policy's chain is solved by state reduction (Grassmann, Taksar & Heyman 1985). That reads only the
chances of moving and never subtracts, so rare moves, periods and several recurrent classes do no
harm. Howard's policy iteration then finds the best policy.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxopt_rl.core.tables import choose, einsum
from jaxopt_rl.mdp.dynamics import Factored, Sparse

MAX_STATES = 2048  # a reduction takes S^3 operations
DAMPING = 0.9  # of value iteration, which would else never settle in a periodic chain
_ROUNDINGS = 8  # by which a gain or a bias may be off


class Chain(NamedTuple):
    """A Markov chain, reduced to one root in each recurrent class."""

    is_root: Bool[Array, " S"]
    ends: Float[Array, "S S"]  # the chance of ending at each root
    visits: Float[Array, "S S"]  # expected, until the next step that reaches a root

    @classmethod
    def reduced(cls, moves: Float[Array, "S S"]) -> Self:
        """From the chances of moving to each other state."""
        identity = jnp.eye(len(moves), dtype=moves.dtype)
        never = float(jnp.finfo(moves.dtype).tiny) ** 0.8  # a slower rate would overflow the visits

        def exit_rates(chain: Self) -> Array:
            return jnp.where(chain.is_root, chain.ends.sum(-1) / chain.visits.sum(-1), 0)

        def remove(chain: Self) -> Self:
            # The state that is left soonest goes first, so that a root is one that is met often.
            state = exit_rates(chain).argmax()
            removed, leaving = jnp.arange(len(moves)) == state, chain.ends[state].sum()

            def bypassed(table: Array) -> Array:
                onward = table[state][None] / leaving
                return jnp.where(
                    removed[:, None], onward, table + chain.ends[:, state, None] * onward
                )

            ends = jnp.where(removed[None] | (identity > 0), 0, bypassed(chain.ends))
            return cls(chain.is_root & ~removed, ends, bypassed(chain.visits))

        first = cls(jnp.ones(len(moves), bool), moves, identity)
        chain = lax.while_loop(lambda chain: exit_rates(chain).max() > never, remove, first)
        ends = jnp.where(chain.is_root[:, None], identity, chain.ends)
        return chain._replace(ends=ends / ends.sum(-1, keepdims=True))

    def average(self, values: Float[Array, " S"]) -> Float[Array, " S"]:
        """The long-run mean from each start."""
        cycles = einsum("st,t->s", self.visits, values) / self.visits.sum(-1)
        return einsum("st,t->s", self.ends, cycles)

    def deviation(self, values: Float[Array, " S"]) -> Float[Array, " S"]:
        """The sum over all time of the values less their long-run mean."""
        total = einsum("st,t->s", self.visits, values - self.average(values))
        total = jnp.where(self.is_root, 0, total)
        return total - self.average(total)

    def shares(self, initial: Float[Array, " S"]) -> Float[Array, " S"]:
        """The long-run share of time in each state."""
        cycles = einsum("s,st->t", initial, self.ends) / self.visits.sum(-1)
        return einsum("s,st->t", cycles, self.visits)


class Optimum(NamedTuple):
    policy: Int[Array, " S"]
    gains: Float[Array, " S"]
    bias: Float[Array, " S"]
    gaps: Float[Array, "S A"]  # `g + b(x) - r(x, a) - P b`; NaN where an action is unavailable
    rounding: Float[Array, " S"]  # a gap of up to this may have been taken for a tie
    sizes: Float[Array, " S"]  # the long-run mean of |r|, to which a gain's rounding is relative
    converged: Bool[Array, ""]


def moves_of(dynamics: Sparse | Factored) -> Float[Array, "S A S"]:
    """The transitions without the chance of staying, in whose rounding a rare move is lost."""
    transitions = dynamics.dense().astype(float)
    return jnp.where(jnp.eye(len(transitions), dtype=bool)[:, None], 0, transitions)


def drift(moves: Float[Array, "S A S"], values: Float[Array, " S"]) -> Float[Array, "S A"]:
    """`E values(next) - values(state)`."""
    return (moves * (values[None] - values[:, None])[:, None]).sum(-1)


def offset(rewards: Array, available: Array) -> Float[Array, ""]:
    """What to take from the rewards. That changes no bias, and values near 0 round the least."""
    low = rewards.min(where=available, initial=jnp.inf)
    return jnp.clip(0, low, rewards.max(where=available, initial=-jnp.inf)).astype(float)


def gain_and_bias(moves: Array, rewards: Array, chances: Array) -> tuple[Array, ...]:
    """Of the policy with these probabilities [S, A], from each state, and its gain for |r|."""
    return _chain_values(einsum("sa,sat->st", chances, moves), (chances * rewards).sum(-1))


@jax.custom_jvp
def _chain_values(moves: Float[Array, "S S"], paid: Float[Array, " S"]) -> tuple[Array, ...]:
    chain = Chain.reduced(moves)
    bias = chain.deviation(paid)
    # One step of iterative refinement, since a root may be far away.
    residual = paid + drift(moves[:, None], bias)[:, 0]
    return chain.average(paid), bias + chain.deviation(residual), chain.average(jnp.abs(paid))


@_chain_values.defjvp
def _perturbed(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    """With the long-run mean M and the deviation D, a change E of the generator gives
    `dM = M E D + D E M` and `dD = D E D - M E D D - D D E M`."""
    (moves, _), (moved, paid_more) = primals, tangents
    gains, bias, sizes = _chain_values(*primals)
    chain = Chain.reduced(moves)

    def change(values: Array) -> Array:
        return drift(moved[:, None], values)[:, 0]

    direct, rerouted = paid_more + change(bias), chain.deviation(change(gains))
    more_bias = chain.deviation(direct - rerouted) - chain.average(change(chain.deviation(bias)))
    return (gains, bias, sizes), (
        chain.average(direct) + rerouted,
        more_bias,
        jnp.zeros_like(sizes),
    )


def reachable(moves: Array, available: Array, starts: Bool[Array, " S"]) -> Bool[Array, " S"]:
    """The states that some policy can ever be in."""
    links = (available[..., None] & (moves > 0)).any(1)

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        reached, frontier = carry
        new = (frontier[:, None] & links).any(0) & ~reached
        return reached | new, new

    return lax.while_loop(lambda carry: carry[1].any(), spread, (starts, starts))[0]


def _first_policy(
    dynamics: Sparse | Factored, rewards: Array, available: Array, held: Array
) -> Array:
    """By value iteration. From a poor policy, Howard's method may meet biases that overflow."""

    def changes(values: Array) -> Array:
        moved = jnp.where(held[:, None], 0, dynamics.drift(values, 0))
        return jnp.where(available, rewards + moved, -jnp.inf)

    def sweep(_: Array, values: Array) -> Array:
        values += DAMPING * changes(values).max(-1)
        return values - values.max()

    sweeps = 20 * len(rewards)
    return changes(lax.fori_loop(0, sweeps, sweep, jnp.zeros(len(rewards)))).argmax(-1)


@jax.jit
def optimum(
    dynamics: Sparse | Factored, rewards: Array, available: Array, held: Array | None = None
) -> Optimum:
    """The policy with the highest gain from every state. States that are `held` are never left."""
    num_states, num_actions = rewards.shape
    held = jnp.zeros(num_states, bool) if held is None else held
    stored_eps = float(jnp.finfo(rewards.dtype).eps)
    shift = offset(rewards, available)
    rewards = jnp.where(available, rewards - shift, 0)
    moves = jnp.where(held[:, None, None], 0, moves_of(dynamics))

    def as_good_as_best(scores: Array, error: Array) -> Array:
        return scores + error >= (scores - error).max(-1, keepdims=True)

    def improve(carry: tuple[Optimum, Array]) -> tuple[Optimum, Array]:
        policy, passes = carry[0].policy, carry[1]
        gains, bias, sizes = gain_and_bias(moves, rewards, jax.nn.one_hot(policy, num_actions))
        # It grows with the passes, so that rounding cannot make tied policies take turns for ever.
        eps = (_ROUNDINGS + passes / 4) * float(jnp.finfo(bias.dtype).eps)
        to_other_gains = (moves * (gains[None] != gains[:, None])[:, None]).sum(-1)
        rises = jnp.where(available, drift(moves, gains), -jnp.inf)
        best_gain = as_good_as_best(rises, eps * sizes.max() * to_other_gains)

        # Each action is held against the policy's own, so that what their rows share cancels.
        own = jax.nn.one_hot(policy, num_actions)
        paid = rewards - (own * rewards).sum(-1, keepdims=True)
        moved = moves - einsum("sa,sat->st", own, moves)[:, None]
        advantages = paid + drift(moved, bias)
        larger = jnp.maximum(jnp.abs(bias)[None], jnp.abs(bias)[:, None])
        error = eps * (jnp.abs(paid) + (jnp.abs(moved) * larger[:, None]).sum(-1))
        scores = jnp.where(best_gain, advantages, -jnp.inf)
        best = as_good_as_best(scores, error)
        kept = choose(best, policy)

        # Actions also tie if only the rounding of the stored tables parts them.
        stored = 4 * stored_eps * (jnp.abs(rewards) + jnp.abs(gains[:, None] + advantages))
        tied = best | (jnp.abs(advantages) <= stored)
        gaps = jnp.where(available, jnp.where(tied, 0, -advantages), jnp.nan)
        rounding = error.max(-1, where=best, initial=0)
        improved = jnp.where(kept, policy, (scores - error).argmax(-1)).astype(jnp.int32)
        sizes += jnp.abs(shift)
        return Optimum(improved, gains + shift, bias, gaps, rounding, sizes, kept.all()), passes + 1

    def unfinished(carry: tuple[Optimum, Array]) -> Array:
        return ~carry[0].converged & (carry[1] < 32 + 2 * num_states)

    zeros = jnp.zeros(num_states)
    policy = _first_policy(dynamics, rewards, available, held).astype(jnp.int32)
    first = Optimum(policy, zeros, zeros, jnp.zeros(rewards.shape), zeros, zeros, jnp.array(False))
    return lax.while_loop(unfinished, improve, (first, jnp.zeros(())))[0]


def hitting_times(dynamics: Sparse | Factored, available: Array, target: int) -> Array:
    """The least expected number of steps from each state to `target`, which all must reach."""
    arrived = jnp.arange(len(available)) == target
    found = optimum(
        dynamics, jnp.where(arrived[:, None], 0, -jnp.ones(available.shape)), available, arrived
    )
    return jnp.where(found.converged, -found.bias, jnp.nan)
