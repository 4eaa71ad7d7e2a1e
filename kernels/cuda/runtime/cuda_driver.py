"""`Driver` for a real GPU, through cuda-bindings."""

import ctypes
import struct
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from flashstream.errors import FlashStreamError
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import (
    SCRATCH_PARAMETER_CODES,
    Command,
    Copy,
    Cubin,
    Kernel,
    Launch,
)
from flashstream.kernels.cuda.runtime.library import CubinLibrary, get_cubin_name

DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must ask for more
_ATTRIBUTES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "INTEGRATED",
)


def _check_result(function: Callable[..., Any], result: tuple) -> Any:
    """Return the output of a successful call, if it has one."""
    if not (status := result[0]):
        return result[-1]
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise FlashStreamError(
            f"the GPU ran out of memory in {function.__name__}. Close other programs that use it, "
            "or pass a smaller --vram or --context, or --device cpu."
        )
    raise FlashStreamError(f"{function.__name__} failed with {status.name}")


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return _check_result(function, function(*arguments))


def query_properties() -> DeviceProperties:
    """Describe CUDA's first GPU, without creating a context."""
    _call(cuda.cuInit, 0)
    device = _call(cuda.cuDeviceGet, 0)
    names = (getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{n}") for n in _ATTRIBUTES)
    values = (_call(cuda.cuDeviceGetAttribute, name, device) for name in names)
    major, minor, multiprocessor_count, shared_bytes, is_integrated = values
    return DeviceProperties(
        capability=10 * major + minor,
        multiprocessor_count=multiprocessor_count,
        max_shared_bytes=shared_bytes,
        is_integrated=bool(is_integrated),
        name=_call(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
        uuid=str(uuid.UUID(bytes=_call(cuda.cuDeviceGetUuid, device).bytes)),
    )


class ArgumentBuffer:
    """A kernel's arguments, and the array of their addresses that a launch takes."""

    def __init__(self, cubin: Cubin) -> None:
        codes = cubin.parameter_codes + SCRATCH_PARAMETER_CODES
        self.sizes = [struct.calcsize(code) for code in codes]
        slots = (code + "x" * (8 - struct.calcsize(code)) for code in cubin.parameter_codes)
        self._pack_into = struct.Struct("<" + "".join(slots)).pack_into
        self._values = ctypes.create_string_buffer(8 * len(codes))
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(codes))(*range(start, start + 8 * len(codes), 8))
        self._address = ctypes.addressof(self._pointers)

    def pack(self, arguments: Sequence[int | float]) -> int:
        self._pack_into(self._values, 0, *arguments)
        return self._address


class _Function(NamedTuple):
    handle: Any
    thread_count: int
    shared_bytes: int
    arguments: ArgumentBuffer


class _Resource:
    """An event or a graph, which is destroyed with its last reference."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class CudaDriver:
    def __init__(self, cache_directory: Path) -> None:
        self.properties = query_properties()
        self.library = CubinLibrary(cache_directory, self.properties.capability)
        self._cleanup, self._thread_state = ExitStack(), threading.local()
        self._context = _call(cuda.cuDevicePrimaryCtxRetain, device := _call(cuda.cuDeviceGet, 0))
        self._cleanup.callback(cuda.cuDevicePrimaryCtxRelease, device)
        self._functions: dict[Kernel | str, _Function] = {}  # also by the name of its cubin
        self._finalizers: weakref.WeakKeyDictionary[_Resource, Any] = weakref.WeakKeyDictionary()
        self._streams: list[Any] = []
        self._capture_stream = self.create_stream()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not vars(self._thread_state):  # each thread has its own current context
            _call(cuda.cuCtxSetCurrent, self._context)
            self._thread_state.has_context = True
        result = function(*arguments)
        return _check_result(function, result) if result[0] else result[-1]

    def _create_resource(self, handle: Any, destroy: Callable[[Any], Any]) -> _Resource:
        resource = _Resource(handle)
        self._finalizers[resource] = finalizer = weakref.finalize(resource, destroy, handle)
        finalizer.atexit = False
        return resource

    def allocate_vram(self, nbytes: int) -> int:
        self._cleanup.callback(cuda.cuMemFree, address := self._call(cuda.cuMemAlloc, nbytes))
        return int(address)

    def allocate_pinned(self, nbytes: int) -> int:
        address = self._call(cuda.cuMemHostAlloc, nbytes, cuda.CU_MEMHOSTALLOC_DEVICEMAP)
        self._cleanup.callback(cuda.cuMemFreeHost, address)
        return int(address)

    def register_host(self, address: int, nbytes: int) -> int:
        try:
            self._call(cuda.cuMemHostRegister, address, nbytes, cuda.CU_MEMHOSTREGISTER_DEVICEMAP)
        except FlashStreamError as error:
            raise FlashStreamError(
                f"CUDA cannot pin {nbytes >> 20:,} MiB of RAM for the GPU to copy from; "
                "a smaller --memory may work"
            ) from error
        self._cleanup.callback(cuda.cuMemHostUnregister, address)
        return int(self._call(cuda.cuMemHostGetDevicePointer, address, 0))

    def create_stream(self) -> Any:
        stream = self._call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._cleanup.callback(cuda.cuStreamDestroy, stream)
        self._streams.append(stream)
        return stream

    def create_event(self) -> _Resource:
        event = self._call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self._create_resource(event, cuda.cuEventDestroy)

    def load_cubin(self, name: str) -> _Function:
        cubin = self.library.read_cubin(name)
        module = self._call(cuda.cuModuleLoadData, cubin.code)
        self._cleanup.callback(cuda.cuModuleUnload, module)
        function = self._call(cuda.cuModuleGetFunction, module, cubin.symbol.encode())
        if cubin.shared_bytes > DEFAULT_SHARED_BYTES:
            attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(cuda.cuFuncSetAttribute, function, attribute, cubin.shared_bytes)
        loaded = _Function(function, cubin.thread_count, cubin.shared_bytes, ArgumentBuffer(cubin))
        self._functions[name] = loaded
        return loaded

    def _load_kernel(self, kernel: Kernel) -> _Function:
        if (name := get_cubin_name(kernel)) not in self._functions:
            self.library.compile_missing([kernel])
            self.load_cubin(name)
        self._functions[kernel] = self._functions[name]
        return self._functions[name]

    def launch(self, stream: Any, launch: Launch) -> None:
        kernel, grid, arguments = launch
        loaded = self._functions.get(kernel) or self._load_kernel(kernel)
        function, thread_count, shared_bytes, buffer = loaded
        block, pointers = (thread_count, 1, 1), buffer.pack(arguments)
        self._call(cuda.cuLaunchKernel, function, *grid, *block, shared_bytes, stream, pointers, 0)

    def copy(self, stream: Any, copy: Copy) -> None:
        self._call(cuda.cuMemcpyAsync, *copy, stream)

    def record_event(self, stream: Any, event: _Resource) -> None:
        self._call(cuda.cuEventRecord, event.handle, stream)

    def wait_event(self, stream: Any, event: _Resource) -> None:
        self._call(cuda.cuStreamWaitEvent, stream, event.handle, 0)

    def query_event(self, event: _Resource) -> bool:
        if (result := cuda.cuEventQuery(event.handle))[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
            return False
        _check_result(cuda.cuEventQuery, result)
        return True

    def synchronize_event(self, event: _Resource) -> None:
        self._call(cuda.cuEventSynchronize, event.handle)

    def synchronize_stream(self, stream: Any) -> None:
        self._call(cuda.cuStreamSynchronize, stream)

    def create_graph(self, commands: Sequence[Command]) -> _Resource:
        stream, mode = self._capture_stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call(cuda.cuStreamBeginCapture, stream, mode)
        try:
            for command in commands:
                if isinstance(command, Launch):
                    self.launch(stream, command)
                else:
                    self.copy(stream, command)
        finally:
            template = self._call(cuda.cuStreamEndCapture, stream)
        try:
            graph = self._call(cuda.cuGraphInstantiate, template, 0)
        finally:
            cuda.cuGraphDestroy(template)
        return self._create_resource(graph, cuda.cuGraphExecDestroy)

    def launch_graph(self, stream: Any, graph: _Resource) -> None:
        self._call(cuda.cuGraphLaunch, graph.handle, stream)

    def close(self) -> None:
        """Statuses are ignored, as every call repeats the error of a kernel that has failed."""
        cuda.cuCtxSetCurrent(self._context)
        for stream in self._streams:
            cuda.cuStreamSynchronize(stream)
        for finalizer in [*self._finalizers.values()]:
            finalizer()
        self._streams, self._functions = [], {}
        self._cleanup.close()
