"""What functions and objects are made of, so that a digest can tell them apart in any process."""

import contextlib
import dataclasses
import dis
import functools
import importlib.metadata
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxopt_rl.core.digests import digest

_PACKAGE = __name__.partition(".")[0]
_PLAIN = types.NoneType, bool, int, float, str
_INSTALLED = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()


def is_built_in(value: Any, known: tuple[Any, ...] = ()) -> bool:
    """Whether it holds only data, this package's dataclasses and objects that are `known`."""
    if dataclasses.is_dataclass(value) and _root(type(value).__module__) == _PACKAGE:
        return all(is_built_in(getattr(value, x.name), known) for x in dataclasses.fields(value))
    if type(value) is tuple:
        return all(is_built_in(x, known) for x in value)
    arrays = np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct
    return type(value) in _PLAIN or isinstance(value, arrays) or any(x == value for x in known)


def parts_of(value: Any) -> Iterator[Any]:
    """All that can be reached from a value: attributes, bytecode, closures, and the globals and
    modules that a function names. The code of installed packages goes by its name and version."""
    waiting, seen = [value], dict[int, tuple[int, Any]]()
    while waiting:
        value = waiting.pop()
        if (atom := _atom(value)) is not None:
            yield atom
        elif id(value) in seen:
            yield f"part {seen[id(value)][0]}"
        else:
            if not isinstance(value, tuple | types.CodeType):  # which Python may or may not share
                seen[id(value)] = len(seen), value  # holding it keeps its id from being reused
            inner = _inside(value)
            yield f"{type(value).__name__} of {len(inner)}"
            waiting += reversed(inner)


def _atom(value: Any) -> Any:
    if type(value) in _PLAIN or isinstance(value, bytes | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray | jax.Array) and getattr(value.dtype, "kind", "O") != "O":
        return value
    if isinstance(value, types.ModuleType):
        module, name = value.__name__, ""
    elif callable(value) and "<locals>" not in getattr(value, "__qualname__", "<locals>"):
        module, name = getattr(value, "__module__", None) or "", value.__qualname__
    else:
        return None
    if _is_installed(module) and not isinstance(value, types.MethodType):
        return f"{module}.{name} {_version(_root(module))}"
    return None


def _version(root: str) -> str:
    named = vars(sys.modules[root]).get("__version__")
    has_record = root != _PACKAGE and root not in sys.stdlib_module_names
    return f"{named} {_unreleased().get(root) if has_record else None}"


@functools.cache
def _unreleased() -> dict[str, str]:
    """A digest of the source of each package that was installed from a folder or a repository,
    since an edit of such a package need not change its version."""
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        if package.read_text("direct_url.json"):
            files = re.findall(r"(?m)^((\w+)(?:/.*)?\.py,[^,]*)", package.read_text("RECORD") or "")
            found |= dict.fromkeys((root for _, root in files), digest(sorted(files)))
    return found


def _root(module: str) -> str:
    return module.partition(".")[0]


def _is_installed(module: str) -> bool:
    if (root := _root(module)) == "__main__" or root not in sys.modules:
        return False
    file = vars(sys.modules[root]).get("__file__") or ""
    return root in (_PACKAGE, *sys.builtin_module_names) or file.startswith(_INSTALLED)


def _inside(value: Any) -> list[Any]:
    if isinstance(value, types.CodeType):
        return [*_instructions(value), value.co_names, value.co_exceptiontable]
    if isinstance(value, types.FunctionType):
        bound = [value.__defaults__, value.__kwdefaults__, value.__closure__]
        if not _is_installed(value.__globals__.get("__name__", "")):
            return [value.__code__, *bound, vars(value), *_named_by(value)]
        if not hasattr(value, "__wrapped__"):
            return [value.__code__.co_qualname, *bound]
    if isinstance(value, type | types.ModuleType):
        members = sorted(vars(value).items())
        own = [
            (name, x) for name, x in members if not name.startswith(("__", "_abc")) or callable(x)
        ]
        return [*getattr(value, "__bases__", ()), *own]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # a cell may still be empty
            return [value.cell_contents]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (dict, types.MappingProxyType):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    try:
        if wrapped := getattr(value, "__wrapped__", None):  # as by jax.jit or functools.cache
            return [wrapped]
        reduced = value.__reduce_ex__(4)  # what pickle would store
        return [list(x) if isinstance(x, Iterator) else x for x in reduced]
    except Exception:  # a user's object may raise anything
        return [re.sub(r" at 0x\w+", "", repr(value))]


def _instructions(code: types.CodeType) -> tuple[str, tuple[Any, ...]]:
    """The steps, and the constants in the order of their use, which leaves out a docstring."""
    steps = [(x.opname, x.arg or 0, x.opcode in dis.hasconst) for x in dis.get_instructions(code)]
    text = " ".join(name if loads else f"{name} {argument}" for name, argument, loads in steps)
    return text, tuple(code.co_consts[argument] for _, argument, loads in steps if loads)


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """The globals that a function reads, and the modules that it imports."""
    package = function.__globals__.get("__package__")
    for operation, name in _names(function.__code__):
        if operation == "LOAD_GLOBAL":
            yield function.__globals__.get(name)
        else:
            yield sys.modules.get(f"{package}.{name}".rstrip(".")) or sys.modules.get(name)


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> list[tuple[str, str]]:
    steps = [x for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "IMPORT_NAME")]
    inner = [x for each in code.co_consts if isinstance(each, types.CodeType) for x in _names(each)]
    return list(dict.fromkeys([*((x.opname, x.argval) for x in steps), *inner]))
