"""The GPU target: a run in each thread. A block is one warp, which spreads few runs widely."""

from jaxopt_rl.engines.kernel import llvm
from jaxopt_rl.engines.kernel.codegen import Target
from jaxopt_rl.engines.kernel.compiler import Compilation, Known

WARP, _GLOBAL = 32, "ptr addrspace(1)"
WARPS: tuple[int, ...] = (1,)  # the numbers of warps that may share a block's 32 runs
NAMES = "start", "advance"
_DECLARATIONS = """
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
"""
# `members` says whose tables each warp reads, so the points of a grid share a launch.
ARGUMENTS = "members", "tables", "spans", "runs", "records", "scratch"  # in the header's order
_HEADER = """
define ptx_kernel void @{name}(i64 %count, {p} noalias readonly %members,
    {p} noalias readonly align 16 %all_tables, {p} noalias readonly %spans, {p} noalias %all_runs,
    {p} noalias %all_records, {p} noalias %all_scratch) {{
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %ctaid = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %lane = zext i32 %tid to i64
  %warp = zext i32 %ctaid to i64
  %place = getelementptr i64, {p} %members, i64 %warp
  %member = load i64, {p} %place
  %steps = mul i64 %warp, %count
  %tables = getelementptr [{tables} x i32], {p} %all_tables, i64 %member
  %runs = getelementptr [{runs} x i32], {p} %all_runs, i64 %warp, i64 %lane
  %records = getelementptr [{records} x i32], {p} %all_records, i64 %steps, i64 %lane
  %scratch = getelementptr [{scratch} x i32], {p} %all_scratch, i64 %warp, i64 %lane
"""


def target(warps: int) -> Target:
    """For blocks of (32, `warps`, 1) threads."""
    return Target(lanes=1, group=WARP, unroll=700, few=8, passes=5, space=_GLOBAL, warps=warps)


def ptx(compilation: Compilation, known: Known, capability: int = 8) -> str:
    """The kernel in PTX of an old architecture, which the driver compiles for the actual card."""
    sizes = {
        "tables": max(compilation.layout.table_words, 1),
        "runs": compilation.layout.run_words * WARP,
        "records": compilation.layout.record_words * WARP,
        "scratch": compilation.layout.scratch_words * WARP,
    }
    headers = {name: _HEADER.format(name=name, p=_GLOBAL, **sizes) for name in NAMES}
    machine = llvm.machine("nvptx64-nvidia-cuda", "sm_80" if capability >= 8 else "sm_60", "+ptx70")
    return llvm.assembly(_DECLARATIONS + compilation.text(headers, known), machine)
