"""gather-scatters: lets each element collect its own share of a scatter to sorted, constant positions.

    %i = [0, 0, 1, 1, 2]                                %own = [[0, 1], [2, 3], [4, 4]]
    %d = torch.aten.index_put zeros, [%i], %g   ->      %d = torch.aten.sum (where %i[%own] == j, %g[%own], 0), 1

That is the gradient of `interpolate`, whose atomics queue up on each element. It takes one dimension at a time, and
its sums repeat bit for bit. The positions are worked out here only to learn their order and their longest run.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.ir.graph import Module, Node, Value, overloads
from fusecut.dialects.ir.layout import Layout, dense_strides
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.analysis import constants
from fusecut.pipelines.options import Options

aten = torch.ops.aten
# In float32 and wider, these give the same bits on every device.
_EXACT = frozenset(
    overloads("""
        arange.default _to_copy.default add.Tensor sub.Tensor mul.Tensor clamp.default clamp_min.default
        clamp_max.default floor.default
    """)
)


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with Builder(function) as builder:
            for node in builder:
                if runs := _runs(node, module.tuning):
                    _rewrite(builder, node, runs)


def _evaluated(index: Value) -> Tensor | None:
    def is_exact(node: Node) -> bool:
        return node.is_view or (node.target in _EXACT and node.arg("alpha", 1) == 1)

    known: dict[Value, Tensor] = {}
    makers = graph.producers([index.node] if index.node else [], through=is_exact)

    def evaluate(value: Value) -> Tensor | None:
        node, layout = value.root.node, value.root.layout
        if node not in makers or not node or not is_exact(node) or node.symbols or layout.dtype in HALVES:
            return None
        if node.result not in known and all(evaluate(each) is not None for each in node.operands):
            known[node.result] = constants.result_of(node, known)
        return known.get(node.result)

    whole = None if index.layout.symbols else evaluate(index)
    return whole if whole is None else whole.as_strided(index.layout.sizes, index.layout.strides, index.offset)  # type: ignore[arg-type]


def _runs(node: Node, tuning: Tuning) -> dict[int, int]:
    """For each indexed dimension, the most positions that are equal. Each index must run along its own dimension."""
    if node.overload != aten.index_put_.default or attr.WINDOW in node.attrs or not node.arg("accumulate"):
        return {}
    layout, values = node.result.layout, node.args[2].layout
    dims = [dim for dim, index in enumerate(node.args[1]) if index is not None]
    if not dims or dims != list(range(dims[0], dims[-1] + 1)) or values.rank != layout.rank or not layout.is_dense:
        return {}
    is_whole = all(dim in dims or size == values.sizes[dim] for dim, size in enumerate(layout.sizes))
    if not is_whole or layout.dtype not in (torch.float32, torch.float64) or values.dtype != layout.dtype:
        return {}
    runs = {}
    for dim in dims:
        index, length, size = node.args[1][dim], values.sizes[dim], layout.sizes[dim]
        own = (length, *[1] * (dims[-1] - dim))
        if index.layout.dtype != torch.int64 or index.layout.sizes[-len(own) :] != own or index.layout.numel != length:
            return {}
        if index.layout.rank > len(dims) or not isinstance(size, int) or not isinstance(length, int) or not length:
            return {}
        if (found := _evaluated(index)) is None or (found := found.flatten()).diff().lt(0).any():
            return {}
        runs[dim] = int(found.unique_consecutive(return_counts=True)[1].max())
        if not 0 <= found[0] <= found[-1] < size or runs[dim] * size > tuning.max_collected * max(length, size):
            return {}
    return runs


def _rewrite(builder: Builder, node: Node, runs: dict[int, int]) -> None:
    start, total, layout = node.args[0], node.args[2], node.result.layout
    for dim in reversed(runs):
        total = _collected(partial(builder.add, node), total, node.args[1][dim], dim, layout.sizes[dim], runs[dim])
    fill = start.root.node
    if fill and fill.target == aten.full.default and fill.arg("fill_value") == 0:
        builder.replace(node.result, builder.add(node, aten.clone.default, [total, None], layout))
    else:
        builder.replace(node.result, builder.add(node, aten.add.Tensor, [start, total, 1], layout))
    builder.erase_if_unused(node)


def _collected(add: Any, values: Value, index: Value, dim: int, size: Any, run: int) -> Value:
    like, length = values.layout, values.layout.sizes[dim]

    def small(target: Any, args: list[Any], sizes: list[Any], dtype: torch.dtype = torch.int64) -> Value:
        return add(target, args, Layout.contiguous(sizes, dtype, like.device))

    def view(value: Value, sizes: Any, strides: Any) -> Value:
        return add(graph.VIEW, [value], replace(value.layout, sizes=tuple(sizes), strides=tuple(strides), offset=0))

    def count(end: int) -> Value:
        return small(aten.arange.default, [end, torch.int64, None, torch.device(like.device), None], [end])

    def with_size(new: Any) -> Layout:
        sizes = (*like.sizes[:dim], new, *like.sizes[dim + 1 :])
        return replace(like, sizes=sizes, strides=dense_strides(sizes, like.order), offset=0)

    line = view(index, [length], [index.layout.strides[index.layout.sizes.index(length)]])
    own = view(count(size), [size, 1], [1, 1])
    before, after = (
        small(aten.sum.dim_IntList, [small(op, [line, own], [size, length], torch.bool), [1], True, None], [size, 1])
        for op in (aten.lt.Tensor, aten.le.Tensor)
    )
    places = small(aten.add.Tensor, [before, count(run), 1], [size, run])
    is_another = small(aten.ge.Tensor, [places, after], [size, run], torch.bool)
    safe = view(small(aten.clamp_max.default, [places, length - 1], [size, run]), [size * run], [1])
    flat = (taken := add(aten.index_select.default, [values, dim, safe], with_size(size * run))).layout
    sizes = (*flat.sizes[:dim], size, run, *flat.sizes[dim + 1 :])
    taken = view(taken, sizes, (*flat.strides[:dim], run * flat.strides[dim], *flat.strides[dim:]))
    is_another = view(is_another, sizes, [0] * dim + [run, 1] + [0] * (like.rank - dim - 1))
    kept = add(aten.masked_fill.Scalar, [taken, is_another, 0], taken.layout)
    return add(aten.sum.dim_IntList, [kept, [dim + 1], False, None], with_size(size))
