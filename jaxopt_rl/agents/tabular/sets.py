"""A confidence set on all rows of one stage, in the quickest form that heeds its overrides."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxopt_rl.agents.counts import Counts
from jaxopt_rl.confidence import L1, Bernstein, ChiSquared, ForwardKL, ReverseKL
from jaxopt_rl.confidence.base import ConfidenceSet, overrides
from jaxopt_rl.confidence.rows import Rows
from jaxopt_rl.core.tables import at_stage
from jaxopt_rl.mdp.dynamics import to_states
from jaxopt_rl.mdp.model import MDP

BUILT_IN = L1(), Bernstein(), ForwardKL(), ReverseKL(), ChiSquared()
_ON_SUPPORT = L1(), ReverseKL()  # their best models add mass to no unlisted state but the best
# These need every state, but can meet the unlisted ones all at once. That pays in a larger MDP.
_SPARSE, _DENSE_STATES = (Bernstein.conjugate_rows, ChiSquared.conjugate_rows), 12


def centers(confidence: ConfidenceSet, here: Counts) -> Float[Array, "... S"]:
    return jnp.vectorize(confidence.center, signature="(s)->(s)")(here.dense())


def apply(
    confidence: ConfidenceSet, method: str, here: Counts, values: Array, size: Array
) -> tuple[Array, Array, Array]:
    """Each row's `center.values` and bonus, and whether they count.

    `method` is "conjugate", "bound" or "leading", and `size` is its last argument. A row without
    visits does not count, unless a user's code gives NaN there, which must not be hidden.
    """
    counted, fast = here.visits > 0, f"{method}_rows"
    if overrides(confidence, method, after=fast):
        unsmoothed = method == "leading"
        center = centers(ConfidenceSet() if unsmoothed else confidence, here)
        rows = Rows(values[None, None], center, values)
        one_row = jnp.vectorize(getattr(confidence, method), excluded={0}, signature="(s),()->()")
        bonus = one_row(values, center, size)
        counted |= jnp.isnan(bonus)
    else:
        rows = _rows(confidence, method, here, values)
        bonus = getattr(confidence, fast)(rows, size)
    if confidence not in BUILT_IN:  # a user's radius may be NaN, or negative
        bonus, counted = jnp.where(size >= 0, bonus, jnp.nan), counted | ~(size >= 0)
    return rows.mean, bonus, counted


def weighs_every_state(confidence: ConfidenceSet, method: str) -> bool:
    """Whether the method costs S for each row, however few next states the row has seen."""
    fast = f"{method}_rows"
    if overrides(confidence, method, after=fast) or _recentered(confidence, fast):
        return True
    if method == "bound":
        return type(confidence).bound_rows is Bernstein.bound_rows
    return _needs_all_states(confidence) and not _joins_unlisted(confidence)


def drift(confidence: ConfidenceSet, here: Counts, values: Array, own: Array) -> Array:
    """`center.values` less each row's `own` value, which rounds far less than the mean does."""
    rows = _rows(confidence, "bound", here, values)
    listed = (rows.mass * (rows.values - own[..., None])).sum(-1)
    if rows.floor is None:
        return listed
    return listed + rows.floor * len(values) * (values.mean() - own)


def maximizers(
    confidence: ConfidenceSet, here: Counts, values: Array, radius: Array
) -> Float[Array, "S A S"]:
    """Each row's best model. Without visits it leads to the best state."""
    rows = Rows(values[None, None], centers(confidence, here), values)
    if confidence in _ON_SUPPORT and here.sparse().shape[-1] + 1 < len(values):
        best = _sparse_maximizers(confidence, here, values, radius)
    elif overrides(confidence, "maximizer", after="maximizer_rows"):
        one_row = jnp.vectorize(confidence.maximizer, excluded={0}, signature="(s),()->(s)")
        best = one_row(values, rows.mass, radius)
    else:
        best = confidence.maximizer_rows(rows, radius)
    best = jnp.where(here.visits[..., None] > 0, best, rows.best_vertex())
    return best if confidence in BUILT_IN else jnp.where(radius[..., None] >= 0, best, jnp.nan)


def _sparse_maximizers(
    confidence: ConfidenceSet, here: Counts, values: Array, radius: Array
) -> Float[Array, "S A S"]:
    """Each row's problem has only its listed states, and the best of all as one more."""

    def one_row(listed: Array, mass: Array, radius: Array) -> Array:
        worth = jnp.append(listed, values.max())
        return confidence.maximizer_rows(Rows(worth, jnp.append(mass, 0), worth), radius)

    each = jnp.vectorize(one_row, signature="(g),(g),()->(h)")
    best = each(here.listed(values), here.frequencies, radius)
    on_top = jax.nn.one_hot(values.argmax(), len(values))[None, None]
    return here.spread(best[..., :-1]) + best[..., -1:] * on_top


def _rows(confidence: ConfidenceSet, method: str, here: Counts, values: Array) -> Rows:
    """Each row's center. It lists all S states only if the method cannot do with fewer."""
    if method == "leading":
        return here.rows(values)
    exact = method == "conjugate" and _needs_all_states(confidence)
    if _joins_unlisted(confidence):
        exact &= len(values) <= max(_DENSE_STATES, 2 * here.sparse().shape[-1])
    if exact or _recentered(confidence, f"{method}_rows"):
        return Rows(values[None, None], centers(confidence, here), values)
    return here.rows(values, confidence.smoothing)


def _needs_all_states(confidence: ConfidenceSet) -> bool:
    return bool(confidence.needs_all_states or confidence.smoothing)


def _joins_unlisted(confidence: ConfidenceSet) -> bool:
    return type(confidence).conjugate_rows in _SPARSE and "conjugate_rows" not in vars(confidence)


def _recentered(confidence: ConfidenceSet, method: str) -> bool:
    """Whether the center may be one that the method's sparse form does not expect."""
    moved = type(confidence).center is not ConfidenceSet.center or "center" in vars(confidence)
    return moved or overrides(confidence, "smoothing", after=method)


def distances(
    confidence: ConfidenceSet, here: Counts, mdp: MDP, stage: Array
) -> Float[Array, "S A"]:
    """The divergence of each true row from its center."""
    truth = at_stage(mdp.dynamics.probabilities, stage, 3)
    fast = "divergence_rows"
    if overrides(confidence, "divergence", after=fast) or _recentered(confidence, fast):
        successors = mdp.dynamics.successors
        listed = None if successors is None else at_stage(successors, stage, 3)
        one_row = jnp.vectorize(confidence.divergence, signature="(s),(s)->()")
        return one_row(to_states(truth, listed, mdp.num_states), centers(confidence, here))
    # Unlisted states are alike, so they count as one.
    smoothing, unlisted = confidence.smoothing, mdp.num_states - truth.shape[-1]
    one_more = (0, 0), (0, 0), (0, 1)
    weights = jnp.pad(here.sparse() + smoothing, one_more, constant_values=smoothing * unlisted)
    center = weights / weights.sum(-1, keepdims=True)
    return confidence.divergence_rows(jnp.pad(truth, one_more), center)
