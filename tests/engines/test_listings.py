"""`rl.kernel_text`, and the listings of docs/compiler.md."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from llvmlite import binding

import jaxopt_rl as rl
from jaxopt_rl.core.branches import when
from jaxopt_rl.engines.contract import Unsupported
from jaxopt_rl.engines.jaxprs import nested, opened
from jaxopt_rl.engines.kernel import compiler, cpu, rewrites
from tests.engines.driving import RUNS, assert_close, assert_same_bits, case_of, on_kernel, on_xla
from tests.support import ROOT

PAGE = (ROOT / "docs" / "compiler.md").read_text()
SEEING, WALK, PRIMITIVE = re.findall(r"```python\n(.*?)```", PAGE, re.S)
RIVER = rl.envs.river_swim(7, horizon=13)


def test_each_form_shows_the_run():
    graph, loops, module = (
        rl.kernel_text(rl.agents.ucbvi(), RIVER, form=form) for form in ("graph", "loops", "llvm")
    )
    for text in graph, loops:
        assert "own0: i32\n" in text
        assert re.search(r"^state\d+: \w+\[7, 2, 3\]$", text, re.M)  # the counts
        assert "in reversed(range(13)):" in text.partition("for step in steps:")[2]
    assert "reduce_max(" in graph
    assert "reduce_max(" not in loops
    parsed = binding.parse_assembly(module)
    parsed.verify()
    assert {"start", "advance"} <= {x.name for x in parsed.functions}


def test_a_measure_is_in_the_text():
    def measure(state, mdp, *, plan):
        return {"angle": jnp.arctan(plan.q_values[0, 0, 0])}

    assert "atan(" in rl.kernel_text(rl.agents.ucbvi(), RIVER, measure=measure)


def test_what_has_no_text_is_refused():
    def measure(state, mdp, *, plan):
        return {"lowest": jnp.linalg.eigvalsh(plan.q_values[0, :2])[0]}

    with pytest.raises(ValueError, match=r"no kernel.*eigh"):
        rl.kernel_text(rl.agents.ucbvi(), RIVER, measure=measure)
    with pytest.raises(ValueError, match=r"form.*llvm"):
        rl.kernel_text(rl.agents.ucbvi(), RIVER, form="ptx")


def test_the_pages_first_example(capsys):
    exec(SEEING, {})
    assert "for step in steps:" in capsys.readouterr().out


def test_the_pages_listings_are_what_the_compiler_gives():
    names = {}
    exec(WALK, names)
    primitives = {x.primitive.name for x in nested(opened(names["process"].step)[0].eqns)}
    assert {"scatter-add", "sqrt", "div", "reduce_max"} <= primitives
    listings = re.findall(r"^`([^`\n]*)`\n\n```(text|llvm)\n(.*?)\n```", PAGE, re.S | re.M)
    assert len(listings) == PAGE.count("```text") + PAGE.count("```llvm") > 0
    for expression, language, listing in listings:
        text = eval(expression, names)
        if language == "llvm":  # an excerpt, whose numbering shifts with any change ahead of it
            assert re.sub(r"(%v|!)\d+", "", listing) in re.sub(r"(%v|!)\d+", "", text)
        else:
            assert listing == text


def test_the_pages_new_primitive(monkeypatch):
    ties = 1 + np.arange(8) / 2**8
    x = np.float32([*ties, *np.random.default_rng(0).normal(size=50), np.nan, -np.inf, 3.4e38])
    case = case_of(lambda x: lax.reduce_precision(x, 8, 7), [], [x])
    with pytest.raises(Unsupported, match="reduce_precision"):
        on_kernel(case)
    monkeypatch.setattr(rewrites, "REWRITES", dict(rewrites.REWRITES))
    exec(PRIMITIVE, {"jnp": jnp})
    assert_close(on_kernel(case), on_xla(case))


def test_the_sums_of_a_matrix_product_go_side_by_side_with_the_same_bits():
    def function(w, x):
        product = x @ w
        return product, (product * product).sum(0), x[:, ::-1] @ (product.T @ x).T

    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(70, 6)), rng.normal(size=(RUNS, 12, 70))
    case = case_of(function, [np.float32(w)], [np.float32(x)])
    assert "abreast" in compiler.Schedule(case.process, cpu.host().target).loops_text()
    assert_same_bits(on_kernel(case), on_kernel(case, cpu.host()._replace(lanes=1)))


def test_a_loop_of_at_most_one_pass_is_a_branch():
    def function(w, x):
        def turned(pair):
            return pair[1][::-1] * w, pair[0] + jnp.abs(x).max()

        return when(x[0] > 0, turned, (x, 2 * x)), x

    w, *x = np.random.default_rng(0).normal(size=(RUNS + 1, 70)).astype(np.float32)
    case = case_of(function, [w], [np.stack(x)])
    assert "while" not in compiler.Schedule(case.process, cpu.host().target).loops_text()
    assert_close(on_kernel(case), on_xla(case))
