"""accumulate-gradients: lets the matmuls for the parts of a large weight's gradient add to one float32 sum.

    %a = fusecut.matmul (t %g0), %x0 : bf16             %a = fusecut.matmul (t %g0), %x0 : f32
    %b = fusecut.matmul (t %g1), %x1 : bf16     ->      %s = fusecut.matmul (t %g1), %x1, %a : f32
    %s = torch.aten.add (%a in f32), (%b in f32)

The parts, such as one for each chunk of rows, then never exist, and are not rounded. Each matmul keeps its place, and
`reinplace` lets it write where it reads. float16 is left alone, as in `widen-matmuls`.
"""

from __future__ import annotations

import torch

from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.pipelines.matmul import sums
from fusecut.pipelines.matmul.common import MatrixBuilder
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values() if module.target.has_generator else ():
        with MatrixBuilder(function, module.target) as builder:
            for total in sums.totals(builder):
                is_large = (
                    total.result.layout.dtype == torch.float32
                    and total.result.nbytes >= module.tuning.min_accumulated_bytes
                )
                if is_large and len(parts := _parts(builder, total)) > 1:
                    _accumulate(builder, total, parts)


def _parts(builder: MatrixBuilder, total: Node) -> dict[Node, Value]:
    """The matmuls that sum over the rows of both factors, with the summands that they are but for a cast."""
    parts = {}
    for value in sums.summands(builder, total):
        if not (found := sums.matmul_behind(builder, value)):
            continue
        matmul, steps = found
        result = matmul.node.result.layout
        is_of_a_weight = matmul.bias is None and matmul.factors[0].inner == 0 and result.dtype == torch.bfloat16
        layouts = (total.result.layout, *(layout for _, layout in steps))
        if is_of_a_weight and all((each.sizes, each.strides) == (result.sizes, result.strides) for each in layouts):
            parts[matmul.node] = value
    return parts


def _accumulate(builder: MatrixBuilder, total: Node, parts: dict[Node, Value]) -> None:
    ordered, running = [node for node in builder.span(parts) if node in parts], None
    for node in ordered:
        running = builder.add(node, graph.MATMUL, [*node.args[:2], running], total.result.layout)
    kept = parts.pop(ordered[-1])
    assert running is not None
    builder.substitute(kept, running)
    sums.drop(builder, total, parts.values())
