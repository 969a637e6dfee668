"""The contract of a confidence set. Section 2 of docs/theory.md has the mathematics."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rl.confidence.arithmetic import ratio, sqrt
from jaxopt_rl.confidence.rows import Rows


class ConfidenceSet:
    """The distributions q with `divergence(q, center) <= radius` (Neu & Pike-Burke 2020).

    A subclass defines `width` and `conjugate` on one row, and `rl.agents.optimistic` makes it an
    agent. `bound`, `maximizer` and `divergence` are optional: they unlock `bonus="bound"`,
    `rl.certify` and the diagnostics `covered` and `widths`.

    A method `name_rows` is an optional, faster form of `name` over many sparse `Rows`. Either one
    suffices. Agents use the faster form unless `name` comes from a more derived class, so an
    override always takes effect.

    Args:
        radius: a function of `(visits, num_states, log_term)` that replaces `width`. An agent's
            `scale` applies to it too, unless it has a parameter `scale` of its own.

    Attributes:
        smoothing: added to the count of every next state to form the center.
        scale_power: an agent multiplies the width by `scale ** scale_power`. 2 suits a bonus that
            grows as the radius's square root.
        needs_all_states: whether `conjugate_rows` must get rows that list every state.

    Example:
        >>> class Mixture(rl.confidence.ConfidenceSet):  # (1 - radius) center + radius anything
        ...     def width(self, visits, num_states, log_term):
        ...         return jnp.minimum(jnp.sqrt(num_states * log_term / visits), 1)
        ...     def conjugate(self, values, center, radius):
        ...         return radius * (values.max() - center @ values)
        >>> agent = rl.agents.optimistic(Mixture())
    """

    smoothing: float = 0.0
    scale_power: int = 2
    needs_all_states: bool = True
    _rule: Callable[..., Array] | None = None

    def __init__(self, radius: Callable[..., Array] | None = None) -> None:
        if radius is not None and not callable(radius):
            raise ValueError(
                f"radius must be a function of (visits, num_states, log_term), not {radius!r}."
            )
        self._rule = radius

    def width(self, visits: Array, num_states: int, log_term: Array) -> Array:
        """A radius that misses the true row with probability at most `exp(-log_term)`.

        Args:
            visits: the row's N, a float of at least 1.
            num_states: S.
            log_term: `ln(3 S A H K/delta)` in an agent.

        Returns:
            The radius at scale 1.
        """
        raise _undefined(self, "width(visits, num_states, log_term)")

    def conjugate(self, values: ArrayLike, center: ArrayLike, radius: ArrayLike) -> Array:
        """`max (q - center).values` over the set: the exact exploration bonus.

        Args:
            values: of the next states, [S].
            center: a distribution, [S].
            radius: a number.

        Returns:
            A number between 0 and `max(values) - center.values`.

        Example:
            >>> print(rl.confidence.L1().conjugate([0.0, 1.0], [0.5, 0.5], 0.5))
            0.25
        """
        return _on_one_row(self, "conjugate_rows", values, center, radius)

    def bound(self, values: ArrayLike, center: ArrayLike, radius: ArrayLike) -> Array:
        """An upper bound on the conjugate, in closed form.

        Args:
            values: of the next states, [S].
            center: a distribution, [S].
            radius: a number.

        Returns:
            The bonus of `bonus="bound"`.
        """
        return _on_one_row(self, "bound_rows", values, center, radius)

    def maximizer(self, values: ArrayLike, center: ArrayLike, radius: ArrayLike) -> Array:
        """A distribution in the set that attains the conjugate.

        Args:
            values: of the next states, [S].
            center: a distribution, [S].
            radius: a number.

        Returns:
            Probabilities [S].
        """
        return _on_one_row(self, "maximizer_rows", values, center, radius)

    def leading(self, values: ArrayLike, center: ArrayLike, visits: ArrayLike) -> Array:
        """The bonus's order of magnitude, as the talk's table prints it. It is not a bound.

        Args:
            values: of the next states, [S].
            center: the observed frequencies, [S].
            visits: the row's N.

        Returns:
            The bonus of `bonus="leading"`: `sqrt(S Var/N)`, unless the set has its own.
        """
        return _on_one_row(self, "leading_rows", values, center, visits)

    def divergence(self, q: ArrayLike, center: ArrayLike) -> Array:
        """The least radius at which the set holds q.

        Args:
            q: a distribution, [S]. The built-in sets take leading axes too.
            center: another.

        Returns:
            A number, which may be infinite.
        """
        return self.divergence_rows(jnp.asarray(q, float), jnp.asarray(center, float))

    def center(self, counts: ArrayLike) -> Array:
        """The center of the set: the counts plus `smoothing`, normalized.

        Args:
            counts: of each next state, [S]. The built-in sets take leading axes too.

        Returns:
            Probabilities [S], which are uniform if there are no counts.
        """
        weights = jnp.asarray(counts, float) + self.smoothing
        total = weights.sum(-1, keepdims=True)
        return jnp.where(total > 0, ratio(weights, total), 1 / weights.shape[-1])

    def radius(
        self, visits: ArrayLike, *, num_states: int, log_term: ArrayLike, scale: ArrayLike = 1.0
    ) -> Array:
        """The radius that an agent uses: `width` times `scale ** scale_power`.

        Args:
            visits: of any number of rows. No visits count as one.
            num_states: S.
            log_term: as for `width`.
            scale: multiplies the leading term of the bonus.

        Returns:
            An array shaped like `visits`.
        """
        visits, log_term = jnp.maximum(jnp.asarray(visits, float), 1), jnp.asarray(log_term, float)
        if self._rule is None:
            width = jnp.vectorize(lambda n, log: self.width(n, num_states, log))(visits, log_term)
        elif "scale" in inspect.signature(self._rule).parameters:
            radius = self._rule(visits, num_states=num_states, log_term=log_term, scale=scale)
            return jnp.broadcast_to(radius, visits.shape)
        else:
            width = self._rule(visits, num_states=num_states, log_term=log_term)
        return jnp.broadcast_to(width * scale**self.scale_power, visits.shape)

    def conjugate_rows(self, rows: Rows, radius: Array) -> Array:
        """`conjugate` for many rows.

        The built-in sets take any rows. Agents give your own method rows that list every state if
        `needs_all_states` or `smoothing`.

        Args:
            rows: the centers and the values, with any leading axes.
            radius: one for each row.

        Returns:
            An array shaped like `radius`.
        """
        raise _undefined(self, "conjugate(values, center, radius)")

    def bound_rows(self, rows: Rows, radius: Array) -> Array:
        """`bound`, as `conjugate_rows` is `conjugate`. Rows may be sparse, and have a floor."""
        raise _undefined(self, "bound(values, center, radius)")

    def maximizer_rows(self, rows: Rows, radius: Array) -> Array:
        """`maximizer`, as `conjugate_rows` is `conjugate`. Sparse rows are refused."""
        raise _undefined(self, "maximizer(values, center, radius)")

    def leading_rows(self, rows: Rows, visits: Array) -> Array:
        """`leading`, as `conjugate_rows` is `conjugate`. Rows may be sparse."""
        return sqrt(len(rows.all_values) / visits * rows.variance)

    def divergence_rows(self, q: Array, center: Array) -> Array:
        """`divergence` along the last axis, on which the unlisted states may be joined in one."""
        raise _undefined(self, "divergence(q, center)")

    # Compiled programs are looked up by equality, so it must see a subclass's attributes.
    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self) or vars(other).keys() != vars(self).keys():
            return False
        return all(_same(value, vars(other)[name]) for name, value in vars(self).items())

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        shown = (f"{name}={x!r}" for name, x in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(shown)})"


def defines(confidence: ConfidenceSet, name: str) -> bool:
    """Whether the set has an optional method, in either form."""
    inherited = type(confidence).__mro__.index(ConfidenceSet)
    return min(_depth(confidence, name), _depth(confidence, f"{name}_rows")) < inherited


def overrides(confidence: ConfidenceSet, name: str, *, after: str) -> bool:
    """Whether `name` comes from a more derived class than `after`, which cannot know of it."""
    return _depth(confidence, name) < _depth(confidence, after)


def _depth(confidence: ConfidenceSet, name: str) -> int:
    owners = confidence, *type(confidence).__mro__
    return next(depth for depth, owner in enumerate(owners, -1) if name in vars(owner))


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if hasattr(one, "shape") or hasattr(other, "shape"):
        return np.array_equal(one, other)
    return one == other


def _undefined(confidence: ConfidenceSet, method: str) -> NotImplementedError:
    return NotImplementedError(f"{type(confidence).__name__} must define {method} for this.")


def _on_one_row(
    confidence: ConfidenceSet, method: str, values: ArrayLike, center: ArrayLike, size: ArrayLike
) -> Array:
    values, center, size = (jnp.asarray(x, float) for x in (values, center, size))
    if values.ndim != 1 or center.shape != values.shape or size.ndim:
        raise ValueError(
            "Expected one row: values [S], center [S] and a number, but the shapes are "
            f"{values.shape}, {center.shape} and {size.shape}. Use jax.vmap for many rows."
        )
    # A copy, since the cache keeps it and the user may go on to change the set.
    return _compiled(copy.copy(confidence), method, Rows(values, center, values), size)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(confidence: ConfidenceSet, method: str, rows: Rows, size: Array) -> Array:
    return getattr(confidence, method)(rows, size)
