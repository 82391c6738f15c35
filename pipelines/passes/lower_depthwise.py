"""lower-depthwise: gives depthwise convolutions in half precision, and both of their gradients, to kernels of our own.

    %y = torch.aten.convolution %x, %w, groups 96       %v = torch.aten._to_copy %w : [7, 7, 96], f32
        : [64, 96, 56, 56], channels last       ->      %y = fusecut.depthwise (view %x), %v

The input's gradient is the same op with the weights flipped. The weight's is summed from partial results in a fixed
order. It takes strides of 1 and 2 and the layout that `channels-last` leaves, so it follows that pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from fusecut.dialects import depthwise, facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Module, Node, Value, cast_arguments
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Target
from fusecut.pipelines.options import Options

aten = torch.ops.aten
_CHANNELS_LAST = (0, 2, 3, 1)


def run(module: Module, options: Options) -> None:
    for function in module.functions.values() if module.target.has_generator else ():
        with Builder(function) as builder:
            for node in builder:
                if node.target in facts.CONVOLUTIONS and _applies(node, module.target):
                    lowering = _Lowering(builder, node, module.target)
                    made = [lowering.forward()] if node.target == aten.convolution.default else lowering.gradients()
                    for old, new in zip(node.results, made):
                        builder.replace(old, new)
                    builder.erase(node)


def _applies(node: Node, target: Target) -> bool:
    image, weight, output = node.arg("input").layout, node.arg("weight").layout, node.arg("grad_output") or node.result
    layouts = [value.layout for value in (*node.operands, *node.results) if value.layout]
    if image.rank != 4 or image.dtype not in HALVES or not target.processor(image.device).has_thread_blocks:
        return False
    if any(each.opaque is not None or each.numel == 0 or each.dtype != image.dtype for each in layouts):
        return False
    channels, _, *window = weight.sizes
    if weight.symbols or not channels == image.sizes[1] == node.arg("groups") or expr.mod(channels, depthwise.LANES):
        return False
    if node.arg("transposed") or set(node.arg("dilation")) != {1} or not set(node.arg("stride")) <= {1, 2}:
        return False
    if expr.symbols(*node.arg("padding")):
        return False
    is_narrow = expr.example(window[1]) <= target.tuning.max_depthwise_columns
    return is_narrow and all(each.permuted(_CHANNELS_LAST).is_contiguous for each in (image, output.layout))


class _Lowering:
    def __init__(self, builder: Builder, node: Node, target: Target) -> None:
        self.node, self.target, self.add = node, target, partial(builder.add, node)
        self.weight, padding = node.arg("weight"), node.arg("padding")
        self.padding, self.window = [padding[0], padding[-1]], list(self.weight.layout.sizes[2:])
        self.stride = [node.arg("stride")[0], node.arg("stride")[-1]]

    def image(self, value: Value) -> Value:
        layout = value.layout.permuted(_CHANNELS_LAST)
        return self.add(graph.VIEW, [value], Layout.contiguous(layout.sizes, layout.dtype, layout.device))

    def as_result(self, value: Value, order: Sequence[int], like: Layout) -> Value:
        view = self.add(graph.VIEW, [value], value.layout.permuted(order))
        return self.add(aten._to_copy.default, cast_arguments(view, like.dtype), like)

    def convolved(self, image: Value, padding: Sequence[Size], like: Layout, is_flipped: bool) -> Value:
        taps = self.add(graph.VIEW, [self.weight], self.weight.layout.permuted((2, 3, 0)))
        wide = Layout.contiguous(taps.layout.sizes, torch.float32, like.device)
        taps = self.add(aten._to_copy.default, cast_arguments(taps, torch.float32), wide)
        taps = self.add(aten.flip.default, [taps, [0, 1]], wide) if is_flipped else taps
        result = Layout.contiguous(like.permuted(_CHANNELS_LAST).sizes, like.dtype, like.device)
        steps = [[1, 1], self.stride] if is_flipped else [self.stride, [1, 1]]
        args = [self.image(image), taps, list(padding), *steps, list(like.sizes[2:])]
        made = self.add(depthwise.CONVOLVE, args, result)
        return self.as_result(made, (0, 3, 1, 2), like)

    def forward(self) -> Value:
        layout = self.node.result.layout
        plain = self.convolved(self.node.arg("input"), self.padding, layout, is_flipped=False)
        if (bias := self.node.arg("bias")) is None:
            return plain
        column = replace(bias.layout, sizes=(layout.sizes[1], 1, 1), strides=(*bias.layout.strides, 1, 1), offset=0)
        return self.add(aten.add.Tensor, [plain, self.add(graph.VIEW, [bias], column), 1], layout)

    def gradients(self) -> list[Value | None]:
        gradient, (of_image, of_weight, of_bias) = self.node.args[0], (each.layout for each in self.node.results)
        wanted, padding = self.node.args[-1], [size - 1 - own for size, own in zip(self.window, self.padding)]
        return [
            self.convolved(gradient, padding, of_image, is_flipped=True) if wanted[0] else None,
            self.weight_gradient(gradient, of_weight) if wanted[1] else None,
            self.add(aten.sum.dim_IntList, [gradient, [0, 2, 3], False, None], of_bias) if wanted[2] else None,
        ]

    def weight_gradient(self, gradient: Value, like: Layout) -> Value:
        """Each share has a thread for each row of the window and each few channels."""
        processor, (samples, channels, rows, _) = self.target.processor(like.device), gradient.layout.sizes
        threads = expr.example(self.window[0] * channels) // depthwise.LANES
        shares = max(processor.multiprocessors * self.target.tuning.depthwise_threads // threads, 1)
        sizes = [min(shares, most) if isinstance(most := samples * rows, int) else shares, *self.window, channels]
        operands = self.image(self.node.arg("input")), self.image(gradient)
        wide = partial(Layout.contiguous, dtype=torch.float32, device=like.device)
        parts = self.add(depthwise.CORRELATE, [*operands, self.padding, self.stride, sizes], wide(sizes))
        total = self.add(aten.sum.dim_IntList, [parts, [0], True, None], wide([1, *sizes[1:]]))
        return self.as_result(total, (3, 0, 1, 2), like)
