"""`help()` is the reference: it is complete, and its examples and shapes are true."""

import doctest
import inspect
import pydoc
import re

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

import jaxopt_rl as rl
from jaxopt_rl.planning.induction import mask

MODULES = rl, rl.agents, rl.envs, rl.confidence, rl.draws, rl.features, rl.linear, rl.primal
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
EXAMPLES = [
    test
    for name, thing in PUBLIC.items()
    for test in doctest.DocTestFinder().find(thing, name)
    if test.examples
]


def test_every_public_function_documents_its_arguments_and_its_result():
    for name, thing in PUBLIC.items():
        text = thing.__doc__
        assert text, name
        if not inspect.isclass(thing) and callable(thing):
            assert "Returns:" in text or inspect.signature(thing).return_annotation is None, name
            heads = re.findall(r"^ +\*{0,2}(\w+(?:, \w+)*): ", text.partition("Args:")[2], re.M)
            entries = ", ".join(heads).split(", ")
            assert not inspect.signature(thing).parameters.keys() - entries, name


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if inspect.isclass(x)])
def test_help_on_a_class_opens_with_its_docstring(name):
    page = pydoc.render_doc(PUBLIC[name], renderer=pydoc.plaintext)
    ahead, found, _ = page.partition(PUBLIC[name].__doc__.splitlines()[0])
    assert found and len(ahead.splitlines()) <= 6
    assert max(map(len, ahead.splitlines())) <= 100 and not re.search(r"jaxtyping|\(_", ahead)


def test_a_short_signature_keeps_the_arguments_that_users_pass():
    class Patient(rl.Epochs):
        delay: int = 3

    assert str(inspect.signature(rl.Epochs)) == "(agent, growth=2.0)"
    assert list(inspect.signature(Patient).parameters) == ["agent", "growth", "delay"]


@pytest.fixture(scope="module")
def data():
    agents = rl.grid(rl.agents.ucbvi, scale=[0.001, 0.1, 10])
    return rl.sweep(agents, {"river": rl.envs.river_swim()}, seeds=8, num_episodes=200)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*edge of the grid")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {"rl": rl, "np": np, "jax": jax, "jnp": jnp, "data": data}
    assert not doctest.DocTestRunner().run(example).failed


def test_shape_annotations_are_enforced():
    spec = rl.Spec.create(2, 2, 3, 1)
    assert mask(spec, jnp.zeros((3, 2, 2))).shape == (3, 2, 2)
    with pytest.raises(jaxtyping.TypeCheckError):
        mask(spec, jnp.zeros((2, 2)))
