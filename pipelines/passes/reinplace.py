"""reinplace: drops each clone and write-back that alias and liveness analysis proves needless.

    %c = "fusecut.clone"(%x)
    %r = "fusecut.update"(%c, %v) {writes}      ->      %r = "fusecut.update"(%x, %v) {writes}
    "fusecut.write_back"(%x, %r)

Its proofs hold for one grouping and one order, so no later pass moves an op. Each copy that stays gets a
`fusecut.reason`.
"""

from __future__ import annotations

from fusecut.dialects import matmul
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import aliasing, attributes as attr, graph
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Graph, Module, Node, Value, leaves
from fusecut.dialects.loops import lowering
from fusecut.dialects.target import Target
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with Builder(function) as builder:
            _drop_needless_copies(builder, module.target)
            _fold_copies(builder)
            for node in builder if module.target.has_generator else ():
                _accumulate_in_place(builder, node)
        if module.target.has_generator:
            _overwrite_matmuls(function, module.target)


def _drop_needless_copies(builder: Builder, target: Target) -> None:
    function = builder.function
    analysis = _Analysis(function, target)
    for clone in analysis.mutation_of:
        if storage_root(clone.args[0]).node is not None:
            analysis.decide(clone, analysis.why_needed(clone))
    for node in function.nodes:
        if node.target == graph.WRITE_BACK:
            analysis.decide_write_back(node)
    for clone in analysis.mutation_of:
        if clone not in analysis.dropped:
            clone.attrs.setdefault(
                attr.REASON, "its operand is an input or is saved for backward, and must stay as it is"
            )
    for node in builder:
        if node in analysis.dropped:
            for result in node.results:
                builder.replace(result, node.args[0])
            builder.erase(node)


class _Analysis:
    """Liveness is by version: a mutation's result is a new value, though it may live in its operand's storage."""

    def __init__(self, function: Graph, target: Target) -> None:
        self.target = target
        self.position = {node: number for number, node in enumerate(function.nodes)}
        self.returned = {storage_root(output) for output in function.returned()}
        self.readers: dict[Value, list[Node]] = {value: [] for value in function.values()}
        for node in function.nodes:
            # A write-back does not read the argument that it overwrites.
            for operand in () if node.is_view else node.operands[node.target == graph.WRITE_BACK :]:
                self.readers[storage_root(operand)].append(node)
        clones = [node for node in function.nodes if node.target == graph.CLONE and self.readers[node.result]]
        self.mutation_of = {clone: self.readers[clone.result][0] for clone in clones}
        self.dropped: set[Node] = set()
        self.bodies: dict[Node | tuple, list] = {}

    def decide(self, clone: Node, reason: str | None) -> None:
        if reason:
            clone.attrs[attr.REASON] = reason
        else:
            self.dropped.add(clone)

    def why_needed(self, clone: Node) -> str | None:
        """Why the mutation may not write the clone's operand itself."""
        source, mutation = clone.args[0], self.mutation_of[clone]
        storage = storage_root(source)
        if source.layout.overlaps_itself:
            return "its operand overlaps itself"
        whole = source.root is storage and source.offset == 0 and source.layout.extent == storage.layout.extent
        if not whole or not source.layout.addresses_like(clone.result.layout):
            return "its operand is laid out differently, or is only part of a tensor"
        if storage.node and storage.node.target == graph.CONSTANT:
            return "its operand is a constant"
        if storage.node and storage in self.returned:
            return "the old value is returned, or saved for backward"
        for reader in self.readers[storage]:
            if reader is mutation:
                if reason := self.conflict(mutation, _result_in(mutation, clone), storage):
                    return reason
            elif reader in self.dropped:
                return "another mutation already overwrites the old value"
            elif reader is not clone and self.position[reader] > self.position[mutation]:
                return f"the old value is read later, at {reader.source}"
        return None

    def conflict(self, mutation: Node, result: int, storage: Value) -> str | None:
        """Why the mutation's own reads of the old value would see its writes of this result."""
        if mutation.body is None:
            return "another operand of the mutation shares the storage"
        sharing = [number for number, operand in enumerate(mutation.args) if storage_root(operand) is storage]
        if any(mutation.args[number] is not storage for number in sharing):
            return "another operand of the mutation shares the storage"
        if mutation not in self.bodies:
            parts = tuple(mutation.attrs.get(attr.PARTS, ()))
            if (kind := (lowering.structure(mutation.body), parts)) not in self.bodies:
                self.bodies[kind] = lowering.lower(mutation.body, self.target, parts)
            self.bodies[mutation] = self.bodies[kind]
        reasons = (body.why_not_in_place(len(mutation.args) + result, sharing) for body in self.bodies[mutation])
        return next(filter(None, reasons), None)

    def decide_write_back(self, write_back: Node) -> None:
        """Lets the chain of mutations that ends in the written value live in the argument from its start."""
        argument, value = write_back.args
        clone = self.clone_behind(value)
        while clone in self.dropped and storage_root(clone.args[0]).node is not None:
            clone = self.clone_behind(clone.args[0])
        reason: str | None
        if clone is None or storage_root(clone.args[0]) is not argument:
            reason = "the new value is not made in place from the old one"
        elif value.root is not storage_root(value) or value.offset or not value.layout.addresses_like(argument.layout):
            reason = "the new value is laid out differently"
        elif storage_root(value) in self.returned:
            reason = "the new value is returned, or saved for backward"
        else:
            reason = self.why_needed(clone)
            self.decide(clone, reason)
        self.decide(write_back, reason)

    def clone_behind(self, value: Value) -> Node | None:
        """The clone whose storage a mutation's result took over."""
        result = storage_root(value)
        writes = result.node.attrs.get(attr.WRITES) if result.node else None
        if not result.node or not writes or (position := writes[result.node.results.index(result)]) < 0:
            return None
        clone = leaves(result.node.args)[position].node
        return clone if clone in self.mutation_of else None


def _result_in(mutation: Node, clone: Node) -> int:
    return mutation.attrs[attr.WRITES].index(leaves(mutation.args).index(clone.result))


def _fold_copies(builder: Builder) -> None:
    """A temporary that is only filled from one tensor and then written back is not needed."""
    nodes = builder.nodes
    written = {node.args[0] for node in nodes if aliasing.writes_an_input(node)}
    written.update(storage_root(value) for node in nodes for value in aliasing.written_in_place(node))
    for node in nodes:
        fill = node.args[1].node if node.target == graph.WRITE_BACK else None
        if not fill or fill.target != graph.UPDATE or builder.reads(fill.result) != [(node, fill.result)]:
            continue
        clone, source = fill.args[0].node, fill.args[1]
        if not clone or not clone.attrs.get(attr.OVERWRITTEN) or attr.WINDOW in fill.attrs:
            continue
        if storage_root(source) not in written and attr.WRITES not in getattr(source.root.node, "attrs", ()):
            builder.replace(fill.result, source)
            builder.erase(fill)
            builder.erase(clone)


def _accumulate_in_place(builder: Builder, node: Node) -> None:
    """A matmul first copies the matrix that it adds to, which is needless if another has made that for it alone."""
    if not matmul.is_of_matrices(node) or (summand := node.args[2]) is None:
        return
    is_fresh = summand.node is not None and summand.node.target == graph.MATMUL
    is_its_own = builder.reads(summand) == [(node, summand)] and summand not in node.args[:2]
    if is_fresh and is_its_own and summand.layout.addresses_like(node.result.layout):
        node.attrs[attr.WRITES] = (2,)


def _same_bytes(first: Value, second: Value) -> bool:
    described = {(each.numel, each.dtype, each.device, each.is_contiguous) for each in (first.layout, second.layout)}
    return len(described) == 1 and first.layout.is_contiguous


def _overwrite_matmuls(function: Graph, target: Target) -> None:
    """Lets a kernel write a large result over the result of a matmul, if it is the last to read that."""
    kernels = [
        node
        for node in function.nodes
        if node.target == graph.GROUP and not node.root and attr.WRITES not in node.attrs
    ]
    large = [
        (node, each) for node in kernels for each in node.results if each.nbytes >= target.tuning.min_overwritten_bytes
    ]
    if not large:
        return
    analysis = _Analysis(function, target)
    for node, result in large:
        for operand in () if node.is_view or attr.WRITES in node.attrs else node.args:
            is_like_it = operand.node and operand.node.target == graph.MATMUL and _same_bytes(operand, result)
            if not is_like_it or operand in analysis.returned or analysis.readers[operand][-1] is not node:
                continue
            if analysis.conflict(node, node.results.index(result), operand) is None:
                node.attrs[attr.WRITES] = tuple(node.args.index(operand) if r is result else -1 for r in node.results)
                break
