"""chunk-activations: runs an MLP, or its recomputation and its gradients, on one chunk of rows after another.

    %h = fusecut.matmul %x, %w : [65536, 8192]          %y0 = mm (gelu (mm %x[:8192], %w)), %v
    %y = fusecut.matmul (gelu %h), %v           ->      ...
                                                        %y = torch.aten.cat [%y0, ..., %y7]

The cut asks for it, with `fusecut.row_chunks`, where a budget cannot be met otherwise. A sum over rows, such as a
weight's gradient, is added up in float32. The number of rows must be fixed.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects.dtypes import math_type
from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.ir.graph import Module, Node, Value, remap
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.analysis import rows
from fusecut.pipelines.analysis.rows import Chain, Role, RowOp
from fusecut.pipelines.matmul.common import MatrixBuilder
from fusecut.pipelines.options import Options

aten = torch.ops.aten
# Chunks start at whole tiles of a matmul, where they are that large.
_TILE_ROWS = 256


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if chunks := function.attrs.pop(attr.ROW_CHUNKS, 0):
            with MatrixBuilder(function, module.target) as builder:
                for matmul in rows.widening(builder, module.tuning):
                    if matmul.result in builder and (chain := rows.chain_around(builder, matmul)):
                        _Chunker(builder, chain).run(chunks)


class _Chunker:
    def __init__(self, builder: MatrixBuilder, chain: Chain) -> None:
        self.builder, self.chain, self.last = builder, chain, list(chain.ops)[-1]
        self.parts: dict[Node, list[Value]] = {node: [] for node in chain.ops}

    def run(self, chunks: int) -> None:
        builder, total = self.builder, self.chain.rows
        size = -(-total // chunks)
        size += -size % _TILE_ROWS if size > _TILE_ROWS else 0
        for start in range(0, total, size):
            for node, op in self.chain.ops.items():
                self.add_chunk(node, op, start, min(size, total - start))
        for node, op in self.chain.ops.items():
            if any(reader not in self.chain.ops for reader, _ in builder.reads(node.result)):
                builder.replace(node.result, self.joined(node, op))
        for node in reversed(self.chain.ops):
            builder.erase_if_unused(node)
        builder.restore_order()

    def add(self, like: Node, target: object, args: list[object], layout: Layout) -> Value:
        kept = {name: True for name in [attr.RECOMPUTED] if name in like.attrs}
        return self.builder.insert(like.derive(target, args, layout, **kept), self.last).result

    def add_chunk(self, node: Node, op: RowOp, start: int, count: int) -> None:
        given: dict[Value, Value] = {}
        for value in node.operands:
            if value in op.operands:
                matrix, is_transposed = op.operands[value]
                if (maker := value.root.node) in self.parts:
                    matrix = replace(matrix.part(0, 0, count), root=self.parts[maker][-1])  # type: ignore[index]
                else:
                    matrix = matrix.part(0, start, count)
                given[value] = self.builder.view(self.last, matrix.transposed if is_transposed else matrix)
            elif value.layout and value.layout.rank > 2:  # the same for each row
                row = replace(value.layout, sizes=value.layout.sizes[-1:], strides=value.layout.strides[-1:], offset=0)
                given[value] = self.add(node, graph.VIEW, [value], row)
        args, layout, parts = remap(node.args, given), node.result.layout, self.parts[node]
        if op.role is Role.BY_ROW:
            args = [args[0], 1] if node.target == aten.cat.default else args
            rows_layout = Layout.contiguous((count, layout.sizes[-1]), layout.dtype, layout.device)
            parts.append(self.add(node, node.target, args, rows_layout))
            return
        wide = replace(layout, dtype=math_type(layout.dtype))
        if node.target == aten.sum.dim_IntList:
            wide = Layout.contiguous(layout.sizes[-1:], wide.dtype, layout.device)
            part = self.add(node, node.target, [args[0], [0], False, wide.dtype], wide)
        else:
            part = self.cast(node, self.add(node, node.target, args, layout), wide)
        parts.append(self.add(node, aten.add.Tensor, [parts[-1], part, 1], wide) if parts else part)

    def cast(self, like: Node, value: Value, layout: Layout) -> Value:
        if value.layout.dtype == layout.dtype:
            return value
        return self.add(like, aten._to_copy.default, [value, layout.dtype, None, None, None, False, None], layout)

    def joined(self, node: Node, op: RowOp) -> Value:
        parts, layout = self.parts[node], node.result.layout
        if op.role is Role.OVER_ROWS:
            whole = self.cast(node, parts[-1], replace(parts[-1].layout, dtype=layout.dtype))
        else:
            flat = Layout.contiguous((self.chain.rows, layout.sizes[-1]), layout.dtype, layout.device)
            whole = self.add(node, aten.cat.default, [list(parts), 0], flat)
        return whole if whole.layout == layout else self.add(node, graph.VIEW, [whole], layout)
