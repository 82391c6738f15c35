"""select-early: does not compute a whole row where one element of it is selected.

    %y = torch.aten.sub.Tensor %x, %m               %g = torch.aten.gather %x, 1, %i
    %r = torch.aten.gather %y, 1, %i        ->      %r = torch.aten.sub.Tensor %g, %m

Likewise such a gather's gradient is a comparison and no scatter, and the sum of a row that is zero but at one position
is the value there. Together they keep log-probabilities out of memory in forward, and make their backward one pass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.graph import Module, Node, Value, cast_arguments, remap
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    rewrites: dict[Any, Callable[[Node], list[Node]]] = {aten.sum.dim_IntList: _sum_of_one_hot}
    rewrites[graph.UPDATE] = _one_hot
    rewrites[aten.gather.default] = partial(_hoist_gather, tuning=module.tuning)
    for function in module.functions.values():
        with Builder(function) as builder:
            for node in builder:
                rewrite = rewrites.get(node.target)
                if rewrite and not facts.why_not_fusable(node) and (new := rewrite(node)):
                    for each in new:
                        builder.insert(each, node)
                    builder.replace(node.result, new[-1].result)
            builder.remove_dead()


def _is_constant_along(arg: Any, dim_from_end: int) -> bool:
    layout = arg.layout if isinstance(arg, Value) else None
    return not layout or layout.rank < -dim_from_end or layout.sizes[dim_from_end] == 1


def _hoist_gather(gather: Node, tuning: Tuning) -> list[Node]:
    source, index, result = gather.args[0], gather.arg("index"), gather.result.layout
    if not result.rank or expr.example(source.layout.numel) < tuning.min_gather_shrink * expr.example(result.numel):
        return []
    dim = gather.arg("dim") % result.rank - result.rank
    if any(a != b for d, (a, b) in enumerate(zip(source.layout.sizes, result.sizes), -result.rank) if d != dim):
        return []
    nodes: list[Node] = []
    picked: dict[Value, Value] = {}

    def pick(value: Value, depth: int) -> Value:
        if value not in picked:
            producer, layout = value.node, replace(result, dtype=value.layout.dtype)
            rows = _row_operands(producer, dim) if producer and depth < tuning.max_gather_depth else []
            if producer and rows:
                args = remap(producer.args, {operand: pick(operand, depth + 1) for operand in rows})
                nodes.append(gather.derive(producer.target, args, layout))
            else:
                nodes.append(gather.derive(gather.target, [value, dim, index, False], layout))
            picked[value] = nodes[-1].result
        return picked[value]

    pick(source, 0)
    return nodes if len(nodes) > 1 else []


def _row_operands(node: Node, dim: int) -> list[Value]:
    """The operands of a pointwise op that vary along `dim`, if it can run on a selection of them."""
    if facts.kind_of(node) is not Kind.POINTWISE or facts.why_not_fusable(node) or node.attrs.get(attr.POLICY):
        return []
    rows = [operand for operand in node.operands if not _is_constant_along(operand, dim)]
    is_plain = facts.operands_read(node) == node.operands and not node.arg("memory_format")
    # An integer op may raise for an element that is not selected.
    is_safe = node.result.layout.dtype.is_floating_point
    return rows if is_plain and is_safe and all(row.layout.sizes == node.result.layout.sizes for row in rows) else []


def _one_hot(scatter: Node) -> list[Node]:
    """scatter_add(zeros, dim, index, value) with one index for each row, which forward's gather has checked."""
    if scatter.overload != aten.scatter_add_.default or not scatter.is_backward or attr.WINDOW in scatter.attrs:
        return []
    (zeros, dim, index, value), layout = scatter.args, scatter.result.layout
    if not layout.rank or not _is_zero(zeros) or index.layout.dtype != torch.int64:
        return []
    dim %= layout.rank
    if not index.layout.sizes == value.layout.sizes == (*layout.sizes[:dim], 1, *layout.sizes[dim + 1 :]):
        return []
    device, row = torch.device(layout.device), Layout.contiguous([layout.sizes[dim]], torch.int64, layout.device)
    positions = scatter.derive(aten.arange.default, [layout.sizes[dim], torch.int64, None, device, None], row)
    along = Layout.contiguous([layout.sizes[dim], *[1] * (layout.rank - dim - 1)], torch.int64, layout.device)
    view = scatter.derive(graph.VIEW, [positions.result], along)
    hits = scatter.derive(aten.eq.Tensor, [view.result, index], replace(layout, dtype=torch.bool))
    number = replace(layout, sizes=(), strides=())
    zero = scatter.derive(aten.scalar_tensor.default, [0, layout.dtype, None, device, None], number)
    return [positions, view, hits, zero, scatter.derive(aten.where.self, [hits.result, value, zero.result], layout)]


def _sum_of_one_hot(total: Node) -> list[Node]:
    """sum(where(arange(n) == target, value, 0)), perhaps with conversions between floating-point types."""
    row, dims, result = total.args[0], facts.reduced_dims(total), total.result.layout
    if len(dims) != 1 or result.rank != row.layout.rank or not result.dtype.is_floating_point:
        return []
    dim, casts = min(dims) - result.rank, [result.dtype]
    while row.node and row.node.target == aten._to_copy.default and row.layout.dtype.is_floating_point:
        casts.append(row.layout.dtype)
        row = row.node.args[0]
    if not row.node or row.node.target != aten.where.self or facts.why_not_fusable(row.node):
        return []
    condition, value, zero = row.node.args
    if not condition.node or condition.node.target != aten.eq.Tensor or zero.layout.rank or not _is_zero(zero):
        return []
    positions, target = condition.node.args
    if not isinstance(target, Value) or not target.layout or target.layout.dtype != torch.int64:
        return []
    if not (_counts_along(positions, dim) and _is_constant_along(target, dim) and _is_constant_along(value, dim)):
        return []

    nodes: list[Node] = []

    def add(op: Any, args: list[Any], layout: Layout) -> Value:
        nodes.append(total.derive(op, args, layout))
        return nodes[-1].result

    mask = Layout.contiguous(target.layout.sizes, torch.bool, result.device)
    bounds = add(aten.ge.Scalar, [target, 0], mask), add(aten.lt.Scalar, [target, row.layout.sizes[dim]], mask)
    inside = add(aten.logical_and.default, list(bounds), mask)
    last = add(aten.where.self, [inside, value, zero], replace(result, dtype=row.layout.dtype))
    for dtype in reversed(casts):
        if dtype != last.layout.dtype:
            last = add(aten._to_copy.default, cast_arguments(last, dtype), replace(result, dtype=dtype))
    return nodes


def _is_zero(value: Value) -> bool:
    node = value.node
    if not node or node.target not in (aten.scalar_tensor.default, aten.full.default):
        return False
    return node.arg("s", node.arg("fill_value")) == 0


def _counts_along(value: Value, dim: int) -> bool:
    """Whether `value` is 0, 1, 2... along `dim`, and has no other dimension."""
    node, layout = value.root.node, value.layout
    if not node or node.target != aten.arange.default or layout.dtype != torch.int64 or value.offset != 0:
        return False
    return not _is_constant_along(value, dim) and layout.numel == layout.sizes[dim] and layout.strides[dim] == 1
