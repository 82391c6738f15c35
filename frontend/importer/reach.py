"""Notes in the IR which tangents reach each gradient, and each op whose operands do not show it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

from torch import Tensor, fx

from fusecut.dialects.ir import attributes as attr, signature
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.frontend.torch_api.tensors import tree_leaves
from fusecut.pipelines.analysis import tangents


def note_reach(joint: Graph, traced: fx.Graph, imported: Mapping[fx.Node, Any], gradients: Sequence[Any]) -> None:
    """`imported` has the value of each traced node. `gradients` are the traced results that follow forward's."""
    given = signature.tangents(joint)
    known = {tangent: 1 << number for number, tangent in enumerate(given)}
    reach: dict[fx.Node, int] = {}
    wanted: dict[Node, int] = {}
    for node in traced.nodes:
        values = [leaf for leaf in tree_leaves(imported.get(node)) if isinstance(leaf, Value)]
        if node.op == "placeholder":
            reach[node] = sum(known.get(value, 0) for value in values)
        elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(node.meta.get("val"))):
            reach[node] = reduce(or_, (reach.get(operand, 0) for operand in node.all_input_nodes), 0)
            wanted.update((value.node, reach[node]) for value in values if value.node and value.node.is_backward)
    for op in joint.nodes:
        shown = tangents.of_op(op, known)
        if wanted.get(op, 0) & ~shown:
            op.attrs[attr.TANGENTS] = tangents.numbers(wanted[op])
        known.update(dict.fromkeys(op.results, shown | wanted.get(op, 0)))
    for number, tangent in enumerate(given):
        reached = (isinstance(each, fx.Node) and reach.get(each, 0) >> number & 1 for each in gradients)
        tangent.attrs[attr.REACHES] = tuple(position for position, is_reached in enumerate(reached) if is_reached)
