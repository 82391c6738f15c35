"""What compiled programs take from PyTorch's generators. Nothing here waits for the GPU."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fusecut.runtime import cuda

_WORD = (1 << 64) - 1
# A journal's entry starts with its counter, the capture that it was made in, and the length of the generator's state.
_ENTRY = struct.Struct("<qQq")


def next_state(device: torch.device | str) -> Tensor:
    """A key and a base counter on `device`. The generator advances on the device, in a CUDA graph too."""
    return torch.empty(2, dtype=torch.int64, device=device).random_()


def counter(*path: int) -> int:
    """A 63-bit hash of a path through calls and iterations, by SplitMix64's finalizer."""
    mixed = 0
    for step in path:
        mixed = (mixed + step + 0x9E3779B97F4A7C15) & _WORD
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _WORD
        mixed ^= mixed >> 31
    return mixed >> 1


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


def reserve(device: torch.device, advance: int) -> Tensor:
    """The CUDA generator's seed and offset, on the device. The offset then grows by `advance`."""
    generator = generator_of(device)
    position = generator.get_state().view(torch.int64)
    if torch.cuda.is_current_stream_capturing():
        # The position counts from the graph's start. Only a kernel can read what a replay adds to it, and flash
        # attention is the one that hands it back.
        query = torch.zeros((1, 1, 1, 32), dtype=torch.float16, device=device)
        state = torch.ops.aten._scaled_dot_product_flash_attention(query, query, query, 0.5)[6].view(torch.int64)
    else:
        state = position.to(device, non_blocking=True, copy=True)
    seed, offset = position.tolist()
    generator.set_state(torch.tensor([seed, offset + advance], device="cpu").view(torch.uint8))
    return state


def _capture_on(device: torch.device) -> int:
    """The identity of the capture in progress, or 0."""
    return cuda.capture_id() if device.type == "cuda" and torch.cuda.is_current_stream_capturing() else 0


def new_journal() -> Tensor:
    """Where the generator stood before each draw that PyTorch makes in one call. A tensor, so autograd can save it."""
    return torch.empty(0, dtype=torch.uint8, device="cpu")


@contextmanager
def journaled(journal: Tensor, number: int, device: torch.device) -> Iterator[None]:
    """The first block with this number draws from the generator. Later ones draw the same, and leave it as it is."""
    generator, capture = generator_of(device), _capture_on(device)
    now = generator.get_state()
    if (entry := _find(journal, number)) is None:
        _append(journal, _ENTRY.pack(number, capture, len(now)), now)
        yield
        return
    if entry[0] != capture:
        raise RuntimeError(
            "backward recomputes a random op that runs in PyTorch, such as attention with dropout, so one CUDA graph "
            "must capture both forward and backward. Capture them together, or do not checkpoint that op"
        )
    generator.set_state(entry[1])
    try:
        yield
    finally:
        generator.set_state(now)


def _find(journal: Tensor, number: int) -> tuple[int, Tensor] | None:
    data, start = memoryview(journal.detach().numpy().data) if len(journal) else b"", 0
    while start < len(data):
        found, capture, length = _ENTRY.unpack_from(data, start)
        start += _ENTRY.size + length
        if found == number:
            return capture, journal[start - length : start].clone()
    return None


def _append(journal: Tensor, header: bytes, state: Tensor) -> None:
    entry = torch.cat([torch.frombuffer(bytearray(header), dtype=torch.uint8), state])
    journal.set_(torch.cat([journal, entry]))
