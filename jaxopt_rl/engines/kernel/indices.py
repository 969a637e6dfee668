"""Positions in arrays, as affine functions whose range is known.

Slices, transposes and broadcasts only change an index, so they cost nothing. And since every index
has a proven range, no access can leave its buffer.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

# An `Axis`, a loop (its counter) or a `Ref` (a clamped number). Each lies in [0, extent).
Atom = Any


class Axis(NamedTuple):
    """An axis of the array that is being defined."""

    position: int
    extent: int


class Index(NamedTuple):
    """`offset + sum of step * atom`."""

    offset: int = 0
    terms: frozenset[tuple[Atom, int]] = frozenset()

    @property
    def bounds(self) -> tuple[int, int]:
        reach = [step * (atom.extent - 1) for atom, step in self.terms]
        below, above = sum(x for x in reach if x < 0), sum(x for x in reach if x > 0)
        return self.offset + below, self.offset + above

    def within(self, size: int) -> bool:
        low, high = self.bounds
        return low >= 0 and high < size

    def atoms(self) -> Iterator[Atom]:
        """With those in the indices of looked-up atoms."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, Ref):
                yield from atom.at.atoms()

    def substitute(self, axes: Any) -> "Index":
        """With `axes[k]` in place of axis k."""

        def replace(atom: Atom) -> Any:
            if isinstance(atom, Axis):
                return axes[atom.position]
            return atom.substitute(axes) if isinstance(atom, Ref) else atom

        return affine(self.offset, [(replace(atom), step) for atom, step in self.terms])

    def unravel(self, shape: Sequence[int]) -> list["Index"] | None:
        """One index for each axis of a row-major array; None if that would take a division."""
        offset, terms, axes = self.offset, set(self.terms), []
        for size, stride in zip(shape, strides(shape), strict=True):
            own = {(atom, step) for atom, step in terms if step % stride == 0 and size > 1}
            axes.append(affine(offset // stride, [(atom, step // stride) for atom, step in own]))
            offset, terms = offset % stride, terms - own
            if not axes[-1].within(size):
                return None
        return None if terms else axes


class Ref(NamedTuple):
    """One element of a node."""

    node: Any
    at: Index = Index()

    @property
    def extent(self) -> int:
        return self.node.detail  # of a clamp

    def substitute(self, axes: Any) -> "Ref":
        return Ref(self.node, self.at.substitute(axes)) if self.at.terms else self

    def sources(self) -> list["Ref"]:
        """Itself, and what its index reads."""
        return [self, *(atom for atom in self.at.atoms() if isinstance(atom, Ref))]


def affine(offset: int, parts: Iterable[tuple[Index | Atom, int]]) -> Index:
    steps: dict[Atom, int] = {}
    for part, factor in parts:
        if isinstance(part, Index):
            offset += factor * part.offset
            for atom, step in part.terms:
                steps[atom] = steps.get(atom, 0) + factor * step
        elif part.extent > 1:
            steps[part] = steps.get(part, 0) + factor
    return Index(offset, frozenset(term for term in steps.items() if term[1]))


def strides(shape: Sequence[int]) -> list[int]:
    result = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        result[axis] = result[axis + 1] * shape[axis + 1]
    return result


def ravel(axes: Sequence[Index | Atom], shape: Sequence[int]) -> Index:
    return affine(0, zip(axes, strides(shape), strict=True))


def axes_of(shape: Sequence[int]) -> list[Index]:
    return [affine(0, [(Axis(position, size), 1)]) for position, size in enumerate(shape)]


def shifted(index: Index, offset: Index | int, step: int = 1) -> Index:
    """`offset + step * index`."""
    return affine(0, [(Index(offset) if isinstance(offset, int) else offset, 1), (index, step)])
