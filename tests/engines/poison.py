"""Makes a compiler's mistakes show, in every test.

The verifier runs after each pass, in child processes too. A CPU kernel's scratch memory, stack and
records are filled with set bits ahead of each call.
"""

import re

from jaxopt_rl.engines.kernel import cpu, llvm

_ALLOCATION = re.compile(r"(%stack[\w.]+) = alloca (.*)")
_FILLED = r"""\g<0>
\1.end = getelementptr \2, ptr null, i64 1
\1.bytes = ptrtoint ptr \1.end to i64
call void @llvm.memset.p0.i64(ptr \1, i8 -1, i64 \1.bytes, i1 false)"""
_DECLARATION = "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)\n"


def poison(patch):
    call, object_code = cpu.MachineCode.__call__, llvm.object_code

    def with_filled_regions(self, *arguments, **regions):
        for name in regions.keys() & {"scratch", "records"}:
            regions[name][...] = 2**32 - 1
        call(self, *arguments, **regions)

    def with_a_filled_stack(text, *arguments, **options):
        return object_code(_DECLARATION + _ALLOCATION.sub(_FILLED, text), *arguments, **options)

    patch.setenv("JAXOPT_RL_VERIFY", "1")
    patch.setattr(cpu.MachineCode, "__call__", with_filled_regions)
    patch.setattr(llvm, "object_code", with_a_filled_stack)
