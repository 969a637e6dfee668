"""Both engines give exactly what `jax.jit(jax.vmap(f))` gives, on programs that do not round."""

import pytest

from jaxopt_rl.engines.kernel import cpu
from jaxopt_rl.engines.kernel.compiler import Compilation
from jaxopt_rl.engines.kernel.graph import Scope
from jaxopt_rl.engines.kernel.loops import Copy, Let, address
from tests.engines.driving import assert_close, on_kernel, on_lanes, on_xla
from tests.engines.programs import random_case, seeds


@pytest.mark.parametrize("seed", seeds(quick=8, slow=40))
def test_equals_vmap(seed, capfd, monkeypatch):
    case = random_case(seed)
    expected = on_xla(case)
    assert_close(on_lanes(case), expected)
    capfd.readouterr()
    assert_close(on_kernel(case), expected)
    assert not capfd.readouterr().err  # LLVM prints its warnings
    # With no room on the stack, many more buffers take turns in scratch memory.
    monkeypatch.setattr("jaxopt_rl.engines.kernel.memory._STACK", 0)
    assert_close(on_kernel(case, cpu.host()._replace(lanes=1 + 3 * (seed % 2))), expected)


def accesses(statement):
    """Each element of a buffer that is read or written."""
    if isinstance(statement, Scope):
        refs = [statement.test] if statement.test else []
        for inner in statement.body:
            yield from accesses(inner)
    else:
        refs = [*statement.operands, *([] if isinstance(statement, Let) else [statement.target])]
    if isinstance(statement, Copy):
        assert len({ref.node.buffer.size for ref in refs}) == 1
    yield from (source for ref in refs for source in ref.sources() if source.node.buffer)


@pytest.mark.parametrize("seed", seeds(quick=10, slow=70))
def test_every_position_is_proven_to_lie_in_its_buffer(seed):
    compilation = Compilation(random_case(seed, size=20).process, cpu.host().target)
    refs = list(accesses(compilation.schedule.functions["setup"]))
    assert refs
    for ref in refs:
        buffer, at = compilation.schedule.memory.buffer(ref.node.buffer), address(ref)
        if buffer.region in ("records", "spans"):  # these have a row for each step
            at = at._replace(terms={x for x in at.terms if getattr(x[0], "kind", "") != "steps"})
        assert at.within(buffer.size)
