"""order: schedules a function for a low peak of memory.

    %big = fusecut.group(%saved)                  %a = fusecut.matmul %g, %w
    %a = fusecut.matmul %g, %w            ->      %big = fusecut.group(%saved)
    %b = fusecut.matmul %a, %big                  %b = fusecut.matmul %a, %big

Ops keep their order, with two exceptions. What only adds memory, such as recomputation, waits for its first user. What
frees as much as it allocates runs as soon as it can. An update also waits for the other readers of the old value, so
that it can run in place. Effects keep their order, and writes to inputs stay last.
"""

from __future__ import annotations

from itertools import pairwise

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import aliasing, attributes as attr, graph, signature
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Graph, Module, Node, Value, leaves
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for name, function in module.functions.items():
        with Builder(function) as builder:
            builder.reorder(_Scheduler(function, name == "backward", module.tuning.max_bytes_delayed).schedule())


class _Scheduler:
    def __init__(self, function: Graph, frees_arguments: bool, much: int) -> None:
        self.function, self.much = function, much
        self.done: dict[Node, None] = {}
        self.open: set[Node] = set()
        self.storages = {node: list(dict.fromkeys(map(storage_root, node.operands))) for node in function.nodes}
        # Storage -> the ops that have yet to read it.
        self.pending: dict[Value, dict[Node, None]] = {value: {} for value in function.values()}
        for node, storages in self.storages.items():
            for storage in () if node.is_view else storages:
                self.pending[storage][node] = None
        self.kept = {storage_root(output) for output in function.returned()}
        self.kept.update(arg for arg in function.args if not frees_arguments or signature.role(arg) == signature.INPUT)
        self.before = {node: [operand.node for operand in node.operands if operand.node] for node in function.nodes}
        effects = [node for node in function.nodes if facts.has_effect(node)]
        for earlier, later in pairwise(effects):
            self.before[later].append(earlier)

    def schedule(self) -> list[Node]:
        writes = [node for node in self.function.nodes if aliasing.writes_an_input(node)]
        rest = [node for node in self.function.nodes if not aliasing.writes_an_input(node)]
        for node in rest:
            if not self.waits(node):
                self.demand(node)
        for node in (*rest, *writes):
            self.demand(node)
        return list(self.done)

    def waits(self, node: Node) -> bool:
        if node.is_view or node.attrs.get(attr.RECOMPUTED) or facts.kind_of(node) is Kind.ALLOCATION:
            return True
        if node.body is None or node.target == graph.ATTENTION:
            return False
        return any(op.attrs.get(attr.RECOMPUTED) for op in node.body.nodes) or self.growth(node) > 0

    def growth(self, node: Node) -> int:
        dying = [s for s in self.storages[node] if s not in self.kept and self.pending[s].keys() == {node}]
        return sum(result.nbytes for result in node.results) - sum(storage.nbytes for storage in dying)

    def is_ready(self, node: Node) -> bool:
        return all(p in self.done or (p.is_view and self.is_ready(p)) for p in self.before[node])

    def other_readers(self, node: Node) -> list[Node]:
        """The ops that have yet to read a value that `node` would like to overwrite."""
        updated = aliasing.updated_operands(node).values()
        storages = [storage_root(leaves(node.args)[position]) for position in updated]
        return [r for s in storages for r in self.pending[s] if r is not node and not aliasing.writes_an_input(r)]

    def depends_on_open(self, node: Node) -> bool:
        seen, stack = {node}, [node]
        while stack:
            if (top := stack.pop()) in self.open:
                return True
            fresh = [p for p in self.before[top] if p not in self.done and p not in seen]
            seen.update(fresh)
            stack += fresh
        return False

    def demand(self, goal: Node) -> None:
        stack = [goal]
        while stack:
            node = stack[-1]
            if node in self.done:
                stack.pop()
            elif node not in self.open:
                self.open.add(node)
                stack += [reader for reader in self.other_readers(node) if not self.depends_on_open(reader)]
                stack += reversed(self.before[node])
            else:
                self.open.remove(node)
                self.done[stack.pop()] = None
                for storage in self.storages[node]:
                    self.pending[storage].pop(node, None)
                if not node.is_view:
                    stack += self.releasing(node)

    def releasing(self, node: Node) -> list[Node]:
        """The ops that can now run and free at least as much as they allocate."""
        last_readers = dict.fromkeys(
            next(iter(self.pending[storage]))
            for storage in (*self.storages[node], *node.results)
            if len(self.pending[storage]) == 1 and storage not in self.kept
        )
        return [
            reader
            for reader in last_readers
            if reader not in self.open and not facts.has_effect(reader) and not self.other_readers(reader)
            if (self.is_ready(reader) and self.growth(reader) <= 0) or self.is_worth_hurrying(reader)
        ]

    def is_worth_hurrying(self, node: Node) -> bool:
        """Whether it frees much, such as a chunk of logits, and lacks only the results of kernels that are small."""
        if (gain := -self.growth(node)) < self.much:
            return False
        missing = graph.producers([node], through=lambda other: other not in self.done) - {node}
        made = sum(result.nbytes for other in missing if not other.is_view for result in other.results)
        are_free = all(
            (x.is_view or x.target == graph.GROUP) and x not in self.open and not self.other_readers(x) for x in missing
        )
        return are_free and gain - made >= self.much
