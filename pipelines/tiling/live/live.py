"""The two functions into which a backward is split, so that it can skip its dead rows.

    count(arguments)                            ->  carried values, a flag for each row in OWN, and in SEEN
    skip(arguments, carried values, tables)     ->  gradients

Between them the host waits for the number of rows in each set. `skip` takes those as sizes, so that any library can
multiply its matrices, and it allocates no more than they need.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from fusecut.dialects import matmul
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, expr, graph, refusals
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.tiling.live.attention import seen_by
from fusecut.pipelines.tiling.live.compaction import Compaction, Tables
from fusecut.pipelines.tiling.live.liveness import Level, Liveness

aten = torch.ops.aten
# Its name in reports, and among what `verify` leaves out.
LIVE_ROWS = "live-rows"
COUNT, SKIP = attr.DECLARED[attr.LIVE_ROWS].choices


def run(backward: Graph, half: str, tuning: Tuning) -> None:
    """Makes the function one of the two. `count` has no results if no matmul could skip a row."""
    with Builder(backward) as builder:
        liveness = Liveness(builder, tuning)
        levels = [Level.OWN, Level.SEEN] if liveness.masks else [Level.OWN]
        work: list[Size] = [0] * len(levels)
        for node, level in liveness.levels.items():
            work[min(level, levels[-1])] += matmul.operations(node) if node.target == graph.MATMUL else 0
        carried = [each for node in liveness.carried for each in node.results if each.layout and builder.reads(each)]
        if half == SKIP:
            return _skip(liveness, carried, levels)
        if mixer := liveness.mixer:
            refusals.add(backward, LIVE_ROWS, f"From `{mixer.name}` on, it needs all rows", mixer.source)
        backward.attrs[attr.SKIPPABLE] = str(work)
        return builder.keep_only([*carried, *_Counter(liveness).sets()] if any(each != 0 for each in work) else [])


def _skip(liveness: Liveness, carried: Sequence[Value], levels: Sequence[Level]) -> None:
    builder, multiple = liveness.builder, liveness.tuning.live_row_multiple
    device, count = next(iter(liveness.sources))[0].layout.device, liveness.rows.count
    arguments = {each: builder.add_argument(each.twin()) for each in carried}
    tables = []
    for level in levels:
        name = f"s{level.name.lower()}_{-(-expr.example(count) // multiple)}"
        builder.add_argument(Value("int", attrs={attr.SIZE: name}))
        lengths = multiple * expr.symbol(name), count
        layouts = (Layout.contiguous([n], dtype, device) for n in lengths for dtype in (torch.int64, torch.bool))
        tables.append(Tables(*(builder.add_argument(Value(layout)) for layout in layouts)))
    Compaction(liveness, tables).run()
    for old, new in arguments.items():
        if old in builder:
            builder.replace(old, new)
    builder.remove_dead()


class _Counter:
    def __init__(self, liveness: Liveness) -> None:
        self.liveness, self.builder = liveness, liveness.builder
        device, sizes = next(iter(liveness.sources))[0].layout.device, liveness.shape
        self.flags = Layout.contiguous(sizes, torch.bool, device)

    def add(self, target: Any, args: Sequence[Any], layout: Layout) -> Value:
        return self.builder.insert(Node(target, args, [Value(layout)]), None).result

    def union(self, *sets: Value) -> Value:
        return reduce(lambda a, b: self.add(aten.logical_or.default, [a, b], self.flags), sets)

    def nonzero(self, source: Value, dims: Sequence[int]) -> Value:
        layout = source.layout
        order = [*dims, *(dim for dim in layout.order if dim not in dims)]
        sizes, strides = (tuple(each[dim] for dim in order) for each in (layout.sizes, layout.strides))
        rows = self.add(graph.VIEW, [source], replace(layout, sizes=sizes, strides=strides, offset=0))
        found = self.add(aten.ne.Scalar, [rows, 0], Layout.contiguous(sizes, torch.bool, layout.device))
        if others := list(range(len(dims), layout.rank)):
            each_row = Layout.contiguous(sizes[: len(dims)], torch.bool, layout.device)
            found = self.add(aten.any.dims, [found, others, False], each_row)
        return self.add(graph.VIEW, [found], self.flags)

    def seen(self, queries: Value) -> Value:
        return self.union(*(seen_by(self.builder, scores, queries) for scores in self.liveness.masks.values()))

    def sets(self) -> list[Value]:
        """If the keys that OWN sees see further ones, as under a sliding window, SEEN takes all that any query sees."""
        own = self.union(*(self.nonzero(*place) for place in self.liveness.sources))
        if not self.liveness.masks:
            return [self.add(aten.clone.default, [own, None], self.flags)]
        near, device = self.union(own, self.seen(own)), torch.device(self.flags.device)
        is_further = self.add(aten.ne.Tensor, [self.union(near, self.seen(near)), near], self.flags)
        grows = self.add(aten.any.default, [is_further], replace(self.flags, sizes=(), strides=()))
        every = self.add(aten.full.default, [list(self.flags.sizes), True, torch.bool, None, device, None], self.flags)
        return [own, self.add(aten.where.self, [grows, self.union(own, self.seen(every)), near], self.flags)]
