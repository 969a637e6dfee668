"""Positions in arrays, as affine functions whose range is known.

Slices, transposes and broadcasts only change an index, so they cost nothing. And since every index
has a proven range, no access can leave its buffer.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

if TYPE_CHECKING:
    from jaxopt_rl.engines.kernel.graph import Clamp, Loop, Node

# A variable of an index, which lies in [0, extent): an axis, a loop's counter, or an element of a
# `Clamp`, which is how data becomes an index.
Atom: TypeAlias = "Axis | Loop | Ref"
Substitution: TypeAlias = "Sequence[Index] | Mapping[int, Index]"  # an index for each axis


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
        """The least and the greatest value."""
        reach = [step * (atom.extent - 1) for atom, step in self.terms]
        below, above = sum(x for x in reach if x < 0), sum(x for x in reach if x > 0)
        return self.offset + below, self.offset + above

    def within(self, size: int) -> bool:
        low, high = self.bounds
        return low >= 0 and high < size

    def atoms(self) -> Iterator[Atom]:
        """Its atoms, and recursively the atoms in the index of each `Ref` among them."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, Ref):
                yield from atom.at.atoms()

    def substitute(self, axes: Substitution) -> "Index":
        """With `axes[k]` in place of axis k."""

        def replace(atom: Atom) -> "Index | Atom":
            if isinstance(atom, Axis):
                return axes[atom.position]
            return atom.substitute(axes) if isinstance(atom, Ref) else atom

        return affine(self.offset, [(replace(atom), step) for atom, step in self.terms])

    def unravel(self, shape: Sequence[int]) -> list["Index"] | None:
        """One index for each axis of a row-major array; None if that would take a division."""
        offset, terms, axes = self.offset, set(self.terms), []
        for size, stride in zip(shape, strides(shape), strict=True):
            along = {(atom, step) for atom, step in terms if step % stride == 0 and size > 1}
            axes.append(affine(offset // stride, [(atom, step // stride) for atom, step in along]))
            offset, terms = offset % stride, terms - along
            if not axes[-1].within(size):
                return None
        return None if terms else axes


class Ref(NamedTuple):
    """One element of a node, at a row-major position."""

    node: "Node"
    at: Index = Index()

    @property
    def extent(self) -> int:
        """As an atom."""
        return cast("Clamp", self.node).extent

    def substitute(self, axes: Substitution) -> "Ref":
        return Ref(self.node, self.at.substitute(axes)) if self.at.terms else self

    def look_ups(self) -> list["Ref"]:
        """The elements that are read to find its position."""
        return [atom for atom in self.at.atoms() if isinstance(atom, Ref)]

    def sources(self) -> list["Ref"]:
        """All elements that reading this one reads."""
        return [self, *self.look_ups()]


def affine(offset: int, parts: Iterable[tuple["Index | Atom", int]]) -> Index:
    """`offset + sum of factor * part`, without the atoms that can only be 0."""
    steps: dict[Atom, int] = {}
    for part, factor in parts:
        if isinstance(part, Index):
            offset += factor * part.offset
            for atom, step in part.terms:
                steps[atom] = steps.get(atom, 0) + factor * step
        elif part.extent > 1:
            steps[part] = steps.get(part, 0) + factor
    return Index(offset, frozenset((atom, step) for atom, step in steps.items() if step))


def index_of(atom: Atom) -> Index:
    return affine(0, [(atom, 1)])


def strides(shape: Sequence[int]) -> list[int]:
    result = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        result[axis] = result[axis + 1] * shape[axis + 1]
    return result


def ravel(axes: Sequence["Index | Atom"], shape: Sequence[int]) -> Index:
    return affine(0, zip(axes, strides(shape), strict=True))


def axes_of(shape: Sequence[int]) -> list[Index]:
    return [index_of(Axis(position, size)) for position, size in enumerate(shape)]


def row_major(shape: Sequence[int]) -> Index:
    """Each element's position in a contiguous array."""
    return ravel(axes_of(shape), shape)


def shifted(index: Index, offset: Index | int, step: int = 1) -> Index:
    """`offset + step * index`."""
    return affine(0, [(Index(offset) if isinstance(offset, int) else offset, 1), (index, step)])
