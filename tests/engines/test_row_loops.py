"""A `while` under `vmap`, and updates in place: their results, and the loops that they become."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.engines.jaxprs import nested, opened
from jaxopt_rl.engines.kernel import compiler, cpu
from jaxopt_rl.engines.kernel.row_loops import by_rows
from jaxopt_rl.engines.kernel.statements import Copy, walk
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
