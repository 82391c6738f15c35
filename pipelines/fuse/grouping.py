"""Decides which ops share a kernel. It edits nothing: fuse applies the answer, and min-cut only consults it."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Graph, Node, Value, overloads, remap
from fusecut.dialects.loops import cost, lowering
from fusecut.dialects.loops.elements import Unfusable, loop_shape, needs_a_loop, signature
from fusecut.dialects.memo import Memo
from fusecut.dialects.target import Target
from fusecut.pipelines.fuse.dag import Dag

aten = torch.ops.aten

_CHEAP = frozenset(overloads("_to_copy.default add.Tensor sub.Tensor mul.Tensor neg.default"))
_BOOKKEEPING = (graph.WRITE_BACK, graph.COUNTER, graph.CONSTANT, graph.RNG_STATE, aten.empty_strided.default)


@dataclass(eq=False)
class Group:
    """Ops that run as one kernel. Views and cheap ops that they read are in no group: each reader has its own copy."""

    members: set[Node]
    first_call: int
    last_call: int
    seconds: float | None = None
    # Separate parts of one launch, as sets of members; empty for a single loop nest.
    parts: list[set[Node]] = field(default_factory=list)
    # The matmul or attention among the members, if there is one.
    root: Node | None = None
    attrs: dict[str, Any] = field(default_factory=dict)


class Grouping:
    def __init__(self, function: Graph, target: Target) -> None:
        self.target, self.tuning = target, target.tuning
        self.position = {node: number for number, node in enumerate(function.nodes)}
        self.refusals: dict[Node, str] = {}
        # Why a root takes no epilogue, where the user could change that.
        self.obstacles: dict[Node, str] = {}
        self.signatures: dict[Node, int] = {}
        self.copied: set[Node] = set()
        self.reads: dict[Node, list[Value]] = {}
        self._classify(function)

        # Root value -> the ops that read it from memory unless they share its group. None stands for the caller.
        self.readers: dict[Value, list[Node | None]] = {value: [] for value in function.values()}
        self.needs: dict[Node, list[Value]] = {}
        for value in function.returned():
            self.readers[value.root].append(None)
        for node in reversed(function.nodes):
            if not node.is_view and (node not in self.copied or self.readers[node.result]):
                self.needs[node] = self._sources(node)
                for value in self.needs[node]:
                    self.readers[value].append(node)

        self.group_of: dict[Node, Group] = {}
        calls, effect = 0, None
        self.dag: Dag[Group] = Dag()
        for node in function.nodes:
            if node in self.needs:
                calls += node not in self.signatures and node.target not in _BOOKKEEPING
                group = self.group_of[node] = Group({node}, calls, calls)
                before = [value.node for value in self.needs[node] if value.node]
                if facts.has_effect(node):
                    before, effect = before + ([effect] if effect else []), node
                self.dag.add(group, [self.group_of[producer] for producer in before])

    def _classify(self, function: Graph) -> None:
        generated: dict[Value, int] = {}
        widened: dict[Value, tuple[int, set[Value]]] = {}
        for node in function.nodes:
            if node.is_view:
                continue
            reason = facts.why_not_fusable(node)
            if reason is None:
                self.reads[node] = facts.operands_read(node)
                self.signatures[node] = _numbered(signature(node))
                if isinstance(alone := self._estimate([node], [node.result]), str):
                    reason = alone
                    del self.signatures[node]
            if reason:
                self.refusals[node] = reason
            elif node.target in _CHEAP:
                # Reading narrow operands again costs less than storing a wide result and reading that.
                cones = [widened.get(value.root, (0, {value.root})) for value in self.reads[node]]
                ops, sources = 1 + sum(ops for ops, _ in cones), set[Value]().union(*(found for _, found in cones))
                if (
                    ops <= self.tuning.max_widened_ops
                    and sum(value.nbytes for value in sources) <= node.result.nbytes * 3 // 4
                ):
                    widened[node.result] = ops, sources
                    self.copied.add(node)
            if not reason and facts.kind_of(node) in (Kind.POINTWISE, Kind.GATHER):
                size = 1 + sum(generated.get(value.root, self.tuning.max_generated_ops) for value in self.reads[node])
                if size <= self.tuning.max_generated_ops and node.target != graph.PACK_BITS:
                    generated[node.result] = size
                    self.copied.add(node)

    def _sources(self, node: Node) -> list[Value]:
        """The stored values that `node` reads, looking through views and, for a kernel, through copied ops."""
        if node not in self.signatures:
            return list(dict.fromkeys(operand.root for operand in node.operands))
        found = [node.args[0].root] if node.target == graph.UPDATE else []
        for operand in self.reads[node]:
            producer = operand.root.node
            found += self._sources(producer) if producer in self.copied else [operand.root]
        return list(dict.fromkeys(found))

    def is_kernel(self, group: Group) -> bool:
        """Whether it is a loop kernel."""
        return not group.root and next(iter(group.members)) in self.signatures

    def kernels(self) -> list[Group]:
        return [group for group in self.dag.order() if self.is_kernel(group)]

    def ops(self, members: Iterable[Node]) -> list[Node]:
        """`members` and the copied ops that they read, in program order."""
        found = set(members)
        stack = list(found)
        while stack:
            for operand in self.reads[node] if (node := stack.pop()) in self.signatures else ():
                if (producer := operand.root.node) in self.copied and producer not in found:
                    found.add(producer)
                    stack.append(producer)
        return sorted(found, key=self.position.__getitem__)

    def outputs(self, members: set[Node]) -> list[Value]:
        ordered = sorted(members, key=self.position.__getitem__)
        return [each for node in ordered for each in node.results if not members.issuperset(self.readers[each])]

    def inputs(self, members: set[Node]) -> list[Value]:
        ordered = sorted(members, key=self.position.__getitem__)
        return list(dict.fromkeys(v for node in ordered for v in self.needs[node] if v.node not in members))

    def body(self, ops: Sequence[Node], outputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
        """A copy of `ops` as the body of a group, and the operands that it takes."""
        inside = set(ops)
        mapping: dict[Value, Value] = {}
        nodes: list[Node] = []
        operands: list[Value] = []
        args: list[Value] = []

        def argument(value: Value) -> Value:
            operands.append(value)
            args.append(value.twin())
            return args[-1]

        def bring(value: Value) -> None:
            if value not in mapping and value.node not in inside:
                if value.node and value.node.is_view:
                    bring(value.node.args[0])
                    nodes.append(value.node.copy_as_view(mapping))
                else:
                    mapping[value] = argument(value)

        for op in ops:
            # A destination is an operand of its own, so that a clone can come between it and the value's readers.
            is_update = op.target == graph.UPDATE
            for operand in op.operands[is_update:]:
                bring(operand)
            nodes.append(op.copy(mapping, first=argument(op.args[0]) if is_update else None))
        return Graph(args, nodes, remap(outputs, mapping)), operands

    def as_node(self, members: set[Node], outputs: Sequence[Value]) -> Node:
        body, operands = self.body(ops := self.ops(members), outputs)
        source = next((op.source for op in reversed(ops) if op.source), None)
        return Node(graph.GROUP, operands, [output.twin() for output in outputs], {}, source, body)

    def _estimate(self, ops: Sequence[Node], outputs: Sequence[Value]) -> float | str:
        """Seconds for a kernel of `ops`, or why there can be none."""
        numbers: dict[Value, int] = {}
        key = (
            tuple(
                (self.signatures[op], *(numbers.setdefault(v.root, len(numbers)) for v in (*self.reads[op], op.result)))
                for op in ops
            ),
            tuple(numbers[output] for output in outputs),
        )
        return estimates.get((self.target, key), lambda: self._lowered_seconds(ops, outputs))

    def _lowered_seconds(self, ops: Sequence[Node], outputs: Sequence[Value]) -> float | str:
        try:
            return cost.kernel_seconds(lowering.lower(self.body(ops, outputs)[0], self.target)[0])
        except Unfusable as refusal:
            return str(refusal)

    def seconds(self, members: set[Node]) -> float | None:
        ops, outputs = self.ops(members), self.outputs(members)
        if len(ops) > self.tuning.max_group_ops or len(self.inputs(members)) + len(outputs) > (
            self.target.max_operands or self.tuning.max_group_operands
        ):
            return None
        if sum(map(needs_a_loop, ops)) > self.tuning.max_group_reductions:
            return None
        if any(op.target == graph.UPDATE and op.args[0].root.node in members for op in members):
            return None
        estimate = self._estimate(ops, outputs) if outputs else 0.0
        return None if isinstance(estimate, str) else estimate

    def merge(self, first: Group, second: Group) -> Group | None:
        """Makes two groups one, unless something else lies on a path between them."""
        span = min(first.first_call, second.first_call), max(first.last_call, second.last_call)
        merged = Group(first.members | second.members, *span)
        if not self.dag.contract(first, second, merged):
            return None
        self.group_of.update(dict.fromkeys(merged.members, merged))
        return merged

    def _delays_too_much(self, early: Group, late: Group) -> bool:
        """Whether `early`'s operands would live through library calls, for a saving that is small beside them."""
        if early.last_call == late.last_call:
            return False
        delayed = [value for value in self.inputs(early.members) if value.node]
        if sum(value.nbytes for value in delayed) < self.tuning.max_bytes_delayed:
            return False
        held = sum(value.nbytes for value in delayed if late.members.isdisjoint(self.readers[value]))
        passed = (value for value in self.outputs(early.members) if not late.members.isdisjoint(self.readers[value]))
        return held - sum(value.nbytes for value in passed) >= self.tuning.max_bytes_delayed

    def holds_memory_too_long(self, first: Group, second: Group) -> bool:
        early, late = sorted((first, second), key=lambda group: group.last_call)
        if self._delays_too_much(early, late):
            return True
        if late.last_call - early.last_call <= self.tuning.max_calls_spanned:
            return False
        if any(not late.members.issuperset(self.readers[value]) for value in self.outputs(early.members)):
            return True
        held = sum(value.nbytes for value in self.inputs(early.members) if value.node)
        return held > sum(value.nbytes for value in self.outputs(early.members))

    def _only_saves_a_launch(self, first: Group, second: Group, together: float) -> bool:
        """As for two chunks of one tensor, whose large results would then exist at once."""
        if first.last_call == second.last_call:
            return False
        sizes = (sum(value.nbytes for value in self.outputs(group.members)) for group in (first, second))
        return min(sizes) >= self.tuning.max_bytes_delayed and together > 0.95 * (
            (first.seconds or 0) + (second.seconds or 0)
        )

    def _repeats_a_number(self, first: Group, second: Group) -> bool:
        """Whether each thread on a GPU would first work out a costly number, such as Adam's bias correction."""
        numbers = [each for each in (first, second) if all(expr.product(loop_shape(op)) == 1 for op in each.members)]
        processor = self.target.processor(next(iter(first.members)).result.layout.device)
        if len(numbers) != 1 or not processor.has_thread_blocks:
            return False
        return sum(map(self._instructions, numbers[0].members)) > self.tuning.max_repeated_instructions

    def _instructions(self, op: Node) -> float:
        def lowered() -> float:
            return cost.instructions_of_one(lowering.lower(self.body([op], [op.result])[0], self.target)[0])

        return _instructions.get((self.target, self.signatures[op]), lowered)

    def _try(self, first: Group, second: Group) -> Group | None:
        if self.holds_memory_too_long(first, second) or self.dag.would_cycle(first, second):
            return None
        if next(iter(first.members)).result.layout.device != next(iter(second.members)).result.layout.device:
            return None
        if self._repeats_a_number(first, second):
            return None
        for group in (first, second):
            group.seconds = group.seconds or self.seconds(group.members)
        together = self.seconds(first.members | second.members)
        if together is None or together > (first.seconds or 0) + (second.seconds or 0):
            return None
        if self._only_saves_a_launch(first, second, together):
            return None
        merged = self.merge(first, second)
        assert merged is not None
        merged.seconds = together
        return merged

    def _inline_trees(self) -> None:
        """Puts each elementwise op with its only reader, which needs no trial unless the whole tree fails."""
        trees: dict[Node, list[Node]] = {}
        root_of: dict[Node, Node] = {}
        for node in self.needs:  # last to first
            if node not in self.signatures:
                continue
            readers = self.readers[node.result]
            reader = readers[0] if len(readers) == 1 else None
            root = root_of.get(reader) if reader else None
            if (
                reader
                and root
                and self._inlines_freely(node, reader, root)
                and len(trees[root]) < self.tuning.max_group_ops // 4
            ):
                root_of[node] = root
                trees[root].append(node)
            else:
                root_of[node], trees[node] = node, [node]
        for root, members in trees.items():
            if len(members) > 1 and (seconds := self.seconds(set(members))) is not None:
                for member in members[1:]:
                    self.merge(self.group_of[member], self.group_of[root])
                self.group_of[root].seconds = seconds

    def _inlines_freely(self, node: Node, reader: Node, root: Node) -> bool:
        if needs_a_loop(node) or node.target in (graph.UPDATE, graph.PACK_BITS):
            return False
        if reader.target == graph.UPDATE and reader.args[0].root is node.result:
            return False
        near = self.group_of[root].last_call - self.group_of[node].last_call <= self.tuning.max_calls_spanned
        near = near and not self._delays_too_much(self.group_of[node], self.group_of[root])
        same_work = expr.example(expr.product(loop_shape(reader))) <= expr.example(node.result.layout.numel)
        same_device = node.result.layout.device == reader.result.layout.device
        return near and same_device and (same_work or reader.target in (aten.cat.default, aten.constant_pad_nd.default))

    def _partners(self, group: Group) -> Iterator[tuple[Group, int]]:
        """Other kernels that touch a tensor of this one, with the bytes that a merge might save."""
        saved: dict[Group, int] = {}
        position = self.position[next(iter(self.ops(group.members)[-1:]))]
        for value in (*self.inputs(group.members), *self.outputs(group.members)):
            readers = [reader for reader in self.readers[value] if reader in self.signatures]
            if len(readers) > self.tuning.siblings_tried:
                readers = heapq.nsmallest(
                    self.tuning.siblings_tried, readers, key=lambda r: abs(self.position[r] - position)
                )
            others = dict.fromkeys(self.group_of[reader] for reader in readers)
            producer = self.group_of[value.node] if value.node in self.signatures else None
            for other in others:
                # A value that passes between the two is not read, and perhaps not written either.
                saved[other] = saved.get(other, 0) + value.nbytes * (2 if producer is group and len(others) == 1 else 1)
            if producer:
                saved[producer] = saved.get(producer, 0) + value.nbytes * (2 if len(others) == 1 else 1)
        yield from ((other, size) for other, size in saved.items() if other is not group and size)

    def fuse(self) -> Grouping:
        """Merges kernels, most bytes saved first, until no merge is left that the cost model favours."""
        self._inline_trees()
        queue: list[tuple[int, int, int, Group, Group]] = []
        serial = count()

        def offer(group: Group) -> None:
            for other, size in self._partners(group):
                distance = abs(other.last_call - group.last_call)
                heapq.heappush(queue, (-size, distance, next(serial), group, other))

        for group in self.kernels():
            offer(group)
        refused: set[frozenset[Group]] = set()
        while queue:
            *_, first, second = heapq.heappop(queue)
            if first in self.dag and second in self.dag and (pair := frozenset((first, second))) not in refused:
                if merged := self._try(first, second):
                    offer(merged)
                else:
                    refused.add(pair)
        return self


_numbers: dict[tuple, int] = {}


def _numbered(described: tuple) -> int:
    return _numbers.setdefault(described, len(_numbers))


# By a group's structure, so that equal layers are lowered once.
estimates: Memo[float | str] = Memo(1 << 14)
_instructions: Memo[float] = Memo(1 << 10)
