"""Moving a GPU kernel's loads ahead of its divisions and roots, in LLVM's optimized text.

NVIDIA's assembler turns each exact division or root into a branch, and moves no load across one.
Every row of an unrolled loop would then wait for a trip to memory of its own.
"""

import re
from typing import NamedTuple

_MOST = 40  # loads that wait ahead of one division, since each takes a register
_SLOW = re.compile(r"= (fdiv |(tail )?call .*@llvm\.sqrt)")
_GLOBAL_LOAD = re.compile(r"= load [^,]*, ptr addrspace\(1\)")
# Labels, phis, branches and barriers. Nothing moves across one.
_BOUNDARY = re.compile(r"^\S|^$|= phi |^  (br|switch|ret) |@llvm\.nvvm\.bar")
_NAME, _TAG = re.compile(r"%[\w.]+"), re.compile(r"!tbaa (!\d+)")


class _Line(NamedTuple):
    text: str
    result: str | None
    operands: list[str]
    tag: str | None  # accesses with different tags never overlap

    @classmethod
    def of(cls, text: str) -> "_Line":
        names, tag = _NAME.findall(text), _TAG.search(text)
        result = names.pop(0) if text.startswith("  %") else None
        return cls(text, result, names, tag and tag[1])


def loads_first(text: str) -> str:
    """The same module. Every value in it must have a name, since numbers must stay in order."""
    done: list[str] = []
    waiting: list[_Line] = []  # from a division or a root on
    moved = 0
    for line in map(_Line.of, text.splitlines()):
        is_slow = _SLOW.search(line.text)
        if _BOUNDARY.search(line.text) or (is_slow and moved >= _MOST):
            done += (x.text for x in waiting)
            waiting, moved = [], 0
        if not (waiting or is_slow):
            done.append(line.text)
            continue
        waiting.append(line)
        if _GLOBAL_LOAD.search(line.text) and (needed := _movable(waiting)):
            done += (x.text for x in needed)
            waiting, moved = [x for x in waiting if x not in needed], moved + 1
    return "\n".join([*done, *(x.text for x in waiting)])


def _movable(waiting: list[_Line]) -> list[_Line]:
    """The last line with all that it needs, unless that passes a store which it may read."""
    wanted, needed = {waiting[-1].result}, []
    loaded: set[str | None] = set()
    for line in reversed(waiting):
        if line.result is None:  # a store, or a call with an effect
            if loaded and (line.tag is None or loaded & {line.tag, None}):
                return []
        elif line.result in wanted:
            if _SLOW.search(line.text):
                return []
            wanted.update(line.operands)
            needed.append(line)
            if "= load " in line.text:
                loaded.add(line.tag)
    return needed[::-1]
