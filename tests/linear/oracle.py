"""Linear agents in float64 NumPy, and ELEANOR's optimum on cases small enough to enumerate.

The oracle shares no code with the agent. It fits the regressions to the raw history in float64,
lists every deterministic policy, and solves a cone program for each one that could still win.
"""

import itertools
from typing import Any, NamedTuple

import cvxpy as cp
import jax
import numpy as np

import jaxopt_rl as rl

STATES, ACTIONS, HORIZON, DIM, EPISODES = 4, 2, 3, 3, 8
FORMS = ("factored", "state_action", "one_hot")
TOLERANCE = 1e-4  # the agent computes in float32


class Model(NamedTuple):
    """A least-squares model. G counts the regressions of one stage."""

    features: np.ndarray  # [S, A, G, D]: zero but for the regression that the pair belongs to
    gram: np.ndarray  # [H, G, D, D]
    transitions: np.ndarray  # [H, S, A, S]
    rewards: np.ndarray  # [H, S, A]


class Case(NamedTuple):
    features: np.ndarray
    history: rl.Trajectory  # with a leading axis of episodes
    radius: float


class Optimum(NamedTuple):
    value: float  # the greatest start value over all shifts
    bound: float  # the same if policies need not be greedy


def fit(features: Any, num_actions: int, history: Any, ridge: float, pooled: bool) -> Model:
    """Ridge regressions of the next state and the reward, with a row for every step taken."""
    features = np.asarray(features, float)
    if features.ndim == 2:
        blocks = np.einsum("sd,ag->sagd", features, np.eye(num_actions))
    else:
        blocks = features[:, :, None]
    states, actions = np.asarray(history.states), np.asarray(history.actions)
    rows = blocks[states[:, :-1], actions]
    following = np.eye(len(features))[states[:, 1:]]
    targets = np.concatenate([following, np.asarray(history.rewards)[..., None]], axis=-1)
    gram = np.einsum("khgi,khgj->hgij", rows, rows)
    sums = np.einsum("khgi,kht->hgit", rows, targets)
    if pooled:
        gram, sums = (np.broadcast_to(x.sum(0), x.shape) for x in (gram, sums))
    gram = gram + ridge * np.eye(features.shape[-1])
    fitted = np.einsum("sagd,hgdt->hsat", blocks, np.linalg.solve(gram, sums))
    return Model(blocks, gram, fitted[..., :-1], fitted[..., -1])


def norms(model: Model) -> np.ndarray:
    """`||phi||_{Sigma^-1}` as [H, S, A]."""
    inverse = np.linalg.inv(model.gram)
    return np.sqrt(np.einsum("sagi,hgij,sagj->hsa", model.features, inverse, model.features))


def q_values(model: Model, bonus: np.ndarray, clip: bool = False) -> np.ndarray:
    """Value iteration with `bonus` [..., H, S, A] added to the rewards."""
    q, values = np.zeros(bonus.shape), np.zeros(bonus.shape[-2])
    for left, h in enumerate(reversed(range(len(model.gram))), 1):
        ahead = np.einsum("sat,...t->...sa", model.transitions[h], values)
        hopeful = model.rewards[h] + bonus[..., h, :, :] + ahead
        q[..., h, :, :] = np.clip(hopeful, 0, left) if clip else hopeful
        values = q[..., h, :, :].max(-1)
    return q


def shifted_value(model: Model, shifts: np.ndarray) -> np.ndarray:
    """F(B): the value of state 0 once `shifts` [..., H, G, D] are added to the weights."""
    bonus = np.einsum("sagd,...hgd->...hsa", model.features, shifts)
    return q_values(model, bonus)[..., 0, 0, :].max(-1)


def oracle(model: Model, radius: float) -> Optimum:
    """The maximum of F over `||B||_Sigma <= radius`, from state 0."""
    horizon, num_states, num_actions = model.rewards.shape
    choices = itertools.product(range(num_actions), repeat=1 + (horizon - 1) * num_states)
    # Only state 0 acts at the first stage, so the others copy it.
    policies = np.pad(list(choices), ((0, 0), (num_states - 1, 0)), mode="edge")
    policies = policies.reshape(-1, horizon, num_states)
    bounds, shifts = _best_without_greed(model, radius, policies)
    best = shifted_value(model, shifts).max()
    for index in np.argsort(-bounds):
        if bounds[index] <= best + 1e-7:
            break
        best = max(best, _best_while_greedy(model, radius, policies[index]))
    return Optimum(best, bounds.max())


def _best_without_greed(model: Model, radius: float, policies: np.ndarray) -> tuple[Any, Any]:
    """A policy's value is affine in the shifts: its maximum, and the shifts that attain it."""
    _, num_states, num_actions = model.rewards.shape
    mass, values, shifts = np.eye(num_states)[[0]], np.zeros(len(policies)), []
    for h, inverse in enumerate(np.linalg.inv(model.gram)):
        pairs = mass[..., None] * np.eye(num_actions)[policies[:, h]]
        expected = np.einsum("psa,sagd->pgd", pairs, model.features)
        direction = np.einsum("gij,pgj->pgi", inverse, expected)
        size = np.sqrt((direction * expected).sum(-1, keepdims=True))
        values += (pairs * model.rewards[h]).sum((1, 2)) + radius * size.sum((1, 2))
        shifts.append(radius * direction / np.where(size > 0, size, 1))
        mass = np.einsum("psa,sat->pt", pairs, model.transitions[h])
    return values, np.stack(shifts, axis=1)


def _best_while_greedy(model: Model, radius: float, policy: np.ndarray) -> float:
    """The same maximum over the shifts that make the policy greedy."""
    horizon, num_states, num_actions = model.rewards.shape
    # Unit vectors x stand for the shifts radius L^-T x. Values are rows that multiply (x, 1).
    roots = np.linalg.inv(np.linalg.cholesky(model.gram))
    slopes = radius * np.einsum("hgij,sagj,hk->hsakgi", roots, model.features, np.eye(horizon))
    slopes = slopes.reshape(horizon, num_states, num_actions, -1)
    paid = np.concatenate([slopes, model.rewards[..., None]], axis=-1)
    values, margins = np.zeros((num_states, paid.shape[-1])), []
    for h in reversed(range(horizon)):
        q = paid[h] + model.transitions[h] @ values
        values = q[np.arange(num_states), policy[h]]
        margins.append((values[:, None] - q)[: num_states if h else 1].reshape(-1, q.shape[-1]))
    x = cp.Variable((horizon * model.gram.shape[1], model.gram.shape[-1]))
    point = cp.hstack([cp.vec(x, order="C"), 1])
    # Greed is a penalty, so every program is feasible. A step that is not greedy gains at most its
    # margin times its |occupancy|, which is far below this price.
    objective = values[0] @ point + 100 * cp.min(np.vstack(margins) @ point)
    problem = cp.Problem(cp.Maximize(objective), [cp.norm(x, axis=1) <= 1])
    return problem.solve(cp.CLARABEL, tol_gap_abs=1e-6, tol_gap_rel=1e-6, tol_feas=1e-7)


def draw_case(seed: int, form: str) -> Case:
    """A random linear MDP's features, a few episodes of random actions in it, and a radius."""
    rng = np.random.default_rng(seed)
    kind = "factored" if form == "one_hot" else form
    mdp = rl.envs.linear_mdp(STATES, ACTIONS, DIM, HORIZON, seed, form=kind)
    features = np.eye(STATES) if form == "one_hot" else np.asarray(mdp.features)
    return Case(features, explore(rng, mdp, EPISODES), 10 ** rng.uniform(-1, 0.5))


def explore(rng: np.random.Generator, mdp: rl.MDP, num_episodes: int) -> rl.Trajectory:
    """Episodes of uniformly random actions from state 0, with rewards of 0 or 1."""
    shape = num_episodes, mdp.horizon
    transitions, means = mdp.to_arrays()
    edges = np.broadcast_to(transitions, (mdp.horizon, *transitions.shape[-3:])).cumsum(-1)
    means = np.broadcast_to(means, edges.shape[:-1])
    actions = rng.integers(mdp.num_actions, size=shape, dtype=np.int32)
    states, rewards = np.zeros((num_episodes, mdp.horizon + 1), np.int32), np.zeros(shape)
    for h in range(mdp.horizon):
        row = h, states[:, h], actions[:, h]
        states[:, h + 1] = (edges[row][:, :-1] <= rng.random((num_episodes, 1))).sum(-1)
        rewards[:, h] = rng.random(num_episodes) < means[row]
    return rl.Trajectory(states, actions, rewards, states[:, 1:])


@jax.jit
def plan_after(agent: rl.Agent, spec: rl.Spec, history: rl.Trajectory) -> rl.Plan:
    """What the agent plans once it has seen these episodes."""
    key, episodes = jax.random.key(0), np.arange(len(history.actions))

    def learn(state: Any, step: tuple[Any, rl.Trajectory]) -> tuple[Any, None]:
        return agent.update(key, state, spec, *step), None

    state, _ = jax.lax.scan(learn, agent.init(key, spec), (episodes, history))
    return agent.plan(key, state, spec, len(episodes))


def search(cases: list[Case], **options: Any) -> list[rl.Plan]:
    """ELEANOR's plan in each case."""
    spec = rl.envs.linear_mdp(STATES, ACTIONS, DIM, HORIZON).spec(EPISODES)
    return [
        plan_after(
            rl.agents.eleanor(beta=case.radius, pooled=False, **options),
            spec.replace(features=case.features),
            case.history,
        )
        for case in cases
    ]


def start_values(plans: list[rl.Plan]) -> np.ndarray:
    return np.array([np.asarray(plan.q_values)[0, 0].max() for plan in plans])
