"""Barriers between the accesses of different warps, once every buffer has its memory."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jaxopt_rl.engines.kernel.dependences import own_touches
from jaxopt_rl.engines.kernel.graph import If, Role, Scope, Setup, While
from jaxopt_rl.engines.kernel.memory import Allocation
from jaxopt_rl.engines.kernel.statements import Barrier, Statement, role_of, walk


class Use(NamedTuple):
    place: Hashable  # a buffer, or the slot in which it takes turns with others
    writes: bool
    by_first: bool  # whether only the first warp does it


Pending = frozenset[Use]  # since the last barrier


def insert_barriers(setup: Setup, allocation: Allocation) -> None:
    for function in setup.body:
        if isinstance(function, Scope) and function.role == Role.TOGETHER:
            _fence_body(function, Pending(), allocation)


def uses_of(statements: Iterable[Statement], by_first: bool, allocation: Allocation) -> Pending:
    """Of the memory that the whole block sees."""
    touches = (x for each in statements for x in own_touches(each, allocation.resolve))
    return frozenset(
        Use(allocation.slots.get(x.buffer, x.buffer), x.writes, by_first)
        for x in touches
        if x.buffer in allocation.visible
    )


def race(earlier: Pending, later: Pending) -> bool:
    return any(
        x.place is y.place and (x.writes or y.writes) and not (x.by_first and y.by_first)
        for x in earlier
        for y in later
    )


def _fence_body(scope: Scope, pending: Pending, allocation: Allocation) -> Pending:
    """Insert the barriers that one pass needs after `pending`. Gives what is pending at its end."""
    for statement in list(scope.body):
        if isinstance(statement, Barrier):
            pending = Pending()
            continue
        uses = uses_of(walk(statement), role_of(statement) == Role.FIRST, allocation)
        if race(pending, uses):
            scope.body.insert(scope.body.index(statement), Barrier(scope))
            pending = Pending()
        if isinstance(statement, Scope) and statement.role == Role.TOGETHER:
            uses = _fence_scope(statement, allocation)
        pending |= uses
    return pending


def _fence_scope(scope: Scope, allocation: Allocation) -> Pending:
    """For a scope that races with nothing before it."""
    test = uses_of([scope], False, allocation)
    pending = _fence_body(scope, test, allocation)
    if isinstance(scope, If):
        return pending | test
    if isinstance(scope, While) and race(pending, test):
        scope.body.append(Barrier(scope))
        pending = Pending()
    return _fence_body(scope, pending | test, allocation) | test  # the next pass follows this one
