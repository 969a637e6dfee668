"""A `while` under `vmap`, and updates in place: their results, and the loops that they become."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.engines.jaxprs import nested, opened
from jaxopt_rl.engines.kernel import compiler, cpu
from jaxopt_rl.engines.kernel.graph import For, If, While
from jaxopt_rl.engines.kernel.row_loops import by_rows
from jaxopt_rl.engines.kernel.statements import Copy, ancestors, walk
from tests.engines.driving import RUNS, assert_close, case_of, on_kernel, on_xla
from tests.support import layout_of


def halved(row, weights, limit):
    """`weights` is as long as an axis of rows, and must not be taken for one."""

    def step(carry):
        return (carry[0] * weights + jnp.where(carry[0] > 9, 0, row).max()) // 8, carry[1] + 1

    return jax.lax.while_loop(
        lambda carry: (carry[0].sum() > limit) & (carry[1] < 9), step, (row, 0)
    )


def rolled(row, weights, limit):
    return jax.lax.while_loop(lambda x: x.sum() > limit, lambda x: jnp.roll(x, 1) // 2, row)


@pytest.mark.parametrize(("function", "parted"), [(halved, True), (rolled, False)])
@pytest.mark.parametrize("rows", [(3,), (3, 3), (2, 1)])
def test_rows_give_what_vmap_does(function, parted, rows):
    for _ in rows:
        function = jax.vmap(function, (0, None, 0))
    rng = np.random.default_rng(0)
    own = [
        rng.integers(0, 999, (RUNS, *rows, 3), np.int32),
        rng.integers(0, 999, (RUNS, *rows), np.int32),
    ]
    case = case_of(
        lambda weights, x, limit: function(x, weights, limit), [np.int32([1, 2, 3])], own
    )
    (loop,) = (x for x in nested(opened(case.process.step)[0].eqns) if x.primitive.name == "while")
    assert (by_rows(loop, [True] * len(loop.outvars)) is not None) == parted
    assert_close(on_kernel(case), on_xla(case))


def collatz(n, seen):
    """Its steps to 1, its peak, and how often it met each residue. Further passes would show."""

    def step(carry):
        n, steps, peak, seen = carry
        n = jnp.where(n % 2 == 0, n // 2, 3 * n + 1)
        return n, steps + 1, jnp.maximum(peak, n), seen.at[n % len(seen)].add(1)

    return jax.lax.while_loop(lambda carry: carry[0] != 1, step, (n, 0, n, seen))


@pytest.mark.parametrize("size", [5, 100], ids=["on the stack", "in scratch"])
@pytest.mark.parametrize("lanes", [16, 4, 1])
def test_each_lane_of_a_while_loop_stops_at_its_own_time(lanes, size):
    starts = np.int32([1, 27, *range(2, RUNS)])  # no pass at all, beside 111 of them
    case = case_of(collatz, [], [starts, np.zeros((RUNS, size), np.int32)])
    found = on_kernel(case, cpu.host()._replace(lanes=lanes))
    for run, start in enumerate(starts.tolist()):
        path = [start]
        while (n := path[-1]) != 1:
            path.append(3 * n + 1 if n % 2 else n // 2)
        seen = np.bincount(np.int32(path[1:]) % size, minlength=size).tolist()
        assert [x[run, 0].tolist() for x in found] == [1, len(path) - 1, max(path), seen]


def copied(scope, allocation):
    for copy in (x for x in walk(scope) if isinstance(x, Copy)):
        coalesced = allocation.resolve(copy.source) is allocation.resolve(copy.target)
        yield 0 if coalesced else copy.source.size


@pytest.mark.parametrize("name", ["ucb_q", "ucbmq", "randql", "greedy_ucbvi"])
def test_an_episode_copies_no_table_of_rows(name):
    layout = layout_of(
        {"a": getattr(rl.agents, name)()},
        {"e": rl.envs.garnet(20, 4, 3, 9)},
        seeds=1,
        num_episodes=1,
    )
    schedule = compiler.Schedule(layout.cells[0].program(0).process, cpu.host().target)
    assert max(copied(schedule.functions["advance"], schedule.allocation)) < 9 * 20 * 4


@pytest.mark.slow
def test_a_continuing_step_passes_over_no_table_unless_it_plans():
    mdp = rl.envs.river_swim(11).continuing()
    layout = layout_of({"a": rl.agents.ucrl2()}, {"e": mdp}, seeds=1, num_episodes=1)
    schedule = compiler.Schedule(layout.cells[0].program(0).process, cpu.host().target)
    statements, resolve = list(walk(schedule.functions["advance"])), schedule.allocation.resolve
    # Value iteration is in the branch that plans.
    (planning,) = (x for x in statements if isinstance(x, If))
    assert isinstance(planning.parent, While)  # the one over the steps between two records

    def entries(statement):
        passes = math.prod(x.extent for x in ancestors(statement) if isinstance(x, For))
        if not isinstance(statement, Copy):
            return passes
        is_free = resolve(statement.source) is resolve(statement.target)
        return 0 if is_free else passes * statement.source.size

    inside = set(walk(planning))
    assert max(map(entries, inside)) >= mdp.num_states * mdp.num_actions
    assert max(entries(x) for x in statements if x not in inside) < mdp.num_states
