"""LLVM itself: optimizing a module for a target machine."""

import functools
from typing import Any

import llvmlite.binding as llvm


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def machine(triple: str, cpu: str, features: str, **options: Any) -> Any:
    _initialize()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, **options)


def optimized(text: str, target: Any, thoroughly: bool = True) -> Any:
    """No flag lets LLVM reorder or contract arithmetic, so it changes no result."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target.target_data)
    if thoroughly:
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(target, options)
        builder.getModulePassManager().run(module, builder)
    return module
