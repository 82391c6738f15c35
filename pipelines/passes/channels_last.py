"""channels-last: keeps the tensors between half-precision convolutions on a GPU with their channels innermost.

    %c = torch.aten.convolution %x, %w              %c = torch.aten.convolution (clone %x), (clone %w) : channels last
    %r = torch.aten.relu %c                 ->      %r = torch.aten.relu %c : channels last
    return %r                                       return (clone %r)

The tensor cores take that order, so cuDNN would otherwise transpose around every call. The clones fuse with the casts
and pointwise ops next to them. Whatever depends on the traced strides, the caller included, gets a clone that has them.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.facts import Kind, library
from fusecut.dialects.facts.library import Family
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout, dense_strides
from fusecut.dialects.target import Target
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if convolutions := {node for node in function.nodes if _gains(node, module.target)}:
            with Builder(function) as builder:
                _Mover(builder, convolutions).run()


def _is_image(value: Value) -> bool:
    return value.layout is not None and value.layout.opaque is None and value.layout.rank in (3, 4, 5)


def _gains(node: Node, target: Target) -> bool:
    if node.target not in facts.CONVOLUTIONS:
        return False
    image = node.arg("input")
    if not _is_image(image) or not target.processor(image.layout.device).has_tensor_cores:
        return False
    window = expr.example(expr.product(node.arg("weight").layout.sizes[2:]))
    is_wide = node.arg("groups") != 1 and window > target.tuning.max_grouped_window
    return image.layout.dtype in HALVES and image.layout.numel != 0 and not is_wide


def _pools_in_any_order(node: Node) -> bool:
    """ATen's channels-last CUDA kernel for the gradient of average pooling ignores the padding."""
    op = library.about(node.target)
    if op.family is not Family.POOLING or not op.follows_memory_format or node.result.layout.rank != 4:
        return False
    return node.target != aten.avg_pool2d_backward.default or all(size == 0 for size in node.arg("padding"))


def _channels_last(layout: Layout) -> Layout:
    return replace(layout, strides=dense_strides(layout.sizes, (0, *range(2, layout.rank), 1)), offset=0)


class _Mover:
    def __init__(self, builder: Builder, convolutions: set[Node]) -> None:
        self.builder, self.convolutions = builder, convolutions
        self.traced: dict[Value, Layout] = {}  # of the values that have moved
        self.copies: dict[tuple[Value, Layout], Value] = {}

    def run(self) -> None:
        builder = self.builder
        for node in builder:
            moved = [operand for operand in dict.fromkeys(node.operands) if operand in self.traced]
            is_returned = any(result in builder.returned for result in node.results)
            if moved and node.target in (aten.detach.default, aten.alias.default) and not is_returned:
                builder.replace(node.result, moved[0])
            elif node in self.convolutions or (moved and _pools_in_any_order(node)):
                for image in filter(_is_image, dict.fromkeys(node.operands)):
                    builder.replace(image, self.in_layout(image, _channels_last(image.layout), node, node), [node])
                self.move(node)
                if node in self.convolutions and node.arg("input").layout.rank == 3:
                    self.add_a_dimension(node)
            elif moved and not node.is_view and node.target != graph.UPDATE and not facts.why_not_fusable(node):
                if not is_returned and (facts.kind_of(node) is Kind.POINTWISE or node.target == aten.cat.default):
                    self.move(node)
            else:
                for value in moved:
                    builder.replace(value, self.as_traced(value, node), [node])
        for value in [value for value in builder.returned if value in self.traced]:
            builder.replace(value, self.as_traced(value, None), [None])
        builder.remove_dead()

    def move(self, node: Node) -> None:
        for result in filter(_is_image, node.results):
            if not result.layout.addresses_like(wanted := _channels_last(result.layout)):
                self.traced[result], result.layout = result.layout, wanted

    def add_a_dimension(self, node: Node) -> None:
        """PyTorch makes the input of a 1-d convolution contiguous, but not that of a 2-d one over a single row."""

        def as_a_row(value: Value) -> Layout:
            *outer, length = value.layout.sizes
            return _channels_last(replace(value.layout, sizes=(*outer, 1, length)))

        firsts = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
        args = []
        for argument, arg in zip(node.target._schema.arguments, node.args):
            if isinstance(arg, Value) and _is_image(arg):
                arg = self.builder.add(node, graph.VIEW, [arg], as_a_row(arg))
            args.append([firsts[argument.name], *arg] if argument.name in firsts else arg)
        rows = [Value(as_a_row(result)) if _is_image(result) else result for result in node.results]
        views = [node.derive(graph.VIEW, [row], result) for row, result in zip(rows, node.results) if row is not result]
        self.builder.expand(node, [node.derive(node.target, args, *rows), *views])

    def as_traced(self, value: Value, reader: Node | None) -> Value:
        assert value.node is not None
        return self.in_layout(value, self.traced[value], value.node, reader)

    def in_layout(self, value: Value, layout: Layout, like: Node, reader: Node | None) -> Value:
        if value.layout.addresses_like(layout):
            return value
        if (value, layout) not in self.copies:
            clone = like.derive(aten.clone.default, [value, None], layout)
            self.copies[value, layout] = self.builder.insert(clone, reader).result
        return self.copies[value, layout]
