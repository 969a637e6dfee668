"""ELEANOR (Zanette, Lazaric, Kochenderfer & Brunskill 2020): one optimistic model for all states.

It picks a shift B of each regression's weights, with `||B||_Sigma <= radius`, to maximize the
start value F(B). That is intractable in general. The solver here is ours: for a fixed policy the
best B has a closed form, and for a fixed B the best policy is greedy, so it alternates.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.linear.base import LinearOptimism, linear_options
from jaxopt_rl.agents.options import tie_key
from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.core import checks, threefry
from jaxopt_rl.core.tables import at_stage, einsum
from jaxopt_rl.linear.regression import Estimate, Regression, features_of, predict, summarize
from jaxopt_rl.mdp.interface import Spec
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan, backward_induction

Shifts = Float[Array, "H G D"]


class Eleanor(LinearOptimism, trusted=True):
    starts: int = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)

    def init(self, key: Array, spec: Spec) -> Regression:
        dim = 0 if spec.features is None else spec.features.shape[-1]
        shape = self.starts, spec.horizon, max(spec.num_states, dim), spec.num_actions
        check_size(f"A search from starts={self.starts:,}", *shape)
        return super().init(key, spec)

    def plan(self, key: Array, state: Regression, spec: Spec, episode: Array) -> Plan:
        """`info` holds the shifts [H, G, D] that were found."""
        estimate = (
            state.estimate().spanned().replace(solves_late=False)
        )  # the search plans many times
        policies = self._first_policies(key, estimate, spec)
        values, shifts = jax.vmap(lambda policy: self._climb(estimate, spec, policy))(policies)
        winner = (jnp.arange(self.starts) == values.argmax())[:, None, None, None]
        best = jnp.where(winner, shifts, 0).sum(0)
        return self._greedy(tie_key(key, self.ties), estimate, spec, best).replace(info=best)

    def bonuses(self, state: Regression, spec: Spec, plan: Plan) -> Array:
        """`phi.B`, which may be negative where the policy does not go."""
        if getattr(plan.info, "shape", None) != (
            spec.horizon,
            *state.estimate().rewards.shape[-2:],
        ):
            raise ValueError("eleanor's bonuses need its own plan, whose info holds the shifts.")
        return jax.vmap(lambda shift: predict(features_of(spec), shift))(plan.info)

    def _first_policies(self, key: Array, estimate: Estimate, spec: Spec) -> Int[Array, "N H S"]:
        """The locally optimistic policy, then random ones. Unplayed actions have no gradient."""
        bonus = self._local_bonus(estimate, spec, cover=0)

        def backup(estimate: Estimate, next_values: Array, stage: Array) -> Array:
            return self._fitted(estimate.at(stage), spec, next_values, stage) + bonus(stage)

        local = backward_induction(tie_key(key, self.ties), spec, backup, estimate).policy
        available = jnp.broadcast_to(spec.available, (*local.shape, spec.num_actions))
        ranks = jnp.cumsum(available, axis=-1)[None]
        draws = threefry.uniform(key, (self.starts, *local.shape, 1), stream=1)
        random = (ranks < draws * ranks[..., -1:]).sum(-1, dtype=jnp.int32)
        return jnp.where(jnp.arange(self.starts)[:, None, None] == 0, local[None], random)

    def _climb(self, estimate: Estimate, spec: Spec, policy: Array) -> tuple[Array, Shifts]:
        """Alternate from one policy. A step may lower F, so the best one seen is kept."""

        def step(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
            policy, shifts, record, best = carry
            shifts = self._best_shifts(estimate, spec, policy, shifts)
            plan = self._greedy(None, estimate, spec, shifts)
            assert plan.q_values is not None
            value = (spec.initial * plan.q_values[0].max(-1)).sum()
            best = jnp.where(value <= record, best, shifts)  # this way round, a NaN is kept
            return (plan.policy, shifts, jnp.maximum(value, record), best), None

        zeros = jnp.zeros((spec.horizon, *estimate.rewards.shape[-2:]))
        first: tuple[Array, ...] = policy, zeros, jnp.full((), -jnp.inf), zeros
        *_, record, best = lax.scan(step, first, length=self.steps)[0]
        return record, best

    def _greedy(self, key: Array | None, estimate: Estimate, spec: Spec, shifts: Shifts) -> Plan:
        def backup(shifts: Shifts, next_values: Array, stage: Array) -> Array:
            shift = at_stage(shifts, stage, 2)
            return self._fitted(estimate.at(stage), spec, next_values, stage, shift)

        return backward_induction(key, spec, backup, shifts)

    def _best_shifts(self, estimate: Estimate, spec: Spec, policy: Array, old: Shifts) -> Shifts:
        """`B = radius Sigma^-1 g/||g||`, where g is the policy's expected features under P_hat."""

        def stage(states: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
            index, actions, old = inputs
            here = estimate.at(index)
            occupancy = states[:, None] * jax.nn.one_hot(actions, spec.num_actions)
            expected = summarize(features_of(spec), occupancy)
            white = einsum("gij,gj->gi", here.whitener, expected)
            # Early on the occupancy shrinks at each stage, and its square would underflow.
            white = ratio(white, jnp.abs(white).max(-1, keepdims=True))
            norm = sqrt((white * white).sum(-1, keepdims=True))
            radius = self.radius(here.log_det, expected.shape[-1], spec, index, cover=0)
            length = ratio(radius[:, None], norm)
            shift = jnp.where(norm > 0, length * einsum("gij,gi->gj", here.whitener, white), old)
            return einsum("gd,gdt->t", expected, here.transitions), shift

        return lax.scan(stage, spec.initial, (jnp.arange(spec.horizon), policy, old))[1]


def eleanor(
    ridge: ArrayLike | str = "scaled",
    beta: ArrayLike | None = None,
    *,
    starts: int = 64,
    steps: int = 5,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> Eleanor | Epochs:
    """ELEANOR: global optimism in linear MDPs, by a local search from many starts.

    After Zanette, Lazaric, Kochenderfer & Brunskill (2020); the search is ours. It shifts each
    regression's weights by B, with `||B||_Sigma <= scale beta_h`, to maximize the start value. The
    value found is a lower bound on that optimum, so it may fail to be optimistic. The radius covers
    V* alone, and values are not clipped. A plan's `info` holds the shifts.

    Args:
        ridge: the regressions' regularizer. "scaled" is `clip(scale, 1e-4, 1)^2`, which keeps
            the ridge's bias below the bonus.
        beta: a number replaces the self-normalized width. `scale` multiplies either.
        starts: the policies that the search starts from. They matter more than `steps`.
        steps: alternations from each. An episode costs about `2 starts steps` plans of `lsvi_ucb`.
        scale: multiplies the radius.
        delta: the confidence level in the radius.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent whose state is an `rl.linear.Regression`.
    """
    agent = Eleanor(
        starts=checks.integer("starts", starts, 1, 2**16),
        steps=checks.integer("steps", steps),
        **linear_options(
            ridge,
            beta,
            scale=scale,
            delta=delta,
            known_rewards=known_rewards,
            pooled=pooled,
            ties=ties,
        ),
    )
    return replanning(agent, replan)
