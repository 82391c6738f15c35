"""The two halves of a joint function: what each must run, and the functions that a choice of recomputation gives.

Views are never decided on. Each half makes those that it reads, so only values that own storage are saved.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import aliasing, attributes as attr, expr, graph, signature
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.expr import Expr
from fusecut.dialects.ir.graph import Graph, Module, Node, Value, remap
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.ir.verify import InvalidIR
from fusecut.pipelines.analysis import tangents

aten = torch.ops.aten


@dataclass(frozen=True)
class Plan:
    saved: list[Value]
    recomputed: list[Node]
    # Those of the saved values that wait in host memory.
    offloaded: frozenset[Value] = frozenset()
    # The chunks of rows that wide activations are to be made in, if any.
    row_chunks: int = 0


def sources(values: Iterable[Value]) -> list[Value]:
    """What it takes to make `values` by views alone."""
    found: dict[Value, None] = {}
    for value in values:
        while value.node and value.node.is_view:
            value, *sizes = value.node.operands
            found.update(dict.fromkeys(sizes))
        found[value] = None
    return list(found)


class Joint:
    def __init__(self, function: Graph) -> None:
        count = function.attrs.get(attr.FORWARD_OUTPUTS)
        if type(count) is not int or not 0 <= count <= len(function.outputs):
            raise InvalidIR("@joint needs 'fusecut.forward_outputs', the number of its results that forward returns")
        self.function = function
        self.outputs, self.gradients, _ = signature.results(function)
        self.tangents, self.primals = signature.tangents(function), signature.primals(function)
        self.position = {node: number for number, node in enumerate(function.nodes)}
        self.reads = {node: sources(node.operands) for node in function.nodes if not node.is_view}

        self.effects = [node for node in self.reads if facts.has_effect(node) and not node.is_backward]
        self.forward = self.forward_nodes(_values(self.outputs))
        # Ops that forward could run, and ops that only backward can.
        self.early: list[Node] = []
        self.late: list[Node] = []
        required, late_values = set(self.forward), set(self.tangents)
        # A view may tie a constant gradient to tangents. Saved, what follows from it would lose that tie.
        tied = tangents.dependence(function).keys()
        for node, reads in self.reads.items():
            waits = node.is_backward and not (_may_run_early(node) and tied.isdisjoint(node.results))
            pinned = waits and node not in required
            if pinned or not late_values.isdisjoint(reads):
                if node in required:
                    raise InvalidIR(f"{node.source or 'input'}: forward needs '{node.name}', which needs a tangent")
                self.late.append(node)
                late_values.update(node.results)
            else:
                self.early.append(node)
        wanted = [value for node in self.late for value in self.reads[node]] + sources(_values(self.gradients))
        self.needed = [value for value in dict.fromkeys(wanted) if value not in late_values]

        # What the caller holds whether or not it is saved.
        self.given = {*self.primals, *map(storage_root, _values(self.outputs))}
        self.overwritten = {storage_root(value) for node in self.effects for value in aliasing.written_inputs(node)}
        # Data that eager's backward does not read, so that the caller is free to change it.
        self.unread = {arg for arg in self.primals if arg.attrs.get(attr.MAY_CHANGE)} - self.overwritten
        self.overwritten.update(self.unread, (arg for arg in self.primals if arg.attrs.get(attr.OVERWRITTEN)))

    def forward_nodes(self, results: Iterable[Value]) -> list[Node]:
        live = graph.producers([*self.effects, *(value.node for value in results if value.node)])
        return [node for node in self.function.nodes if node in live]

    def plan(self, recomputable: Collection[Node]) -> Plan:
        """Recomputes what backward needs of `recomputable`, and saves the rest."""
        wanted, recomputed = set(self.needed), []
        for node in reversed(self.early):
            if node in recomputable and not wanted.isdisjoint(node.results):
                recomputed.append(node)
                wanted.difference_update(node.results)
                wanted.update(self.reads[node])
        return Plan([value for value in self.function.values() if value in wanted], recomputed[::-1])

    def backward_nodes(self, plan: Plan) -> list[Node]:
        """Backward's ops other than views, with each recomputed one just before its first use."""
        waiting, nodes = set(plan.recomputed), []

        def bring(values: Iterable[Value]) -> None:
            found: list[Node] = []
            stack = list(values)
            while stack:
                if (node := stack.pop().node) in waiting and node is not None:
                    waiting.remove(node)
                    found.append(node)
                    stack += self.reads[node]
            if found:
                nodes.extend(sorted(found, key=self.position.__getitem__))

        for node in self.late:
            bring(self.reads[node])
            nodes.append(node)
        bring(sources(_values(self.gradients)))
        return nodes

    def split(self, plan: Plan, packed: Collection[Value], reasons: Mapping[Value, str]) -> Module:
        """`@forward` and `@backward`, as new graphs."""
        tensors = [value for value in plan.saved if value.layout]
        stored = {value: self._stored(value, value in packed) for value in tensors}
        # Backward's own write to an input must reach the input, not a copy.
        targets = [value for node in self.late for value in aliasing.written_inputs(node) if value in self.overwritten]
        targets = list(dict.fromkeys(targets))

        arguments: dict[Value, Value] = {}
        for value in tensors:
            is_given = stored[value] is value and storage_root(value) in self.given
            attrs: dict[str, Any] = {attr.ROLE: signature.INPUT} if is_given else {}
            attrs |= {attr.OFFLOADED: True} if value in plan.offloaded else {}
            arguments[value] = Value(stored[value].layout.at(0), value.kind, attrs | {attr.REASON: reasons[value]})
        originals = {
            value: Value(value.layout, attrs={attr.ROLE: signature.INPUT, attr.REASON: "is written"})
            for value in targets
        }
        others = {v: Value(v.kind, attrs=_only(v.attrs, attr.SIZE)) for v in plan.saved if not v.layout}
        scalars = {value: arg for value, arg in others.items() if value.kind != "any"}
        objects = {value: arg for value, arg in others.items() if value.kind == "any"}
        tangents = {value: Value(value.layout or value.kind, value.kind, value.attrs) for value in self.tangents}
        args = [*arguments.values(), *originals.values(), *objects.values(), *tangents.values()]

        mapping: dict[Value, Any] = {v: a for v, a in arguments.items() if v not in packed} | others | tangents
        nodes: list[Node] = []

        def bring(value: Value) -> None:
            if value not in mapping:
                assert value.node is not None
                if value.node.is_view:
                    emit(value.node)
                else:
                    mapping[value] = value.twin()
                    marks = {attr.RECOMPUTED: True}
                    nodes.append(
                        Node(graph.UNPACK_BITS, [arguments[value]], [mapping[value]], marks, value.node.source)
                    )

        def emit(node: Node) -> None:
            for operand in node.operands:
                bring(operand)
            written = originals.get(node.args[0]) if node.target == graph.WRITE_BACK else None
            nodes.append(copy := node.copy(mapping, first=written))
            copy.attrs.pop(attr.POLICY, None)
            copy.attrs.pop(attr.CHECKPOINT, None)
            if not node.is_view and node in repeated:
                copy.attrs[attr.RECOMPUTED] = True

        repeated = {node for node in plan.recomputed if not node.is_backward}
        for node in self.backward_nodes(plan):
            emit(node)
        for value in _values(self.gradients):
            bring(value)

        symbols = set(expr.symbols(*(gradient for gradient in self.gradients if isinstance(gradient, Expr))))
        symbols.update(*(node.symbols for node in nodes), *(arg.layout.symbols for arg in args if arg.layout))
        sizes = sorted(symbols - {arg.attrs.get(attr.SIZE) for arg in scalars.values()})
        args = [*(Value("int", attrs={attr.SIZE: name}) for name in sizes), *scalars.values(), *args]
        backward = Graph(args, nodes, remap(self.gradients, mapping))

        saved = [*stored.values(), *targets, *objects]
        outputs = [*self.outputs, *saved, *map(expr.symbol, sizes), *scalars]
        forward = Graph(self.primals, self._forward_with(plan, stored), outputs, dict(self.function.attrs))
        forward.attrs[attr.SAVED_TENSORS] = len(saved)
        for half in (forward, backward) if plan.row_chunks else ():
            half.attrs[attr.ROW_CHUNKS] = plan.row_chunks
        return Module({"forward": forward.copy(), "backward": backward})

    def _stored(self, value: Value, packed: bool) -> Value:
        """What forward returns for a saved value: itself, its bits, or a copy that no write will reach."""
        layout, source = value.layout, value.node.source if value.node else None
        if packed:
            bits = Layout.contiguous([expr.floordiv(layout.numel, 8)], torch.uint8, layout.device)
            return Node(graph.PACK_BITS, [value], [Value(bits)], source=source).result
        if storage_root(value) not in self.overwritten:
            return value
        if layout.is_dense:
            return Node(aten.clone.default, [value, None], [value.twin()], source=source).result
        return Node(graph.CLONE, [value], [value.twin()], source=source).result

    def _forward_with(self, plan: Plan, stored: Mapping[Value, Value]) -> list[Node]:
        """Forward's ops. What exists only to be saved runs as soon as it can, so as to fuse with its producer."""
        required, anchors = set(self.forward), dict[Node | None, int]()
        nodes = self.forward_nodes([*_values(self.outputs), *plan.saved])
        nodes += [kept.node for value, kept in stored.items() if kept is not value and kept.node]
        for node in nodes:
            after = max((anchors.get(operand.node, -1) for operand in node.operands), default=-1)
            # A call that saves for a region will take the place of the plain call, which may have effects.
            anchors[node] = self.position[node] if node in required or attr.SAVES in node.attrs else after
        return sorted(nodes, key=anchors.__getitem__)


def _values(outputs: Iterable[Any]) -> list[Value]:
    return [output for output in outputs if isinstance(output, Value)]


def _only(attrs: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {name: attrs[name]} if name in attrs else {}


def _may_run_early(node: Node) -> bool:
    """Whether forward may take over an op of backward, such as the comparison that turns a result into a mask."""
    return facts.kind_of(node) is Kind.POINTWISE and facts.why_not_fusable(node) is None
