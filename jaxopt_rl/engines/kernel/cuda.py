"""The GPU target. A block has 32 runs, one in each lane, and one or more warps that share them."""

from jaxopt_rl.engines.kernel import llvm
from jaxopt_rl.engines.kernel.codegen import Target
from jaxopt_rl.engines.kernel.compiler import Compilation, Known
from jaxopt_rl.engines.kernel.loads import loads_first

WARP, _GLOBAL = 32, "ptr addrspace(1)"
WARPS: tuple[int, ...] = 1, 4, 16  # the numbers of warps that may share a block's 32 runs
NAMES = "start", "advance"
_DECLARATIONS = """
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.y()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
@on_chip = internal addrspace(3) global [{words} x i32] undef, align 16
"""
# `members` says whose tables each block reads, so the points of a grid share a launch.
ARGUMENTS = "members", "tables", "spans", "runs", "records", "scratch"  # in the header's order
_HEADER = """
define ptx_kernel void @{name}(i64 %count, {p} noalias readonly %members,
    {p} noalias readonly align 16 %all_tables, {p} noalias readonly %spans, {p} {own} %all_runs,
    {p} {own} %all_records, {p} {own} %all_scratch) convergent {{
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %ctaid = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %row = call i32 @llvm.nvvm.read.ptx.sreg.tid.y()
  %warp = zext i32 %row to i64
  %lane = zext i32 %tid to i64
  %number = zext i32 %ctaid to i64
  %place = getelementptr i64, {p} %members, i64 %number
  %member = load i64, {p} %place
  %steps = mul i64 %number, %count
  %tables = getelementptr [{tables} x i32], {p} %all_tables, i64 %member
  %runs = getelementptr [{runs} x i32], {p} %all_runs, i64 %number, i64 %lane
  %records = getelementptr [{records} x i32], {p} %all_records, i64 %steps, i64 %lane
  %scratch = getelementptr [{scratch} x i32], {p} %all_scratch, i64 %number, i64 %lane
  %block = getelementptr i32, ptr addrspace(3) @on_chip, i64 %lane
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
    # LLVM would take memory that is `noalias` to be unchanged by a barrier.
    own = "noalias" if compilation.target.warps == 1 else ""
    headers = {name: _HEADER.format(name=name, p=_GLOBAL, own=own, **sizes) for name in NAMES}
    machine = llvm.machine("nvptx64-nvidia-cuda", "sm_80" if capability >= 8 else "sm_60", "+ptx70")
    declarations = _DECLARATIONS.format(
        words=max(compilation.schedule.allocation.block_words, 1) * WARP
    )
    return llvm.assembly(declarations + compilation.text(headers, known), machine, loads_first)
