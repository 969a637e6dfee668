"""The verifier runs after each pass, and rejects what a faulty pass might leave."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_rl.engines.kernel import cpu, verifier
from jaxopt_rl.engines.kernel.compiler import Schedule
from jaxopt_rl.engines.kernel.graph import (
    CONSTANT,
    INT,
    Clamp,
    Elementwise,
    For,
    Reduction,
    Region,
    Scope,
    Write,
)
from jaxopt_rl.engines.kernel.indices import shifted
from jaxopt_rl.engines.kernel.statements import Assign, Let, walk
from tests.engines.driving import case_of


def function(weights, x, i):
    y, z = lax.fori_loop(0, 3, lambda _, c: (c[1][::-1] / c[0].max(), c[0] - 1), (x, x + 1))
    return (y * jnp.sqrt(weights)).sum() + z[i]


@pytest.fixture(scope="module")
def process():
    x = np.ones((1, 100), np.float32)
    return case_of(function, [x[0]], [x, np.int32([0])]).process


def items(scope):
    for item in (*scope.items, *scope.results):
        yield item
        if isinstance(item, Scope):
            yield from items(item)


def first(kind, found, **fields):
    matching = (x for x in found if isinstance(x, kind))
    return next(x for x in matching if all(getattr(x, k) == v for k, v in fields.items()))


def unknown_operation(setup):
    first(Elementwise, items(setup)).op = "frobnicate"


def use_before_definition(setup):
    node = first(Reduction, items(setup), op="max")
    node.scope.items.remove(node)
    node.scope.items.append(node)


def read_past_the_end(setup):
    node = first(Elementwise, items(setup), op="sqrt")
    node.operands = tuple(x._replace(at=shifted(x.at, 1)) for x in node.operands)


def wide_clamp(setup):
    first(Clamp, items(setup)).extent += 1


def wrong_type(setup):
    first(Write, items(setup)).buffer.dtype = INT


def uniform_node(setup):
    first(Reduction, items(setup), op="max").uniformity = CONSTANT


def uniform_carry(setup):
    first(For, items(setup)).outputs[-1].uniformity = CONSTANT


def missing_register(setup):
    statement = first(Let, walk(setup))
    statement.parent.body.remove(statement)


def missing_neutral_element(setup):
    accumulator = first(Assign, walk(setup), op="max").buffer
    statement = first(Assign, walk(setup), buffer=accumulator)
    statement.parent.body.remove(statement)


def long_loop(setup):
    first(For, walk(setup), extent=100).extent += 1


def in_scratch(allocation):
    return [x for x in allocation.buffers if x.region == Region.SCRATCH]


def shared_scratch(setup, allocation):
    for buffer in in_scratch(allocation):
        buffer.offset = 0


def shared_table(setup, allocation):
    allocation.tables[1].offset = allocation.tables[0].offset


def short_scratch(setup, allocation):
    allocation.scratch_words -= 1


def no_place(setup, allocation):
    in_scratch(allocation)[0].region = None


FAULTS = [
    ("check_graph", unknown_operation, "no operation frobnicate"),
    ("check_graph", use_before_definition, "read where it is not defined"),
    ("check_graph", read_past_the_end, r"\(1, 100\) leave a buffer of 100"),
    ("check_graph", wide_clamp, r"\(0, 100\) leave a buffer of 100"),
    ("check_graph", wrong_type, "float32 is written to a buffer of int32"),
    ("check_uniformity", uniform_node, "more uniform than its operands"),
    ("check_uniformity", uniform_carry, "more uniform than its operands"),
    ("check_loops", missing_register, "register is read before it is computed"),
    ("check_loops", missing_neutral_element, "buffer is read before it is written"),
    ("check_loops", long_loop, "leave a buffer of 100"),
    ("check_memory", shared_scratch, "two live buffers overlap"),
    ("check_memory", shared_table, "two tables overlap"),
    ("check_memory", short_scratch, "ends beyond the scratch"),
    ("check_memory", no_place, "has no place"),
]


@pytest.mark.parametrize(("name", "fault", "message"), FAULTS, ids=[x[1].__name__ for x in FAULTS])
def test_a_fault_is_caught_after_its_pass(name, fault, message, process, monkeypatch):
    Schedule(process, cpu.host().target)
    check = getattr(verifier, name)

    def after_the_fault(*arguments):
        monkeypatch.setattr(verifier, name, check)
        fault(*arguments)
        check(*arguments)
        pytest.fail("The check passed.")

    monkeypatch.setattr(verifier, name, after_the_fault)
    with pytest.raises(verifier.Malformed, match=message):
        Schedule(process, cpu.host().target)
