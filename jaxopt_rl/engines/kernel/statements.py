"""The scheduled program: statements on single elements, in the bodies of scopes."""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxopt_rl.engines.kernel.graph import (
    IOTA,
    Buffer,
    Computed,
    Conditional,
    Contents,
    Role,
    Scope,
    buffer_of,
)
from jaxopt_rl.engines.kernel.indices import Index, Ref, ravel


@dataclasses.dataclass(eq=False)
class Let:
    """Compute one element of a node into a register. A reduction's operand is its accumulator."""

    parent: Scope
    node: Computed
    at: Index
    operands: Sequence[Ref]

    @property
    def ref(self) -> Ref:
        return Ref(self.node, self.at)


@dataclasses.dataclass(eq=False)
class Assign:
    """`target = op(target, product of the values)`, where `guard` holds."""

    parent: Scope
    target: Ref
    values: Sequence[Ref]
    op: str | None = None  # None: the value replaces the entry
    guard: Ref | None = None
    masked: bool = False  # whether it writes only for the lanes that took this loop or branch
    role: Role = Role.EACH

    @property
    def buffer(self) -> Buffer:
        buffer = buffer_of(self.target.node)
        assert buffer
        return buffer


@dataclasses.dataclass(eq=False)
class Copy:
    """All of one buffer to another. `memory` coalesces most such pairs, which drops the copy."""

    parent: Scope
    target: Buffer
    source: Buffer
    role: Role = Role.EACH


@dataclasses.dataclass(eq=False)
class Barrier:
    """The warps of a block wait for each other, and then see what each has written."""

    parent: Scope


Statement = Let | Assign | Copy | Barrier | Scope


def role_of(statement: Statement) -> Role:
    return Role.EACH if isinstance(statement, Let | Barrier) else statement.role


def element(buffer: Buffer, at: Index | None = None) -> Ref:
    return Ref(Contents(buffer), at or Index())


def reads(statement: Statement) -> list[Ref]:
    """The elements that it reads itself, for its positions too. A `Copy` reads no single one."""
    refs: Sequence[Ref] = []
    if isinstance(statement, Let):
        refs = statement.operands
    elif isinstance(statement, Assign):
        guards = [statement.guard] if statement.guard else []
        refs = [*statement.values, Ref(IOTA, statement.target.at), *guards]
    elif isinstance(statement, Conditional):
        refs = [statement.test]
    return [source for ref in refs for source in ref.sources()]


def ancestors(statement: Statement) -> Iterator[Statement]:
    """The statement, and then each scope around it."""
    yield statement
    while statement.parent:
        statement = statement.parent
        yield statement


def walk(statement: Statement) -> Iterator[Statement]:
    """The statement and all within it, in program order."""
    yield statement
    if isinstance(statement, Scope):
        for inner in statement.body:
            yield from walk(inner)


def address(ref: Ref) -> Index:
    """Where in its buffer an element lies."""
    node = ref.node
    if not isinstance(node, Computed) or len(node.stored_axes) == len(node.shape):
        return ref.at
    axes = ref.at.unravel(node.shape)
    assert axes is not None
    return ravel([axes[k] for k in node.stored_axes], [node.shape[k] for k in node.stored_axes])
