"""Joins small independent kernels into one launch: the casts of many weights, or a norm or an update of each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from fusecut.dialects import facts
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Value
from fusecut.dialects.loops.elements import needs_a_loop
from fusecut.pipelines.fuse.grouping import Group, Grouping


def _levels(grouping: Grouping, groups: Iterable[Group], edges: dict[Group, set[Group]]) -> dict[Group, int]:
    """The kernels that only kernels separate from one end of the function, by their distance from it."""
    levels: dict[Group, int] = {}
    for group in groups:
        others = [other for other in edges[group] if not all(op.target == graph.WRITE_BACK for op in other.members)]
        if grouping.is_kernel(group) and all(other in levels for other in others):
            levels[group] = 1 + max((levels[other] for other in others), default=0)
    return levels


def bundle(grouping: Grouping) -> None:
    open_bundles: dict[Any, tuple[Group, int, int]] = {}
    dag, order = grouping.dag, grouping.dag.order()
    # Kernels at the same distance from the arguments, or from the results, cannot depend on each other.
    depths, heights = _levels(grouping, order, dag.before), _levels(grouping, reversed(order), dag.after)
    for group in order:
        if group not in depths and group not in heights:
            continue
        ops = grouping.ops(group.members)
        inputs, outputs = grouping.inputs(group.members), grouping.outputs(group.members)
        if any(op.target == graph.UPDATE and not _is_plain_copy(op) for op in ops):
            continue
        if any(map(needs_a_loop, ops)) and not _sums_arguments(grouping, inputs, outputs):
            continue
        operands = len(inputs) + 2 * len(outputs)
        early = [value for value in outputs if value.node and value.node.target != graph.UPDATE]
        held = sum(value.nbytes for value in (early if group in depths else inputs) if value.node)
        key = depths.get(group) or -heights[group], ops[-1].result.layout.device, tuple(op.target for op in ops)
        if key in open_bundles:
            bundled, total_operands, total_held = open_bundles[key]
            parts = (bundled.parts or [bundled.members]) + [group.members]
            fits = total_operands + operands <= (grouping.target.max_operands or grouping.tuning.max_bundle_operands)
            fits = fits and total_held + held <= grouping.tuning.max_bundle_bytes
            may_join = fits and len(parts) <= grouping.tuning.max_bundle_parts and _read_apart(grouping, bundled, group)
            if may_join and (merged := grouping.merge(bundled, group)):
                merged.parts = parts
                open_bundles[key] = merged, total_operands + operands, total_held + held
                continue
        open_bundles[key] = group, operands, held


def _sums_arguments(grouping: Grouping, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    """Whether it makes single numbers, on a GPU. An exported kernel would have no room for all their workspaces."""
    has_blocks = grouping.target.processor(outputs[0].layout.device).has_thread_blocks
    is_total = all(each.layout.numel == 1 for each in outputs) and not any(each.node for each in inputs)
    return has_blocks and is_total and grouping.target.has_generator


def _is_plain_copy(update: graph.Node) -> bool:
    return update.overload == facts.aten.copy_.default


def _read_apart(grouping: Grouping, first: Group, second: Group) -> bool:
    """Whether neither reads what the other updates, which would keep it from updating in place."""
    for writer, reader in ((first, second), (second, first)):
        written = {op.args[0].root for op in writer.members if op.target == graph.UPDATE}
        if not written.isdisjoint(grouping.inputs(reader.members)):
            return False
    return True
