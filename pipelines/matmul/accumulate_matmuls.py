"""accumulate-matmuls: lets a matmul add to the result of another, where only their sum is used.

    %y = fusecut.matmul %x, %w                  %z = fusecut.matmul %t, %b
    %z = fusecut.matmul %t, %b          ->      %s = fusecut.matmul %x, %w, %z
    %s = torch.aten.add %y, %z

It takes the sums that `merge-matmuls` leaves, such as a frozen layer and its adapter. The matmul with the fewest
terms goes first, since the others are bound by arithmetic and read its result at no cost. `reinplace` then lets each
write where it reads.
"""

from __future__ import annotations

from typing import Any

from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.pipelines.analysis import tangents
from fusecut.pipelines.matmul import sums
from fusecut.pipelines.matmul.common import Matmul, MatrixBuilder
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values() if module.target.has_generator else ():
        depends = tangents.dependence(function)
        with MatrixBuilder(function, module.target) as builder:
            for total in sums.totals(builder):
                if len(chain := _chain(builder, total, depends)) > 1:
                    _accumulate(builder, total, chain)


def _chain(builder: MatrixBuilder, total: Node, depends: dict[Value, int]) -> dict[Value, Matmul]:
    """Summands and their matmuls, in the order in which they should run."""
    groups: dict[Any, dict[Value, Matmul]] = {}
    for value in sums.summands(builder, total):
        if value.layout.addresses_like(total.result.layout) and (found := sums.matmul_behind(builder, value)):
            matmul, result = found[0], found[0].node.result.layout
            is_whole = value.root is matmul.node.result and value.layout.is_dense and value.layout.numel == result.numel
            if is_whole and matmul.node.is_backward == total.is_backward:
                groups.setdefault((result, sums.standing(matmul, depends)), {})[value] = matmul
    largest: dict[Value, Matmul] = max(groups.values(), key=len, default={})
    ordered = sorted(largest.items(), key=lambda item: expr.example(item[1].shape[1]))
    chain = dict(ordered[:1] + [item for item in ordered[1:] if _adds_for_free(item[1])])
    return chain if chain and builder.can_run_together({matmul.node for matmul in chain.values()}) else {}


def _adds_for_free(matmul: Matmul) -> bool:
    return matmul.bias is None and matmul.seconds(accumulates=True) <= matmul.seconds()


def _accumulate(builder: MatrixBuilder, total: Node, chain: dict[Value, Matmul]) -> None:
    first, *rest = (matmul.node for matmul in chain.values())
    last, result = builder.span([first, *rest])[-1], first.result
    for node in rest:
        result = builder.add(last, graph.MATMUL, [*node.args[:2], result], node.result.layout)
    builder.substitute(rest[-1].result, result)
    sums.drop(builder, total, list(chain)[:-1])
    builder.restore_order()
