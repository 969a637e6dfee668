"""The inverse of a Gram matrix, kept by Sherman-Morrison updates."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxopt_rl.core import checks, threefry
from jaxopt_rl.core.sums import Sum
from jaxopt_rl.core.tables import einsum
from jaxopt_rl.mdp.limits import check_size

ANCHOR_PERIOD = 256  # updates
_GROWTH = 8  # the mean eigenvalue of the stored Gram matrix at which its basis is renewed
_SWAMPED = 16  # its trace, per recent update, at which the recursion is the more accurate


class Ellipsoid(struct.PyTreeNode):
    """`Sigma = ridge I + sum phi phi'`, with norms and solves under its inverse.

    **Call `reanchor` about every 256 updates**, the first time too. In float32 the recursion
    drifts, and a Gram matrix that grows unattended loses its small eigenvalues.

    Three things keep it accurate. Sherman-Morrison acts on a square root of the inverse, so no
    norm is ever negative. Sums are compensated. And they are kept in a basis that `reanchor`
    renews, in which Sigma is well conditioned however collinear the features are.

    Example:
        >>> ellipsoid = rl.linear.Ellipsoid.create(dim=2, ridge=1.0).update([[1.0, 0.0]] * 3)
        >>> print(ellipsoid.norm(jnp.eye(2)).round(3))
        [0.5 1. ]
    """

    _basis: Float[Array, "Z D"]  # B: the stored sums are of z = B phi. Z is D, unless `spanning`.
    _rest: Float[Array, "U D"]  # the whitener in the D - Z directions that no row ever has
    _gram: Sum  # B Sigma B'
    _root: Float[Array, "Z Z"]  # R, with R'R = (B Sigma B')^-1
    _log_scale: Float[Array, ""]  # -2 ln det B
    _log_growth: Float[Array, ""]  # ln det(B Sigma B')
    _recent: Float[Array, ""]  # updates since the last anchor

    @classmethod
    def create(cls, dim: int, ridge: ArrayLike = 1.0) -> Self:
        """The ellipsoid before any data.

        Args:
            dim: D.
            ridge: the regularizer, above 0.

        Returns:
            `Sigma = ridge I`.
        """
        dim = checks.integer("dim", dim)
        check_size("An ellipsoid", dim, dim)
        return cls._in_frame(jnp.eye(dim), dim, ridge)

    @classmethod
    def spanning(cls, rows: Float[Array, "N D"], ridge: ArrayLike) -> Self:
        """`create`, for data that all come from these rows. With N below D, a step costs N^2."""
        count, dim = rows.shape
        if count >= dim:
            return cls.create(dim, ridge)
        return cls._in_frame(_frame(lax.stop_gradient(rows)), count, ridge)

    @classmethod
    def _in_frame(cls, frame: Float[Array, "D D"], size: int, ridge: ArrayLike) -> Self:
        ridge = jnp.asarray(checks.number("ridge", ridge, 0, strict=True), float)
        whitener, identity, zero = frame / jnp.sqrt(ridge), jnp.eye(size), jnp.zeros(())
        gram, log_scale = Sum(identity, jnp.zeros_like(identity)), len(frame) * jnp.log(ridge)
        return cls(whitener[:size], whitener[size:], gram, identity, log_scale, zero, zero)

    def stacked(self, *shape: int) -> Self:
        """Copies of this ellipsoid, along new leading axes."""
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*shape, *x.shape)), self)

    def update(self, features: Float[Array, "N D"], weights: ArrayLike | None = None) -> Self:
        """Add the rows of `features`, one after another. A row of zeros changes nothing.

        Args:
            features: [N, D], or one row.
            weights: one of at least 0 for each row, or one for all. By default 1.

        Returns:
            The ellipsoid of `Sigma + sum weight phi phi'`.
        """
        if self._rest.size:
            raise ValueError("This ellipsoid takes only its MDP's features: use Regression.update.")
        features = self._checked(features)
        rows = features.reshape(-1, features.shape[-1])
        if weights is not None:
            rows = rows * jnp.sqrt(row_weights(weights, len(rows)))[:, None]
        return self.add(self.coordinates(rows))

    @jax.jit
    def add(self, rows: Float[Array, "N Z"]) -> Self:
        """`update`, for rows that are already `coordinates`."""

        def add(root: Array, z: Array) -> tuple[Array, Array]:
            # With u = R z, this is R'R - (R'u)(R'u)'/(1 + u.u) in Potter's square-root form.
            u = einsum("ij,j->i", root, z)
            size = (u * u).sum()
            step = einsum("i,ij->j", u, root) / (1 + size + jnp.sqrt(1 + size))
            return root - u[:, None] * step[None, :], size

        root, sizes = lax.scan(add, self._root, rows)
        return self.replace(
            _gram=self._gram.add(einsum("ni,nj->ij", rows, rows)),
            _root=root,
            _log_growth=self._log_growth + jnp.log1p(sizes).sum(),
            _recent=self._recent + len(rows),
        )

    @jax.jit
    def reanchor(self) -> Self:
        """Rebuild the inverse from the compensated sums, which discards the recursion's drift."""
        return self.rebase()[0]

    @jax.jit
    def norm(self, features: Float[Array, "... D"]) -> Float[Array, " ..."]:
        """`sqrt(phi' Sigma^-1 phi)` for each row.

        Args:
            features: with any leading axes.

        Returns:
            An array with those axes.
        """
        white = einsum("ij,...j->...i", self.whitener, self._checked(features))
        return length(white, -1)

    @jax.jit
    def solve(self, vector: Float[Array, " D"]) -> Float[Array, " D"]:
        """`Sigma^-1 vector`."""
        white = einsum("ij,...j->...i", self.whitener, self._checked(vector))
        return einsum("...i,ij->...j", white, self.whitener)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "... D"]:
        """Draw from `N(0, Sigma^-1)`, as Thompson sampling does around its estimate.

        Args:
            key: a random key.
            shape: of the batch of draws.

        Returns:
            An array `[*shape, D]`.
        """
        noise = threefry.normal(key, (*shape, self._basis.shape[-1]))
        return einsum("...i,ij->...j", noise, self.whitener)

    @property
    def log_det(self) -> Float[Array, " ..."]:
        """`ln det Sigma`."""
        return self._log_scale + self._log_growth

    @property
    def whitener(self) -> Float[Array, "... D D"]:
        """W, with `W'W = Sigma^-1`."""
        return jnp.concatenate([self.spanned_whitener, self._rest], -2)

    @property
    def spanned_whitener(self) -> Float[Array, "... Z D"]:
        """The rows of W that are not orthogonal to all data."""
        return einsum("...ik,...kj->...ij", self._root, self._basis)

    def _checked(self, features: Array) -> Array:
        features, dim = jnp.asarray(features), self._basis.shape[-1]
        if features.shape[-1:] != (dim,):
            raise ValueError(
                f"features has shape {features.shape}, but its rows must have {dim} entries."
            )
        return features

    def coordinates(self, features: Float[Array, "N D"]) -> Float[Array, "N Z"]:
        """Rows z in the ellipsoid's own basis, where long sums of them keep their digits."""
        return einsum("ij,nj->ni", self._basis, features)

    def regress(self, sums: Float[Array, "... Z T"], whitener: Array) -> Float[Array, "... D T"]:
        """`Sigma^-1 sum phi y'`, from `sums = sum z y'` of `coordinates` z and targets y.

        The caller keeps the `whitener`, which is costly to form for each of many sums.
        """
        white = einsum("...ij,...jt->...it", self._root, sums)
        return einsum("...ij,...it->...jt", whitener[..., : white.shape[-2], :], white)

    def add_gram(self, gram: Float[Array, "D D"]) -> Self:
        """Add `sum z z'` of `coordinates`. The inverse is out of date until the next anchor."""
        identity = jnp.eye(len(gram))
        # A ridge too small to show beside this sum is raised, which keeps the matrix definite.
        floor = 8 * jnp.finfo(gram.dtype).eps * (gram * identity).sum()
        gram = gram + jnp.maximum(floor - 1, 0) * identity
        return self.replace(_gram=self._gram.add(gram), _recent=jnp.full((), jnp.inf))

    def rebase(self) -> tuple[Self, Float[Array, "D D"]]:
        """`reanchor`, and the change of basis that a caller must apply to sums of `coordinates`."""
        root, log_growth = _inverse_root(self._gram.total)
        identity = jnp.eye(len(root))
        trace = (self._gram.total * identity).sum()
        # Each change of basis rounds once, so it is made only when the matrix has grown.
        renew = trace > _GROWTH * len(root)
        # The sums' error grows with the trace and the recursion's with its length. So where a few
        # rows swamp a small ridge, only the recursion still resolves it.
        swamped = renew & (trace > _SWAMPED * self._recent)
        root = jnp.where(swamped, self._root, root)
        log_growth = jnp.where(swamped, self._log_growth, log_growth)
        kept = self.replace(_root=root, _log_growth=log_growth, _recent=jnp.zeros(()))
        renewed = kept.replace(
            _basis=kept.spanned_whitener,
            _gram=Sum(identity, jnp.zeros_like(identity)),
            _root=identity,
            _log_scale=kept.log_det,
            _log_growth=jnp.zeros(()),
        )
        return jax.tree.map(lambda a, b: jnp.where(renew, a, b), (renewed, root), (kept, identity))


def absorbed(
    stack: Ellipsoid, groups: Int[Array, " N"], rows: Float[Array, "N D"]
) -> tuple[Ellipsoid, Float[Array, "N Z"]]:
    """Add each row to the ellipsoid of its group, and give the rows' `coordinates` there.

    The stack is [G], or [N, G] if each row has ellipsoids of its own.
    """

    def add(
        ellipsoid: Ellipsoid, group: Array, groups: Array, rows: Array
    ) -> tuple[Ellipsoid, Array]:
        # The rows of other groups count as rows of zeros.
        stored = ellipsoid.coordinates(jnp.where((groups == group)[:, None], rows, 0))
        return ellipsoid.add(stored), stored

    def add_to_each(stack: Ellipsoid, groups: Array, rows: Array) -> tuple[Ellipsoid, Array]:
        numbers = jnp.arange(len(stack.log_det), dtype=jnp.int32)
        stack, stored = jax.vmap(add, (0, 0, None, None))(stack, numbers, groups, rows)
        return stack, stored.sum(0)

    if stack.log_det.ndim == 1:
        return add_to_each(stack, groups, rows)
    stack, stored = jax.vmap(add_to_each)(stack, groups[:, None], rows[:, None])
    return stack, stored[:, 0]


def anchor_due(episode: ArrayLike, rows: int, dim: int) -> Array:
    """After an episode that adds so many rows. An anchor costs D^3, so large D waits longer."""
    return (jnp.asarray(episode) + 1) % max(max(ANCHOR_PERIOD, 8 * dim) // rows, 1) == 0


def row_weights(weights: ArrayLike, count: int) -> Float[Array, " N"]:
    """A weight below 0 is refused or, if it is traced, becomes NaN."""
    table = checks.numbers("weights", weights)
    if table.shape not in ((), (count,)) or not (checks.traced(table) or (table >= 0).all()):
        raise ValueError(
            f"weights must be one number, or one for each of {count} rows, of at least 0."
        )
    return jnp.broadcast_to(jnp.where(table >= 0, jnp.asarray(table, float), jnp.nan), (count,))


def length(vectors: Array, axis: int) -> Array:
    """The Euclidean norm, with the gradient 0 at 0."""
    square = (vectors * vectors).sum(axis)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _frame(rows: Float[Array, "N D"]) -> Float[Array, "D D"]:
    """Orthonormal rows, of which the first N span the given ones, by Householder's reflections."""
    axis = jnp.arange(rows.shape[1])

    def reflect(frame: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        k, row = step
        left = jnp.where(axis >= k, einsum("ij,j->i", frame, row), 0)
        normal = left + (axis == k) * jnp.where(left < 0, -1, 1) * length(left, 0)
        size = length(normal, 0)
        normal = jnp.where(size > 1e-15, normal / size, 0)  # the row may be spanned already
        return frame - 2 * normal[:, None] * einsum("i,ij->j", normal, frame)[None], None

    return lax.scan(reflect, jnp.eye(len(axis)), (axis[: len(rows)], rows))[0]


def _inverse_root(gram: Float[Array, "D D"]) -> tuple[Float[Array, "D D"], Float[Array, ""]]:
    """The inverse of the Cholesky factor, and the log-determinant, of a matrix that is >= I.

    Written out because library routines take small matrices one at a time.
    """
    dim = len(gram)

    def eliminate(both: Array, k: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(both, k, keepdims=False)
        pivot = jnp.maximum(lax.dynamic_index_in_dim(row, k, keepdims=False), 1)
        multiples = jnp.where(jnp.arange(dim) > k, row[:dim] / pivot, 0)
        return both - multiples[:, None] * row[None, :], pivot

    both, pivots = lax.scan(eliminate, jnp.hstack([gram, jnp.eye(dim)]), jnp.arange(dim))
    return both[:, dim:] / jnp.sqrt(pivots)[:, None], jnp.log(pivots).sum()
