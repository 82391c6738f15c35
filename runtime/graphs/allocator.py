"""What CUDA graphs need to know of PyTorch's caching allocator, and how much room it has left for their pools."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

# From c10/core/AllocatorConfig.h: sizes are multiples of the first, and those up to the second share small segments.
ROUNDING, LARGEST_SMALL = 512, 1 << 20


class Block(NamedTuple):
    address: int
    size: int
    state: str
    is_small: bool
    is_expandable: bool

    def is_free(self) -> bool:
        return self.state == "inactive"


def blocks_of(pool: Any) -> list[Block]:
    return [
        Block(
            each["address"], each["size"], each["state"], segment["segment_type"] == "small", segment["is_expandable"]
        )
        for segment in torch.cuda.memory_snapshot(pool, include_traces=False)
        for each in segment["blocks"]
    ]


@contextmanager
def allocating_from(device: int, pool: Any) -> Iterator[None]:
    """A graph must be using the pool, or the allocator may release it afterwards."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


def _pooled_bytes(device: int) -> int:
    segments = (each for each in torch.cuda.memory_snapshot(include_traces=False) if each["device"] == device)
    return sum(segment["total_size"] for segment in segments if any(segment["segment_pool_id"]))


def usual_peak(device: int) -> int:
    """The most that the process has needed without CUDA graphs, as far as the allocator remembers."""
    return max(torch.cuda.memory_reserved(device) - _pooled_bytes(device), torch.cuda.max_memory_allocated(device))


def has_room(device: int, nbytes: float) -> bool:
    """Whether the process could reserve so much beside the pools, whose memory nothing else can use."""
    free, total = torch.cuda.mem_get_info(device)
    limit = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return _pooled_bytes(device) + nbytes <= limit


@cache
def on_running_out(react: Callable[[int], None]) -> None:
    """From now on `react` is told the device just before any allocation raises."""
    torch._C._cuda_attach_out_of_memory_observer(lambda device, *_: react(device))
