"""The agents of menard.toml, opsrl.toml and randql.toml that are not built in.

Each follows what the authors' code runs, which is not always what a paper analyses. As there, ties
go to the first action, and every action is taken to be available.
benchmarks/studies/README.md has the rules.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

import jaxopt_rl as rl


def steps_left(spec: rl.Spec) -> Array:
    """H - h, for each stage."""
    return jnp.arange(spec.horizon, 0, -1.0)


def ceiling(spec: rl.Spec) -> Array:
    """H - h, as a table [H, S, A]."""
    shape = spec.horizon, spec.num_states, spec.num_actions
    return jnp.broadcast_to(steps_left(spec)[:, None, None], shape)


def simplified_bonus(visits: Array, left: Array) -> Array:
    return jnp.minimum(1 / jnp.sqrt(visits) + left / visits, left)


def greedy_plan(spec: rl.Spec, q_values: Array) -> rl.Plan:
    return rl.backward_induction(None, spec, lambda table, _, stage: table[stage], q_values)


def best_ahead(q_values: Array, spec: rl.Spec, trajectory: rl.Trajectory) -> Array:
    """`max_a Q_{h+1}` at each step's next state, and 0 after the last; `q_values` is [H, S, A]."""
    stages = trajectory.rows[0] + 1
    best = q_values[jnp.minimum(stages, spec.horizon - 1), trajectory.states[1:]].max(-1)
    return jnp.where(stages < spec.horizon, best, 0)


# In the three kinds of Q-learning, a step reads only the next stage, which is not yet updated.
# So all steps go at once.


class LateBonusTables(NamedTuple):
    means: Array  # [H, S, A]; the averaged targets, without the row's own bonus
    upper: Array  # [H, S, A]; with it
    visits: Array  # [H, S, A]


class LateBonusQ(rl.Agent):
    """It adds the latest bonus after averaging, where `ucb_q` averages it with the targets."""

    def init(self, key: Array, spec: rl.Spec) -> LateBonusTables:
        upper = ceiling(spec)
        return LateBonusTables(jnp.zeros_like(upper), upper, jnp.zeros(upper.shape, jnp.int32))

    def plan(self, key: Array, state: LateBonusTables, spec: rl.Spec, episode: Array) -> rl.Plan:
        return greedy_plan(spec, state.upper)

    def update(
        self,
        key: Array,
        state: LateBonusTables,
        spec: rl.Spec,
        episode: Array,
        trajectory: rl.Trajectory,
    ) -> LateBonusTables:
        rows, left = trajectory.rows, steps_left(spec)
        visits, old = state.visits[rows] + 1, state.means[rows]
        ahead = jnp.minimum(best_ahead(state.upper, spec, trajectory), left - 1)
        rate = (spec.horizon + 1) / (spec.horizon + visits)
        means = old + rate * (trajectory.rewards + ahead - old)
        return LateBonusTables(
            state.means.at[rows].set(means),
            state.upper.at[rows].set(means + simplified_bonus(visits, left)),
            state.visits.at[rows].set(visits),
        )


class ScheduledRandQL(rl.Agent):
    """RandQL whose ensemble restarts from H - h at the end of each of a row's epochs.

    In the authors' code every epoch lasts one visit. Each member then moves once, by
    `w ~ Beta(1, 1 + 1/S)`, and the largest is the one with the least w. So no ensemble is stored.
    """

    samples: int = 10

    def init(self, key: Array, spec: rl.Spec) -> Array:
        return ceiling(spec)

    def plan(self, key: Array, state: Array, spec: rl.Spec, episode: Array) -> rl.Plan:
        return greedy_plan(spec, state)

    def update(
        self, key: Array, state: Array, spec: rl.Spec, episode: Array, trajectory: rl.Trajectory
    ) -> Array:
        rows, left = trajectory.rows, steps_left(spec)
        # The least of J draws from Beta(1, b) is Beta(1, J b), which is 1 - exp(-Exp(1)/(J b)).
        weight = self.samples * (1 + 1 / spec.num_states)
        rate = -jnp.expm1(-jax.random.exponential(key, left.shape) / weight)
        target = trajectory.rewards + best_ahead(state, spec, trajectory)
        return state.at[rows].set(jnp.minimum(state[rows], left + rate * (target - left)))


class Ensemble(NamedTuple):
    q_values: Array  # [J, H, S, A]
    visits: Array  # [H, S, A]


class SampledRandQL(rl.Agent):
    """RandQL in which each member bootstraps from itself, and a random one plays each episode."""

    samples: int = struct.field(pytree_node=False, default=10)

    def init(self, key: Array, spec: rl.Spec) -> Ensemble:
        table = ceiling(spec)
        members = jnp.broadcast_to(table, (self.samples, *table.shape))
        return Ensemble(members, jnp.zeros(table.shape, jnp.int32))

    def plan(self, key: Array, state: Ensemble, spec: rl.Spec, episode: Array) -> rl.Plan:
        return greedy_plan(spec, state.q_values[jax.random.randint(key, (), 0, self.samples)])

    def update(
        self, key: Array, state: Ensemble, spec: rl.Spec, episode: Array, trajectory: rl.Trajectory
    ) -> Ensemble:
        rows, left, prior = trajectory.rows, steps_left(spec)[None], 1 / spec.num_states
        visits, old = state.visits[rows] + 1, state.q_values[:, *rows]
        trust_key, rate_key = jax.random.split(key)
        weight = jnp.broadcast_to(visits[None] + prior, old.shape)
        trust = rl.draws.beta(trust_key, weight, prior)
        rate = rl.draws.beta(rate_key, spec.horizon + 1.0, weight)
        ahead = jax.vmap(lambda member: best_ahead(member, spec, trajectory))(state.q_values)
        target = left + trust * (trajectory.rewards[None] + ahead - left)
        return Ensemble(
            state.q_values.at[:, *rows].set(old + rate * (target - old)),
            state.visits.at[rows].set(visits),
        )


class Model(NamedTuple):
    counts: rl.Counts
    bonuses: Array  # [H, S, A]; each as it was set at the row's last visit in that stage
    values: Array | None  # [H + 1, S]; for `PooledGreedyVI` alone


def with_bonus(state: Model, next_values: Array, stage: Array) -> Array:
    """`r + b + p.V`, where a row without visits leads to every state alike."""
    here = state.counts.at(stage)
    future = jnp.where(here.visits > 0, here.expect(next_values, stage), next_values.mean())
    return here.mean_rewards + state.bonuses[stage] + future


def successors(counts: rl.Counts) -> Array:
    """The state in each slot [S, A, G] of pooled counts."""
    shape = counts.sparse().shape
    states = counts.listed(jnp.arange(shape[0], dtype=float))
    return jnp.broadcast_to(states.astype(jnp.int32), shape)


def seen_so_far(counts: rl.Counts, trajectory: rl.Trajectory) -> Array:
    """The slots [H, G] of each step's row, with this episode's steps up to that one counted."""
    stages, states, actions = trajectory.rows
    slots = counts.sparse()
    reached = trajectory.slots[:, None] == jnp.arange(slots.shape[-1])[None]
    if slots.ndim == 4:
        return slots[stages, states, actions] + reached
    rows = states * slots.shape[1] + actions
    earlier = (rows[:, None] == rows[None]) & (stages[:, None] >= stages[None])
    return slots[states, actions] + (earlier[..., None] & reached[None]).sum(1)


class StoredBonusVI(rl.Agent):
    """UCB-VI as rlberry runs it: V is capped at H, and Q not at all.

    A bonus is set when its row is visited, and only for that stage. So with pooled counts each
    stage must still try every row for itself.
    """

    bonus: str = struct.field(pytree_node=False, default="simplified")
    pooled: bool = struct.field(pytree_node=False, default=True)

    def pools_stages(self, spec: rl.Spec) -> bool:
        return self.pooled

    def init(self, key: Array, spec: rl.Spec) -> Model:
        if self.bonus not in ("simplified", "hoeffding"):
            raise ValueError(f"bonus must be 'simplified' or 'hoeffding', not {self.bonus!r}.")
        return Model(rl.Counts.create(spec, self.pooled), ceiling(spec), None)

    def plan(self, key: Array, state: Model, spec: rl.Spec, episode: Array) -> rl.Plan:
        def backup(state: Model, next_values: Array, stage: Array) -> Array:
            return with_bonus(state, jnp.minimum(next_values, spec.horizon), stage)

        return rl.backward_induction(None, spec, backup, state)

    def update(
        self, key: Array, state: Model, spec: rl.Spec, episode: Array, trajectory: rl.Trajectory
    ) -> Model:
        visits, left = seen_so_far(state.counts, trajectory).sum(-1), steps_left(spec)
        if self.bonus == "hoeffding":
            bonus = left / (2 * jnp.sqrt(visits))
        else:
            bonus = simplified_bonus(visits, left)
        return _counted(state, trajectory, bonus)


def _counted(state: Model, trajectory: rl.Trajectory, bonus: Array) -> Model:
    bonuses = state.bonuses.at[trajectory.rows].set(bonus)
    return Model(state.counts.update(trajectory), bonuses, state.values)


class BernsteinModel(NamedTuple):
    model: Model
    q_values: Array  # [H, S, A]; the plan, made in `update` so that the next bonuses can read it


class BernsteinVI(rl.Agent):
    """Pooled `StoredBonusVI` with `sqrt(Var V/n) + (H - h)/n`, for the V last played."""

    def pools_stages(self, spec: rl.Spec) -> bool:
        return True

    def init(self, key: Array, spec: rl.Spec) -> BernsteinModel:
        return BernsteinModel(StoredBonusVI().init(key, spec), ceiling(spec))

    def plan(self, key: Array, state: BernsteinModel, spec: rl.Spec, episode: Array) -> rl.Plan:
        return greedy_plan(spec, state.q_values)

    def update(
        self,
        key: Array,
        state: BernsteinModel,
        spec: rl.Spec,
        episode: Array,
        trajectory: rl.Trajectory,
    ) -> BernsteinModel:
        (stages, states, actions), left = trajectory.rows, steps_left(spec)
        seen = seen_so_far(state.model.counts, trajectory)
        visits = seen.sum(-1)
        shares = seen / visits[:, None]
        following = jnp.minimum(stages + 1, spec.horizon - 1)[:, None]
        values = state.q_values[following, successors(state.model.counts)[states, actions]].max(-1)
        values = jnp.minimum(values, spec.horizon)
        deviations = values - (shares * values).sum(-1, keepdims=True)
        variance = jnp.where(left > 1, (shares * deviations**2).sum(-1), 0)
        bonus = jnp.minimum(jnp.sqrt(variance / visits) + left / visits, left)
        model = _counted(state.model, trajectory, bonus)
        return BernsteinModel(model, StoredBonusVI().plan(key, model, spec, episode).q_values)


class PooledGreedyVI(rl.Agent):
    """`greedy_ucbvi` with pooled counts, and with bonuses stored as in `StoredBonusVI`."""

    def pools_stages(self, spec: rl.Spec) -> bool:
        return True

    def init(self, key: Array, spec: rl.Spec) -> Model:
        values = jnp.pad(ceiling(spec)[..., 0], ((0, 1), (0, 0)))
        return Model(rl.Counts.create(spec, True), ceiling(spec), values)

    def plan(self, key: Array, state: Model, spec: rl.Spec, episode: Array) -> rl.Plan:
        def backup(state: Model, next_values: Array, stage: Array) -> Array:
            return with_bonus(state, state.values[stage + 1], stage)

        return rl.backward_induction(None, spec, backup, state)

    def update(
        self, key: Array, state: Model, spec: rl.Spec, episode: Array, trajectory: rl.Trajectory
    ) -> Model:
        (stages, states, _), (counts, bonuses, values) = trajectory.rows, state
        # `with_bonus` again, but only in the H states that were visited.
        listed = values[stages[:, None, None] + 1, successors(counts)[states]]
        future = (counts.frequencies[states] * listed).sum(-1)
        future = jnp.where(counts.visits[states] > 0, future, values[1:].mean(-1, keepdims=True))
        best = (counts.mean_rewards[states] + bonuses[stages, states] + future).max(-1)
        values = values.at[stages, states].set(jnp.minimum(values[stages, states], best))
        bonus = simplified_bonus(seen_so_far(counts, trajectory).sum(-1), steps_left(spec))
        return _counted(Model(counts, bonuses, values), trajectory, bonus)


class PooledCounts(rl.Agent):
    """The base of the agents whose whole state is their pooled counts."""

    def pools_stages(self, spec: rl.Spec) -> bool:
        return True

    def init(self, key: Array, spec: rl.Spec) -> rl.Counts:
        return rl.Counts.create(spec, True)

    def update(
        self, key: Array, state: rl.Counts, spec: rl.Spec, episode: Array, trajectory: rl.Trajectory
    ) -> rl.Counts:
        return state.update(trajectory)


class BonusNoiseVI(PooledCounts):
    """RLSVI as rlberry runs it: the noise's deviation is the simplified bonus, uncapped.

    Each row starts with one imagined visit, which pays 0 and leads to every state alike.
    """

    def plan(self, key: Array, state: rl.Counts, spec: rl.Spec, episode: Array) -> rl.Plan:
        share = 1 / (state.visits + 1)
        # Twice, since rlberry adds the estimate to a draw that is already centred on it.
        rewards = 2 * state.total_rewards * share
        weights, root = state.sparse() * share[..., None], jnp.sqrt(share)

        def backup(counts: rl.Counts, next_values: Array, stage: Array) -> Array:
            values = jnp.minimum(next_values, spec.horizon)
            future = (weights * counts.listed(values)).sum(-1) + share * values.mean()
            noise = jax.random.normal(jax.random.fold_in(key, stage), share.shape)
            return rewards + (root + (spec.horizon - stage) * share) * noise + future

        return rl.backward_induction(None, spec, backup, state)


class BestOfPSRL(PooledCounts):
    """`opsrl` with `psrl`'s prior of 1/S on each next state, for rewards that are 0 or 1.

    Before it is normalized, a draw is Gamma(n) on each successor seen, plus Exp(1) times a draw
    from the prior. The latter is made by breaking sticks, and the last atom takes what is left.
    That keeps its mean, and overstates its variance by a share of `3^(1 - atoms)`.
    """

    samples: int = struct.field(pytree_node=False, default=8)
    atoms: int = struct.field(pytree_node=False, default=8)

    def plan(self, key: Array, state: rl.Counts, spec: rl.Spec, episode: Array) -> rl.Plan:
        keys = jax.random.split(key, 5)
        shape = spec.num_states, spec.num_actions, self.samples
        slots = state.sparse()[:, :, None]
        seen = rl.draws.gamma(keys[0], jnp.broadcast_to(slots, (*shape, slots.shape[-1])))
        mass = -jnp.log(jax.random.uniform(keys[1], shape, minval=1e-30))
        kept = jax.random.uniform(keys[2], (*shape, self.atoms - 1)).cumprod(-1)
        edges = jnp.concatenate([jnp.ones((*shape, 1)), kept, jnp.zeros((*shape, 1))], -1)
        total = (seen.sum(-1) + mass)[..., None]
        seen, sticks = seen / total, -jnp.diff(edges) * mass[..., None] / total
        # Not `randint`, which spends two draws on each.
        atoms = (jax.random.uniform(keys[3], sticks.shape) * spec.num_states).astype(jnp.int32)
        wins, visits = state.total_rewards[..., None], state.visits[..., None]
        rewards = rl.draws.beta(keys[4], jnp.broadcast_to(1 + wins, shape), 1 + visits - wins)

        def backup(counts: rl.Counts, next_values: Array, stage: Array) -> Array:
            future = (seen * counts.listed(next_values)[:, :, None]).sum(-1)
            return (rewards + future + (sticks * next_values[atoms]).sum(-1)).max(-1)

        return rl.backward_induction(None, spec, backup, state)
