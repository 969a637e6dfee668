"""LSVI-UCB on the features of a network that is trained on the agent's own Bellman targets."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxopt_rl.agents.epochs import Epochs, replanning
from jaxopt_rl.agents.linear.base import LinearOptimism, linear_options
from jaxopt_rl.agents.linear.encoder import Encoder, descend, inputs_of, random_weights
from jaxopt_rl.agents.options import tie_key
from jaxopt_rl.core import checks, threefry
from jaxopt_rl.linear.regression import Regression
from jaxopt_rl.mdp.interface import Spec, Trajectory, stage_axis
from jaxopt_rl.mdp.limits import check_size
from jaxopt_rl.planning.induction import Plan


class Learned(struct.PyTreeNode):
    """A network, and the regressions that are its last layer."""

    weights: Any  # the network's, as flax keeps them
    features: Float[Array, "S D"]  # its output for each state
    regression: Regression


class NeuralState(struct.PyTreeNode):
    """The state of `neural_lsvi_ucb`."""

    learned: Learned
    replay: Trajectory | None  # episode k is row k % memory; None if the network is frozen


def _runs_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a function from `xla.lanes`: these matrices are large enough for library products."""
    return jax.checkpoint(function, prevent_cse=False)


def _remember(replay: Trajectory, trajectory: Trajectory, row: Array) -> Trajectory:
    def write(rows: Array, new: Array) -> Array:
        return lax.dynamic_update_index_in_dim(rows, new.astype(rows.dtype), row, 0)

    return jax.tree.map(write, replay, trajectory.replace(slots=trajectory.slots[:0]))


class NeuralLSVIUCB(LinearOptimism, engine="xla", trusted=True):
    learning_rate: ArrayLike
    dim: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    period: int = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    memory: int = struct.field(pytree_node=False)
    frozen: bool = struct.field(pytree_node=False)

    def init(self, key: Array, spec: Spec) -> NeuralState:
        for what, shape in self._tables(spec).items():
            check_size(f"neural_lsvi_ucb's {what}", *shape)
        encoder, inputs = Encoder(self.width, self.dim), inputs_of(spec)
        weights = random_weights(key, encoder, inputs)
        features = _runs_first(encoder.apply)(weights, inputs)
        learned = Learned(weights, features, super().init(key, spec.replace(features=features)))
        if self.frozen:
            return NeuralState(learned, None)
        states = jnp.zeros((self.memory, spec.horizon + 1), jnp.int32)
        steps = states[:, 1:]
        return NeuralState(learned, Trajectory(states, steps, steps.astype(float), steps[:, :0]))

    def plan(self, key: Array, state: NeuralState, spec: Spec, episode: Array) -> Plan:
        return _runs_first(self._plan)(key, state.learned, spec)

    def update(
        self, key: Array, state: NeuralState, spec: Spec, episode: Array, trajectory: Trajectory
    ) -> NeuralState:
        learned, replay, due = state.learned, state.replay, jnp.bool(False)
        regression = _runs_first(Regression.add)(learned.regression, learned.features, trajectory)
        learned = learned.replace(regression=regression)
        if replay is not None:
            replay = _remember(replay, trajectory, episode % self.memory)
            held, due = jnp.minimum(episode + 1, self.memory), (episode + 1) % self.period == 0
            train = _runs_first(lambda learned: self._train(key, learned, spec, replay, held))
            learned = lax.cond(due, train, lambda learned: learned, learned)
        anchor = _runs_first(lambda x: x.anchor(episode, spec.horizon, force=due))
        return NeuralState(learned.replace(regression=anchor(learned.regression)), replay)

    def bonuses(self, state: NeuralState, spec: Spec, plan: Plan) -> Array:
        spec = spec.replace(features=state.learned.features)
        return self._local_bonuses(state.learned.regression.estimate().spanned(), spec, cover=0)

    def _plan(self, key: Array, learned: Learned, spec: Spec) -> Plan:
        spec = spec.replace(features=learned.features)
        return self._plan_locally(
            tie_key(key, self.ties), learned.regression.estimate().spanned(), spec, 0
        )

    def _train(
        self, key: Array, learned: Learned, spec: Spec, replay: Trajectory, held: Array
    ) -> Learned:
        """Move the features towards the targets, then fit the last layer to them anew."""
        encoder, inputs = Encoder(self.width, self.dim), inputs_of(spec)
        heads, ahead = self._targets(learned, spec)

        def loss(weights: Any, batch: Array) -> Array:
            episodes, stages = jnp.divmod(batch, spec.horizon)
            states, following = replay.states[episodes, stages], replay.states[episodes, stages + 1]
            targets = ahead[following]
            if not self.known_rewards:
                targets += replay.rewards[episodes, stages][:, None]
            features = jnp.asarray(encoder.apply(weights, inputs[states]))
            fitted = (features[:, None] * heads[replay.actions[episodes, stages]]).sum(-1)
            # In a pooled model, a step taken at one stage is a sample for all of them.
            pooled = not stage_axis(spec, self.pooled)
            counts = pooled | (stages[:, None] == jnp.arange(spec.horizon)[None])
            return jnp.where(counts, (fitted - targets) ** 2, 0).mean()

        draws = (threefry.bits(key, (self.steps, self.batch_size)) >> 1).astype(jnp.int32)
        weights = descend(loss, learned.weights, draws % (held * spec.horizon), self.learning_rate)
        features = jnp.asarray(encoder.apply(weights, inputs))
        empty = super().init(key, spec.replace(features=features))
        return Learned(weights, features, empty.refit(features, replay, held))

    def _targets(
        self, learned: Learned, spec: Spec
    ) -> tuple[Float[Array, "A H D"], Float[Array, "S H"]]:
        """Each stage's last layer, and the optimistic `V_{h+1}` that it was fitted to."""
        estimate, spec = (
            learned.regression.estimate().spanned(),
            spec.replace(features=learned.features),
        )
        q_values = self._plan_locally(None, estimate, spec, cover=0).q_values
        assert q_values is not None
        ahead = jnp.pad(q_values[1:].max(-1), ((0, 1), (0, 0)))
        paid = not self.known_rewards
        heads = jax.vmap(lambda h, v: estimate.at(h).weights(v, rewards=paid), out_axes=1)
        return heads(jnp.arange(spec.horizon), ahead), ahead.T

    def _tables(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        """The shapes of the largest arrays outside the regressions."""
        inputs, widest = jax.eval_shape(inputs_of, spec).shape[1], max(self.width, self.dim)
        tables: dict[str, tuple[int, ...]] = {
            "network": (max(inputs, widest), self.width),
            "activations": (spec.num_states, max(self.width, spec.num_actions * self.dim)),
        }
        training = {
            "memory": (self.memory, spec.horizon, self.dim),
            "batches": (self.batch_size, max(self.steps, inputs, widest, spec.horizon * self.dim)),
        }
        return tables if self.frozen else tables | training


def neural_lsvi_ucb(
    ridge: ArrayLike | str = "scaled",
    beta: ArrayLike | None = None,
    *,
    dim: int = 16,
    width: int = 32,
    period: int = 16,
    steps: int = 32,
    batch_size: int = 32,
    memory: int = 1024,
    learning_rate: ArrayLike = 3e-3,
    frozen: bool = False,
    scale: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    known_rewards: bool = False,
    pooled: bool | None = None,
    ties: str = "random",
    replan: ArrayLike | None = None,
) -> NeuralLSVIUCB | Epochs:
    """LSVI-UCB on learned features. It has no guarantee, and needs a `scale` well below 1.

    A network maps a state's observation to features. An MDP without observations gives it its
    features, or one-hot ones. Each training lowers `(phi(x).theta_{h,a} - r - V_{h+1}(x'))^2` by
    Adam, with the last layer theta and the optimistic values V held fixed. The regressions and
    their ellipsoids are then rebuilt on the new features. The radius is that of `eleanor`.

    Args:
        ridge: the regressions' regularizer. "scaled" is `clip(scale, 1e-4, 1)^2`.
        beta: a number replaces the self-normalized width. `scale` multiplies either.
        dim: the number of features, which have norm 1.
        width: rectified hidden units.
        period: episodes between trainings.
        steps: of Adam, in each training.
        batch_size: transitions in each step.
        memory: episodes kept. Each training forgets older ones.
        learning_rate: Adam's.
        frozen: keep the first, random features, and forget nothing.
        scale: multiplies the radius.
        delta: the confidence level in the radius.
        known_rewards: plan with the true mean rewards.
        pooled: share statistics among stages. By default, if the MDP is stationary.
        ties: "random", or "first" for the lowest action.
        replan: keep each plan until the data have grown by this factor, as `rl.Epochs` does.

    Returns:
        An agent. Its state has `learned`, with the network's `weights`, its `features` [S, D] and
        their `regression`; and `replay`, a trajectory with a leading axis `memory`.
    """
    agent = NeuralLSVIUCB(
        dim=checks.integer("dim", dim),
        width=checks.integer("width", width),
        period=checks.integer("period", period, 1, 2**31 - 1),
        steps=checks.integer("steps", steps),
        batch_size=checks.integer("batch_size", batch_size),
        memory=checks.integer("memory", memory),
        learning_rate=checks.number("learning_rate", learning_rate, 0),
        frozen=checks.flag("frozen", frozen),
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
