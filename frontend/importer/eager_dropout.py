"""Finds out how PyTorch's CUDA dropout maps elements to Philox counters, so that a kernel can draw the same mask.

The mapping depends on the GPU and has changed between releases. It is therefore checked against `native_dropout` once
per process, and a dropout that it is not known to reproduce is treated like any other random op.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.graph import Value
from fusecut.dialects.scalar import random_ops
from fusecut.frontend.torch_api.tensors import unset_fake_temporarily
from fusecut.runtime import random_ops_in_pytorch, rng
from fusecut.runtime.graphs import stream_capture

_BLOCK = 256
_VECTOR_BYTES = 16
_PROBABILITY = 0.3


class Mapping(NamedTuple):
    threads: int  # of the largest grid
    width: int  # the elements that a thread takes at a time
    unit: int  # the generator advances by this much for each `threads * unit` elements


def mapping_for(x: Value, p: object, train: object) -> Mapping | None:
    """How eager would draw the mask of `native_dropout(x, p, train)`, if it would take whole blocks of Philox."""
    layout = x.layout
    if train is False or type(p) is not float or not 0 <= p < 1 or layout.dtype not in (torch.float32, *HALVES):
        return None
    if layout.opaque is not None or not layout.is_dense or layout.numel == 0:
        return None
    widest = checked_mapping(layout.device, layout.dtype)
    if widest is None or expr.exact_div(x.offset * layout.dtype.itemsize, _VECTOR_BYTES) is None:
        return None
    if expr.exact_div(layout.numel, widest.width) is not None:
        return widest
    return widest._replace(width=4, unit=4) if isinstance(layout.numel, int) and layout.numel % 4 == 0 else None


@cache
def checked_mapping(device: str, dtype: torch.dtype) -> Mapping | None:
    if not device.startswith("cuda") or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    threads = properties.multi_processor_count * (properties.max_threads_per_multi_processor // _BLOCK) * _BLOCK
    widths = range(_VECTOR_BYTES // dtype.itemsize, 0, -4)
    candidates = [Mapping(threads, width, unit) for width, unit in product(widths, widths) if unit <= width]
    where = torch.device(device)
    with (
        unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.cuda.device(where),
        torch.random.fork_rng([where]),
    ):
        # Its last round is partial, and tells each candidate from the others.
        x = torch.ones(threads * 8 + 8 * _BLOCK, dtype=dtype, device=where)
        found = next((mapping for mapping in candidates if _agrees(mapping, x, lambda draw: draw())), None)
        try:
            if found and (
                not stream_capture.is_possible() or stream_capture.thread_in_the_way() or _agrees(found, x, _replayed)
            ):
                return found
        except RuntimeError:  # this PyTorch does not let a capture move the generator
            pass
    warnings.warn(f"fusecut cannot reproduce this PyTorch's {dtype} dropout in a fused kernel", stacklevel=1)
    return None


def _agrees(mapping: Mapping, x: Tensor, run: Callable[[Callable[[], Tensor]], Tensor]) -> bool:
    """Whether the mask, and what the generator gives afterwards, are eager's."""
    generator = rng.generator_of(x.device)
    start = generator.get_state()
    expected = torch.native_dropout(x, _PROBABILITY, True)[1], generator.get_state()
    generator.set_state(start)
    state = run(lambda: rng.reserve(x.device, random_ops.eager_advance(x.numel(), mapping.threads, mapping.unit)))
    mask = torch.empty_like(x, dtype=torch.bool)
    random_ops_in_pytorch.draw(
        mask, state, *mapping[:2], random_ops.eager_threshold(_PROBABILITY), distribution="eager_mask"
    )
    return all(map(torch.equal, (mask, generator.get_state()), expected))


def _replayed(run: Callable[[], Tensor]) -> Tensor:
    captured = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with (
        stream_capture.on_side_stream(torch.cuda.current_device(), with_workspaces=False),
        stream_capture.capturing(captured),
    ):
        result = run()
    captured.replay()
    return result.clone()
