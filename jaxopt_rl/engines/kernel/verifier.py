"""What each pass promises the next. The checks run if JAXOPT_RL_VERIFY is set, as in the tests."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

from jaxopt_rl.engines.kernel.barriers import Pending, race, uses_of
from jaxopt_rl.engines.kernel.dependences import Dependences
from jaxopt_rl.engines.kernel.graph import (
    VARYING,
    Buffer,
    Clamp,
    Computed,
    Conditional,
    Contents,
    Elementwise,
    For,
    Function,
    If,
    Loop,
    Reduction,
    Region,
    Role,
    Scope,
    Setup,
    Shape,
    Steps,
    While,
    Write,
    buffer_of,
    uniformity_of,
)
from jaxopt_rl.engines.kernel.indices import Axis, Index, Ref
from jaxopt_rl.engines.kernel.memory import Allocation
from jaxopt_rl.engines.kernel.operations import OPERATIONS
from jaxopt_rl.engines.kernel.statements import (
    Assign,
    Barrier,
    Copy,
    Let,
    Statement,
    address,
    ancestors,
    reads,
    role_of,
    walk,
)


class Malformed(Exception):
    """A bug in the compiler. The message names the promise that a pass broke."""


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise Malformed(problem)


def _check_index(at: Index, around: set[Statement], shape: Shape = ()) -> None:
    for atom in at.atoms():
        if isinstance(atom, Axis):
            fits = atom.position < len(shape) and atom.extent == shape[atom.position]
            _require(fits, f"{atom} is not an axis of {shape}")
        elif isinstance(atom, Loop):
            _require(atom in around, "a counter is read outside its loop")
        else:
            _require(isinstance(atom.node, Clamp), "an index is read from data without a clamp")


def _check_bounds(buffer: Buffer, at: Index) -> None:
    if buffer.region in (Region.RECORDS, Region.SPANS):  # these have a row for each step
        at = Index(at.offset, frozenset(x for x in at.terms if not isinstance(x[0], Steps)))
    _require(at.within(buffer.size), f"positions {at.bounds} leave a buffer of {buffer.size}")


# After lowering


def check_graph(setup: Setup) -> None:
    """Definitions dominate their uses, every index is in range, and every operation exists."""
    _check_scope(setup, set())


def _check_scope(scope: Scope, defined: set[Computed]) -> None:
    around = set(ancestors(scope))

    def check_refs(refs: Sequence[Ref], shape: Shape) -> None:
        for ref in refs:
            _check_index(ref.at, around, shape)
            for node, at in ref.sources():
                if isinstance(node, Computed):
                    _require(node in defined, "a node is read where it is not defined")
                    size = math.prod(node.shape)
                    _require(at.within(size), f"positions {at.bounds} leave a node of {size}")
                elif isinstance(node, Contents):
                    _require(node.scope in around, "a buffer is read outside its scope")
                    if node.buffer.size:  # only dead code reads an empty one
                        _check_bounds(node.buffer, at)

    if isinstance(scope, Conditional):
        check_refs([scope.test], ())
    for item in (*scope.items, *scope.results):
        if isinstance(item, Scope):
            _require(item.parent is scope, "a scope is not listed by its parent")
            _check_scope(item, defined)
            continue
        if isinstance(item, Elementwise | Reduction | Write) and item.op:
            _require(item.op in OPERATIONS, f"there is no operation {item.op}")
        if isinstance(item, Write):
            check_refs(item.operands, item.shape)
            _check_bounds(item.buffer, item.at)
            given, wanted = item.value.node.dtype, item.buffer.dtype
            _require(given == wanted, f"{given} is written to a buffer of {wanted}")
        else:
            _require(item.scope is scope, "a node is not listed by its scope")
            over = item.over if isinstance(item, Reduction) else ()
            check_refs(item.operands, (*item.shape, *over))
            defined.add(item)
    defined.difference_update(x for x in scope.items if isinstance(x, Computed))


# After inferring uniformity


def check_uniformity(scope: Scope) -> None:
    """Nothing is more uniform than what it depends on, and nothing in the setup varies."""
    for item in scope.items:
        if isinstance(item, Scope):
            check_uniformity(item)
            continue
        claimed = item.buffer.uniformity if isinstance(item, Write) else item.uniformity
        _require(
            claimed >= uniformity_of(item.operands), "a value is more uniform than its operands"
        )
        if isinstance(scope, Setup) and isinstance(item, Computed):
            _require(claimed != VARYING, "a node of the setup varies between runs")
    tests = [scope.test] if isinstance(scope, Conditional) else []
    for write in scope.results:
        needed = uniformity_of([*write.operands, *tests])
        _require(write.buffer.uniformity >= needed, "a result is more uniform than its operands")


# After scheduling


def check_loops(setup: Setup) -> None:
    """Each register and buffer is written before it is read, and no access leaves its buffer."""
    _check_body(setup, set(), set())


def _check_body(scope: Scope, registers: set[Ref], written: set[Buffer]) -> None:
    around = set(ancestors(scope))

    def check_written(buffer: Buffer) -> None:
        is_argument = buffer.region is not None
        _require(is_argument or buffer in written, "a buffer is read before it is written")

    for statement in scope.body:
        _require(statement.parent is scope, "a statement is not in its parent's body")
        for ref in reads(statement):
            _check_index(ref.at, around)
            if buffer := buffer_of(ref.node):
                check_written(buffer)
                _check_bounds(buffer, address(ref))
            elif isinstance(ref.node, Computed):
                _require(ref in registers, "a register is read before it is computed")
        match statement:
            case Let():
                registers.add(statement.ref)
            case Assign():
                _check_bounds(statement.buffer, address(statement.target))
                if statement.op or statement.guard:
                    check_written(statement.buffer)
                written.add(statement.buffer)
            case Copy(target=target, source=source):
                check_written(source)
                alike = (source.size, source.dtype) == (target.size, target.dtype)
                _require(alike, "a copy is between buffers of different sizes or types")
                written.add(target)
            case Function():  # it has none of the setup's registers
                _check_body(statement, set(), written)
            case Scope():
                _check_body(statement, registers, written)
    registers.difference_update(x.ref for x in scope.body if isinstance(x, Let))


# After allocation


def check_memory(setup: Setup, allocation: Allocation) -> None:
    """Every buffer has a place, and two that overlap are never live at once."""
    statements = list(walk(setup))
    accessors: dict[Buffer, list[Statement]] = collections.defaultdict(list)
    for statement in statements:
        for buffer in _accessed(statement):
            resolved = allocation.resolve(buffer)
            same_width = (buffer.uniformity == VARYING) == (resolved.uniformity == VARYING)
            _require(same_width, "a varying and a uniform buffer are coalesced")
            accessors[resolved].append(statement)
    limits = {
        Region.TABLES: allocation.table_words,
        Region.SCRATCH: allocation.scratch_words,
        Region.BLOCK: allocation.block_words,
    }
    for buffer, users in accessors.items():
        _require(buffer.region, "a buffer has no place")
        if buffer.region in limits:
            end = buffer.offset + buffer.words
            _require(end <= limits[buffer.region], f"a buffer ends beyond the {buffer.region}")
        if buffer.region in (Region.STACK, Region.SCRATCH, Region.BLOCK):
            callers = {_function_of(x) for x in users}
            _require(len(callers) == 1, "a temporary is used by two functions")
    tables = sorted((x for x in accessors if x.region == Region.TABLES), key=lambda x: x.offset)
    _require(not any(itertools.starmap(_overlap, itertools.pairwise(tables))), "two tables overlap")
    times = {statement: time for time, statement in enumerate(statements)}
    live = {
        x: _live(users, times)
        for x, users in accessors.items()
        if x.region in (Region.SCRATCH, Region.BLOCK)
    }
    for x, y in itertools.combinations(live, 2):
        apart = (
            x.region != y.region or live[x].stop <= live[y].start or live[y].stop <= live[x].start
        )
        _require(apart or not _overlap(x, y), "two live buffers overlap in scratch memory")


def _accessed(statement: Statement) -> Iterator[Buffer]:
    yield from filter(None, (buffer_of(ref.node) for ref in reads(statement)))
    if isinstance(statement, Assign):
        yield statement.buffer
    elif isinstance(statement, Copy):
        yield from (statement.source, statement.target)


def _function_of(statement: Statement) -> Function | None:
    return next((x for x in ancestors(statement) if isinstance(x, Function)), None)


def _overlap(x: Buffer, y: Buffer) -> bool:
    return x.offset < y.offset + y.words and y.offset < x.offset + x.words


def _live(accessors: list[Statement], times: dict[Statement, int]) -> range:
    """From the first access to the last, and through each loop that has only some of them."""
    counts = collections.Counter(x for accessor in accessors for x in ancestors(accessor))
    moments = [times[x] for x in accessors]
    for loop, count in counts.items():
        if isinstance(loop, For | Steps | While) and count < len(accessors):
            last: Statement = loop
            while isinstance(last, Scope) and last.body:
                last = last.body[-1]
            moments += [times[loop], times[last]]
    return range(min(moments), max(moments) + 1)


# After sharing among warps


def check_warps(setup: Setup, allocation: Allocation) -> None:
    """Barriers are where all warps reach them, and separate all accesses that could race."""
    dependences = Dependences(setup, allocation.resolve)
    for statement in walk(setup):
        role, parent = role_of(statement), statement.parent
        followed = parent is not None and parent.role == Role.TOGETHER
        if isinstance(statement, Barrier):
            _require(followed, "a barrier is where not all warps reach it")
        if not followed:
            is_plain = role == Role.EACH or isinstance(statement, Function)
            _require(is_plain, "a statement has a role where the warps have parted")
        elif role != Role.TOGETHER:
            _check_piece(statement, dependences, allocation.visible)
    guarded = {slot for x, slot in allocation.slots.items() if x in allocation.visible}
    own = {slot for x, slot in allocation.slots.items() if x not in allocation.visible}
    _require(guarded.isdisjoint(own), "a warp's own temporary lies where the others work")
    for function in setup.body:
        if isinstance(function, Scope) and function.role == Role.TOGETHER:
            _check_races(function, Pending(), allocation)


def _check_piece(piece: Statement, dependences: Dependences, visible: set[Buffer]) -> None:
    results, role = dependences.results(piece), role_of(piece)
    if role == Role.EACH:
        _require(visible.isdisjoint(results), "every warp writes a buffer that the block sees")
        return
    on_stack = any(x.region == Region.STACK for x in results)
    _require(visible.issuperset(results) and not on_stack, "a result stays with one warp")
    if role == Role.SPLIT and not isinstance(piece, Copy):
        is_parallel = isinstance(piece, For) and dependences.is_parallel(piece)
        _require(is_parallel, "a loop that carries a dependence is split")


def _check_races(scope: Scope, pending: Pending, allocation: Allocation) -> Pending:
    """Follow the scope for no pass, one and two. Gives what may be pending after it."""
    test = uses_of([scope], False, allocation)
    after = pending if isinstance(scope, Conditional) else Pending()
    for _ in range(1 if isinstance(scope, If | Function) else 2):
        _require(not race(pending, test), "no barrier parts a write from a test that reads it")
        pending |= test
        for statement in scope.body:
            if isinstance(statement, Barrier):
                pending = Pending()
            elif isinstance(statement, Scope) and statement.role == Role.TOGETHER:
                pending = _check_races(statement, pending, allocation)
            else:
                uses = uses_of(walk(statement), role_of(statement) == Role.FIRST, allocation)
                _require(
                    not race(pending, uses), "no barrier parts two warps' accesses to a buffer"
                )
                pending |= uses
        after |= pending
    return after | test
