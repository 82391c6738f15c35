"""What saving and recomputing cost, in bytes of memory traffic, and what may not be recomputed at any price."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection

import torch

from fusecut.codegen.backends import registry
from fusecut.dialects import facts
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import aliasing, attributes as attr, expr, graph, signature
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.dialects.target import Target
from fusecut.pipelines.fuse import roots
from fusecut.pipelines.fuse.grouping import Grouping
from fusecut.pipelines.min_cut import solver
from fusecut.pipelines.min_cut.joint import Joint, Plan, sources

aten = torch.ops.aten

# A price of memory that outweighs time, as a multiple of what the average byte costs to recompute.
_DOMINANT = 1000
_STATES = (graph.RNG_STATE, graph.RESERVE)


class Costs:
    def __init__(self, joint: Joint, target: Target) -> None:
        self.joint, self.target, self.tuning = joint, target, target.tuning
        self.kinds = {node: facts.kind_of(node) for node in joint.reads}
        grouping = roots.attach(Grouping(Graph(joint.primals, joint.forward, joint.outputs), target).fuse())
        self.fusable = {
            node
            for node in joint.reads
            if (node in grouping.signatures if node in grouping.position else facts.why_not_fusable(node) is None)
        }
        self.written = {value for group in grouping.dag.order() for value in grouping.outputs(group.members)}
        rooted = {group.root for group in grouping.dag.order()}
        calls = (node for node in joint.early if node not in self.fusable and node not in rooted)
        self.written.update(joint.primals, *(node.results for node in calls))
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node, reads in joint.reads.items():
            for value in reads:
                self.users[value].append(node)

        # Values that depend on no activation: they can be made again anywhere without starting a chain.
        self.static = {
            arg for arg in joint.primals if signature.role(arg) == signature.PARAMETER or arg.kind != "tensor"
        }
        for node in joint.early:
            if (self._is_cheap(node) and self.static.issuperset(joint.reads[node])) or node.target in _STATES:
                self.static.update(node.results)

        # Why an op is never recomputed, and why it is recomputed only to meet a budget.
        self.forbidden = {node: reason for node in joint.early if (reason := self._why_never(node))}
        self.forced = self._apply_checkpoints()
        always = (node for node in joint.early if _is_alias(node) or self._is_a_number(node))
        self.forced.update(node for node in always if node not in self.forbidden)
        free = [node for node in joint.early if node not in self.forbidden and node not in self.forced]
        self.avoided = {node: reason for node in free if (reason := self._why_not_by_default(node))}
        self.late = set(joint.late)
        self.stage, self.deferrable = self._stages()
        self._avoid_chains()

        self.packed = {value for node in joint.early for value in node.results if self._packs(value)}
        self.values = [*joint.primals, *(value for node in joint.early for value in node.results)]
        self.recompute_cost = {node: self._recompute_cost(node) for node in joint.early if node not in self.forbidden}
        self.held = {value: self._held_bytes(value) for value in self.values}
        self.save_cost = {value: self._save_cost(value) for value in self.values}
        self._numbers = numbers = {value: number for number, value in enumerate(self.values)}
        self._edges = [([numbers[v] for v in joint.reads[n]], [numbers[v] for v in n.results]) for n in joint.early]

    def cheapest(self, banned: Collection[Node], surcharge: float = 0) -> Plan:
        """The minimum cut that recomputes nothing `banned`, when each byte held costs `surcharge` more."""
        early = self.joint.early
        ops = [
            solver.Op(*edges, self.recompute_cost.get(node, math.inf))
            if node not in banned or node in self.forced
            else solver.Op(*edges, math.inf)
            for node, edges in zip(early, self._edges)
        ]
        ops.append(solver.Op((), range(len(self.joint.primals)), math.inf))
        costs = [self.save_cost[value] + surcharge * self.held[value] for value in self.values]
        cut = solver.solve(ops, costs, [self._numbers[value] for value in self.joint.needed])
        return self.plan({early[number] for number in cut.recomputed})

    def smallest(self, banned: Collection[Node]) -> Plan:
        """The cut that holds the fewest bytes, and among nearly equal ones the fastest."""
        return self.cheapest(banned, _DOMINANT * sum(self.recompute_cost.values()) / max(1, sum(self.held.values())))

    def plan(self, recomputable: set[Node]) -> Plan:
        return self.joint.plan(recomputable | self.forced)

    def total(self, plan: Plan) -> float:
        return sum(self.save_cost[v] for v in plan.saved) + sum(self.recompute_cost[n] for n in plan.recomputed)

    def split(self, plan: Plan) -> Module:
        reasons = {v: self._why_saved(v) + ", kept in host memory" * (v in plan.offloaded) for v in plan.saved}
        return self.joint.split(plan, self.packed, reasons)

    def _why_saved(self, value: Value) -> str:
        if storage_root(value) in self.joint.overwritten:
            return "a copy of an input that " + (
                "may change" if storage_root(value) in self.joint.unread else "forward overwrites"
            )
        if value.node is None:
            return "a parameter" if signature.role(value) == signature.PARAMETER else "an input"
        if value in self.packed:
            return "a mask, packed to bits"
        return self.forbidden.get(value.node) or self.avoided.get(value.node) or "cheaper to save than to recompute"

    def _is_cheap(self, node: Node) -> bool:
        kind = self.kinds[node]
        inlined = kind in (Kind.POINTWISE, Kind.GATHER) and node in self.fusable and node.target not in facts.POOLING
        return inlined or kind in (Kind.ALLOCATION, Kind.HOST) or _is_alias(node)

    def _is_a_number(self, node: Node) -> bool:
        """A kernel has it as a constant. Saved, it would be a launch, and tie its readers to forward's memory."""
        return node in self.fusable and not node.operands and self._is_cheap(node) and not node.result.layout.rank

    def _why_never(self, node: Node) -> str | None:
        if node.target in _STATES:
            return "the state that backward replays draws from"
        if reason := facts.why_not_repeatable(node):
            return reason
        if node.attrs.get(attr.POLICY) in ("must_save", "offload") and not _is_alias(node):
            return "the checkpoint policy saves it"
        return "a copy of a tensor that the caller may change" if node.attrs.get(attr.SNAPSHOT) else None

    def _why_not_by_default(self, node: Node) -> str | None:
        if node.attrs.get(attr.POLICY) == "prefer_save" and not _is_alias(node):
            return "the checkpoint policy saves it"
        if self._is_cheap(node):
            return None
        if node.callees or node.attrs.get(attr.JOURNALED):
            return "the result of a region, branch or loop" if node.callees else "the result of a random library call"
        if self.kinds[node] is None:
            self.forbidden[node] = "nothing is known about its op"
        if node.target in facts.POOLING:
            return "the result of pooling"
        names = {Kind.LIBRARY: "a library call", Kind.REDUCTION: "a reduction", Kind.SCATTER: "a scatter"}
        return "the result of " + names.get(self.kinds[node], "an op that does not fuse")  # type: ignore[arg-type]

    def _apply_checkpoints(self) -> set[Node]:
        """The ops whose results must not be saved. As in eager, a checkpointed region keeps its inputs."""
        joint = self.joint
        tagged = [n for n in joint.early if n.attrs.get(attr.POLICY) in attr.RECOMPUTING and not n.is_backward]
        region = _outermost_regions(
            [node for node in joint.early if attr.POLICY in node.attrs and not node.is_backward]
        )
        for node in tagged:
            for value in map(storage_root, joint.reads[node]):
                if value.node and region.get(value.node) != region[node] and value not in self.static:
                    self.forbidden.setdefault(value.node, "an input of a checkpointed region")

        # What follows from unrepeatable numbers alone, such as a mask, may be saved in their place.
        draws = [node for node in tagged if facts.draws_from_generator(node) and node in self.forbidden]
        random = {value for node in draws for value in node.results}
        forced = set()
        for node in tagged:
            if joint.reads[node] and random.issuperset(joint.reads[node]):
                random.update(node.results)
            elif node not in self.forbidden:
                forced.add(node)
        for node in joint.early:
            if node.is_backward and any(value.node in forced for value in joint.reads[node]):
                forced.add(node)
        return forced

    def _stages(self) -> tuple[dict[Node, int], set[Node]]:
        """For each op of backward, the library calls that must run before it: a kernel lies within one stage.

        A call that no other call waits for, such as a weight's gradient, can follow the next stage's kernels.
        """
        calls = {node for node in self.joint.late if self.kinds[node] in (Kind.LIBRARY, None) and not _is_alias(node)}
        awaited: set[Node | None] = set()
        for node in reversed(self.joint.late):
            if node in calls or node in awaited:
                awaited.update(value.node for value in self.joint.reads[node])
        stage: dict[Node, int] = {}
        for node in self.joint.late:
            before = [value.node for value in self.joint.reads[node] if value.node in stage]
            # No kernel lies between a matmul and one that adds to its result.
            summed = node.args[2].node if node.target == graph.MATMUL and node.args[2] else None
            stage[node] = max((stage[p] + (p in calls and p is not summed) for p in before if p), default=0)
        deferrable = calls - awaited
        return {node: number + (node in deferrable) for node, number in stage.items()}, deferrable

    def _avoid_chains(self) -> None:
        """Keeps a stage from recomputing out of what belongs to a later one, and so on down a residual stream."""
        last: dict[Value, int] = {}
        for node in reversed(self.joint.reads):
            own = self.stage.get(node, max((last.get(value, -1) for value in node.results), default=-1))
            if node in self.late or not (node in self.forbidden or node in self.avoided):
                for value in self.joint.reads[node]:
                    last[value] = max(last.get(value, -1), own)
        self.last_stage = last
        for node in self.joint.early:
            if node in self.forced or node.is_backward or _is_alias(node) or not node.results:
                continue
            own, size = last.get(node.result, -1), node.result.nbytes
            if any(
                v not in self.static and 2 * v.nbytes >= size and last.get(v, -1) > own for v in self.joint.reads[node]
            ):
                self.avoided.setdefault(node, "recomputing it would read the values of earlier layers")

    def _packs(self, value: Value) -> bool:
        layout = value.layout
        if not layout or layout.dtype != torch.bool or layout.opaque is not None or not layout.is_dense:
            return False
        row = [layout.sizes[dim] for dim in layout.order if layout.sizes[dim] != 1][-1:]
        if not row or layout.numel == 0 or expr.exact_div(row[0], 8) is None or storage_root(value) is not value:
            return False
        on_our_devices = torch.device(layout.device).type in ("cpu", "cuda")
        return on_our_devices and value not in self.joint.given and self.fusable.issuperset(self.users[value])

    def _held_bytes(self, value: Value) -> int:
        """What saving the value adds to the memory that a budget counts."""
        storage = storage_root(value)
        if storage in self.joint.given and storage not in self.joint.overwritten:
            return 0
        return storage.nbytes // 8 if value in self.packed else storage.nbytes

    def _save_cost(self, value: Value) -> float:
        if value.node and (value.node in self.forced or (_is_alias(value.node) and value.node not in self.forbidden)):
            return math.inf
        size = storage_root(value).nbytes
        if storage_root(value) in self.joint.overwritten:
            return size * (3 + self.tuning.memory_price)
        if signature.role(value) == signature.PARAMETER:
            return 0
        if value in self.packed:
            return size / 8 * (2 + self.tuning.memory_price)
        return size * (1 + (value not in self.written) + self.tuning.memory_price) + 1

    def _recompute_cost(self, node: Node) -> float:
        kind, reads = self.kinds[node], self.joint.reads[node]
        layouts = [value.layout for value in node.results if value.layout]
        if not layouts or kind in (Kind.ALLOCATION, Kind.HOST) or _is_alias(node):
            return 0
        processor = self.target.processor(layouts[0].device)
        if node not in self.fusable or kind is Kind.SCATTER:
            return registry.seconds(node, self.target) * processor.bytes_per_second + sum(
                value.nbytes for value in node.results
            )

        result = node.result
        elements = expr.example((node.args[0] if kind is Kind.REDUCTION else result).layout.numel)
        instructions = self.tuning.draw_instructions if node.target == graph.DRAW else self.tuning.exposed_instructions
        total = 0 if node.is_backward else elements * instructions * processor.bytes_per_second / processor.scalar_rate
        # A parameter is free to save, but not to read.
        total += sum(
            min(v.nbytes, elements * v.layout.dtype.itemsize) for v in reads if signature.role(v) == signature.PARAMETER
        )
        if node in self.avoided:
            total += sum(value.nbytes for value in reads) + result.nbytes
        calls = [u for u in self.users[result] if u in self.late and u not in self.fusable and not _updates(u, result)]
        if calls:
            # It is written and read back. Unless the calls can wait for another kernel, its inputs are read twice too.
            total += result.nbytes * (2 if self.deferrable.issuperset(calls) else 3)
        return total


def seconds_to_run(function: Graph, target: Target) -> float:
    """A rough time for a function that has yet to be fused: its library calls, and one write of every other result."""
    total = 0.0
    for node in function.nodes:
        if not node.is_view and (layout := next((value.layout for value in node.results if value.layout), None)):
            processor, fuses = target.processor(layout.device), facts.why_not_fusable(node) is None
            total += layout.nbytes / processor.bytes_per_second if fuses else registry.seconds(node, target)
    return total


def _is_alias(node: Node) -> bool:
    return aliasing.only_aliases(node) and not facts.has_effect(node)


def _updates(node: Node, value: Value) -> bool:
    operands = graph.leaves(node.args)
    return value in sources(operands[position] for position in aliasing.updated_operands(node).values())


def _outermost_regions(tagged: list[Node]) -> dict[Node, int]:
    """Numbers the checkpointed regions. One that runs inside another counts as part of it."""
    ends = {node.attrs.get(attr.CHECKPOINT): position for position, node in enumerate(tagged)}
    regions, start, end = {}, 0, -1
    for position, node in enumerate(tagged):
        start, end = position if position > end else start, max(end, ends[node.attrs.get(attr.CHECKPOINT)])
        regions[node] = start
    return regions
