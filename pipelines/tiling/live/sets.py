"""Chooses the sets of rows for one space, and has its ops run on those."""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects import matmul
from fusecut.dialects.attention import ops
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, expr, graph, refusals
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.live_rows import LIVE_ROWS
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.options import Options
from fusecut.pipelines.tiling.live.compaction import Compaction, Tables
from fusecut.pipelines.tiling.live.flags import Closed, Emitter, Flags, either
from fusecut.pipelines.tiling.live.liveness import Level, Liveness, Space

aten = torch.ops.aten
NAME = "live-rows"
COUNT, SKIP = attr.DECLARED[attr.LIVE_ROWS].choices


def compact(builder: Builder, space: Space, tuning: Tuning, options: Options, is_backward: bool = False) -> None:
    """Lets the ops on one space of rows run on the live ones, if a matmul is among them."""
    liveness = Liveness(builder, space, tuning, is_backward)
    if (mixer := liveness.mixer) and mixer.target not in ops.STEPS:  # those come again, as one op
        refusals.add(builder.function, NAME, f"From `{mixer.name}` on, it needs all rows", mixer.source)
    work: list[Size] = [0, 0]
    for node, level in liveness.levels.items():
        work[level] += matmul.operations(node) if node.target == graph.MATMUL else 0
    if work == [0, 0] or (own := either(*liveness.sources)) is False:
        return
    carried = sum(each.nbytes for node in liveness.counted for each in node.results)
    if carried > tuning.max_carried_share * sum(arg.nbytes for arg in builder.function.args):
        return
    seen = Closed(tuple(liveness.masks), own) if liveness.masks else own
    sets: list[tuple[Flags, Size]] = [(own, work[Level.OWN]), (seen, work[Level.SEEN])]
    if seen is own or expr.example(work[Level.OWN]) < tuning.min_own_share * expr.example(sum(work)):
        sets = [(seen, sum(work))]
    emitter = Emitter(builder, next(iter(liveness.levels)).result.layout.device)
    for node in liveness.counted:  # the ops that they read may come to skip rows
        builder.rewrite(node, graph.remap(node.args, {each: emitter.copy_of(each) for each in node.operands}))
    # A budget must hold with all rows.
    share = tuning.usual_live_share if options.memory_budget is None and not is_backward else 1
    Compaction(liveness, [_tables(emitter, flags, space.count, each, share, tuning) for flags, each in sets]).run()


def sets_in(builder: Builder) -> list[Node]:
    return [node for node in builder if node.target == LIVE_ROWS]


def _tables(emitter: Emitter, flags: Flags, count: Size, work: Size, share: float, tuning: Tuning) -> Tables:
    multiple, vector = tuning.live_row_multiple, emitter.emit(flags, count)
    vector = emitter.add(aten.clone.default, [vector, None], emitter.layout(count))
    units = -(-round(share * expr.example(count)) // multiple)
    taken = sum(arg.attrs.get(attr.SIZE, "").startswith("slive") for arg in emitter.builder.function.args)
    length = multiple * expr.symbol(f"slive{taken + len(sets_in(emitter.builder))}_{max(units, 1)}")
    places = emitter.layout(length)
    layouts = replace(places, dtype=torch.int64), places, replace(vector.layout, dtype=torch.int64)
    node = Node(LIVE_ROWS, [vector, length], list(map(Value, layouts)), {attr.SKIPPABLE: str(work)})
    rows, is_filler, place = emitter.insert(node).results
    return Tables(rows, is_filler, place, emitter.add(aten.logical_not.default, [vector], vector.layout))
