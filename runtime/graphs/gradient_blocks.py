"""Leaves gradients where a CUDA graph writes them, as ordinary blocks of PyTorch's allocator.

The caller owns such a gradient as it owns any tensor. Before the graphs write to that memory again, each block is
allocated anew. Only the allocator knows whether one is still held or awaited by another stream, and it then gives
another address. All else in the pool is kept allocated, so that the gradients' blocks are the only ones it can give.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fusecut.runtime import torch_api
from fusecut.runtime.graphs import allocator
from fusecut.runtime.graphs.replayable import Shape, empty, view


class GradientWatch:
    """Learns from the calls before a capture whether the caller drops all gradients before each forward."""

    def __init__(self) -> None:
        self.are_dropped = True
        self.latest: list[StorageWeakRef] = []

    def after_backward(self, gradients: Sequence[Any]) -> None:
        stored = (each for each in gradients if isinstance(each, Tensor) and torch_api.has_storage(each))
        self.latest += [StorageWeakRef(each.untyped_storage()) for each in stored]

    def before_forward(self) -> None:
        self.are_dropped &= all(storage.expired() for storage in self.latest)
        self.latest = []


class GradientBlocks:
    """Make it on the capture's stream. `gradients` must be the last owners of their storages, and is emptied."""

    def __init__(self, device: int, pool: Any, gradients: list[Tensor]) -> None:
        self.device, self.pool, self.stream = device, pool, torch.cuda.current_stream(device)
        # What the next backward will hand out, by the gradients' numbers.
        self.claimed: dict[int, Tensor] = {}
        self.fillers: list[Tensor] = []
        # For each, in the order of allocation: its number, its address, its shape, and the size of a longer block.
        self.plan: list[tuple[int, int, Shape, int]] = []
        blocks = {block.address: block for block in allocator.blocks_of(pool)}
        places = [(number, each.data_ptr(), Shape.of(each)) for number, each in enumerate(gradients) if each.numel()]
        # Unmapping an expandable segment waits for the capture's stream, and not for the one that reads a gradient.
        if all(address in blocks and not blocks[address].is_expandable for _, address, _ in places):
            self.fillers = self._fill()
            gradients.clear()
            turns = {each.data_ptr(): turn for turn, each in enumerate(self._fill())}
            starts = sorted(turns)
            for number, address, shape in places if starts else ():
                size = blocks[address].size
                self.plan.append((number, address, shape, size if size - shape.nbytes >= allocator.ROUNDING else 0))
            self.plan.sort(key=lambda entry: (turns[starts[bisect_right(starts, entry[1]) - 1]], entry[1]))
        gradients.clear()

    def _fill(self) -> list[Tensor]:
        """Takes all free memory of the pool. The allocator cuts from the start of the smallest block that fits."""
        taken = []
        with allocator.allocating_from(self.device, self.pool):
            for block in sorted(filter(allocator.Block.is_free, allocator.blocks_of(self.pool)), key=lambda b: b.size):
                piece = allocator.LARGEST_SMALL if block.is_small else block.size
                sizes = (min(piece, block.size - start) for start in range(0, block.size, piece))
                taken += [empty((size,), (1,), torch.uint8) for size in sizes]
        return taken

    def claim(self) -> bool:
        """Whether the graphs may write to the blocks, which they may until `hand_over`."""
        if self.claimed or not self.plan:
            return bool(self.claimed)
        claimed = {}
        with torch.cuda.stream(self.stream), allocator.allocating_from(self.device, self.pool):
            for number, address, (sizes, strides, dtype), length in self.plan:
                try:
                    tensor = empty((length // dtype.itemsize,), (1,), dtype) if length else empty(sizes, strides, dtype)
                except torch.OutOfMemoryError:
                    return False
                if tensor.data_ptr() != address:
                    return False
                claimed[number] = view(tensor, sizes, strides, 0) if length else tensor
        self.claimed = claimed
        return True

    def hand_over(self) -> dict[int, Tensor]:
        claimed, self.claimed = self.claimed, {}
        return claimed
