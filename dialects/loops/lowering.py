"""A fusion group -> its loop body. Producers are inlined where they are read; views become index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product

import torch

from fusecut.dialects import facts
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.loops.body import PACK, Body, Level, Store
from fusecut.dialects.loops.elements import (
    MAX_UNROLL,
    SCALAR_DTYPES,
    Elements,
    Unfusable,
    fold_op,
    kept_index,
    needs_a_loop,
    signature,
)
from fusecut.dialects.loops.placement import Axis, Placement, leaves, place, strided, volume
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Fold, Term, apply
from fusecut.dialects.target import Target

# Bounds the work on a group whose producers are read at ever more positions, such as a chain of stencils.
MAX_EVALUATIONS = 1500


def structure(group: Graph) -> tuple:
    """Equal for groups that lower to the same bodies."""
    numbers = {value: number for number, value in enumerate(v for v in group.values() if v.root is v)}
    ops = tuple((signature(n), *(numbers[v.root] for v in n.operands)) for n in group.nodes if not n.is_view)
    return len(group.args), ops, tuple(numbers[output.root] for output in group.outputs)


def lower(group: Graph, target: Target, parts: Sequence[int] = ()) -> list[Body]:
    """One body for each of a group's independent parts. `parts` gives each result's part. Raises Unfusable."""
    numbered = list(enumerate(group.outputs))
    if len(set(parts)) <= 1:
        return [_lower_part(group, target, _nodes_of_part(group, numbered), numbered)] if numbered else []
    bodies: list[Body] = []
    # An optimizer's group has a part for each parameter, and few of them differ.
    lowered: dict[tuple, tuple[Body, list[int]]] = {}
    positions = {arg: number for number, arg in enumerate(group.args)}
    for part in sorted(set(parts)):
        outputs = [each for each, own in zip(numbered, parts) if own == part]
        nodes = _nodes_of_part(group, outputs)
        args = list(dict.fromkeys(v.root for node in nodes for v in node.operands if v.root in positions))
        buffers = [*map(positions.__getitem__, args), *(len(positions) + number for number, _ in outputs)]
        if (kind := structure(Graph(args, nodes, [output for _, output in outputs]))) in lowered:
            body, its_buffers = lowered[kind]
            bodies.append(_renumbered(body, dict(zip(its_buffers, buffers))))
        else:
            bodies.append(_lower_part(group, target, nodes, outputs))
            lowered[kind] = bodies[-1], buffers
    return bodies


def _nodes_of_part(group: Graph, outputs: list[tuple[int, Value]]) -> list[Node]:
    if any(output.node is None or output.node.is_view for _, output in outputs):
        raise Unfusable("a result is only a view")
    needed = graph.producers(output.node for _, output in outputs if output.node)
    return [node for node in group.nodes if node in needed and not node.is_view]


def _renumbered(body: Body, buffers: Mapping[int, int]) -> Body:
    def change(term: Term) -> Term:
        if term.op in ("load", "store"):
            return terms.make(term.op, term.dtype, term.args, term.data._replace(buffer=buffers[term.data.buffer]))
        return terms.make("scalar", term.dtype, (), buffers[term.data]) if term.op == "scalar" else term

    return body.mapped(change)


def _lower_part(group: Graph, target: Target, nodes: list[Node], outputs: list[tuple[int, Value]]) -> Body:
    stored = [output.node for _, output in outputs if output.node]
    placement = place(nodes, list(dict.fromkeys([*filter(needs_a_loop, nodes), *stored])))
    while True:
        try:
            return _Lowering(group, target, placement).body(outputs)
        except _AxesChanged:
            continue


class _AxesChanged(Exception):
    """An axis was split or unrolled to keep an address affine. Lowering starts again."""


class _Lowering(Elements):
    def __init__(self, group: Graph, target: Target, placement: Placement) -> None:
        self.group, self.placement = group, placement
        self.axes = leaves(placement.axes)
        self.names = {axis: f"a{number}" for number, axis in enumerate(self.axes) if not axis.unrolled}
        super().__init__({name: axis.size for axis, name in self.names.items()})
        self.buffers = {value: number for number, value in enumerate(group.args)}
        self.known: dict[tuple[Value, Size], Term] = {}
        self.segments: set[Axis] = set()
        self.device = group.outputs[0].layout.device
        self.target = target

    def body(self, outputs: list[tuple[int, Value]]) -> Body:
        stores = [store for number, output in outputs for store in self.stores(output, len(self.buffers) + number)]
        kept, reduced = (
            {name: axis.size for axis, name in self.names.items() if axis.reduced is wanted} for wanted in (False, True)
        )
        buffers = tuple(value.layout for value in (*self.group.args, *self.group.outputs))
        segments = frozenset(self.names[axis] for axis in self.segments)
        body = Body(kept, reduced, tuple(stores), buffers, self.device, self.target, segments=segments).coalesced()
        _check_schedulable(body)
        return body

    def positions(self, node: Node, fixed: dict[Axis, int], over: Iterable[Axis]) -> Iterator[tuple[list[Size], dict]]:
        """The index of a placed op for each value of the unrolled axes among `over`."""
        unrolled = [axis for axis in over if axis.unrolled]
        for values in product(*(range(expr.example(axis.size)) for axis in unrolled)):
            chosen = fixed | dict(zip(unrolled, values))
            at = {axis: expr.symbol(name) for axis, name in self.names.items()} | chosen
            dims = self.placement.dims[node]
            yield [sum((at.get(axis, 0) * step for axis, step in strided(axes)), 0) for axes in dims], chosen

    def split_by_role(self, node: Node) -> tuple[list[Axis], list[Axis]]:
        """The axes of a placed op's result, and those that it reduces."""
        dims, reduced = self.placement.dims[node], facts.reduced_dims(node) if needs_a_loop(node) else set()
        return tuple(  # type: ignore[return-value]
            leaves(axis for dim, axes in enumerate(dims) if (dim in reduced) is wanted for axis in axes)
            for wanted in (False, True)
        )

    def level(self, axes: list[Axis]) -> Level:
        missing = [axis for axis in self.names if axis not in axes]
        if not missing:
            return Level.ALL
        if any(axis.reduced for axis in self.names):
            for level, reduced in ((Level.ROW, True), (Level.COLUMN, False)):
                if set(missing) == {axis for axis in self.names if axis.reduced is reduced}:
                    return level
            if self.are_rows_of_a_segment(missing):
                return Level.SEGMENT
        elif self.can_unroll(volume(missing)):
            for axis in missing:
                axis.unrolled = True
            raise _AxesChanged
        raise Unfusable("their results differ in size")

    def are_rows_of_a_segment(self, axes: list[Axis]) -> bool:
        """Whether they are some of the kept axes. The first to ask settles which."""
        kept = {axis for axis in self.axes if not axis.reduced}
        if (
            not set(axes) < kept
            or any(axis.unrolled for axis in kept)
            or expr.example(volume(axes)) < self.target.tuning.min_segment_rows
        ):
            return False
        self.segments = self.segments or kept.difference(axes)
        return self.segments == kept.difference(axes)

    def can_unroll(self, count: Size) -> bool:
        unrolled = volume(axis for axis in self.axes if axis.unrolled)
        return isinstance(count, int) and count * expr.example(unrolled) <= MAX_UNROLL

    def stores(self, output: Value, buffer: int) -> Iterator[Store]:
        node = output.node
        assert node is not None
        axes, _ = self.split_by_role(node)
        level = self.level(axes)
        for index, _ in self.positions(node, {}, axes):
            combine = None
            if node.target == graph.UPDATE:
                scatter = facts.FACTS[node.overload].lowering
                position, value = scatter.write(self, node, index)
                offset, combine = node.window.offset + expr.dot(position, node.window.strides), scatter.combine(node)
                value = value.to(output.layout.dtype)
            elif node.target == graph.PACK_BITS:
                mask = node.args[0]
                offset, value, combine = expr.dot(index, mask.layout.strides), self.load(mask, index), PACK
            else:
                index = kept_index(node, index) if needs_a_loop(node) else index
                offset, value = expr.dot(index, output.layout.strides), self.load(output, index)
            yield Store(self.addressed("store", value.dtype, buffer, offset, value), level, combine)

    def read(self, root: Value, offset: Size, index: Sequence[Size] | None) -> Term:
        node = root.node
        if node is None:
            if root.layout is None or root.layout.device != self.device:
                dtype = root.layout.dtype if root.layout else SCALAR_DTYPES[root.kind]
                return terms.make("scalar", dtype, (), self.buffers[root])
            return self.addressed("load", root.layout.dtype, self.buffers[root], offset)
        if (root, offset) not in self.known:
            if len(self.known) > MAX_EVALUATIONS:
                raise Unfusable("too much would be computed twice")
            if node.target in (graph.UPDATE, graph.PACK_BITS):
                raise Unfusable("one reads what the other writes elsewhere")
            if needs_a_loop(node):
                self.known[root, offset] = self.reduction(node, offset)
            else:
                self.known[root, offset] = self.compute(node, self.unravel(root, offset) if index is None else index)
        return self.known[root, offset]

    def steps(self, position: Size) -> dict[Axis, Size]:
        steps = expr.coefficients(position, self.ranges)
        return {axis: steps[name,] for axis, name in self.names.items() if (name,) in steps}

    def align(self, position: Size, boundary: Size) -> None:
        """Splits an axis that steps across multiples of `boundary`."""
        for axis, step in self.steps(position).items():
            if axis.splits_at(inner := expr.exact_div(boundary, step)):
                axis.split(inner)  # type: ignore[arg-type]
                raise _AxesChanged

    def unroll_over(self, position: Size, pieces: Sequence[Size]) -> None:
        if not all(isinstance(piece, int) and piece >= 0 for piece in pieces):
            return
        sizes = [expr.example(piece) for piece in pieces]
        unit = math.gcd(*sizes)
        if sum(sizes) == unit or sum(sizes) // unit > MAX_UNROLL:
            return
        self.align(position, unit)
        choosing = [axis for axis, step in self.steps(position).items() if expr.example(step) >= unit]
        all_reduced = {axis for axis in self.names if axis.reduced}
        if choosing and self.can_unroll(volume(choosing)) and not (all_reduced and all_reduced <= set(choosing)):
            for axis in choosing:
                axis.unrolled = True
            raise _AxesChanged

    def reduction(self, node: Node, offset: Size) -> Term:
        kept, folded = self.split_by_role(node)
        across_rows = not any(axis.reduced for axis in folded)
        by_segment = set(folded) != {axis for axis in self.axes if axis.reduced is not across_rows}
        if len(kept + folded) < len(self.axes) or (by_segment and not self.are_rows_of_a_segment(folded)):
            raise Unfusable("they reduce different axes")
        for index, fixed in self.positions(node, {}, kept):
            if expr.dot(kept_index(node, index), node.result.layout.strides) == offset:
                op = fold_op(node)
                parts = [self.summand(node, position) for position, _ in self.positions(node, fixed, folded)]
                value = reduce(lambda a, b: apply(op, a, b), parts)
                return self.finish(node, terms.make("reduce", value.dtype, (value,), Fold(op, across_rows, by_segment)))
        for stride in node.result.layout.strides:
            self.align(offset, stride)
        raise Unfusable("one needs other rows of the other's reduction")


def _check_schedulable(body: Body) -> None:
    """Refuses what no schedule can run."""
    crossing = {term for term in body.reductions if term.data.across_rows}
    for store in body.stores:
        if store.level in (Level.COLUMN, Level.SEGMENT):
            own = {term for term in crossing if term.data.by_segment == (store.level is Level.SEGMENT)}
            if not store.term.reductions or not store.term.reductions <= own:
                raise Unfusable("their results differ in size")
        elif store.term.reductions & crossing:
            raise Unfusable("one needs other rows of the other's reduction")
        if store.combine == PACK:
            axis = body.packed_axis
            if store.level is not Level.ALL or axis is None or expr.exact_div(body.axes[axis], 8) is None:
                raise Unfusable("its rows do not fill whole bytes")
    if crossing:
        if any(term.args[0].reductions & crossing for term in body.reductions):
            raise Unfusable("one needs other rows of the other's reduction")
        columns = body.tuning.max_segmented_columns if body.segments else body.tuning.max_crossed_columns
        count = body.tuning.max_segmented_reductions if body.segments else body.tuning.max_crossed_reductions
        fits = isinstance(body.columns, int) and body.columns <= columns
        fits = fits and body.processor.has_thread_blocks and len(crossing) <= count
        if not fits or body.vector_axis not in body.reduced:
            raise Unfusable("they reduce different axes")
        if any(term.dtype not in (torch.float32, torch.float64) for term in crossing):
            raise Unfusable("they reduce different axes")
