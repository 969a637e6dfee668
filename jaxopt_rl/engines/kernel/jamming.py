"""Unroll and jam: several passes of an outer loop go through the loops within it side by side.

A long sum of products waits for each addition in turn, and loads two numbers for each. Side by
side, the sums of a matrix product overlap and share their loads. Each keeps its order and its bits.
"""

from jaxopt_rl.engines.kernel.dependences import Dependences
from jaxopt_rl.engines.kernel.graph import VARYING, Conditional, For, Region, Scope, Setup
from jaxopt_rl.engines.kernel.memory import Allocation
from jaxopt_rl.engines.kernel.statements import Assign, ancestors, walk

_LONG_SUM = 16  # terms; the processor overlaps shorter sums by itself
_SUMS = 8  # side by side, which with their factors fit the 16 registers of AVX2
_WIDEST = 4  # passes of one loop, so that a second loop can share the other factor
_LARGEST = 48  # statements in a loop that is jammed, since its code is repeated


def jam(setup: Setup, allocation: Allocation) -> None:
    """Set `abreast` on the loops around each long sum of products."""
    dependences = Dependences(setup, allocation.resolve)
    for total in filter(_is_long_product, walk(setup)):
        for loop in list(ancestors(total))[2:]:
            if not isinstance(loop, For) or loop.abreast > 1:
                break
            if not _may_jam(loop, dependences):
                if loop.outputs:
                    break
                continue  # a long sum is taken in blocks, and this may be the loop over those
            room = min(_SUMS // _most_abreast(loop), _WIDEST)
            loop.abreast = max(k for k in range(1, room + 1) if loop.extent % k == 0)
            written = (x.buffer for x in dependences.touches(loop) if x.writes)
            loop.temporaries = [
                x for x in dict.fromkeys(written) if x not in dependences.results(loop)
            ]


def _is_long_product(statement: object) -> bool:
    if not (isinstance(statement, Assign) and statement.op == "add" and len(statement.values) == 2):
        return False
    buffer, loop = statement.buffer, statement.parent
    is_real = buffer.dtype.kind == "f" and buffer.uniformity == VARYING
    return is_real and isinstance(loop, For) and loop.extent >= _LONG_SUM


def _most_abreast(scope: Scope) -> int:
    inner = [x for x in scope.body if isinstance(x, Scope)]
    return scope.abreast * max(map(_most_abreast, inner), default=1)


def _may_jam(loop: For, dependences: Dependences) -> bool:
    """Each of the passes needs its own temporaries, so those must be on the stack."""
    statements, results = list(walk(loop)), dependences.results(loop)
    written = [x.buffer for x in dependences.touches(loop) if x.writes]
    return (
        len(statements) <= _LARGEST
        and not any(isinstance(x, Conditional) for x in statements)
        and all(x in results or x.region == Region.STACK for x in written)
        and dependences.is_parallel(loop)
    )
