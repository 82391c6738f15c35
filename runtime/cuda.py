"""Loads IREE's PTX and launches it on PyTorch's current stream."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from fusecut.runtime import torch_api

MIN_CAPABILITY = (8, 0)
_HEADER_BYTES = 64
# cuLaunchKernel's `extra`: the address of the parameters, the address of their size, the end, and then that size.
_EXTRA_WORDS = 6
_EXTRA = f"{_EXTRA_WORDS}Q"
_NODE_FIELDS = ("func", *(f"{part}Dim{axis}" for part in ("grid", "block") for axis in "XYZ"), "sharedMemBytes")
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
# The first driver with `cuCtxRecordEvent`, and how many streams of each priority PyTorch hands out in turn.
_WITH_CONTEXT_EVENTS, _POOLED = 12050, 32


def ptx_and_shared_bytes(executable: bytes) -> tuple[bytes, int]:
    """Reads the first module and export of an IREE CUDA executable, a flatbuffer behind a header."""
    data = executable[_HEADER_BYTES:]

    def number(code: str, at: int) -> int:
        return struct.unpack_from(code, data, at)[0]

    def follow(at: int) -> int:
        return at + number("<I", at)

    def field(table: int, index: int) -> int:
        vtable, slot = table - number("<i", table), 4 + 2 * index
        offset = number("<H", vtable + slot) if slot < number("<H", vtable) else 0
        return offset and table + offset

    export, module = (follow(follow(field(follow(0), index)) + 4) for index in (0, 1))
    text, shared = follow(field(module, 0)), field(export, 3)
    return data[text + 4 : text + 4 + number("<I", text)], shared and number("<I", shared)


def capture_id() -> int:
    """The identity of the capture that the current stream is part of."""
    status, _, identity, *_ = _driver().cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream)
    return int(_checked(status, identity))


def restart_spoiled_capture() -> bool:
    """If CUDA has invalidated the current stream's capture, ends it and begins an empty one."""
    driver, stream = _driver(), torch.cuda.current_stream().cuda_stream
    if (
        _checked(*driver.cuStreamIsCapturing(stream))
        != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED
    ):
        return False
    driver.cuStreamEndCapture(stream)  # it reports the failure once more
    _checked(*driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    return True


def new_stream(device: int) -> int:
    """A stream that does not wait for the default one, and is never destroyed."""
    driver = _driver()
    return int(_in_context(device, lambda: driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def _streams_of_pytorch(device: int) -> Iterator[torch.cuda.Stream]:
    """The pooled ones come last, as creating them waits for the device."""
    yield from (torch.cuda.default_stream(device), torch.cuda.current_stream(device))
    lowest, highest = torch.cuda.Stream.priority_range()
    yield from [torch.cuda.Stream(device, level) for level in range(highest, lowest + 1) for _ in range(_POOLED)]


def _has_context_events() -> bool:
    return _checked(*_driver().cuDriverGetVersion()) >= _WITH_CONTEXT_EVENTS


def watch_all_streams(device: int) -> Callable[[], bool]:
    """Gives a function that tells, without waiting, whether all that is queued on the device now is done."""
    if not _has_context_events():
        return lambda: all(stream.query() for stream in _streams_of_pytorch(device))
    event = torch.cuda.current_stream(device).record_event()
    _in_context(device, lambda: _driver().cuCtxRecordEvent(_context(device), event.cuda_event))
    return event.query


@cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RuntimeError(f"fusecut cannot launch CUDA kernels without cuda-bindings: {error}") from error
    return driver


def _checked(status: Any, *results: Any) -> Any:
    if status == _driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA is out of memory while it loads or launches a fusecut kernel")
    if status:
        raise RuntimeError(f"CUDA error: {_driver().cuGetErrorString(status)[1].decode()}")
    return results[0] if results else None


@cache
def _context(device: int) -> Any:
    if (capability := torch.cuda.get_device_capability(device)) < MIN_CAPABILITY:
        raise RuntimeError(f"fusecut needs a GPU of compute capability {MIN_CAPABILITY} or later, not {capability}")
    driver = _driver()
    _checked(*driver.cuInit(0))
    return _checked(*driver.cuDevicePrimaryCtxRetain(_checked(*driver.cuDeviceGet(device))))


def _in_context(device: int, call: Callable[[], tuple]) -> Any:
    driver = _driver()
    if not int(_checked(*driver.cuCtxGetCurrent())):  # as the runtime API does on a thread's first call
        _checked(*driver.cuCtxSetCurrent(_context(torch.cuda.current_device())))
    _checked(*driver.cuCtxPushCurrent(_context(device)))
    try:
        return _checked(*call())
    finally:
        driver.cuCtxPopCurrent()


@cache
def _function(executable: bytes, name: str, device: int, own_bytes: int) -> tuple[Any, int]:
    driver = _driver()
    ptx, shared_bytes = ptx_and_shared_bytes(executable)
    module = _in_context(device, lambda: driver.cuModuleLoadData(ptx + b"\0"))
    function = _in_context(device, lambda: driver.cuModuleGetFunction(module, name.encode()))
    if own_bytes:  # the limit is 48 KB unless it is raised
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _in_context(device, lambda: driver.cuFuncSetAttribute(function, limit, own_bytes))
    return function, own_bytes or shared_bytes


class CapturedLaunch:
    """A kernel in a CUDA graph, whose pointers can be changed for later replays."""

    def __init__(self, graph: torch.cuda.CUDAGraph, arguments: tuple, block: Any, pointers: int) -> None:
        """Make it just after the launch. `arguments` are those of `cuLaunchKernel`, whose `extra` is `block`."""
        driver = _driver()
        status, _, _, _, latest, *_ = driver.cuStreamGetCaptureInfo(arguments[8])
        self.graph, self.block, self.node = graph, block, int(_checked(status, latest)[0])
        self.pointers = block[_EXTRA_WORDS : _EXTRA_WORDS + pointers]
        self.settings = driver.CUDA_KERNEL_NODE_PARAMS()
        for name, value in zip(_NODE_FIELDS, arguments):
            setattr(self.settings, name, value)
        self.settings.extra = ctypes.addressof(block)

    def set_parameter(self, position: int, address: int) -> None:
        self.block[_EXTRA_WORDS + position] = address
        executable = self.graph.raw_cuda_graph_exec()
        _checked(*_driver().cuGraphExecKernelNodeSetParams(executable, self.node, self.settings))


_listeners: list[tuple[torch.cuda.CUDAGraph, list[CapturedLaunch]]] = []


@contextmanager
def listing_launches(graph: torch.cuda.CUDAGraph, launches: list[CapturedLaunch]) -> Iterator[None]:
    """Adds to `launches` those that the block records into `graph`."""
    _listeners.append((graph, launches))
    try:
        yield
    finally:
        _listeners.clear()


def launcher(
    executable: bytes, name: str, device: int, threads: int, codes: str, own_bytes: int = 0
) -> Callable[..., None]:
    """A function of the workgroup count and the parameters, which `codes` describes for `struct`.

    `own_bytes` is the shared memory of a kernel that lays that out itself.
    """
    function, shared_bytes = _function(executable, name, device, own_bytes)
    layout, extra_bytes = struct.Struct(f"={codes}"), struct.calcsize(_EXTRA)
    block_type = ctypes.c_uint64 * (_EXTRA_WORDS + layout.size // 8)
    pack, launch_kernel, current_stream = layout.pack_into, _driver().cuLaunchKernel, torch_api.current_stream
    # The driver has copied a block when the launch returns. Threads that launch at once each take their own.
    spare: list[tuple[Any, int]] = []

    def new_block() -> tuple[Any, int]:
        at = ctypes.addressof(block := block_type())
        block[:_EXTRA_WORDS] = [
            _BUFFER_POINTER,
            at + extra_bytes,
            _BUFFER_SIZE,
            at + extra_bytes - 8,
            _END,
            layout.size,
        ]
        return block, at

    def launch(workgroups: int, *parameters: float) -> None:
        try:
            block, at = taken = spare.pop()
        except IndexError:
            block, at = taken = new_block()
        pack(block, extra_bytes, *parameters)
        arguments = function, workgroups, 1, 1, threads, 1, 1, shared_bytes, current_stream(device), 0, at
        if launch_kernel(*arguments)[0]:  # a thread that has not used this device yet has no context for it
            _in_context(device, lambda: launch_kernel(*arguments))
        for graph, launches in _listeners:
            launches.append(CapturedLaunch(graph, arguments, block, codes.count("Q")))
        if not _listeners:
            spare.append(taken)

    return launch
