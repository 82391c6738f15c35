"""The loop body of the ops that follow a group's root."""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.loops.body import Body
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.loops.lowering import lower
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Term
from fusecut.dialects.target import Target

# The op of a term that is an element of the root's result.
ROOT = "root"


def lower_epilogue(group: Graph, result: Value, target: Target) -> Body:
    """The other ops, lowered as if the result were one more operand. If that is to be written, they copy it."""
    mapping = {result: (stand_in := result.twin())}
    others = (each.node for each in group.outputs if each.node and each is not result)
    needed = graph.producers(others, through=lambda node: node is not result.node)
    if any(node.target in graph.ROOTS for node in needed):
        raise Unfusable("its epilogue reads a part of the sum")
    nodes = [node.copy(mapping) for node in group.nodes if node in needed]
    if result in group.outputs:
        nodes.append(Node(torch.ops.aten.clone.default, [stand_in, None], [result.twin()]))
    outputs = [nodes[-1].result if each is result else mapping[each] for each in group.outputs]
    (body,) = lower(Graph([*group.args, stand_in], nodes, outputs), target)
    extra = len(group.args)

    def renumbered(term: Term) -> Term:
        if term.op not in ("load", "store") or term.data.buffer < extra:
            return term
        if term.data.buffer == extra:
            return terms.make(ROOT, term.dtype, term.args, term.data._replace(buffer=None))
        return terms.make(term.op, term.dtype, term.args, term.data._replace(buffer=term.data.buffer - 1))

    return replace(body.mapped(renumbered), buffers=body.buffers[:extra] + body.buffers[extra + 1 :])
