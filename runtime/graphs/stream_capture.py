"""Captures a CUDA graph so that the rest of the process cannot tell, even if the capture fails."""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import PurePath
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._dynamo import compiled_autograd

from fusecut.runtime import cuda, torch_api

_INSTALLED = frozenset(["site-packages", "dist-packages"])
_WAITING = ("threading", "selectors")
_POLL_SECONDS = 2e-4
T = TypeVar("T")


def is_possible() -> bool:
    """A graph's memory is a private pool of PyTorch's own caching allocator, which users may replace or turn off."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        return False
    return not torch.cuda.is_available() or torch.cuda.get_allocator_backend() == "native"


def thread_in_the_way() -> str | None:
    """The name of another thread that may be using the GPU. During a capture its random ops and waits would raise."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a frame that refers to itself keeps its callers' tensors until a collection
    for ident, frame in frames.items():
        # A main thread that waits has left the GPU to this one.
        is_waiting = ident == threading.main_thread().ident and frame.f_globals.get("__name__") in _WAITING
        is_waiting |= torch_api.is_in_backward() and frame.f_code is torch.autograd.graph._engine_run_backward.__code__
        stack = (each for each, _ in traceback.walk_stack(frame))
        if not is_waiting and any(map(_may_call_torch, stack)):
            return names.get(ident, str(ident))
    return None


def _may_call_torch(frame: FrameType) -> bool:
    """Whether it runs the user's code, or a library's that imports PyTorch. PyTorch's own threads are harmless."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "fusecut"):
        return False
    return "torch" in frame.f_globals or _INSTALLED.isdisjoint(PurePath(frame.f_code.co_filename).parts)


def becomes_idle(device: int, seconds: float) -> bool:
    """Whether all streams finish their work in that time.

    A capture frees memory and loads kernels, and both wait for every stream. One that awaits a message, which is sent
    only after this process has gone on, would never finish.
    """
    is_done, deadline = cuda.watch_all_streams(device), time.monotonic() + seconds
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return done


def follow(stream: torch.cuda.Stream, other: torch.cuda.Stream) -> None:
    with torch.cuda.stream(other):
        if not torch.cuda.is_current_stream_capturing():
            stream.wait_stream(other)


class _SideStream:
    """Captures the graphs that replay on one stream, and holds the cuBLAS workspace that they all use.

    PyTorch keeps a workspace for each stream, whose address a graph records. So this stream is none of PyTorch's, which
    it hands out more than once. And the workspace lies in a pool that nothing else draws from and that is never
    released, since Inductor and other graphs free workspaces whoever uses them.
    """

    def __init__(self, device: int) -> None:
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.ExternalStream(cuda.new_stream(device), device)

    def make_workspaces(self) -> None:
        """Call it with this stream current. A matmul with a bias goes to cuBLASLt, which has a workspace of its own."""
        matrix, result = (torch.zeros(16, 16, dtype=torch.float16, device=self.device) for _ in range(2))
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.device, self.pool)
        try:
            torch.mm(matrix, matrix, out=result)
            torch.addmm(matrix[0], matrix, matrix, out=result)
        finally:
            torch._C._cuda_endAllocateToPool(self.device, self.pool)
        self.stream.synchronize()


@cache
def _side_stream(device: int, replay_stream: int) -> _SideStream:
    return _SideStream(device)


# The one that a capture is under way on.
_in_use: list[_SideStream] = []


@contextmanager
def on_side_stream(device: int, with_workspaces: bool) -> Iterator[torch.cuda.Stream]:
    """The block may capture graphs that will replay on the current stream. The device must be idle."""
    side = _side_stream(device, torch_api.current_stream(device))
    was_collecting = gc.isenabled()
    gc.disable()  # a collection might destroy another graph, which a capture forbids
    _in_use.append(side)
    try:
        with torch.cuda.stream(side.stream):
            if with_workspaces:
                side.make_workspaces()
            yield side.stream
    finally:
        _in_use.pop()
        if was_collecting:
            gc.enable()
    # Before it records, a capture queues a reset of the offset that replays draw from. That must not follow a replay's.
    side.stream.synchronize()


def as_autograd_would(device: int, record: Callable[[], T]) -> T:
    """Runs the capture of a backward, on the side stream. cuDNN keeps the plans that it has timed for each thread."""
    if not torch._C._get_cudnn_benchmark():
        return record()
    made: list[T] = []

    def errand(_: Any) -> None:
        with torch.cuda.stream(_in_use[-1].stream):
            _in_use[-1].make_workspaces()
            made.append(record())

    with torch.enable_grad(), compiled_autograd._disable():
        anchor = torch.empty(0, device=device, requires_grad=True)
        (result := anchor.clone()).register_hook(errand)
        torch.autograd.grad(result, anchor, anchor.detach())
    return made.pop()


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    """Records what the block queues on the current stream. Raises RuntimeError if CUDA refuses some of it."""
    graph.capture_begin(pool, capture_error_mode="thread_local")
    was_timing = torch._C._get_cudnn_benchmark()
    torch._C._set_cudnn_benchmark(False)  # cuDNN still takes a plan that it has timed, but must time no other
    try:
        yield
    finally:
        torch._C._set_cudnn_benchmark(was_timing)
        # PyTorch ends a capture's hold on the generator and the allocator only if it ends well, so it is given an
        # empty one to end in the place of a spoiled one.
        was_spoiled = cuda.restart_spoiled_capture()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
    if was_spoiled:
        raise RuntimeError("CUDA invalidated the capture")
