"""slim-gradients: keeps a library's gradient from holding a tensor of which it takes only the layout.

    %dx, %dw = convolution_backward %g, %x, %w    ->    %dx = convolution_backward %g, (empty), %w
                                                        %dw = convolution_backward %g, %x, %w

Pooling's gradients, and a convolution's for its input, read no element of that input. A weight's gradient does. As a
call of its own it can wait for the kernel that differentiates a norm or activation, which then writes `%x` again.
"""

from __future__ import annotations

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind, library
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        read = {value.root for node in function.nodes if node.is_backward for value in node.operands}
        with Builder(function) as builder:
            for node in builder:
                if calls := _slimmed(node, read, module.tuning.max_remade_ops):
                    builder.expand(node, calls)


def _slimmed(node: Node, read: set[Value], most_ops: int) -> list[Node]:
    """The ops that take the place of this one, if any."""
    is_convolution = node.target == aten.convolution_backward.default
    if not node.is_backward or not (is_convolution or library.about(node.target).takes_only_a_layout):
        return []
    gradient, image, *settings = node.args
    if image.root.node is None or image.layout.opaque is not None or not image.layout.is_dense:
        return []
    layout = image.layout.at(0)
    args = [list(layout.sizes), list(layout.strides), layout.dtype, None, torch.device(layout.device), None]
    empty = node.derive(aten.empty_strided.default, args, layout)
    if not is_convolution or not (wanted := settings[-1])[1]:
        return [empty, node.derive(node.target, [gradient, empty.result, *settings], *node.results)]
    if not wanted[0] or not _can_be_made_again(image.root, read, most_ops):
        return []
    for_image = [gradient, empty.result, *settings[:-1], [True, False, False]]
    for_weight = [gradient, image, *settings[:-1], [False, *wanted[1:]]]
    return [
        empty,
        node.derive(node.target, for_image, node.result, Value("any"), Value("any")),
        node.derive(node.target, for_weight, Value("any"), *node.results[1:]),
    ]


def _can_be_made_again(image: Value, read: set[Value], most_ops: int) -> bool:
    """Whether pointwise ops make `image` from just one tensor as large, and their own gradient needs that one too."""
    size = expr.example(image.layout.numel)
    cone, sources = [image], set[Value]()
    for value in cone:
        if len(cone) > most_ops:
            return False
        if value.node is None or facts.kind_of(value.node) is not Kind.POINTWISE:
            sources.add(value)
            continue
        roots = dict.fromkeys(operand.root for operand in value.node.operands if operand.layout)
        cone += [root for root in roots if root not in cone and 2 * expr.example(root.layout.numel) > size]
    return len(sources) == 1 and not read.isdisjoint(cone[1:])
