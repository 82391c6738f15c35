"""Finds the ops that must be cut along one axis so that some wide values are never whole. It edits nothing.

An axis is a run of dimensions that count as one, as a batch's and a sequence's do in a matrix of rows. It is followed
through views by their strides, and through ops by `facts.axes`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts.axes import Axes, axes_of, is_linear
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.ir.layout import Layout

PAD = torch.ops.aten.constant_pad_nd.default
# Takes a tensor, and the distance between its positions along the axis.
IsWide: TypeAlias = Callable[[Value, Size], bool]


def wider_than(narrow: int) -> IsWide:
    """For an axis of rows."""
    return lambda root, pitch: expr.example(pitch) > narrow


class Untileable(Exception):
    """The message says why."""


class Selection(NamedTuple):
    """Positions of an axis of length `whole`, as a view of them."""

    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    first: Size
    whole: Size

    @staticmethod
    def of(sizes: Sequence[Size], strides: Sequence[Size], first: Size = 0, whole: Size = 0) -> Selection:
        """Equal positions give equal selections."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(sizes, strides):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        return Selection(tuple(size for size, _ in runs), tuple(stride for _, stride in runs), first, whole)

    @property
    def count(self) -> Size:  # type: ignore[override]
        return expr.product(self.sizes)

    @property
    def is_prefix(self) -> bool:
        return self.strides in ((), (1,)) and self.first == 0

    @property
    def is_whole(self) -> bool:
        return self.is_prefix and self.count == self.whole


def selected(view: Layout, offset: Size, pitch: Size, length: Size) -> tuple[list[int], Selection, Size] | None:
    """The dimensions of a view that run along an axis of its root, what they select, and the other offset.

    None if it mixes the axis's positions, which are `pitch` apart.
    """
    first = expr.exact_div(offset, pitch)
    rest = reach = offset if first is None else 0
    steps: dict[int, Size] = {}
    for dim, (size, stride) in enumerate(zip(view.sizes, view.strides)):
        if size != 1 and expr.exact_div(stride, pitch * length) is None:
            if (step := expr.exact_div(stride, pitch)) is None:
                reach += (size - 1) * stride
            else:
                steps[dim] = step
    selection = Selection.of([view.sizes[dim] for dim in steps], list(steps.values()), first or 0, length)
    last = selection.first + expr.dot([size - 1 for size in selection.sizes], selection.strides)
    stays_inside = expr.at_most(reach + 1, pitch) and expr.at_most(last + 1, length)
    return (list(steps), selection, rest) if stays_inside else None


@dataclass(frozen=True)
class Step:
    """An op, and the labels that the axis has in it."""

    node: Node
    axes: Axes
    labels: tuple[int | None, ...]

    def dims(self, value: Value) -> list[int]:
        """Where the axis lies in the result, or in an operand."""
        found = self.axes.result if value is self.node.result else self.axes.operands.get(value, ())
        return [found.index(label) for label in self.labels if label in found]

    @property
    def is_folded(self) -> bool:
        return not self.dims(self.node.result)

    @property
    def sizes(self) -> list[Size]:
        """Those of the axis, as the op reads it."""
        value = self.node.args[0] if self.is_folded or self.node.target == PAD else self.node.result
        return [value.layout.sizes[dim] for dim in self.dims(value)]

    @property
    def length(self) -> Size:
        """That of the axis in the result."""
        return expr.product(self.node.result.layout.sizes[dim] for dim in self.dims(self.node.result))

    @property
    def pitch(self) -> Size:
        return self.node.result.layout.strides[self.dims(self.node.result)[-1]]

    def seen_through(self, view: Value) -> tuple[list[int], Selection, Size]:
        """`selected`, for a view of the result."""
        if not (found := selected(view.layout, view.offset, self.pitch, self.length)) or not found[0]:
            raise Untileable(f"the result of `{self.node.name}` is read in a shape that mixes its rows")
        return found


class Region:
    """What makes or reads the wide values that hang together with `seed`'s result, whose `dims` are the axis."""

    def __init__(self, builder: Builder, seed: Node, dims: Sequence[int], is_wide: IsWide) -> None:
        self.builder, self.is_wide = builder, is_wide
        self.steps: dict[Node, Step] = {}
        self.wide: set[Value] = set()
        # The positions that the slices among the ops keep, and that paddings with zeros put back.
        self.selection: Selection | None = None
        self._grow(seed, seed.result, dims)

    def _grow(self, first: Node, value: Value, dims: Sequence[int]) -> None:
        waiting = [(first, value, dims)]
        while waiting:
            if (node := waiting[-1][0]) in self.steps:
                waiting.pop()
                continue
            step = self.steps[node] = _step(*waiting.pop())
            for operand in node.operands:
                root, layout = operand.root, operand.layout
                strides = [layout.strides[dim] for dim in step.dims(operand) if layout.sizes[dim] != 1]
                if root.node and root.node.operands and strides and strides[-1] and self.is_wide(root, strides[-1]):
                    waiting.append((root.node, root, _dims_in(root, strides[-1])))
            if not step.is_folded and self.is_wide(node.result, step.pitch):
                self.wide.add(node.result)
                reads = self.builder.reads(node.result)
                waiting += [(reader, view, step.seen_through(view)[0]) for reader, view in reads if reader]

    def close(self) -> Region:
        """Adds the ops that lie between these, puts all in order, and checks that they can run a chunk at a time."""
        while between := _between(self.builder.span(self.steps), self.steps):
            read = next(each for each in between[0].operands if each.root.node in self.steps)
            self._grow(between[0], read, self._maker(read).seen_through(read)[0])
        span = self.builder.span(self.steps)
        if any(map(facts.has_effect, span)):
            raise Untileable("an op with an effect runs among its ops")
        self.steps = {node: self.steps[node] for node in span if node in self.steps}
        for step in self.steps.values():
            self._check(step)
        return self

    def _maker(self, value: Value) -> Step:
        assert value.root.node is not None
        if (step := self.steps[value.root.node]).is_folded:
            raise Untileable(f"each row needs the result of `{step.node.name}` over all rows")
        return step

    def _check(self, step: Step) -> None:
        node = step.node
        if node.result in self.wide and any(reader is None for reader, _ in self.builder.reads(node.result)):
            raise Untileable("the whole result is returned, or is needed later")
        for operand in (each for each in node.operands if each.root.node in self.steps):
            dims, selection, _ = self._maker(operand).seen_through(operand)
            if dims != step.dims(operand) or [operand.layout.sizes[dim] for dim in dims] != step.sizes:
                raise Untileable(f"`{node.name}` mixes rows")
            self._select(selection)
        if node.target == PAD:
            layout, before = node.result.layout, dict(zip(reversed(range(node.result.layout.rank)), node.args[1][::2]))
            steps = {dim: expr.exact_div(layout.strides[dim], step.pitch) or 0 for dim in step.dims(node.result)}
            first = expr.dot([before.get(dim, 0) for dim in steps], steps.values())
            self._select(Selection.of(step.sizes, list(steps.values()), first, step.length))

    def _select(self, selection: Selection) -> None:
        if selection.is_whole:
            return
        is_fewer = expr.example(selection.count) < expr.example(selection.whole)
        if not is_fewer or self.selection not in (None, selection):
            raise Untileable("its rows are reordered, or sliced in several ways")
        self.selection = selection

    def results(self) -> list[Step]:
        """The steps whose results other ops, or the caller, read."""
        reads = self.builder.reads
        return [step for node, step in self.steps.items() if any(x not in self.steps for x, _ in reads(node.result))]

    def is_unsliced(self, length: Size) -> bool:
        return self.selection is not None and length == self.selection.whole

    def live_length(self) -> Size:
        """How many positions need computing. The others are sliced away, or lead only to zeros. Raises Untileable."""
        if self.selection is None:
            return expr.product(next(iter(self.steps.values())).sizes)
        zeros: set[Value] = set()
        for node, step in self.steps.items():
            if self.is_unsliced(expr.product(step.sizes)):
                varying = [each for each in node.operands if each.root in zeros]
                zeros.update([node.result] if varying and is_linear(node, varying) else [])
            elif not step.is_folded and self.is_unsliced(step.length):
                zeros.add(node.result)
        if any(self.is_unsliced(expr.product(x.sizes)) and x.node.result not in zeros for x in self.results()):
            raise Untileable("some ops take a slice of its rows, and others all")
        return self.selection.count


def _step(node: Node, value: Value, dims: Sequence[int]) -> Step:
    """`dims` are the axis in an operand or in the result."""
    if (axes := axes_of(node)) is None:
        raise Untileable(f"`{node.name}` is not known to treat each row alone")
    if node.target == PAD and node.args[2] == 0 and all(expr.at_most(0, amount) for amount in node.args[1]):
        same = tuple(range(value.layout.rank))
        axes = replace(axes, result=same, operands={node.args[0]: same})
    found = axes.result if value is node.result else axes.operands.get(value, (None,) * value.layout.rank)
    step = Step(node, axes, tuple(found[dim] for dim in dims if value.layout.sizes[dim] != 1))
    kept, layout = step.dims(node.result), node.result.layout
    is_summed = not kept and axes.fold in ("add", "mean") and layout.dtype.is_floating_point
    run = Selection.of([layout.sizes[dim] for dim in kept], [layout.strides[dim] for dim in kept])
    is_kept = len(kept) == len(step.labels) and len(run.sizes) == 1 and kept == sorted(kept)
    if None in step.labels or not step.labels or not layout.is_contiguous or not (is_summed or is_kept):
        raise Untileable(f"`{node.name}` mixes rows")
    return step


def _dims_in(root: Value, pitch: Size) -> list[int]:
    """The axis in a tensor whose positions are `pitch` apart: its columns, or else all that lies outside a row."""
    strides = root.layout.strides
    if pitch == 1:
        return [len(strides) - 1]
    return [dim for dim, stride in enumerate(strides) if expr.exact_div(stride, pitch) is not None]


def _between(span: list[Node], members: Collection[Node]) -> list[Node]:
    """The other ops on a way from one member to another, as a row's maximum is, in order."""
    later: set[Node | None] = set(members)
    for node in span:
        if any(value.node in later for value in node.operands):
            later.add(node)
    found = graph.producers(members, through=later.__contains__)
    return [node for node in span if node in found and node not in members and not node.is_view]
