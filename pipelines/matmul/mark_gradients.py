"""mark-gradients: marks each matmul of backward whose result is nothing but gradients of inputs.

    %w = fusecut.matmul (t %g), %x      ->      %w = fusecut.matmul (t %g), %x {fusecut.gradients = ...}
    return %w                                   return %w

With gradient accumulation, such a matmul then adds to the `.grad` that is already there, and its result never exists.
`runtime/accumulation.py` decides that for each call. A merged matmul makes several gradients, side by side.
"""

from __future__ import annotations

from itertools import accumulate

from fusecut.dialects import matmul
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, expr
from fusecut.dialects.ir.graph import Module, Node
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    if (function := module.functions.get("backward")) is None or not module.target.has_generator:
        return
    with Builder(function) as builder:
        for node in builder:
            is_large = matmul.is_plain(node) and node.result.nbytes >= module.tuning.min_added_gradient_bytes
            if is_large and (positions := _gradients(builder, node)):
                node.attrs[attr.GRADIENTS] = (len(function.outputs), *positions)


def _gradients(builder: Builder, node: Node) -> list[int]:
    """Their positions among backward's results, in the order of their rows, if those are all of the matmul's rows."""
    layout, reads = node.result.layout, builder.reads(node.result)
    if layout.symbols or not layout.is_contiguous or any(reader for reader, _ in reads):
        return []
    parts = sorted((value for _, value in reads), key=lambda value: expr.example(value.offset))
    if not all(part.layout.is_contiguous and len(builder.returned[part]) == 1 for part in parts):
        return []
    starts = [0, *accumulate(part.layout.numel for part in parts)]
    is_tiled = starts == [*(part.offset for part in parts), layout.numel]
    return [builder.returned[part][0] for part in parts] if is_tiled else []
