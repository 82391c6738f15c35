"""Finds one loop nest for a group: its axes, and which of them make up each dimension of each op.

The largest reduction or output gives the axes. Other ops take theirs from a tensor that they share with a placed op,
by matching strides, so transposes and reshapes need no rules of their own. Any placement is correct, since each one
visits every element once; a good one lets ops share their loads.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from fusecut.dialects import facts
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.loops.elements import (
    SCALAR_DTYPES,
    Elements,
    Unfusable,
    kept_index,
    loop_shape,
    needs_a_loop,
    signature,
)
from fusecut.dialects.memo import Memo
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Term


@dataclass(eq=False)
class Axis:
    size: Size
    reduced: bool = False
    unrolled: bool = False
    parts: tuple[Axis, ...] = ()

    def split(self, inner: Size) -> tuple[Axis, ...]:
        outer = expr.exact_div(self.size, inner)
        assert outer is not None
        self.parts = tuple(Axis(size, self.reduced, self.unrolled) for size in (outer, inner))
        return self.parts

    def splits_at(self, inner: Size | None) -> bool:
        return inner not in (None, 1, self.size) and expr.example(inner) > 0 and _divides(inner, self.size)


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    found: list[Axis] = []
    for axis in axes:
        found += leaves(axis.parts) if axis.parts else (axis,)
    return found


def strided(axes: Iterable[Axis], stride: Size = 1) -> list[tuple[Axis, Size]]:
    """The leaves of `axes`, innermost first, each with its step when the innermost steps by `stride`."""
    found = []
    for axis in reversed(leaves(axes)):
        found.append((axis, stride))
        stride = stride * axis.size
    return found


def volume(axes: Iterable[Axis]) -> Size:
    return expr.product(axis.size for axis in axes)


@dataclass
class Placement:
    axes: list[Axis]
    # For each op, the axes of each dimension of its loop shape, outermost first.
    dims: dict[Node, list[list[Axis]]]


def _divides(divisor: Size | None, size: Size) -> bool:
    return divisor is not None and expr.exact_div(size, divisor) is not None


class _Probe(Elements):
    """Records the stride of each dimension of an op in each tensor that it touches."""

    def __init__(self, node: Node) -> None:
        self.names = [f"d{dim}" for dim in range(len(loop_shape(node)))]
        super().__init__(dict(zip(self.names, loop_shape(node))))
        self.accesses: list[tuple[Value, list[Size]]] = []
        index = [expr.symbol(name) for name in self.names]
        if node.target == graph.UPDATE:
            facts.FACTS[node.overload].lowering.write(self, node, index)
        elif node.target == graph.PACK_BITS:
            self.load(node.args[0], index)
        elif needs_a_loop(node):
            self.load(node.args[0], index)
            self.load(node.result, kept_index(node, index))
        else:
            self.load(node.result, index)
            self.compute(node, index)
        self.accesses.sort(key=lambda access: access[1].count(0))

    def read(self, root: Value, offset: Size, index: Sequence[Size] | None) -> Term:
        steps = expr.coefficients(offset, self.ranges)
        self.accesses.append((root, [steps.get((name,), 0) for name in self.names]))
        return terms.make("scalar", root.layout.dtype if root.layout else SCALAR_DTYPES[root.kind])

    def inside(self, position: Size, size: Size) -> tuple[Term, Size]:
        return terms.make("scalar", torch.bool), position


_probed: Memo[list[tuple[int, list[Size]]]] = Memo(4096)


def _accesses(node: Node) -> list[tuple[Value, list[Size]]]:
    """What `_Probe` finds, once for all equal ops: fusing tries each op in many groups."""
    roots = [value.root for value in (node.result, *node.operands)]
    key = signature(node), *map(roots.index, roots)
    found = _probed.get(key, lambda: [(roots.index(root), strides) for root, strides in _Probe(node).accesses])
    return [(roots[number], strides) for number, strides in found]


def _take(pool: list[tuple[Axis, Size]], stride: Size, size: Size) -> list[Axis] | None:
    """The axes of `pool` that step through `size` elements `stride` apart, split to fit. Outermost first."""
    taken: list[Axis] = []
    while size != 1:
        for axis, step in [pair for parent, first in pool for pair in strided([parent], first)]:
            ratio = expr.exact_div(stride, step)
            if ratio == 1 or axis.splits_at(ratio):
                break
        else:
            return None
        axis = axis if ratio is None or ratio == 1 else axis.split(ratio)[0]
        axis = axis.split(size)[1] if axis.splits_at(size) else axis
        rest = expr.exact_div(size, axis.size)
        if rest is None:
            return None
        taken.insert(0, axis)
        stride, size = stride * axis.size, rest
    return taken


class _Placer:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.accesses = {node: _accesses(node) for node in nodes}
        self.dims: dict[Node, list[list[Axis]]] = {}
        self.seen: dict[Value, list[tuple[Axis, Size]]] = {}

    def settle(self, node: Node, dims: list[list[Axis]]) -> None:
        self.dims[node] = dims
        for root, strides in self.accesses[node]:
            steps = [pair for axes, stride in zip(dims, strides) if stride != 0 for pair in strided(axes, stride)]
            known = self.seen.get(root, [])
            if expr.example(volume(a for a, _ in steps)) > expr.example(volume(a for a, _ in known)):
                self.seen[root] = steps

    def solve(self, node: Node) -> dict[int, list[Axis]]:
        """The dimensions that the tensors seen so far determine."""
        shape = loop_shape(node)
        dims: dict[int, list[Axis]] = {dim: [] for dim, size in enumerate(shape) if size == 1}
        for root, strides in self.accesses[node]:
            for dim, stride in enumerate(strides):
                if dim not in dims and stride != 0 and root in self.seen:
                    axes = _take(self.seen[root], stride, shape[dim])
                    if axes and set(leaves(axes)).isdisjoint(leaves(a for used in dims.values() for a in used)):
                        dims[dim] = axes
        return dims

    def spread(self) -> None:
        count = -1
        while count != len(self.dims):
            count = len(self.dims)
            for node in (*reversed(self.accesses), *self.accesses):
                touches = node not in self.dims and any(root in self.seen for root, _ in self.accesses[node])
                if touches and len(dims := self.solve(node)) == len(loop_shape(node)):
                    self.settle(node, [dims[dim] for dim in range(len(dims))])

    def fill(self, node: Node, axes: list[Axis]) -> None:
        """Gives an op's undetermined dimensions the axes that it does not use yet, in memory order."""
        dims, shape = self.solve(node), loop_shape(node)
        missing = [dim for dim in self.memory_order(node) if dim not in dims]
        used = leaves(axis for group in dims.values() for axis in group)
        unused = [axis for axis in leaves(axes) if axis not in used]
        for free in (unused, [a for a in unused if not a.reduced], [a for a in unused if a.reduced]):
            if volume(free) == expr.product(shape[dim] for dim in missing):
                pool = strided(free)
                stride: Size = 1
                for dim in reversed(missing):
                    if (taken := _take(pool, stride, shape[dim])) is not None:
                        dims[dim], stride = taken, stride * shape[dim]
                break
        if len(dims) < len(shape):
            raise Unfusable("their shapes do not line up")
        self.settle(node, [dims[dim] for dim in range(len(shape))])

    def memory_order(self, node: Node) -> list[int]:
        rank = len(loop_shape(node))
        strides = self.accesses[node][0][1] if self.accesses[node] else [0] * rank
        return sorted(range(rank), key=lambda dim: -abs(expr.example(strides[dim])))


def place(nodes: Sequence[Node], sinks: Sequence[Node]) -> Placement:
    """Places every sink: each op that is stored, and each reduction. `nodes` are all the ops that are not views."""
    placer = _Placer(nodes)

    def rank(node: Node) -> tuple[bool, int, bool]:
        shape = loop_shape(node)
        inner = [dim for dim in placer.memory_order(node) if shape[dim] != 1][-1:]
        along_rows = needs_a_loop(node) and facts.reduced_dims(node).issuperset(inner)
        return needs_a_loop(node), expr.example(expr.product(shape)), along_rows

    anchor = max(sinks, key=rank)
    reduced = facts.reduced_dims(anchor) if needs_a_loop(anchor) else set()
    dims = [[Axis(size, dim in reduced)] if size != 1 else [] for dim, size in enumerate(loop_shape(anchor))]
    axes = [axis for dim in placer.memory_order(anchor) for axis in dims[dim]]
    placer.settle(anchor, dims)
    for sink in sinks:
        if sink not in placer.dims:
            placer.spread()
        if sink not in placer.dims:
            placer.fill(sink, axes)
    return Placement(axes, {sink: placer.dims[sink] for sink in sinks})
