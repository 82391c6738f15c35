"""straighten: makes permuted tensors contiguous where only kernels see them, and most of their neighbours are.

    %x = torch.aten.add (transpose %c), %p : transposed         %x = torch.aten.add (transpose %c), %p
    %y = torch.aten.add %x, %attended : transposed      ->      %y = torch.aten.add %x, %attended
    %m = torch.aten.mean %y, [-1]                               %m = torch.aten.mean %y, [-1]

A pointwise op takes its first operand's order. So a residual stream that starts from a convolution stays transposed in
every layer, and each norm of it would take three kernels.
"""

from __future__ import annotations

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if not any(map(_is_permuted, function.nodes)):
            continue
        with Builder(function) as builder:
            free = {node.result for node in builder if _is_permuted(node) and _is_private(builder, node.result)}
            for first in [node.result for node in builder if node.results and node.result in free]:
                if first in free and _gain(builder, joined := _take_joined(builder, first, free)) > 0:
                    for value in joined:
                        value.layout = Layout.contiguous(value.layout.sizes, value.layout.dtype, value.layout.device)


def _takes_any_strides(node: Node) -> bool:
    is_plain = node.target not in (graph.DRAW, graph.PACK_BITS, graph.UNPACK_BITS, torch.ops.aten.copy.default)
    return is_plain and facts.kind_of(node) in (Kind.POINTWISE, Kind.REDUCTION) and not facts.why_not_fusable(node)


def _is_permuted(node: Node) -> bool:
    if facts.kind_of(node) is not Kind.POINTWISE or not (layout := node.result.layout) or layout.opaque is not None:
        return False
    return layout.rank > 1 and layout.sizes[-1] != 1 and layout.strides[-1] != 1 and _takes_any_strides(node)


def _is_private(builder: Builder, value: Value) -> bool:
    return value not in builder.returned and all(map(_takes_any_strides, builder.users[value]))


def _neighbours(builder: Builder, value: Value) -> list[Value]:
    """The tensors of its sizes that its op reads, and that its readers read or write."""
    assert value.node
    touched = (each for node in (value.node, *builder.users[value]) for each in (*node.operands, node.result))
    return [each for each in touched if each.layout and each.layout.sizes == value.layout.sizes]


def _take_joined(builder: Builder, first: Value, free: set[Value]) -> list[Value]:
    free.remove(first)
    joined = [first]
    for value in joined:
        joined += (found := [each for each in dict.fromkeys(_neighbours(builder, value)) if each in free])
        free.difference_update(found)
    return joined


def _gain(builder: Builder, joined: list[Value]) -> int:
    """The bytes that would no longer be transposed, or reduced across their order, less those that would."""

    def vote(dim: int, value: Value) -> int:
        return value.nbytes * ((dim == value.layout.rank - 1) - (dim == inner))

    def innermost(value: Value) -> int:
        return next((dim for dim, stride in enumerate(value.layout.strides) if stride == 1 and sizes[dim] != 1), -1)

    sizes = joined[0].layout.sizes
    inner, others = innermost(joined[0]), {each for value in joined for each in _neighbours(builder, value)}
    reductions = [(x, value) for value in joined for x in builder.users[value] if facts.kind_of(x) is Kind.REDUCTION]
    along = sum(vote(min(dims), value) for x, value in reductions if len(dims := facts.reduced_dims(x)) == 1)
    return along + sum(vote(innermost(each), each) for each in others.difference(joined))
