"""Least-squares value iteration in a simulator, from a stored history.

With no finite set of states, a regression's targets need the next states themselves. So each plan
goes through the history once for each stage, and plans are made rarely.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jaxopt_rl.agents.base import Agent, Demanding
from jaxopt_rl.agents.epochs import Epochs
from jaxopt_rl.agents.linear.lsvi_phe import LSVIPHE
from jaxopt_rl.agents.linear.lsvi_ucb import LSVIUCB
from jaxopt_rl.agents.tabular.best_policy import Offline
from jaxopt_rl.agents.tabular.epsilon_greedy import EpsilonGreedy
from jaxopt_rl.core import threefry
from jaxopt_rl.core.branches import when
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import at_stage, einsum
from jaxopt_rl.linear.ellipsoid import Ellipsoid, absorbed, anchor_due
from jaxopt_rl.linear.regression import norms, predict, summarize
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.simulators.base import Path, SimulatorSpec

_BLOCK = 128  # steps of the history that one matrix product takes
_SHOWS = 0.25  # the share of the bonus from which a fit's rounding is corrected


class FeaturePlan(struct.PyTreeNode):
    """`Q_h = clip(max_j phi.weights_hj + radii_h ||whitener phi||, 0, H - h)`, for any state.

    G counts the regressions: one for each action, or a single one for features [A, D].
    """

    weights: Float[Array, "H J G D"]
    radii: Float[Array, "H G"] | None  # None: there is no bonus
    whitener: Float[Array, "... G D D"] | None
    ties: str = struct.field(pytree_node=False)

    def q_values(self, features: Array, stage: Any) -> Float[Array, " A"]:
        """For one state's features, and rewards in [0, 1]."""
        fits = _fits(features[None], at_stage(self.weights, stage, 3)).max(0)
        if self.radii is not None and self.whitener is not None:
            widths = norms(features[None], at_stage(self.whitener, stage, 3))
            fits += at_stage(self.radii, stage, 1)[None] * widths
        return jnp.clip(fits[0], 0, len(self.weights) - stage)


class History(struct.PyTreeNode):
    """The state of a linear agent in a simulator."""

    ellipsoid: Ellipsoid  # with leading axes [..., G]
    paths: Path  # with a first axis for the episodes of the whole budget
    length: Int[Array, ""]  # how many of those have been played


class Stored(Agent, Demanding):
    """Runs `lsvi_ucb` or `lsvi_phe`, whose options it takes."""

    agent: LSVIUCB | LSVIPHE

    def init(self, key: Array, spec: Any) -> History:
        self._check_history(spec)
        *by_action, dim = spec.feature_shape
        stages = (spec.horizon,) if self.agent.pooled is False else ()
        stack = *stages, 1 if by_action else spec.num_actions
        one, steps = Ellipsoid.create(dim, self.agent.ridge), (spec.num_episodes, spec.horizon)
        visited = spec.num_episodes, spec.horizon + 1
        states = jax.tree.map(lambda x: jnp.zeros((*visited, *x.shape), x.dtype), spec.state_shapes)
        return History(
            one.stacked(*stack),
            Path(states, jnp.zeros(steps, jnp.int32), jnp.zeros(steps), jnp.zeros(visited, bool)),
            jnp.int32(0),
        )

    def update(
        self, key: Array, state: History, spec: Any, episode: Any, trajectory: Any
    ) -> History:
        path, stack = trajectory, state.ellipsoid.log_det.shape
        rows = _taken(_features(spec, path.states, path.alive)[:-1], path.actions)
        ellipsoid, _ = absorbed(state.ellipsoid, path.actions % stack[-1], rows)
        anchored = jax.vmap(Ellipsoid.reanchor)
        due = anchor_due(episode, spec.horizon if len(stack) == 1 else 1, rows.shape[-1])
        ellipsoid = lax.cond(
            due, anchored if len(stack) == 1 else jax.vmap(anchored), lambda x: x, ellipsoid
        )
        # An episode out of turn or past the budget must not replace another in silence.
        fits = (episode == state.length) & (episode < spec.num_episodes)
        path = path.replace(rewards=jnp.where(fits, path.rewards, jnp.nan))
        paths = jax.tree.map(
            lambda table, row: lax.dynamic_update_index_in_dim(table, row, episode, 0),
            state.paths,
            path,
        )
        return History(ellipsoid, paths, state.length + 1)

    def plan(self, key: Array, state: History, spec: Any, episode: Any) -> Any:
        agent, whitener = self.agent, state.ellipsoid.whitener
        fit = _Fit(state, spec, episode, agent.ridge, with_bonus=isinstance(agent, LSVIUCB))
        dim = whitener.shape[-1]

        def stage(ahead: _Stage, index: Array) -> tuple[_Stage, _Stage]:
            found: _Stage
            if isinstance(agent, LSVIUCB):
                # The radius covers value functions by their D weights, and not by their S values.
                log_det = at_stage(state.ellipsoid.log_det, index, 1)
                radii = agent.radius(log_det, dim, spec, index, dim * math.log(2))
                mean = fit.weights(ahead, index, radii)
                found = mean, mean[None], radii
            else:
                deviation, here = agent.deviation(spec, index), at_stage(whitener, index, 3)
                mean = fit.weights(ahead, index, deviation)
                noise = threefry.normal(threefry.subkey(key, index), (agent.samples, *mean.shape))
                noise = einsum("kgi,gij->kgj", noise, here)
                found = mean, mean[None] + deviation * noise, None
            return found, found

        zeros, stages = jnp.zeros(whitener.shape[-3:-1]), jnp.arange(spec.horizon, dtype=jnp.int32)
        last: _Stage = zeros, zeros[None], zeros[:, 0]
        if isinstance(agent, LSVIPHE):
            last = zeros, jnp.zeros((agent.samples, *zeros.shape)), None
        _, weights, radii = lax.scan(stage, last, stages, reverse=True)[1]
        return FeaturePlan(weights, radii, None if radii is None else whitener, agent.ties)

    def check(self, mdp: Any, budget: int) -> None:
        self._check_history(mdp.spec(budget))

    def _check_history(self, spec: SimulatorSpec) -> None:
        if self.agent.known_rewards:
            raise ValueError("known_rewards=True needs a table of rewards, which no simulator has.")
        size = sum(x.size for x in jax.tree.leaves(spec.state_shapes))
        what = "A history of the budget's episodes, with each step's state and norms,"
        check_size(what, spec.num_episodes, spec.horizon + 1, size + 3 + spec.num_actions)
        stages, dim = spec.horizon if self.agent.pooled is False else 1, spec.feature_shape[-1]
        check_size("A linear agent's statistics", stages, spec.num_actions, dim, dim)
        samples = getattr(self.agent, "samples", 1)
        check_size("Its plan", max(spec.horizon, _BLOCK), samples, spec.num_actions, dim)


_Stage = tuple[Array, Array, Array | None]  # the fit [G, D], the plan's weights, and its radii


class _Fit:
    """The regressions of one plan. It goes through the history in blocks of whole episodes."""

    def __init__(
        self, state: History, spec: SimulatorSpec, played: Any, ridge: Any, with_bonus: bool
    ) -> None:
        self._state, self._spec, self._ridge = state, spec, ridge
        self._whitener = state.ellipsoid.whitener
        self._pooled = self._whitener.ndim == 3
        self._size = min(max(_BLOCK // (spec.horizon if self._pooled else 1), 1), spec.num_episodes)
        self._blocks = (jnp.minimum(played, spec.num_episodes) + self._size - 1) // self._size
        self._norms = self._all_norms() if with_bonus else None

    def _block(self, tables: Any, number: Array) -> Any:
        """The last block of the budget overlaps the one before it."""
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, number * self._size, self._size), tables
        )

    def _all_norms(self) -> Float[Array, "K T A"]:
        """Of every stored state. They are the same for all stages, and cost the most."""
        spec, last = self._spec, self._spec.horizon - 1

        def fill(number: Array, table: Array) -> Array:
            paths = self._block(self._state.paths, number)
            features = _features(spec, paths.states, paths.alive)
            if self._pooled:
                found = norms(features.reshape(-1, *features.shape[2:]), self._whitener)
            else:
                whiteners = self._whitener[jnp.minimum(jnp.arange(last + 2), last)]
                found = jax.vmap(norms, (1, 0), 1)(features, whiteners)
            found = found.reshape(self._size, *table.shape[1:])
            return lax.dynamic_update_slice_in_dim(table, found, number * self._size, 0)

        empty = jnp.zeros((*self._state.paths.alive.shape, spec.num_actions))
        return lax.fori_loop(0, self._blocks, fill, empty)

    def weights(self, ahead: _Stage, stage: Array, radii: Array) -> Float[Array, "G D"]:
        """The ridge regression of `r + V_{h+1}(next state)` on the features.

        It corrects the next stage's fit by regressing that fit's errors. Those are small, so their
        sums keep the digits that a nearly singular Gram matrix needs. If their rounding could still
        show beside a bonus of these `radii`, it corrects once more.
        """
        whitener = at_stage(self._whitener, stage, 3)

        def corrected(guess: Array) -> tuple[Array, Array]:
            sums = self._errors(ahead, stage, guess) - self._ridge * guess
            terms = whitener * sums[:, None]
            rounding = jnp.finfo(sums.dtype).eps * jnp.sqrt((terms * terms).sum((1, 2)))
            return guess + einsum("gij,gi->gj", whitener, terms.sum(-1)), rounding

        fit, rounding = corrected(ahead[0])
        return when((rounding > _SHOWS * radii).any(), lambda fit: corrected(fit)[0], fit)

    def _errors(self, ahead: _Stage, stage: Array, guess: Array) -> Float[Array, "G D"]:
        """The sum of the features times the targets less the guess's fit."""
        spec, (mean, planned, radii) = self._spec, ahead
        left, count = spec.horizon - 1 - stage, spec.horizon if self._pooled else 1

        def steps(table: Array, extra: int) -> Array:
            if self._pooled:
                return table
            return lax.dynamic_slice_in_dim(table, stage, 1 + extra, 1)

        def add(number: Array, sums: Sum) -> Sum:
            paths, widths = self._block((self._state.paths, self._norms), number)
            states, alive = jax.tree.map(lambda x: steps(x, 1), (paths.states, paths.alive))
            actions, features = steps(paths.actions, 0), _features(spec, states, alive)
            flat = features.reshape(-1, *features.shape[2:])
            guessed = predict(flat, guess).reshape(self._size, count + 1, -1)
            if radii is None:
                q_values = _fits(flat, planned).max(0).reshape(guessed.shape)
            else:
                means = guessed if guess is mean else predict(flat, mean).reshape(guessed.shape)
                q_values = means + radii[None, None] * steps(widths, 1)
            values = jnp.where(alive, jnp.clip(q_values.max(-1), 0, left), left * spec.to_unit(0.0))
            chosen = jax.nn.one_hot(actions, spec.num_actions)
            errors = steps(paths.rewards, 0) + values[:, 1:] - (chosen * guessed[:, :-1]).sum(-1)
            first = jnp.minimum(number * self._size, spec.num_episodes - self._size)
            is_new = first + jnp.arange(self._size) >= number * self._size
            errors = jnp.where(is_new[:, None], errors, 0)[..., None] * chosen
            errors = jnp.pad(errors, ((0, 0), (0, 1), (0, 0))).reshape(len(flat), -1)
            return sums.add(summarize(flat, errors))

        return lax.fori_loop(0, self._blocks, add, Sum.zeros(guess.shape)).total


def _features(spec: SimulatorSpec, states: Any, alive: Array) -> Array:
    """Of states with any leading axes. After an end they are 0, and so add to no regression."""

    def one(state: Any, is_alive: Array) -> Array:
        return jnp.where(is_alive, spec.features(state), 0)

    for _ in alive.shape:
        one = jax.vmap(one)
    return one(states, alive)


def _taken(features: Array, actions: Array) -> Float[Array, "H D"]:
    if features.ndim == 2:
        return features
    return (jax.nn.one_hot(actions, features.shape[1])[..., None] * features).sum(1)


def _fits(features: Array, weights: Float[Array, "J G D"]) -> Float[Array, "J N A"]:
    return jax.vmap(lambda each: predict(features, each))(weights)


class Uniform(Agent, Demanding):
    """All actions tie, and ties are broken at random."""

    epsilon: Any

    def init(self, key: Array, spec: Any) -> Any:
        return ()

    def plan(self, key: Array, state: Any, spec: Any, episode: Any) -> Any:
        *by_action, dim = spec.feature_shape
        shape = spec.horizon, 1, 1 if by_action else spec.num_actions, dim
        return FeaturePlan(
            jnp.full(shape, jnp.where(self.epsilon == 1, 0, jnp.nan)), None, None, "random"
        )

    def update(self, key: Array, state: Any, spec: Any, episode: Any, trajectory: Any) -> Any:
        return state

    def check(self, mdp: Any, budget: int) -> None:
        if self.epsilon != 1:
            raise ValueError(
                "epsilon_greedy needs a finite MDP, which rl.discretize makes of a simulator. It "
                "runs in one only with epsilon=1, as uniform play."
            )


def stand_in(agent: Any) -> Agent | None:
    """The agent that runs in this one's place in a simulator, if there is one."""
    inner: Any = agent.agent if type(agent) is Epochs else agent
    growth = agent.growth if type(agent) is Epochs else 2.0
    if type(inner) in (LSVIUCB, LSVIPHE):
        return Epochs(Stored(inner), growth)
    if type(inner) is EpsilonGreedy:
        return Uniform(inner.epsilon)
    return Uniform(1.0) if type(inner) is Offline and inner.behavior is None else None
