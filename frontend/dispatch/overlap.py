"""Keeps a compiled graph from running when an input that it writes overlaps another, which no guard notices."""

from __future__ import annotations

from typing import Any

import torch

from fusecut.frontend import record
from fusecut.frontend.dispatch.compilation import Compilation
from fusecut.frontend.dispatch.late import Compiled
from fusecut.frontend.graphs.storage import OVERLAP, overlap, span, storage_of

# Sets of addresses that are remembered as free of overlap. PyTorch's allocator cycles through a few.
_REMEMBERED = 16


def around(compiled: Compiled, compilation: Compilation) -> Compiled:
    """Each call checks the inputs' addresses."""
    example_inputs = compilation.context.inputs
    positions = [position for position, example in enumerate(example_inputs) if _is_addressable(example)]
    writes = [position in compilation.written for position in positions]
    if len(positions) < 2 or not any(writes):
        return compiled
    is_static = not any(isinstance(example, torch.SymInt) for example in example_inputs)
    known = [span(example_inputs[position]) for position in positions] if is_static else None
    apart: set[tuple[int, ...]] = set()

    def run(*args: Any) -> Any:
        starts = tuple([args[position].data_ptr() for position in positions])
        if starts not in apart:
            if overlap(starts, known or [span(args[position]) for position in positions], writes):
                record.uncompiled(OVERLAP)
                return compilation.uncompiled(*args)
            if is_static:
                if len(apart) == _REMEMBERED:
                    apart.clear()
                apart.add(starts)
        return compiled(*args)

    return run


def _is_addressable(example: Any) -> bool:
    return type(example) in (torch.Tensor, torch.nn.Parameter) and storage_of(example) and not example.is_meta
