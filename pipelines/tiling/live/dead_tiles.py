"""Marks the tiles of a generated attention's backward as empty where none of their queries is live.

A dead query has a tangent of zeros, so it adds nothing to any gradient. Forward keeps its marks: backward needs its
statistics for the dead queries that share a tile, or a thread block, with live ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from fusecut.dialects.attention import ops
from fusecut.dialects.attention.problem import describe
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.ir.layout import Layout

aten = torch.ops.aten


def mark_as_empty(builder: Builder, dead_queries: Mapping[Node, Value]) -> None:
    """It takes a flag for each row of each backward. Layers that share their marks go on sharing them."""
    made: dict[tuple[Value, Value], Value] = {}
    for node in (each for each in builder.nodes if each in dead_queries and each.body):
        assert node.body
        problem, key = describe(node.body), (node.args[-1], dead_queries[node])
        if "marks" in problem.named and problem.skips_empty_tiles:
            if key not in made:
                made[key] = _emptied(builder, node, *key, problem.sizes[0], problem.sizes[2])
            builder.rewrite(node, [*node.args[:-1], made[key]])
            node.body = node.body.copy()
            node.body.args[-1].layout = made[key].layout


def _emptied(builder: Builder, before: Node, marks: Value, is_dead: Value, batch: Size, queries: Size) -> Value:
    layout, tiles = marks.layout, expr.ceildiv(queries, ops.TILE)

    def flags(target: object, args: list, *sizes: Size) -> Value:
        return builder.add(before, target, args, Layout.contiguous(sizes, torch.bool, layout.device))

    padding = [0, tiles * ops.TILE - queries]
    rows = flags(graph.VIEW, [is_dead], batch, queries)
    rows = flags(aten.constant_pad_nd.default, [rows, padding, 1], batch, tiles * ops.TILE)
    rows = flags(graph.VIEW, [rows], batch, 1, tiles, ops.TILE)
    is_empty = flags(aten.all.dims, [rows, [3], True], batch, 1, tiles, 1)
    sizes = batch, layout.sizes[1], tiles, layout.sizes[3]
    strides = tuple(0 if size == 1 else stride for size, stride in zip(layout.sizes, layout.strides))
    spread = builder.add(before, graph.VIEW, [marks], replace(layout, sizes=sizes, strides=strides).at(0))
    emptied = Layout.contiguous(sizes, layout.dtype, layout.device)
    return builder.add(before, aten.masked_fill.Scalar, [spread, is_empty, ops.EMPTY], emptied)
