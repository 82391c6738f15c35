"""The policy for logits that the caller gets: backward makes their gradient in chunks of columns.

Chunks of rows would each add to the whole gradient of the weight. Chunks of columns write their own parts of it, and
add only to the narrow one of the input.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Target
from fusecut.pipelines.matmul.common import Matmul
from fusecut.pipelines.tiling.region import Region, Step, Untileable
from fusecut.pipelines.tiling.tiler import Tiler

aten = torch.ops.aten
_TILE_COLUMNS = 256


def run(backward: Graph, target: Target) -> None:
    matmuls = (Matmul.of(node, target) for node in backward.nodes)
    if gradients := dict.fromkeys(matmul.factors[0].root for matmul in matmuls if matmul and _narrows(matmul)):
        with Builder(backward) as builder:
            for gradient in gradients:
                with suppress(Untileable):
                    _tile(builder, gradient, target)


def _narrows(matmul: Matmul) -> bool:
    left, (_, terms, columns), tuning = matmul.factors[0], matmul.shape, matmul.target.tuning
    is_wide = isinstance(terms, int) and terms >= tuning.min_output_widening * expr.example(columns)
    return is_wide and left.inner == 1 and left.nbytes >= 2 * tuning.column_chunk_bytes


def _tile(builder: Builder, gradient: Value, target: Target) -> None:
    def is_wide(root: Value, pitch: Size = 1) -> bool:
        is_large = 2 * expr.example(root.layout.numel) >= expr.example(gradient.layout.numel)
        return is_large and root.node is not None and facts.kind_of(root.node) is not Kind.LIBRARY

    columns, tuning = gradient.layout.sizes[-1], target.tuning
    if gradient not in builder or not gradient.node or not is_wide(gradient) or not isinstance(columns, int):
        return
    region = Region(builder, gradient.node, [gradient.layout.rank - 1], is_wide).close()
    makers = (each.root.node for node in region.steps for each in node.operands if each.root.nbytes == gradient.nbytes)
    if any(node and node.target == graph.MATMUL for node in makers):  # the gradient can overwrite recomputed logits
        return
    kept = region.selection
    is_padding = (
        kept and kept.is_prefix and kept.whole == columns and expr.at_most(columns, kept.sizes[0] + _TILE_COLUMNS)
    )
    # The last chunk takes what is left over, so it starts well before any padding.
    count = min(gradient.nbytes // tuning.column_chunk_bytes, tuning.max_column_chunks, columns // (3 * _TILE_COLUMNS))
    if count > 1 and (not kept or is_padding):
        _Columns(region).run([*(columns * n // count // _TILE_COLUMNS * _TILE_COLUMNS for n in range(count)), columns])


class _Columns(Tiler):
    """The padding that aligns the matmuls stays, in the last chunk. A weight's gradient is written part by part."""

    def count(self, length: Size) -> Size:
        return expr.minimum(self.stop, length) - self.start

    def is_unsliced(self, length: Size) -> bool:
        return False

    def add(self, target: Any, args: Any, layout: Layout, **attrs: Any) -> Value:
        # As effects the matmuls keep their order. Fusion could otherwise make some wait for the last chunk.
        is_matmul = target == graph.MATMUL or attrs.get(attr.OP) == str(aten.addmm_.default)
        return super().add(target, args, layout, **attrs | ({attr.EFFECT: True} if is_matmul else {}))

    def writes_in_place(self) -> bool:
        reads = self.builder.reads(self.node.result)
        return self.node.target == graph.MATMUL and not self.node.args[2] and all(x not in self.parts for x, _ in reads)

    def chunk(self, step: Step, args: list[Any]) -> Value:
        if not self.writes_in_place():
            return super().chunk(step, args)
        layout, parts, (left, right, _) = self.node.result.layout, self.parts[self.node], args
        window = replace(layout, sizes=(left.layout.sizes[0], right.layout.sizes[1]), offset=self.start * step.pitch)
        empty = [list(layout.sizes), list(layout.strides), layout.dtype, None, torch.device(layout.device), None]
        whole = parts[-1] if parts else self.add(aten.empty_strided.default, empty, layout)
        if layout.dtype == left.layout.dtype:
            return self.put(aten.addmm_.default, [whole, left, right, 0, 1], window)
        part = self.again(args, Layout.contiguous(window.sizes, left.layout.dtype, layout.device))
        return self.put(aten.copy_.default, [whole, part, False], window)

    def joined(self, step: Step) -> Value:
        return self.parts[self.node][-1] if self.writes_in_place() else super().joined(step)
