"""lower-convolutions: writes the convolutions that the library is slow at as matmuls over their unfolded windows.

    %y = torch.aten.convolution %x, %w, stride 32       %u = torch.aten.clone (windows of %x) : [12544, 3072]
        : [256, 3, 224, 224] by [768, 3, 32, 32]   ->   %y = torch.aten.clone (fusecut.matmul %u, (t %w))

These are patch embeddings of few channels, and grouped convolutions with a wide window. The copies fuse with the ops
around them, and backward unfolds its operands again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Target
from fusecut.pipelines.matmul.common import ALIGNMENT
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with Builder(function) as builder:
            for node in builder:
                if node.target in facts.CONVOLUTIONS and _gains(node, module.target):
                    lowering = _Lowering(builder, node)
                    made = [lowering.forward()] if node.target == aten.convolution.default else lowering.gradients()
                    for old, new in zip(node.results, made):
                        builder.replace(old, new)
                    builder.erase(node)


def _setting(node: Node, name: str) -> list[Any]:
    """One number may stand for all dimensions."""
    return list(node.arg(name)) * ((node.arg("input").layout.rank - 2) // len(node.arg(name)))


def _output(node: Node) -> Layout:
    return (node.arg("grad_output") or node.result).layout


def _gains(node: Node, target: Target) -> bool:
    layouts, image = (
        [value.layout for value in (*node.operands, *node.results) if value.layout],
        node.arg("input").layout,
    )
    if any(each.opaque is not None or each.numel == 0 or each.dtype != image.dtype for each in layouts):
        return False
    if image.dtype not in HALVES or not target.processor(image.device).has_tensor_cores or node.arg("transposed"):
        return False
    _, channels, *window = sizes = node.arg("weight").layout.sizes
    settings = [_setting(node, name) for name in ("stride", "padding", "dilation")]
    if expr.symbols(*sizes, node.arg("groups"), *(each for setting in settings for each in setting)) or set(
        settings[2]
    ) != {1}:
        return False
    if node.arg("groups") == 1:
        return settings[0] == window != [1] * len(window) and not any(settings[1]) and channels % ALIGNMENT != 0
    unfolded = expr.floordiv(_output(node).numel, sizes[0]) * image.sizes[1] * expr.product(window)
    is_wide = (
        expr.example(expr.product(window)) > target.tuning.max_grouped_window
        and expr.example(channels) >= target.tuning.min_unfolded_channels
    )
    is_plain = set(settings[0]) == {1} and all(
        padding < expr.example(size) for padding, size in zip(settings[1], window)
    )
    return is_wide and is_plain and expr.example(unfolded) * image.dtype.itemsize <= target.tuning.max_unfolded_bytes


class _Lowering:
    """Matrices are [groups, rows, columns], or lack the first dimension where there is one group."""

    def __init__(self, builder: Builder, node: Node) -> None:
        self.builder, self.node, self.groups = builder, node, node.arg("groups")
        self.image, self.weight, self.output = node.arg("input"), node.arg("weight"), _output(node)
        self.window, self.stride, self.padding = (
            self.weight.layout.sizes[2:],
            *(_setting(node, n) for n in ("stride", "padding")),
        )

    def add(self, target: Any, args: Sequence[Any], sizes: Sequence[Size]) -> Value:
        return self.builder.add(
            self.node, target, args, Layout.contiguous(sizes, self.output.dtype, self.output.device)
        )

    def view(self, value: Value, sizes: Sequence[Size], strides: Sequence[Size]) -> Value:
        layout = replace(value.layout, sizes=tuple(sizes), strides=tuple(strides), offset=0)
        return self.builder.add(self.node, graph.VIEW, [value], layout)

    def reshaped(self, value: Value, sizes: Sequence[Size], order: Sequence[int] | None = None) -> Value:
        """A contiguous value in other sizes, and then permuted."""
        strides, order = Layout.contiguous(sizes, value.layout.dtype, "").strides, order or range(len(sizes))
        return self.view(value, [sizes[dim] for dim in order], [strides[dim] for dim in order])

    def copied(self, value: Value, sizes: Sequence[Size]) -> Value:
        return self.reshaped(self.add(aten.clone.default, [value, None], value.layout.sizes), sizes)

    def matrix(self, value: Value, rows: Size) -> Value:
        columns = expr.exact_div(value.layout.numel, self.groups * rows)
        assert columns is not None
        return self.copied(value, [self.groups, rows, columns][self.groups == 1 :])

    def matmul(self, left: Value, right: Value, transposed: int) -> Value:
        """`transposed` says which of the two is to be."""
        factors, layout = [left, right], (left, right)[transposed].layout
        factors[transposed] = self.reshaped(factors[transposed], layout.sizes, [*range(layout.rank - 2), -1, -2])
        return self.add(graph.MATMUL, [*factors, None], (*factors[0].layout.sizes[:-1], factors[1].layout.sizes[-1]))

    def padded(self, value: Value, before: Sequence[Size], after: Sequence[Size]) -> Value:
        if not any((*before, *after)):
            return value
        amounts = [amount for pair in reversed(list(zip(before, after))) for amount in pair]
        sizes = [size + low + high for size, low, high in zip(value.layout.sizes[2:], before, after)]
        return self.add(aten.constant_pad_nd.default, [value, amounts, 0], (*value.layout.sizes[:2], *sizes))

    def unfolded(self, image: Value, places: Sequence[Size], window: Sequence[Size], stride: Sequence[Size]) -> Value:
        """A row for each sample and place, with the window of each of a group's channels."""
        (samples, channels, *_), (sample, channel, *steps) = image.layout.sizes, image.layout.strides
        share = expr.floordiv(channels, self.groups)
        sizes = self.groups, samples, *places, share, *window
        strides = share * channel, sample, *(step * times for step, times in zip(steps, stride)), channel, *steps
        return self.matrix(self.view(image, sizes, strides), samples * expr.product(places))

    def windows(self) -> Value:
        image = self.padded(self.image, self.padding, self.padding)
        return self.unfolded(image, self.output.sizes[2:], self.window, self.stride)

    def folded(self, matrix: Value, like: Layout) -> Value:
        """The image whose places and channels are the rows and columns."""
        samples, channels, *places = like.sizes
        sizes, inner = (self.groups, samples, *places, expr.floordiv(channels, self.groups)), range(2, like.rank)
        if self.groups == 1:
            return self.reshaped(matrix, sizes[1:], [0, -1, *range(1, like.rank - 1)])
        image = self.copied(self.reshaped(matrix, sizes, [1, *inner, 0, -1]), (samples, *places, channels))
        return self.reshaped(image, image.layout.sizes, [0, -1, *range(1, like.rank - 1)])

    def as_traced(self, value: Value, like: Value) -> Value:
        return self.builder.add(self.node, aten.clone.default, [value, None], like.layout)

    def forward(self) -> Value:
        filters = self.matrix(self.weight, expr.floordiv(self.weight.layout.sizes[0], self.groups))
        image = self.folded(self.matmul(self.windows(), filters, 1), self.output)
        if (bias := self.node.arg("bias")) is None:
            return self.as_traced(image, self.node.result)
        column = self.view(
            bias, (*bias.layout.sizes, *[1] * len(self.window)), bias.layout.strides * (len(self.window) + 1)
        )
        return self.builder.add(self.node, aten.add.Tensor, [image, column, 1], self.output)

    def gradients(self) -> list[Value | None]:
        gradient, wanted, (of_image, of_weight, of_bias) = self.node.args[0], self.node.args[-1], self.node.results
        ones, made = [1] * len(self.window), list[Value | None]([None] * 3)
        rows = self.unfolded(gradient, self.output.sizes[2:], ones, ones)
        if wanted[0]:
            made[0] = self.as_traced(self.of_patches(rows) if self.groups == 1 else self.of_windows(gradient), of_image)
        if wanted[1]:
            made[1] = self.as_traced(
                self.reshaped(self.matmul(rows, self.windows(), 0), self.weight.layout.sizes), of_weight
            )
        if wanted[2] and of_bias.layout:
            dims = [0, *range(2, self.output.rank)]
            made[2] = self.builder.add(self.node, aten.sum.dim_IntList, [gradient, dims, False, None], of_bias.layout)
        return made

    def of_patches(self, rows: Value) -> Value:
        """Each element of the image lies in one patch, or beyond the last."""
        (samples, _, *places), (filters, channels, *_), count = (
            self.output.sizes,
            self.weight.layout.sizes,
            len(self.window),
        )
        weight = self.matrix(self.weight, filters)
        patches = self.add(graph.MATMUL, [rows, weight, None], (rows.layout.sizes[0], weight.layout.sizes[1]))
        order = [0, count + 1, *(dim for place in range(1, count + 1) for dim in (place, place + count + 1))]
        covered = [place * size for place, size in zip(places, self.window)]
        image = self.copied(
            self.reshaped(patches, (samples, *places, channels, *self.window), order), (samples, channels, *covered)
        )
        return self.padded(
            image, [0] * count, [size - part for size, part in zip(self.image.layout.sizes[2:], covered)]
        )

    def of_windows(self, gradient: Value) -> Value:
        """A convolution of the gradient with the flipped weight."""
        image, (filters, channels, *window) = self.image.layout, self.weight.layout.sizes
        margins = [size - 1 - padding for size, padding in zip(window, self.padding)]
        rows = self.unfolded(self.padded(gradient, margins, margins), image.sizes[2:], window, self.stride)
        flipped = self.add(aten.flip.default, [self.weight, list(range(2, image.rank))], self.weight.layout.sizes)
        sizes = self.groups, expr.floordiv(filters, self.groups), channels, expr.product(window)
        return self.folded(
            self.matmul(rows, self.matrix(self.reshaped(flipped, sizes, [0, 2, 1, 3]), channels), 1), image
        )
