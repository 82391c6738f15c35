"""form-matmuls: writes each of ATen's matmuls as the one op that the other passes and the backends know.

    %y = torch.aten.addmm %b, %x, %w, 1, 1      ->      %y = fusecut.matmul %x, %w, %b
    %z = torch.aten.bmm %p, %q                          %z = fusecut.matmul %p, %q, %none

One that scales a term, or whose operands are not strided tensors of known sizes, stays an op of the library.
"""

from __future__ import annotations

from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import library
from fusecut.dialects.facts.library import Family
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Module, Node
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with Builder(function) as builder:
            for node in filter(_is_a_matmul, builder):
                *summand, left, right = node.operands
                args = [left, right, summand[0] if summand else None]
                new = Node(graph.MATMUL, args, [node.result.twin()], node.attrs, node.source)
                builder.replace(node.result, builder.insert(new, node).result)
                builder.erase(node)


def _is_a_matmul(node: Node) -> bool:
    if library.about(node.target).family is not Family.MATMUL or node.arg("alpha", 1) != 1 or node.arg("beta", 1) != 1:
        return False
    return all(value.layout and value.layout.opaque is None for value in (*node.operands, node.result))
