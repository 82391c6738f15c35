"""Sets of rows as formulas, and the ops that make a flag for each row from one. True is all rows, and False is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, TypeAlias

import torch

from fusecut.dialects import facts, live_rows
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value, remap
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.tiling.live.attention import Scores, with_seen
from fusecut.pipelines.tiling.region import Selection

aten = torch.ops.aten
Flags: TypeAlias = "bool | Nonzero | Joined | Picked | Placed | Hit | Seen | Closed"


@dataclass(frozen=True)
class Nonzero:
    """The rows of a value in which some element is not zero, or with `is_negated` is."""

    value: Value
    dims: tuple[int, ...]
    is_negated: bool = False


@dataclass(frozen=True)
class Joined:
    op: Any
    parts: tuple[Flags, ...]


@dataclass(frozen=True)
class Picked:
    """The flags of the rows that a slice or a broadcast selects."""

    whole: Flags
    selection: Selection


@dataclass(frozen=True)
class Placed:
    """Those of a slice among all rows."""

    part: Flags
    selection: Selection


@dataclass(frozen=True)
class Hit:
    """The rows of a tensor of these sizes that `index_put` would write, or with a `dim` that `scatter` would."""

    sizes: tuple[Size, ...]
    dims: tuple[int, ...]
    indices: tuple[Value | None, ...]
    dim: int | None = None


@dataclass(frozen=True)
class Seen:
    """The keys to which these queries may give weight."""

    scores: Scores
    queries: Flags


@dataclass(frozen=True)
class Closed:
    """Some queries and the keys that they see. If those see further ones, as under a window, all that any sees."""

    masks: tuple[Scores, ...]
    queries: Flags


def either(*parts: Flags) -> Flags:
    return _joined(aten.logical_or.default, parts, True)


def both(*parts: Flags) -> Flags:
    return _joined(aten.logical_and.default, parts, False)


def _joined(op: Any, parts: Sequence[Flags], absorbing: bool) -> Flags:
    flat = (x for part in parts for x in (part.parts if isinstance(part, Joined) and part.op == op else [part]))
    kept = tuple(dict.fromkeys(each for each in flat if each is not (not absorbing)))
    if absorbing in kept:
        return absorbing
    return Joined(op, kept) if len(kept) > 1 else next(iter(kept), not absorbing)


def picked(whole: Flags, selection: Selection) -> Flags:
    return whole if isinstance(whole, bool) or selection.is_whole else Picked(whole, selection)


def placed(part: Flags, selection: Selection) -> Flags:
    return part if part is False or selection.is_whole else Placed(part, selection)


class Emitter:
    """Adds its ops at the start of a function. They read copies of cheap ops, which may then come to skip rows."""

    def __init__(self, builder: Builder, device: str) -> None:
        self.builder, self.device, self.first = builder, device, next(iter(builder))
        self.copies = {node.args[0]: node.args[0] for node in builder if node.target == live_rows.LIVE_ROWS}
        self.emit = cache(self._emit)

    def insert(self, node: Node) -> Node:
        return self.builder.insert(node, self.first)

    def add(self, target: Any, args: Sequence[Any], layout: Layout, **attrs: Any) -> Value:
        return self.insert(Node(target, args, [Value(layout)], attrs)).result

    def layout(self, *sizes: Size) -> Layout:
        return Layout.contiguous(sizes, torch.bool, self.device)

    def view(self, value: Value, *sizes: Size) -> Value:
        return self.add(graph.VIEW, [value], self.layout(*sizes))

    def full(self, flag: bool, *sizes: Size) -> Value:
        args = [list(sizes), flag, torch.bool, None, torch.device(self.device), None]
        return self.add(aten.full.default, args, self.layout(*sizes))

    def copy_of(self, value: Value) -> Value:
        def is_copied(node: Node) -> bool:
            return facts.kind_of(node) is not Kind.LIBRARY and self.copies.keys().isdisjoint(node.results)

        needed = graph.producers([value.node], is_copied) if value.node and is_copied(value.node) else set()
        for node in (each for each in self.builder.span(needed) if each in needed) if needed else ():
            copy = self.insert(node.copy(self.copies))
            for name in (attr.ORIGIN, attr.TANGENTS, attr.POLICY, attr.CHECKPOINT):
                copy.attrs.pop(name, None)
        return self.copies.get(value, value)

    def _emit(self, flags: Flags, count: Size) -> Value:
        """A contiguous vector."""
        line = self.layout(count)
        match flags:
            case Nonzero(value, dims, is_negated):
                return self._any(self.copy_of(value), dims, aten.eq.Scalar if is_negated else aten.ne.Scalar)
            case Joined(op, parts):
                return reduce(lambda a, b: self.add(op, [a, b], line), [self.emit(part, count) for part in parts])
            case Picked(whole, Selection(sizes, strides, first, length)):
                seen = self.add(
                    graph.VIEW, [self.emit(whole, length)], replace(line, sizes=sizes, strides=strides).at(first)
                )
                return self.view(self.add(aten.clone.default, [seen, None], self.layout(*sizes)), count)
            case Placed(part, Selection(sizes, strides, first, _)):
                window = replace(line, sizes=sizes, strides=strides).at(first).text(with_sizes=True)
                args = [self.full(False, count), self.view(self.emit(part, expr.product(sizes)), *sizes), False]
                return self.add(graph.UPDATE, args, line, **{attr.OP: str(aten.copy_.default), attr.WINDOW: window})
            case Hit():
                return self._any(self._hit(flags), flags.dims, aten.ne.Scalar)
            case Seen(scores, queries):
                return self.view(self._seen(scores, queries), count)
            case Closed(masks, own):
                near, far = (either(own, *(Seen(each, queries) for each in masks)) for queries in (own, True))
                further = self.emit(either(near, *(Seen(each, near) for each in masks)), count)
                differs = self.add(aten.ne.Tensor, [further, self.emit(near, count)], line)
                grows = self.add(aten.any.default, [differs], self.layout())
                return self.add(aten.where.self, [grows, self.emit(far, count), self.emit(near, count)], line)
        return self.full(bool(flags), count)

    def _any(self, value: Value, dims: Sequence[int], comparison: Any) -> Value:
        layout = value.layout
        others = [d for d in layout.order if d not in dims and layout.sizes[d] != 1 and layout.strides[d] != 0]
        rows = self.add(graph.VIEW, [value], layout.permuted([*dims, *others]))
        found, sizes = self.add(comparison, [rows, 0], self.layout(*rows.layout.sizes)), rows.layout.sizes[: len(dims)]
        if others:
            folded = list(range(len(dims), rows.layout.rank))
            found = self.add(aten.any.dims, [found, folded, False], self.layout(*sizes))
        return self.view(found, expr.product(sizes))

    def _hit(self, hit: Hit) -> Value:
        indices = [each and self.copy_of(each) for each in hit.indices]
        if hit.dim is None:
            op, args = aten.index_put_.default, [indices, self.full(True), False]
        else:
            op, args = aten.scatter_.value, [hit.dim, *indices, True]
        nothing = self.full(False, *hit.sizes)
        return self.add(graph.UPDATE, [nothing, *args], nothing.layout, **{attr.OP: str(op)})

    def _seen(self, scores: Scores, queries: Flags) -> Value:
        body = with_seen(scores)
        sizes = body.args[-1].layout.sizes
        given = self.view(self.emit(queries, expr.product(sizes)), *sizes)
        operands = remap(scores.operands, {each: self.copy_of(each) for each in scores.operands})
        results = [each.twin() for each in body.outputs]
        return self.insert(Node(graph.ATTENTION, [*operands, given], results, body=body)).result
