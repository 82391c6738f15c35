"""Joins small independent kernels into one launch: the casts of many weights, or an optimizer's step for each."""

from __future__ import annotations

from typing import Any

from fusecut.dialects import facts, graph
from fusecut.dialects.elements import needs_a_loop
from fusecut.pipelines.grouping import Group, Grouping

# CUDA passes 4 KiB of parameters, and each part is compiled separately.
MAX_PARTS = 24
MAX_OPERANDS = 200
# A bundle makes all its results at once, so it holds them earlier or its operands longer than its parts would.
MAX_BYTES_HELD = 32 << 20


def bundle(grouping: Grouping) -> None:
    open_bundles: dict[Any, tuple[Group, int, int]] = {}
    depths: dict[Group, int] = {}
    candidates = []
    for group in grouping.dag.order():
        # Kernels at the same distance from the function's arguments cannot depend on each other.
        if grouping.is_kernel(group) and all(earlier in depths for earlier in grouping.dag.before[group]):
            depths[group] = 1 + max((depths[earlier] for earlier in grouping.dag.before[group]), default=0)
            candidates.append(group)

    for group in candidates:
        ops = grouping.ops(group.members)
        if any(needs_a_loop(op) or (op.target == graph.UPDATE and not _is_plain_copy(op)) for op in ops):
            continue
        outputs = grouping.outputs(group.members)
        operands = len(grouping.inputs(group.members)) + 2 * len(outputs)
        held = sum(value.nbytes for value in outputs if value.node and value.node.target != graph.UPDATE)
        key = depths[group], ops[-1].result.layout.device, tuple(op.target for op in ops)
        if key in open_bundles:
            bundled, total_operands, total_held = open_bundles[key]
            parts = (bundled.parts or [bundled.members]) + [group.members]
            fits = total_operands + operands <= MAX_OPERANDS and total_held + held <= MAX_BYTES_HELD
            may_join = fits and len(parts) <= MAX_PARTS and _read_apart(grouping, bundled, group)
            if may_join and (merged := grouping.merge(bundled, group)):
                merged.parts = parts
                open_bundles[key] = merged, total_operands + operands, total_held + held
                continue
        open_bundles[key] = group, operands, held


def _is_plain_copy(update: graph.Node) -> bool:
    return update.overload == facts.aten.copy_.default


def _read_apart(grouping: Grouping, first: Group, second: Group) -> bool:
    """Whether neither reads what the other updates, which would keep it from updating in place."""
    for writer, reader in ((first, second), (second, first)):
        written = {op.args[0].root for op in writer.members if op.target == graph.UPDATE}
        if not written.isdisjoint(grouping.inputs(reader.members)):
            return False
    return True
