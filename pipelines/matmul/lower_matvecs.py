"""lower-matvecs: writes the matmul of one row as a sum of products, which fuses with the ops around it.

    %y = fusecut.matmul %x, %w          ->      %p = torch.aten.mul (%x in float32), (view %w)
                                                %y = torch.aten.sum %p, [1]

Decoding one token reads each weight once, so tensor cores gain nothing, and launches take much of the time. The
weight's rows must lie along the sum, as those of `nn.Linear` do. It is for inference on a GPU: the cut would take such
a sum for as cheap as any other.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Module, Node, Value, cast_arguments
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.matmul.common import Matmul
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    if "joint" in module.functions or "fuse" in options.without or not module.target.has_generator:
        return
    for function in module.functions.values():
        with Builder(function) as builder:
            for node in builder:
                if (matmul := Matmul.of(node, module.target)) and matmul.shape[0] == 1 and matmul.factors[1].inner == 0:
                    _lower(builder, node)


def _lower(builder: Builder, node: Node) -> None:
    left, right, *bias = node.operands
    result, (terms, columns) = node.result.layout, right.layout.sizes

    def wide(*sizes: Size) -> Layout:
        return replace(result, sizes=sizes, strides=(*sizes[1:], 1), dtype=torch.float32, offset=0)

    def cast(value: Value, layout: Layout) -> Value:
        return builder.add(node, aten._to_copy.default, cast_arguments(value, layout.dtype), layout)

    rows = replace(right.layout, sizes=(columns, terms), strides=right.layout.strides[::-1], offset=0)
    factors = [cast(left, wide(1, terms)), builder.add(node, graph.VIEW, [right], rows)]
    products = builder.add(node, aten.mul.Tensor, factors, wide(columns, terms))
    total = builder.add(node, aten.sum.dim_IntList, [products, [1], False, None], wide(columns))
    if bias:
        total = builder.add(node, aten.add.Tensor, [total, *bias, 1], wide(columns))
    builder.replace(node.result, cast(builder.add(node, graph.VIEW, [total], wide(1, columns)), result))
    builder.erase(node)
