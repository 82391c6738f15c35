"""The loop body of the ops that follow a group's root."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

import torch

from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops.body import Body
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.loops.lowering import lower
from fusecut.dialects.matmul import columns_of, with_pitch
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Term
from fusecut.dialects.target import Target

# The op of a term that is an element of the root's result.
ROOT = "root"


def lower_epilogue(group: Graph, result: Value, target: Target) -> Body:
    """The other ops, lowered as if the result were one more operand. If that is to be written, they copy it."""
    mapping = {result: (stand_in := result.twin())}
    nodes = [node.copy(mapping) for node in _following(group, result)]
    if result in group.outputs:
        nodes.append(Node(torch.ops.aten.clone.default, [stand_in, None], [result.twin()]))
    outputs = [nodes[-1].result if each is result else mapping[each] for each in group.outputs]
    (body,) = lower(Graph([*group.args, stand_in], nodes, outputs), target)
    return _with_roots(body, len(group.args), 1)


def lower_stretches(group: Graph, result: Value, target: Target) -> dict[range, Body]:
    """A body for each stretch of a matmul's columns, which is then all the result that it knows.

    There are none unless each output reads one stretch of several, as those of a merged QKV do.
    """
    if result in group.outputs:
        return {}
    (*rows, columns), following = result.layout.sizes, _following(group, result)
    views = [view for node in following if not node.is_view for view in node.operands if view.root is result]
    spans = {view: span for view in views if (span := columns_of(view, columns))}
    stretches = _joined(spans.values())
    if len(stretches) < 2 or spans.keys() != set(views) or sum(map(len, stretches)) != columns:
        return {}
    home = {view: next(n for n, each in enumerate(stretches) if span.start in each) for view, span in spans.items()}
    reached = {view: {number} for view, number in home.items()}
    for node in following:
        found = set[int]().union(*(reached.get(each, ()) for each in node.operands))
        reached |= {each: found for each in node.results if each not in home}
    if any(len(reached.get(each, ())) != 1 for each in group.outputs):
        return {}
    layouts = (Layout.contiguous((*rows, len(each)), result.layout.dtype, result.layout.device) for each in stretches)
    stand_ins, mapping, nodes = list(map(Value, layouts)), {}, []
    for view, number in home.items():
        layout = with_pitch(view, columns, len(stretches[number]), -stretches[number].start)
        assert layout
        mapping[view] = Value(layout)
        nodes.append(Node(graph.VIEW, [stand_ins[number]], [mapping[view]]))
    nodes += [node.copy(mapping) for node in following if node.result.root is not result]
    apart = Graph([*group.args, *stand_ins], nodes, [mapping[each] for each in group.outputs])
    bodies = lower(apart, target, [min(reached[each]) for each in group.outputs])
    return {
        each: _with_roots(body, len(group.args), len(stretches)) for each, body in zip(stretches, bodies, strict=True)
    }


def _joined(spans: Iterable[range]) -> list[range]:
    """Those that overlap become one."""
    found: list[range] = []
    for span in sorted(spans, key=attrgetter("start")):
        if found and span.start < found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, span.stop))
        else:
            found.append(span)
    return found


def _following(group: Graph, result: Value) -> list[Node]:
    others = (each.node for each in group.outputs if each.node and each is not result)
    needed = graph.producers(others, through=lambda node: node is not result.node)
    if any(node.target in graph.ROOTS for node in needed):
        raise Unfusable("its epilogue reads a part of the sum")
    return [node for node in group.nodes if node in needed]


def _with_roots(body: Body, first: int, count: int) -> Body:
    """Without the buffers, from `first` on, that stood in for the result."""

    def renumbered(term: Term) -> Term:
        if term.op not in ("load", "store") or term.data.buffer < first:
            return term
        if term.data.buffer < first + count:
            return terms.make(ROOT, term.dtype, term.args, term.data._replace(buffer=None))
        return terms.make(term.op, term.dtype, term.args, term.data._replace(buffer=term.data.buffer - count))

    return replace(body.mapped(renumbered), buffers=body.buffers[:first] + body.buffers[first + count :])
