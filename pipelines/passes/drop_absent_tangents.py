"""drop-absent-tangents: specializes backward for the results that get no gradient.

    func.func @backward(%x, %g, %h {absent}) {          func.func @backward(%x, %g, %h: !torch.any) {
      %a = fusecut.matmul %h, %x                ->        return (torch.aten.clone %g), %none }
      return (torch.aten.add %g, %a), %a }

Autograd never runs an op that only absent tangents lead to, so no NaN comes out of one. Such an op goes here too, and
whatever else reads its result gets zeros. A gradient that no given tangent reaches becomes None. Backward keeps all its
arguments, so it is called in the same way.
"""

from __future__ import annotations

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Graph, Module, Node, Source, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.analysis import tangents
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    if backward := module.functions.get("backward"):
        given = signature.tangents(backward)
        if absent := [arg for arg in given if arg.attrs.get(attr.ABSENT) and _can_fill(arg)]:
            _specialize(backward, absent, tangents.mask(n for n, arg in enumerate(given) if arg not in absent))


def _specialize(function: Graph, absent: list[Value], present: int) -> None:
    depends = tangents.dependence(function)
    dead = {value for value, bits in depends.items() if not bits & present}
    with Builder(function) as builder:
        for position in _unreached(function, dead, absent):
            builder.set_result(position, None)
        for node in builder:
            if dead.isdisjoint(node.results):
                _skip_adding_zero(builder, node, dead)
            elif not facts.has_effect(node) and (not node.is_view or node.args[0] not in dead):
                read = [result for result in node.results if builder.reads(result)]
                if all(_can_fill(result) for result in read):
                    for result in read:
                        builder.replace(result, zeros := _zeros(builder, result.layout, node, node.source))
                        dead.add(zeros)
        first = next(iter(builder), None)
        for tangent in absent:
            builder.replace(tangent, _zeros(builder, tangent.layout, first, None))
        builder.set_arguments(Value("any", attrs=arg.attrs) if arg in absent else arg for arg in function.args)
        builder.remove_dead()


def _unreached(function: Graph, dead: set[Value], absent: list[Value]) -> set[int]:
    """The positions of the gradients that are None. A merged matmul may make one along with others that are not."""
    given = signature.tangents(function)
    if not all(attr.REACHES in tangent.attrs for tangent in given):
        return {n for n, output in enumerate(function.outputs) if isinstance(output, Value) and output in dead}
    reached = {position for tangent in given if tangent not in absent for position in tangent.attrs[attr.REACHES]}
    return {position for tangent in absent for position in tangent.attrs[attr.REACHES]} - reached


def _skip_adding_zero(builder: Builder, node: Node, dead: set[Value]) -> None:
    if node.target == aten.add.Tensor and node.arg("alpha") == 1:
        for zero, other in (node.args[:2], node.args[1::-1]):
            is_alike = isinstance(other, Value) and other.layout and other.layout.addresses_like(node.result.layout)
            if isinstance(zero, Value) and zero in dead and is_alike:
                builder.rewrite(node, [other, None], aten.clone.default)
                return


def _can_fill(value: Value) -> bool:
    return value.kind == "tensor" and value.layout.opaque is None


def _zeros(builder: Builder, like: Layout, before: Node | None, source: Source | None) -> Value:
    """Zeros with the strides of `like`, which the views of a value count on."""
    whole = like.at(0) if like.is_dense else Layout.contiguous([like.extent], like.dtype, like.device)
    args = [list(whole.sizes), 0, like.dtype, None, torch.device(like.device), None]
    origin = {attr.ORIGIN: "backward"}
    zeros = builder.insert(Node(aten.full.default, args, [Value(whole)], origin, source), before).result
    if like.is_dense:
        return zeros
    return builder.insert(Node(graph.VIEW, [zeros], [Value(like.at(0))], origin, source), before).result
