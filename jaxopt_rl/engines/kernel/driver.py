"""NVIDIA GPUs, through the driver alone: no toolkit, and no CUDA build of JAX."""

import ctypes
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np


class DriverError(RuntimeError):
    """A call to the driver failed. After a fault in a kernel, every later call fails too."""


def call(name: str, *arguments: Any) -> Any:
    from cuda.bindings import driver  # an optional dependency

    status, *results = getattr(driver, name)(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{name} gave {status.name}")
    return results[0] if len(results) == 1 else results


@dataclasses.dataclass(eq=False)
class Gpu:
    number: int
    handle: Any
    name: str
    capability: int  # the major part of its compute capability

    @functools.cached_property
    def _context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self.handle)  # the one that JAX uses too

    def call(self, name: str, *arguments: Any) -> Any:
        """Call the driver in this GPU's context. The calling thread's context is then restored."""
        call("cuCtxPushCurrent", self._context)
        try:
            return call(name, *arguments)
        finally:
            call("cuCtxPopCurrent")

    def free_bytes(self) -> int:
        return self.call("cuMemGetInfo")[0]

    def load(self, ptx: str, names: Sequence[str]) -> dict[str, Any]:
        module = self.call("cuModuleLoadData", ptx.encode() + b"\0")
        return {name: self.call("cuModuleGetFunction", module, name.encode()) for name in names}

    def usage(self, function: Any) -> tuple[int, int]:
        """A thread's registers, and its bytes of local memory, which is where they spill."""
        from cuda.bindings.driver import CUfunction_attribute as Attribute

        asked = Attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, Attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        registers, local = (self.call("cuFuncGetAttribute", x, function) for x in asked)
        return registers, local

    def launch(self, function: Any, blocks: int, block: tuple[int, ...], *arguments: int) -> None:
        """Every argument has 64 bits. It returns once the kernel has ended."""
        values = np.array(arguments, np.uint64)
        pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
        shape = blocks, 1, 1, *block
        self.call("cuLaunchKernel", function, *shape, 0, 0, pointers.ctypes.data, 0)
        self.call("cuCtxSynchronize")


def gpus() -> list[Gpu]:
    """Those that `CUDA_VISIBLE_DEVICES` leaves."""
    from cuda.bindings.driver import CUdevice_attribute

    def gpu(number: int) -> Gpu:
        handle = call("cuDeviceGet", number)
        name = call("cuDeviceGetName", 128, handle).split(b"\0")[0].decode()
        major = CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        return Gpu(number, handle, name, call("cuDeviceGetAttribute", major, handle))

    call("cuInit", 0)
    return [gpu(number) for number in range(call("cuDeviceGetCount"))]


def version() -> int | None:
    """The newest CUDA that the driver supports, as 12040 for 12.4; None without a driver.

    This needs no bindings, so it can tell a user which bindings to install.
    """
    try:
        library = ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1")
    except OSError:
        return None
    found = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(found))
    return found.value or None
