"""Chooses the saved values that wait for backward in host memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from fusecut.dialects.ir import attributes as attr
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Graph, Value
from fusecut.pipelines.min_cut.costs import Costs, seconds_to_run
from fusecut.pipelines.min_cut.joint import Plan


def _link(costs: Costs, value: Value) -> float:
    return costs.target.processor(value.layout.device).link_bytes_per_second


def _movable(costs: Costs, plan: Plan) -> list[Value]:
    """Those that nothing else holds on the device, in the order in which they are made."""
    shared = {storage_root(value) for value in plan.saved if storage_root(value) is not value}
    return [
        value
        for value in plan.saved
        if value.node and value.kind == "tensor" and value.layout.opaque is None and value.layout.is_dense
        if storage_root(value) is value and value not in shared and value not in costs.packed
        if costs.held[value] and _link(costs, value)
    ]


def with_offloaded(costs: Costs, plan: Plan, chosen: Iterable[Value]) -> Plan:
    """A plan that offloads these, and whatever a checkpoint's policy says."""
    ordered = (
        value for value in _movable(costs, plan) if value.node and value.node.attrs.get(attr.POLICY) == "offload"
    )
    return replace(plan, offloaded=frozenset([*chosen, *ordered]))


def everything(costs: Costs, plan: Plan) -> list[Value]:
    return [value for value in _movable(costs, plan) if value.nbytes >= costs.tuning.min_offloaded_bytes]


def hidden(costs: Costs, plan: Plan) -> list[Value]:
    """Those that find the link idle, and have time to leave and come back while the rest of the graph runs."""
    forward = costs.joint.forward
    ends = list(accumulate(seconds_to_run(Graph([], [node], []), costs.target) for node in forward))
    made = dict(zip(forward, ends))
    chosen, link_is_free = [], 0.0
    for value in everything(costs, plan):
        if (start := made.get(value.node)) is not None:  # type: ignore[arg-type]
            seconds = value.nbytes / _link(costs, value)
            if link_is_free <= start + seconds and (end := max(start, link_is_free) + seconds) <= ends[-1]:
                chosen.append(value)
                link_is_free = end
    return chosen
