"""A digest of contents changes with anything that code can reach, and with nothing else."""

import dataclasses
import enum
import functools
import logging
import sys
import threading
import types

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxopt_rl as rl
from jaxopt_rl.core.contents import is_built_in, parts_of
from jaxopt_rl.core.digests import digest

CODE = {
    "a constant": "def f(): return {0}",
    "a dict": "D = dict(a=[{0}])\ndef f(): return D['a']",
    "a helper": "def g(x={0}): return x\ndef f(): return (lambda: g())()",
    "a jitted helper": "@jax.jit\ndef g(): return {0}\ndef f(): return g()",
    "a cached helper": "@functools.cache\ndef g(): return {0}\ndef f(): return g()",
    "a partial": "f = functools.partial(max, {0})",
    "a module": "helper.K = {0}\ndef f(): return helper.K",
    "an import": "helper.K = {0}\ndef f():\n from my_helper import K\n return K",
    "a property": "class C:\n @property\n def p(self): return {0}\nf = C()",
    "a base class": "class B:\n k = {0}\nclass C(B): pass\nf = C()",
    "a static method": "class C:\n @staticmethod\n def m(): return {0}\nf = C()",
    "slots": "@dataclasses.dataclass(slots=True)\nclass C:\n k: int\nf = C({0})",
    "an enum": "f = enum.Enum('E', 'a b')({0})",
    "a table": "f = pd.DataFrame(dict(a=[0] * 99 + [{0}] + [0] * 99))",
    "an array": "f = np.r_[np.zeros(999), {0}, np.zeros(999)]",
    "a key": "f = jax.random.key({0})",
    "an optimizer": "f = optax.adam({0} / 10)",
    "a cycle": "f = [{0}, threading.Lock(), logging.getLogger('x')]\nf.append(f)",
}
MODULES = dataclasses, enum, functools, logging, threading, jax, optax


@pytest.mark.parametrize("name", CODE)
def test_an_edit_shows_and_a_comment_does_not(name, monkeypatch):
    def contents(number, comment=""):
        monkeypatch.setitem(sys.modules, "my_helper", helper := types.ModuleType("my_helper"))
        names = {"__name__": "mine", "helper": helper, "np": np, "pd": pd}
        names |= {module.__name__: module for module in MODULES}
        exec(comment + CODE[name].format(number), names)
        return digest(parts_of(names["f"]))

    assert contents(1) == contents(1, "# a comment\n") != contents(2)


def test_only_this_packages_code_is_built_in():
    class Mine(type(rl.agents.ucbvi())):
        pass

    ours, river = rl.agents.ucbvi(), rl.envs.river_swim()
    assert is_built_in((ours, rl.Epochs(ours), river))
    assert not is_built_in(rl.Epochs(Mine(**vars(ours))))
    assert not is_built_in(rl.agents.ucbvi(lambda visits, variance, remaining, log_term: 1))
    assert not is_built_in(ours.replace(ties=enum.StrEnum("Ties", "first").first))
