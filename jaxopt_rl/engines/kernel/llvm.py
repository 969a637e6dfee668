"""LLVM itself: from the text of a module to machine code or assembly.

A module must be freed before its context, and an engine before either. Python finalizes a
reference cycle in any order, so an `ExitStack` closes all three explicitly.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm

# The compiler has already hoisted and shared its work, so LLVM only needs to unroll loops as they
# are tagged, and to keep small arrays in registers. Its standard pipelines make no faster code, and
# their search for loop idioms takes exponential time on some loops.
_PASSES = (
    "sroa",
    "instruction_combine",
    "simplify_cfg",
    "loop_unroll",
    "sroa",
    "instruction_combine",
    "dead_store_elimination",
    "aggressive_dce",
    "simplify_cfg",
)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def machine(triple: str, cpu: str, features: str, **options: Any) -> Any:
    _initialize()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, **options)


def assembly(text: str, target: Any, rewrite: Callable[[str], str]) -> str:
    """`rewrite` gets the optimized module's text, in which every value has a name."""
    with contextlib.ExitStack() as owned:
        optimized = _module(owned, text, target, (*_PASSES, "instruction_namer"))
        return target.emit_assembly(_module(owned, rewrite(str(optimized)), target, ()))


def object_code(text: str, target: Any, optimize: bool) -> bytes:
    with contextlib.ExitStack() as owned:
        return target.emit_object(_module(owned, text, target, _PASSES if optimize else ()))


class Library:
    """An object file's functions, in this process for as long as the object lives."""

    def __init__(self, code: bytes, target: Any) -> None:
        owned = contextlib.ExitStack()
        # Not at exit, when another thread may still be in the code.
        weakref.finalize(self, owned.close).atexit = False
        module = _module(owned, "", target, ())
        self._engine = owned.enter_context(llvm.create_mcjit_compiler(module, target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._code = code  # LLVM does not copy it
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)


def _module(owned: contextlib.ExitStack, text: str, target: Any, names: Sequence[str]) -> Any:
    """No flag lets LLVM reorder or contract arithmetic, so optimizing changes no result."""
    context = owned.enter_context(llvm.create_context())
    module = owned.enter_context(llvm.parse_assembly(text, context))
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()  # what LLVM does with a malformed module is undefined
    if names:
        passes = llvm.create_new_module_pass_manager()
        for name in names:
            getattr(passes, f"add_{name}_pass")()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        passes.run(module, llvm.create_pass_builder(target, options))
    return module
