"""Replaces a region's ops by a copy for each chunk of its axis, and joins or adds up what other ops read of them.

A chunk keeps its value's rank, with all of the axis in the last of its dimensions, so that each op keeps its arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.dtypes import math_type
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value, cast_arguments, remap
from fusecut.dialects.ir.layout import Layout, dense_strides
from fusecut.pipelines.tiling.region import PAD, Region, Selection, Step

aten = torch.ops.aten


def even_bounds(length: Size, chunks: int) -> list[Size]:
    """The largest chunk comes first, so that the others fit into the memory that it leaves."""
    return [0, *(length - expr.floordiv(length, chunks) * later for later in reversed(range(chunks)))]


def _with_run(layout: Layout, dims: Sequence[int], sizes: Sequence[Size], strides: Sequence[Size]) -> Layout:
    """The axis at `dims` gives way to these dimensions, which take the place of its last."""
    last, others = dims[-1], [1 if dim in dims else size for dim, size in enumerate(layout.sizes)]
    strides = (*layout.strides[:last], *strides, *layout.strides[last + 1 :])
    return replace(layout, sizes=(*others[:last], *sizes, *others[last + 1 :]), strides=strides, offset=0)


def _dense(like: Layout, dims: Sequence[int], count: Size) -> Layout:
    return Layout.contiguous(_with_run(like, dims, [count], [0]).sizes, like.dtype, like.device)


class Tiler:
    """Only the positions that the region's slices keep are computed."""

    def __init__(self, region: Region) -> None:
        self.region, self.builder, self.last = region, region.builder, list(region.steps)[-1]
        self.parts: dict[Node, list[Value]] = {node: [] for node in region.steps}
        self.merged = cache(self._merged)
        # The op and the chunk at hand.
        self.node = self.last
        self.start: Size = 0
        self.stop: Size = 0

    def run(self, bounds: Sequence[Size]) -> None:
        results = self.region.results()
        for self.start, self.stop in pairwise(bounds):
            for step in self.region.steps.values():
                self.node = step.node
                args = remap(self.node.args, {each: self.operand(step, each) for each in self.node.operands})
                self.parts[self.node].append(self.summed(step, args) if step.is_folded else self.chunk(step, args))
        for step in results:
            self.node = step.node
            self.builder.replace(self.node.result, self.total(step) if step.is_folded else self.joined(step))
        for node in reversed(self.region.steps):
            for view in reversed(self.builder.views(node.result)):
                self.builder.erase_if_unused(view)
            self.builder.erase_if_unused(node)
        self.builder.restore_order()

    def count(self, length: Size) -> Size:
        """The positions that the chunk at hand has of an axis of this length."""
        return self.stop - self.start

    def is_unsliced(self, length: Size) -> bool:
        return self.region.is_unsliced(length)

    def add(self, target: Any, args: Sequence[Any], layout: Layout, **attrs: Any) -> Value:
        attrs |= {attr.RECOMPUTED: True} if attr.RECOMPUTED in self.node.attrs else {}
        return self.builder.insert(self.node.derive(target, args, layout, **attrs), self.last).result

    def again(self, args: Sequence[Any], layout: Layout) -> Value:
        """The op at hand on other operands."""
        return self.add(self.node.target, args, layout, **self.node.attrs)

    def view(self, value: Value, layout: Layout) -> Value:
        return value if layout == value.layout.at(0) else self.add(graph.VIEW, [value], layout)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.layout.dtype == dtype:
            return value
        args = cast_arguments(value, dtype)
        return self.add(aten._to_copy.default, args, replace(value.layout, dtype=dtype))

    def operand(self, step: Step, value: Value) -> Value:
        dims, length = step.dims(value), expr.product(step.sizes)
        if all(value.layout.sizes[dim] == 1 for dim in dims):
            return value
        if maker := self.region.steps.get(value.root.node):  # type: ignore[arg-type]
            whole, count = maker.pitch * maker.length, maker.pitch * self.count(maker.length)
            outer = [expr.exact_div(stride, whole) for stride in value.layout.strides]
            strides = [old if times is None else times * count for old, times in zip(value.layout.strides, outer)]
            layout = _with_run(replace(value.layout, strides=tuple(strides)), dims, [self.count(length)], [maker.pitch])
            return self.view(self.parts[maker.node][-1], layout.at(maker.seen_through(value)[2]))
        own = [value.layout.strides[dim] if value.layout.sizes[dim] != 1 else 0 for dim in dims]
        run = Selection.of(step.sizes, [0] * (len(step.sizes) - len(dims)) + own)
        flat = self.merged(value, tuple(dims), run)
        if (kept := self.region.selection) and self.is_unsliced(length):
            pitch = flat.layout.strides[dims[-1]]
            run = Selection.of(kept.sizes, [stride * pitch for stride in kept.strides], kept.first * pitch)
            flat = self.merged(flat, tuple(dims), run)
        pitch = flat.layout.strides[dims[-1]]
        return self.view(flat, _with_run(flat.layout, dims, [self.count(length)], [pitch]).at(self.start * pitch))

    def _merged(self, value: Value, dims: tuple[int, ...], run: Selection) -> Value:
        """The positions `run` of a value from outside as one dimension: a view if they are evenly spaced, or a copy."""
        value = self.view(value, layout := _with_run(value.layout, dims, run.sizes, run.strides).at(run.first))
        if len(run.sizes) == 1:
            return value
        axis = range(dims[-1], dims[-1] + len(run.sizes))
        strides = dense_strides(layout.sizes, [*axis, *(dim for dim in layout.order if dim not in axis)])
        copy = self.add(aten.clone.default, [value, None], replace(layout, strides=strides, offset=0))
        sizes = (*layout.sizes[: axis[0]], expr.product(run.sizes), *layout.sizes[axis[-1] + 1 :])
        return self.view(copy, replace(copy.layout, sizes=sizes, strides=strides[: axis[0]] + strides[axis[-1] :]))

    def chunk(self, step: Step, args: list[Any]) -> Value:
        layout = _dense(self.node.result.layout, dims := step.dims(self.node.result), self.count(step.length))
        if self.node.target == PAD:
            args[1] = list(args[1])
            for dim, position in zip(reversed(range(layout.rank)), range(0, len(args[1]), 2)):
                if dim in dims:
                    args[1][position : position + 2] = 0, layout.sizes[dim] - args[0].layout.sizes[dim]
        return self.again(args, layout)

    def summed(self, step: Step, args: list[Any]) -> Value:
        """The sum up to this chunk, in at least float32."""
        layout, parts = self.node.result.layout, self.parts[self.node]
        wide = replace(layout, dtype=math_type(layout.dtype))
        if self.node.target == graph.MATMUL:
            part = self.cast(self.again(args, layout), wide.dtype)
        else:
            dims, keeps = sorted(facts.reduced_dims(self.node)), layout.rank == args[0].layout.rank
            part = self.add(aten.sum.dim_IntList, [args[0], dims, keeps, wide.dtype], wide)
        return self.add(aten.add.Tensor, [parts[-1], part, 1], wide) if parts else part

    def total(self, step: Step) -> Value:
        total, layout = self.parts[self.node][-1], self.node.result.layout
        if step.axes.fold == "mean":
            count = expr.product(self.node.args[0].layout.sizes[dim] for dim in facts.reduced_dims(self.node))
            total = self.add(aten.div.Scalar, [total, count], total.layout)
        return self.cast(total, layout.dtype)

    def joined(self, step: Step) -> Value:
        layout, dims, parts = self.node.result.layout, step.dims(self.node.result), self.parts[self.node]
        length = sum((part.layout.sizes[dims[-1]] for part in parts), 0)
        whole = parts[0]
        if len(parts) > 1:
            whole = self.add(aten.cat.default, [list(parts), dims[-1]], _dense(layout, dims, length))
        if not (kept := self.region.selection) or not self.is_unsliced(step.length):
            return self.view(whole, layout)
        window = _with_run(layout, dims, kept.sizes, [stride * step.pitch for stride in kept.strides])
        rows = self.view(whole, replace(window, strides=dense_strides(window.sizes)))
        fill = [list(layout.sizes), 0, layout.dtype, None, torch.device(layout.device), None]
        return self.put(
            aten.copy_.default,
            [self.add(aten.full.default, fill, layout), rows, False],
            window.at(kept.first * step.pitch),
        )

    def put(self, op: Any, args: list[Any], window: Layout) -> Value:
        """Applies an in-place op to a window of its first operand."""
        attrs = {attr.OP: str(op), attr.WINDOW: window.text(with_sizes=True)}
        return self.add(graph.UPDATE, args, args[0].layout, **attrs)
