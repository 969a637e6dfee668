"""What functions and objects are made of, so that a digest can tell them apart in any process."""

import contextlib
import dis
import functools
import numbers
import re
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


def parts_of(value: Any, depth: int = 8) -> Iterator[Any]:
    """Functions go by their bytecode and what they close over, and objects by their attributes."""
    inner: Any = ()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        yield float(value)
    elif isinstance(value, type | types.ModuleType):
        yield value.__name__
    elif isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf":
        yield value
    elif isinstance(value, types.CodeType):
        inner = value.co_code, value.co_consts, value.co_names
    elif isinstance(value, types.FunctionType):
        inner = value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # a cell may still be empty
            inner = [value.cell_contents]
    elif isinstance(value, types.MethodType):
        inner = value.__func__, value.__self__
    elif isinstance(value, functools.partial):
        inner = value.func, value.args, value.keywords
    elif isinstance(value, dict):
        inner = value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        inner = value if isinstance(value, list | tuple) else sorted(value, key=repr)
    elif hasattr(value, "__dict__"):
        inner = type(value), getattr(value, "__wrapped__", vars(value))
    else:
        yield re.sub(r" at 0x\w+", "", repr(value))
    for part in inner if depth else ():
        yield from parts_of(part, depth - 1)


def globals_of(function: types.FunctionType) -> list[Any]:
    """The numbers, arrays and functions of its module that it uses, also through one another."""
    module, found = function.__globals__, {}
    codes = [function.__code__]
    for code in codes:  # the list grows
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        for name in (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"):
            value = module.get(name)
            is_helper = isinstance(value, types.FunctionType) and value.__globals__ is module
            if is_helper and name not in found:
                codes.append(module[name].__code__)
            if is_helper or isinstance(value, numbers.Real | np.ndarray | jax.Array):
                found[name] = value
    return list(found.values())
