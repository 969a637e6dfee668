"""The stand-in for NVIDIA's driver, on PTX that is small enough to work through by hand."""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from jaxopt_rl.engines.kernel import driver
from tests.support import finish, python

# Seven instructions. A thread's place in `out` is %o, and in `s` it is %own.
ENTRY = """
.visible .entry {name}(.param .u64 out) {limits} {{
  .reg .pred %p, %q;
  .reg .b32 %x, %y, %v<4>;
  .reg .b64 %o, %own, %a, %base;
  .shared .align 16 .b8 s[512];
  ld.param.b64 %base, [out];
  mov.u32 %x, %tid.x;
  mov.u32 %y, %tid.y;
  mad.lo.u32 %v0, %y, 32, %x;
  mad.wide.u32 %o, %v0, 4, %base;
  mov.b64 %a, s;
  mad.wide.u32 %own, %v0, 4, %a;
  {body}
  ret;
}}
"""
# Each thread reads what its lane in the next warp has written.
EXCHANGE = """st.shared.b32 [%own], %v0;
  {barrier}
  add.u32 %v1, %v0, 32;
  and.b32 %v1, %v1, 127;
  mad.wide.u32 %a, %v1, 4, %a;
  ld.shared.b32 %v2, [%a];
  st.global.b32 [%o], %v2;"""
# A loop of %v1 + 1 passes, with three instructions in each.
LOOP = """{label}:
  setp.ne.u32 %p, %v1, 0;
  sub.u32 %v1, %v1, 1;
  @%p bra {label};"""
FIRST_WARP = "setp.eq.u32 %p, %y, 0;\n"
BODIES = {
    "exchange": EXCHANGE.format(barrier="bar.sync 0;"),
    "removed_barrier": EXCHANGE.format(barrier=""),
    "generic_vectors": """cvta.shared.u64 %own, %own;
      st.b32 [%own], %v0;
      barrier.sync.aligned 0;
      ld.shared.v4.b32 {%v0, %v1, %v2, %v3}, [s+496];
      add.u32 %v0, %v0, %v3;
      st.global.b32 [%o], %v0;""",
    "votes": """setp.eq.u32 %p, %v0, 77;
      bar.red.or.pred %q, 0, %p;
      selp.b32 %v1, 1, 0, %q;
      setp.lt.u32 %p, %v0, 128;
      barrier.red.or.aligned.pred %q, 0, !%p;
      selp.b32 %v2, 2, 0, %q;
      or.b32 %v1, %v1, %v2;
      st.global.b32 [%o], %v1;""",
    "junk": "ld.shared.b32 %v1, [%own];\nst.global.b32 [%o], %v1;",
    "uneven": f"""mov.u32 %v1, %y;
      {LOOP.format(label="first")}
      barrier.sync 0;
      mov.u32 %v2, %ctaid.x;
      sub.u32 %v1, 127, %v0;
      mul.lo.u32 %v1, %v1, %v2;
      {LOOP.format(label="second")}""",
    "write_after_read": f"{FIRST_WARP}ld.global.b32 %v1, [%base];\n@%p st.global.b32 [%base], 1;",
    "two_writers": "st.global.b32 [%base+8], 1;",
    "half_a_vector": f"""{FIRST_WARP}@%p st.shared.v2.b32 [s], {{%x, %y}};
      @!%p ld.shared.b32 %v1, [s+4];""",
    "blocks_write": "st.global.b32 [%o], 1;",
    "block_reads": """mov.u32 %v1, %ctaid.x;
      setp.eq.u32 %p, %v1, 1;
      ld.global.b32 %v1, [%o];
      bar.sync 0;
      @%p st.global.b32 [%o], 1;""",
    "stale_cache": "st.global.b32 [%o], 1;\nbar.sync 0;\nld.global.nc.b32 %v1, [%o];",
    "two_barriers": f"{FIRST_WARP}@%p bar.sync 0;\n@!%p bar.sync 0;",
    "one_lane_exits": "setp.eq.u32 %p, %v0, 40;\n@%p ret;\nbar.sync 0;",
    "past_shared": "st.shared.b32 [%own+4], 1;",
    "required": "",
}
TWO_BLOCKS = "uneven", "blocks_write", "block_reads"
PTX = ".version 7.0\n.target sm_80\n.address_size 64\n" + "".join(
    ENTRY.format(name=name, body=body, limits=".reqntid 32, 2, 1" * (name == "required"))
    for name, body in BODIES.items()
)


def launched(gpu, name):
    """Blocks of four warps. Returns the words of `out`."""
    stream = driver.Stream(gpu)
    out = stream.allocate(512)
    stream.launch(gpu.load(PTX), name, 1 + (name in TWO_BLOCKS), (32, 4, 1), out)
    return stream.download(out, (128,)).tolist()


def laziness(gpu):
    """The host's words before and after it waits, and what the default stream gives."""
    stream, words = driver.Stream(gpu), np.zeros(1, np.uint32)
    address = stream.allocate(4)
    stream.upload(address, np.uint32([7]))
    gpu.call("cuMemcpyDtoHAsync", words.ctypes.data, address, 4, stream._handle)
    before = words.tolist()
    stream.wait()
    with pytest.raises(driver.DriverError, match="INVALID_HANDLE"):
        gpu.call("cuMemcpyDtoHAsync", words.ctypes.data, address, 4, 0)
    return before + words.tolist()


def outcome(action, *arguments):
    """What it returns or raises, with what the stand-in printed and logged meanwhile."""
    with tempfile.NamedTemporaryFile("r") as errors, tempfile.NamedTemporaryFile("r") as log:
        os.dup2(os.open(errors.name, os.O_WRONLY), 2)
        os.environ["STAND_IN_LOG"] = log.name
        try:
            result = action(*arguments)
        except driver.DriverError as error:
            result = str(error)
        return {"result": result, "said": errors.read(), "log": json.loads(log.read() or "{}")}


def main():
    """A fault ends a context, so each case gets a GPU of its own."""
    gpus, found = iter(driver.gpus()), {}
    for name in BODIES:
        found[name] = outcome(launched, next(gpus), name)
    for order in "012":
        os.environ["STAND_IN_ORDER"] = order
        found[order] = outcome(launched, next(gpus), "two_writers")
    gpu = next(gpus)
    found["laziness"] = outcome(laziness, gpu)
    launched(gpu, "junk")
    found["reloaded"] = outcome(launched, gpu, "junk")
    found["malformed"] = outcome(gpu.load, PTX.replace("bar.sync 0", "bar.sink 0"))
    found["named_barrier"] = outcome(gpu.load, PTX.replace("bar.sync 0", "bar.sync 1, 64"))
    Path(sys.argv[1]).write_text(json.dumps(found))


@pytest.fixture(scope="module")
def found(stand_in, tmp_path_factory):
    path = tmp_path_factory.mktemp("stand_in") / "found.json"
    code = "from tests.engines.test_stand_in import main; main()"
    finish(python("-c", code, path, **stand_in, STAND_IN_DEVICES="32"))
    return json.loads(path.read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("exchange", [*range(32, 128), *range(32)]),
        ("generic_vectors", [124 + 127] * 128),
        ("votes", [1] * 128),
        ("junk", [0xCDCDCDCD] * 128),
        ("laziness", [0, 7]),
    ],
)
def test_what_a_right_kernel_gives(name, words, found):
    assert (found[name]["result"], found[name]["said"]) == (words, "")


def test_the_longest_path_takes_the_slowest_warp_of_each_interval(found):
    x, y, block = np.ogrid[:32, :4, :2]
    first = 7 + 1 + 3 * (y + 1) + 1 + 0 * x * block  # the last warp is the slowest
    second = 3 + 3 * ((127 - 32 * y - x) * block + 1) + 1  # here the first, in the second block
    log = found["uneven"]["log"]
    assert (log["blocks"], log["block"], log["barriers"]) == (2, [32, 4, 1], 1)
    assert log["instructions"] == (first + second).sum()
    assert log["longest_path"] == first.max() + second.max() == 21 + 388


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("removed_barrier", "warp 1 writes word 63 of shared memory, which warp 0 read"),
        ("write_after_read", "warp 1 reads word 0 of parameter 0, which warp 0 wrote"),
        ("two_writers", "warp 1 writes word 2 of parameter 0, which warp 0 wrote"),
        ("half_a_vector", "warp 1 reads word 1 of shared memory, which warp 0 wrote"),
        ("blocks_write", "writes word 127 of parameter 0, which another block wrote"),
        ("block_reads", "which another block or a .nc load read"),
        ("stale_cache", "which this launch wrote"),
        ("two_barriers", "threads 0 and 32 diverge: they wait at different barriers"),
        ("one_lane_exits", "threads 0 and 40 diverge: one exits while the other waits"),
        ("past_shared", "is illegal"),
    ],
)
def test_a_wrong_kernel_faults(name, message, found):
    assert "cuEventSynchronize gave CUDA_ERROR" in found[name]["result"]
    assert message in found[name]["said"]


def test_a_race_is_shown_by_its_two_lines(found):
    lines = found["removed_barrier"]["said"].splitlines()[1:]
    quoted = [line.removeprefix("  line ").split(": ") for line in lines]
    assert [text for _, text in quoted] == [
        "st.shared.b32 [%own], %v0;",
        "ld.shared.b32 %v2, [%a];",
    ]
    assert all(PTX.splitlines()[int(number) - 1].strip() == text for number, text in quoted)


def test_warps_run_in_several_orders(found):
    assert len({found[order]["said"].splitlines()[0] for order in "012"}) == 3


def test_a_block_must_have_the_shape_that_its_kernel_requires(found):
    assert found["required"]["result"] == "cuLaunchKernel gave CUDA_ERROR_INVALID_VALUE"


def test_a_module_is_unloaded_once_nothing_needs_it(found):
    assert found["reloaded"]["log"]["modules"] == 1


def test_a_module_that_does_not_load_says_why(found):
    assert "Unknown modifier '.sink'" in found["malformed"]["result"]
    assert "'bar.sync 1, 64' is not implemented" in found["named_barrier"]["result"]
