"""tile: runs the ops around a wide value on one chunk of its rows or columns after another, so it is never whole.

    %h = fusecut.matmul %x, %w : [8192, 50000]          %y0 = torch.aten.amax (fusecut.matmul %x[:4096], %w), 1
    %y = torch.aten.amax %h, 1                  ->      %y1 = torch.aten.amax (fusecut.matmul %x[4096:], %w), 1
                                                        %y = torch.aten.cat [%y0, %y1]

It knows ops only by their axes, and sums over the axis in float32. On the joint function it cuts output layers with
their losses. It runs again after the cut for the policies that depend on what is saved and on absent tangents.
"""

from __future__ import annotations

from fusecut.dialects.ir import attributes as attr
from fusecut.dialects.ir.graph import Module
from fusecut.pipelines.options import Options
from fusecut.pipelines.tiling import activations, columns, losses


def run(module: Module, options: Options) -> None:
    for name, function in module.functions.items():
        if chunks := function.attrs.pop(attr.ROW_CHUNKS, 0):
            activations.run(function, chunks, module.tuning)
        if name == "backward" and module.target.has_generator:
            columns.run(function, module.target)
        if name in ("joint", "forward") and "backward" not in module.functions:
            losses.run(function, module.tuning, options)
