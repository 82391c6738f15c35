"""accumulate-matmuls: lets a matmul add to the result of another, where only their sum is used.

    %y = fusecut.matmul %x, %w                  %z = fusecut.matmul %t, %b
    %z = fusecut.matmul %t, %b          ->      %s = fusecut.matmul %x, %w, %z
    %s = torch.aten.add %y, %z

It takes the sums that `merge-matmuls` leaves, such as a frozen layer and its adapter. The matmul with the fewest
terms goes first, since the others are bound by arithmetic and read its result at no cost. It takes over the bias, if
one of them has one. `reinplace` then lets each write where it reads.
"""

from __future__ import annotations

from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.pipelines.analysis import tangents
from fusecut.pipelines.matmul import sums
from fusecut.pipelines.matmul.common import Matmul, MatrixBuilder
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        depends = tangents.dependence(function)
        with MatrixBuilder(function, module.target) as builder:
            for total in sums.totals(builder):
                if chain := sums.chain(builder, total, depends):
                    _accumulate(builder, total, chain)


def _accumulate(builder: MatrixBuilder, total: Node, chain: dict[Value, Matmul]) -> None:
    nodes = [matmul.node for matmul in chain.values()]
    last, result = builder.span(nodes)[-1], next(filter(None, (node.args[2] for node in nodes)), None)
    for node in nodes:
        result = builder.add(last, graph.MATMUL, [*node.args[:2], result], node.result.layout)
    assert result
    builder.substitute(nodes[-1].result, result)
    sums.drop(builder, total, list(chain)[:-1])
    builder.restore_order()
