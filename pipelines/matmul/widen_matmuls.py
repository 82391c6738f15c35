"""widen-matmuls: lets a matmul write a gradient in float32, in place of a cast that would be a kernel of its own.

    %h = fusecut.matmul %g, %x : bf16
    %w = torch.aten._to_copy %h : f32       ->      %w = fusecut.matmul %g, %x : f32
    return %w                                       return %w

The library sums in float32 either way, so this only skips a rounding. It leaves forward alone, where a cast is of the
rounded matmul, and any cast that a kernel reads, which fuses and reads half the bytes. It leaves float16 alone
too: there the rounding overflows, and `GradScaler` looks for that.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import torch

from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.pipelines.matmul.common import MatrixBuilder
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with MatrixBuilder(function, module.target) as builder:
            for matmul in builder.matmuls():
                node = matmul.node
                if node.is_backward and matmul.bias is None and node.result.layout.dtype == torch.bfloat16:
                    _widen(builder, node, _returned_casts(builder, node.result))


def _widen(builder: MatrixBuilder, node: Node, casts: list[tuple[Node, Value]]) -> None:
    if casts:
        layout = replace(node.result.layout, dtype=torch.float32)
        wide = builder.add(node, graph.MATMUL, node.args, layout)
        for cast, read in casts:
            part = cast.result.layout.at(read.offset)
            builder.substitute(cast.result, wide if part == layout else builder.add(cast, graph.VIEW, [wide], part))


def _returned_casts(builder: MatrixBuilder, result: Value) -> list[tuple[Node, Value]]:
    """The readers of a result with what they read, if each casts a part of its own that only the caller gets."""
    casts = []
    for reader, value in builder.reads(result):
        if reader is None or reader.target != aten._to_copy.default or not value.layout.is_dense:
            return []
        if not reader.result.layout.addresses_like(replace(value.layout, dtype=torch.float32)):
            return []
        if any(user is not None for user, _ in builder.reads(reader.result)):
            return []
        casts.append((reader, value))
    parts = sorted((value for _, value in casts), key=lambda value: expr.example(value.offset))
    are_apart = all(expr.at_most(a.offset + a.layout.extent, b.offset) for a, b in pairwise(parts))
    return casts if are_apart else []
