"""Finds the dimensions of each op that count one set of rows, such as a batch's tokens. It edits nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts.axes import axes_of
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.tiling.region import Selection, Step


def runs_of(layout: Layout, dims: Sequence[int]) -> Selection:
    return Selection.of([layout.sizes[dim] for dim in dims], [layout.strides[dim] for dim in dims])


def dims_with(layout: Layout, runs: Selection) -> list[int] | None:
    """The dimensions that step through these positions, from the outermost."""
    found: list[int] = []
    for size, stride in zip(reversed(runs.sizes), reversed(runs.strides)):
        while size != 1:
            dim = next((d for d, each in enumerate(layout.strides) if each == stride and layout.sizes[d] != 1), None)
            if dim is None or dim in found or (rest := expr.exact_div(size, layout.sizes[dim])) is None:
                return None
            found.insert(0, dim)
            size, stride = rest, stride * layout.sizes[dim]
    return found


def within_a_row(root: Layout, runs: Selection, view: Value, dims: Sequence[int]) -> tuple[list[Size], Size] | None:
    """A view's strides and offset once the rows of its dense root lie side by side, each in the root's own order.

    None unless `dims` are those rows and the other dimensions stay within one.
    """
    if runs_of(view.layout, dims) != runs:
        return None
    spans = sorted(zip(runs.strides, runs.sizes), key=lambda span: expr.example(span[0]))
    reach: list[Size] = [0] * (len(spans) + 1)

    def moved(distance: Size, times: Size) -> Size:
        """It loses the sizes of the runs that it steps over."""
        over = [size for stride, size in spans if expr.exact_div(distance, stride * size) is not None]
        reach[len(over)] += distance * times
        return expr.exact_div(distance, expr.product(over)) or 0

    pairs = enumerate(zip(view.layout.sizes, view.layout.strides))
    strides = [0 if dim in dims or size == 1 else moved(stride, size - 1) for dim, (size, stride) in pairs]
    offset, limits = moved(view.offset, 1), [*(stride for stride, _ in spans), root.numel]
    stays_inside = all(far == 0 or expr.at_most(far + 1, end) for far, end in zip(reach, limits))
    return (strides, offset) if stays_inside else None


class Rows:
    """`steps` has the ops that treat each row alone or sum over all, as far as they hang together with the seeds."""

    def __init__(self, builder: Builder, count: Size, seeds: Sequence[tuple[Value, Sequence[int]]]) -> None:
        self.builder, self.count = builder, count
        self.steps: dict[Node, Step] = {}
        # For the values that own storage.
        self.runs: dict[Value, Selection] = {}
        waiting = list(reversed(seeds))
        while waiting:
            waiting += self._follow(*waiting.pop())
        self.steps = {n: x for n, x in self.steps.items() if x.is_folded or self.connects(n.result, x.dims(n.result))}

    def has_all(self, value: Value, dims: Sequence[int]) -> bool:
        """Whether these dimensions give each row elements of its own."""
        runs = runs_of(value.layout, dims)
        return runs.count == self.count and 0 not in runs.strides

    def connects(self, view: Value, dims: Sequence[int]) -> bool:
        """Whether each row of the view lies in that row of its root."""
        runs = self.runs.get(view.root)
        return runs is not None and within_a_row(view.root.layout, runs, view, dims) is not None

    def _follow(self, value: Value, dims: Sequence[int]) -> list[tuple[Value, Sequence[int]]]:
        root, runs = value.root, runs_of(value.layout, dims)
        if root in self.runs or not self.has_all(value, dims) or root.layout.opaque is not None:
            return []
        if not root.layout.is_dense or (own := dims_with(root.layout, runs)) is None:
            return []
        self.runs[root] = runs
        touching = [(root.node, root, own)]
        touching += [(x, view, dims_with(view.layout, runs) or []) for x, view in self.builder.reads(root)]
        found: list[tuple[Value, Sequence[int]]] = []
        for node, view, axis in touching:
            if node and axis and node not in self.steps and (step := step_of(node, view, axis)):
                self.steps[node] = step
                found += [(each, step.dims(each)) for each in (node.result, *step.axes.operands)]
        return found


def step_of(node: Node, value: Value, dims: Sequence[int]) -> Step | None:
    if facts.has_effect(node) or not (axes := axes_of(node)) or not axes.operands:
        return None
    if any(each.layout and each not in axes.operands for each in node.operands):
        return None
    found = axes.result if value is node.result else axes.operands[value]
    step = Step(node, replace(axes, fold="add") if node.target == graph.MATMUL else axes, tuple(found[d] for d in dims))
    kept = step.dims(node.result)
    if None in step.labels or not node.result.layout.is_dense:
        return None
    if not kept:
        return step if step.axes.fold == "add" and node.result.layout.dtype.is_floating_point else None
    carrier = axes.result[max(kept)]
    is_shared = all(carrier in labels or not step.dims(each) for each, labels in axes.operands.items())
    is_whole = len(kept) == len(step.labels) and is_shared
    return step if is_whole and (node.target != graph.MATMUL or kept == [0]) else None
