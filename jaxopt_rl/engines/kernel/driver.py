"""NVIDIA GPUs, through the driver alone: no toolkit, and no CUDA build of JAX."""

import contextlib
import ctypes
import dataclasses
import functools
import weakref
from typing import Any

import numpy as np

_LOG_BYTES = 2**12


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
    multiprocessors: int
    watchdog: bool  # whether a display ends any launch that takes a few seconds
    pools: bool  # whether it can allocate and free in a stream's order
    total_bytes: int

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

    def discard(self, name: str, *arguments: Any) -> None:
        """Clean up. After a fault every call fails, and an error here would hide the first."""
        with contextlib.suppress(DriverError, MemoryError):
            self.call(name, *arguments)

    def free_bytes(self) -> int:
        return self.call("cuMemGetInfo")[0]

    def load(self, ptx: str) -> "Module":
        return Module(self, ptx)


class Module:
    """PTX that the driver has compiled. It stays on the GPU for as long as this object lives."""

    def __init__(self, gpu: Gpu, ptx: str) -> None:
        from cuda.bindings.driver import CUjit_option as Option

        self._gpu, log = gpu, bytearray(_LOG_BYTES)
        options = [Option.CU_JIT_ERROR_LOG_BUFFER, Option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        image = ptx.encode() + b"\0"
        try:
            self._handle = gpu.call("cuModuleLoadDataEx", image, 2, options, [log, len(log)])
        except DriverError as error:
            said = " ".join(log.split(b"\0")[0].decode(errors="replace").split())
            raise DriverError(f"{error} ({said})" if said else error) from None
        # Not at exit, when another thread may still be in a kernel.
        weakref.finalize(self, gpu.discard, "cuModuleUnload", self._handle).atexit = False
        self._functions: dict[str, Any] = {}

    def function(self, name: str) -> Any:
        if name not in self._functions:
            found = self._gpu.call("cuModuleGetFunction", self._handle, name.encode())
            self._functions[name] = found
        return self._functions[name]

    def usage(self, name: str) -> tuple[int, int]:
        """A thread's registers, and its bytes of local memory, which is where they spill."""
        from cuda.bindings.driver import CUfunction_attribute as Attribute

        asked = Attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, Attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        function = self.function(name)
        registers, local = (self._gpu.call("cuFuncGetAttribute", x, function) for x in asked)
        return registers, local


class Stream:
    """Work that a GPU does in order, side by side with other streams' work and with JAX's."""

    def __init__(self, gpu: Gpu) -> None:
        from cuda.bindings.driver import CUevent_flags, CUstream_flags

        self._gpu = gpu
        self._handle = gpu.call("cuStreamCreate", CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        # A thread sleeps while it waits for this event. Waiting for the stream would take a core.
        flags = CUevent_flags.CU_EVENT_BLOCKING_SYNC, CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._event = gpu.call("cuEventCreate", sum(flag.value for flag in flags))
        self._addresses: set[int] = set()
        self._in_use: list[Any] = []  # arrays and modules that unfinished work needs

    def allocate(self, size: int) -> int:
        if self._gpu.pools:
            address = int(self._gpu.call("cuMemAllocAsync", size, self._handle))
        else:
            address = int(self._gpu.call("cuMemAlloc", size))
        self._addresses.add(address)
        return address

    def free(self, address: int) -> None:
        self._addresses.remove(address)
        if self._gpu.pools:
            self._gpu.discard("cuMemFreeAsync", address, self._handle)
        else:  # this call may wait for every stream, but need not wait for any
            self._settle()
            self._gpu.discard("cuMemFree", address)

    def upload(self, address: int, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array)
        self._in_use.append(array)
        self._gpu.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._handle)

    def download(self, address: int, shape: tuple[int, ...]) -> np.ndarray:
        """Words of 32 bits."""
        self.wait()  # or the copy would do the waiting, with a core
        words = np.empty(shape, np.uint32)
        self._gpu.call("cuMemcpyDtoHAsync", words.ctypes.data, address, words.nbytes, self._handle)
        self._in_use.append(words)
        self.wait()
        return words

    def launch(
        self, module: Module, name: str, blocks: int, block: tuple[int, int, int], *arguments: int
    ) -> None:
        """Every argument has 64 bits. The driver copies them, and returns at once."""
        values = np.array(arguments, np.uint64)
        pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
        function, shape = module.function(name), (blocks, 1, 1, *block)
        self._in_use.append(module)
        self._gpu.call("cuLaunchKernel", function, *shape, 0, self._handle, pointers.ctypes.data, 0)

    def wait(self) -> None:
        """Until all work so far is done. A kernel's fault shows here."""
        self._gpu.call("cuEventRecord", self._event, self._handle)
        self._gpu.call("cuEventSynchronize", self._event)
        self._in_use.clear()

    def close(self) -> None:
        """Free the stream with all of its memory."""
        if self._handle is not None:
            for address in list(self._addresses):
                self.free(address)
            self._settle()  # a pool gives memory back at a wait
            self._gpu.discard("cuEventDestroy", self._event)
            self._gpu.discard("cuStreamDestroy", self._handle)
            self._handle = None

    def _settle(self) -> None:
        with contextlib.suppress(DriverError, MemoryError):
            self.wait()


def gpus() -> list[Gpu]:
    """Those that `CUDA_VISIBLE_DEVICES` leaves. None of them gets a context yet."""
    from cuda.bindings.driver import CUdevice_attribute

    def gpu(number: int) -> Gpu:
        def attribute(name: str) -> int:
            which = getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return call("cuDeviceGetAttribute", which, handle)

        handle = call("cuDeviceGet", number)
        return Gpu(
            number,
            handle,
            name=call("cuDeviceGetName", 128, handle).split(b"\0")[0].decode(),
            capability=attribute("COMPUTE_CAPABILITY_MAJOR"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            watchdog=bool(attribute("KERNEL_EXEC_TIMEOUT")),
            pools=bool(attribute("MEMORY_POOLS_SUPPORTED")),
            total_bytes=call("cuDeviceTotalMem", handle),
        )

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
