"""Replaces ops by copies that run on a set of rows, with gathers into those and back out of them.

A copy's result keeps its rank, with all rows in the last of their dimensions and outermost in memory. The rows are
filled up to a multiple with repeats of the last, in which each gradient is made zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value, remap
from fusecut.dialects.ir.layout import Layout, dense_strides
from fusecut.pipelines.tiling.live import dead_tiles
from fusecut.pipelines.tiling.live.liveness import Level, Liveness
from fusecut.pipelines.tiling.live.rows import runs_of, within_a_row
from fusecut.pipelines.tiling.region import Selection, Step

aten = torch.ops.aten


class Tables(NamedTuple):
    """One set of rows. The first two have an entry for each of its places, and the others one for each of all rows."""

    rows: Value
    is_filler: Value
    place: Value
    is_dead: Value

    @property
    def length(self) -> Size:
        return self.rows.layout.sizes[0]


class Compaction:
    def __init__(self, liveness: Liveness, tables: Sequence[Tables]) -> None:
        """With one set of tables, it serves both levels."""
        self.liveness, self.builder, self.rows = liveness, liveness.builder, liveness.rows
        self.tables = {Level.OWN: tables[0], Level.SEEN: tables[-1]}
        self.copies: dict[Value, Value] = {}
        self.gathered, self.coordinate = cache(self._gathered), cache(self._coordinate)
        self.node = liveness.nodes[0]  # the op at hand

    def run(self) -> None:
        steps = [self.rows.steps[node] for node in self.liveness.nodes if node in self.liveness.levels]
        for step in steps:
            self._copy(step)
        for step in reversed(steps):
            self._replace(step)
        passed = self.liveness.passed.items()
        dead_tiles.mark_as_empty(self.builder, {node: self.tables[level].is_dead for node, level in passed})
        self.builder.remove_dead()

    def add(self, target: Any, args: Sequence[Any], layout: Layout, **attrs: Any) -> Value:
        return self.builder.add(self.node, target, args, layout, **attrs)

    def view(self, value: Value, sizes: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> Value:
        layout = replace(value.layout, sizes=tuple(sizes), strides=tuple(strides), offset=offset)
        return value if layout == value.layout.at(0) else self.add(graph.VIEW, [value], layout)

    def _tables_of(self, node: Node | None) -> Tables | None:
        return self.tables[self.liveness.levels[node]] if node and node in self.liveness.levels else None

    def _pitch(self, root: Value) -> Size:
        return expr.exact_div(root.layout.numel, self.rows.count) or 0

    def _inside(self, view: Value, dims: Sequence[int]) -> tuple[list[Size], Size]:
        found = within_a_row(view.root.layout, self.rows.runs[view.root], view, dims)
        assert found is not None
        return found

    def _copy(self, step: Step) -> None:
        self.node, result = step.node, step.node.result
        tables = self.tables[self.liveness.levels[step.node]]
        leading = step.node.args[0] if step.is_folded else result
        carrier = (step.axes.operands[leading] if step.is_folded else step.axes.result)[max(step.dims(leading))]
        operands = {
            each: self._operand(step, each, labels.index(carrier), tables)
            for each, labels in step.axes.operands.items()
            if any(each.layout.sizes[dim] != 1 for dim in step.dims(each))
        }
        layout, dims = result.layout, step.dims(result)
        if dims:
            shape = _with_rows(layout, dims, max(dims), tables, self._inside(result, dims)[0], self._pitch(result))
            layout = replace(layout, sizes=tuple(shape[0]), strides=tuple(shape[1]))
        self.copies[result] = self.add(step.node.target, remap(step.node.args, operands), layout, **step.node.attrs)

    def _operand(self, step: Step, value: Value, carrier: int, tables: Tables) -> Value:
        dims, root, zero = step.dims(value), value.root, self.liveness.zero
        is_gradient = step.is_folded or step.node.result in zero
        needs_zeros = is_gradient and self.liveness.zero_outside(value, dims) is not Level.ALL
        if self._tables_of(root.node) is tables and self.rows.connects(value, dims):
            strides, offset = self._inside(value, dims)
            made, pitch, needs_zeros = self.copies[root], self._pitch(root), needs_zeros and root not in zero
        else:
            (made, strides, pitch), offset = self._gather(step, value, tables), 0
        if needs_zeros:
            whole = self.view(made, (tables.length, pitch), (pitch, 1))
            is_filler = self.view(tables.is_filler, (tables.length, 1), (1, 1))
            made = self.add(aten.masked_fill.Scalar, [whole, is_filler, 0], whole.layout.at(0))
        return self.view(made, *_with_rows(value.layout, dims, carrier, tables, strides, pitch), offset)

    def _gather(self, step: Step, value: Value, tables: Tables) -> tuple[Value, list[Size], Size]:
        """The rows of any view, the strides of its other dimensions within one, and the distance between them."""
        layout, dims = value.layout, step.dims(value)
        own = [layout.strides[dim] if layout.sizes[dim] != 1 else 0 for dim in dims]
        labels, sizes = step.axes.operands[value], step.sizes
        runs = Selection.of(sizes, [own.pop(0) if label in labels else 0 for label in step.labels])
        others = [
            dim for dim in layout.order if dim not in dims and layout.sizes[dim] != 1 and layout.strides[dim] != 0
        ]
        within = dict(zip(others, dense_strides([layout.sizes[dim] for dim in others])))
        if not any(stride != 0 for stride in runs.strides):
            return value, list(layout.strides), 0
        row = runs_of(layout, others)
        made = self.gathered(value.root, value.offset, runs, row, tables)
        return made, [within.get(dim, 0) for dim in range(layout.rank)], expr.product(row.sizes)

    def _gathered(self, root: Value, offset: Size, runs: Selection, row: Selection, tables: Tables) -> Value:
        moving = [number for number, stride in enumerate(runs.strides) if stride != 0]
        sizes, strides = ([each[number] for number in moving] for each in (runs.sizes, runs.strides))
        source = self.view(root, (*sizes, *row.sizes), (*strides, *row.strides), offset)
        layout = Layout.contiguous((tables.length, *row.sizes), root.layout.dtype, root.layout.device)
        indices = [self.coordinate(runs.sizes, number, tables) for number in moving]
        if len(indices) == 1:
            return self.add(aten.index_select.default, [source, 0, *indices], layout)
        return self.add(aten.index.Tensor, [source, indices], layout)

    def _coordinate(self, sizes: tuple[Size, ...], number: int, tables: Tables) -> Value:
        """Of each row, where all rows have this shape."""
        found, layout = tables.rows, tables.rows.layout
        if number < len(sizes) - 1:
            found = self.add(aten.div.Scalar_mode, [found, expr.product(sizes[number + 1 :]), "trunc"], layout)
        return self.add(aten.remainder.Scalar, [found, sizes[number]], layout) if number else found

    def _replace(self, step: Step) -> None:
        """Whatever still reads the op's result gets it in its full shape, with zeros in the other rows."""
        self.node, result, builder = step.node, step.node.result, self.builder
        reads = builder.reads(result)
        if reads and step.is_folded:
            builder.replace(result, self.copies[result])
        elif reads:
            views = {(view.offset, view.layout.at(0)): view for _, view in reads}
            is_library = all(reader in self.liveness.attentions for reader, _ in reads)
            (view, *others), layout = views.values(), result.layout
            is_a_part = not others and view.layout.numel != layout.numel and not view.layout.overlaps_itself
            if is_library and is_a_part and self.rows.connects(view, (0, 2)):
                # Only a part is read, as the values are of a merged matmul's result.
                part, device = self._expanded(view, (0, 2)), torch.device(layout.device)
                empty = [list(layout.sizes), list(layout.strides), layout.dtype, None, device, None]
                window = {attr.OP: str(aten.copy_.default), attr.WINDOW: view.layout.at(view.offset).text(True)}
                args = [self.add(aten.empty_strided.default, empty, layout), part, False]
                builder.replace(result, self.add(graph.UPDATE, args, layout, **window))
            else:
                builder.replace(result, self._expanded(result, step.dims(result)))
        for each in reversed(builder.views(result)):
            builder.erase(each)
        builder.erase(step.node)

    def _expanded(self, value: Value, dims: Sequence[int]) -> Value:
        root, layout, count = value.root, value.layout, self.rows.count
        tables, (strides, offset) = self._tables_of(root.node), self._inside(value, dims)
        assert tables is not None
        others = [dim for dim in layout.order if dim not in dims]
        sizes = [layout.sizes[dim] for dim in others]
        source = self.view(
            self.copies[root], (tables.length, *sizes), (self._pitch(root), *(strides[dim] for dim in others)), offset
        )
        whole = Layout.contiguous((count, *sizes), layout.dtype, layout.device)
        steps = dict(zip(dims, dense_strides([layout.sizes[dim] for dim in dims])))
        places = dict(zip(others, whole.strides[1:])) | {dim: step * whole.strides[0] for dim, step in steps.items()}
        rows = self.add(aten.index_select.default, [source, 0, tables.place], whole)
        rows = self.view(rows, layout.sizes, [places[dim] for dim in range(layout.rank)])
        is_dead = self.view(tables.is_dead, layout.sizes, [steps.get(dim, 0) for dim in range(layout.rank)])
        return self.add(aten.masked_fill.Scalar, [rows, is_dead, 0], layout.densified())


def _with_rows(
    layout: Layout, dims: Sequence[int], carrier: int, tables: Tables, strides: Sequence[Size], pitch: Size
) -> tuple[list[Size], list[Size]]:
    sizes = [tables.length if dim == carrier else 1 if dim in dims else size for dim, size in enumerate(layout.sizes)]
    return sizes, [pitch if dim in dims else stride for dim, stride in enumerate(strides)]
