"""accumulate-gradients: lets the matmuls for the parts of a large weight's gradient add to one float32 sum.

    %a = torch.aten.mm (t %g0), %x0 : bf16              %a = torch.aten.mm.dtype (t %g0), %x0, f32
    %b = torch.aten.mm (t %g1), %x1 : bf16      ->      %s = torch.aten.addmm.dtype %a, (t %g1), %x1, f32
    %s = torch.aten.add (%a in f32), (%b in f32)

The parts, such as one for each chunk of rows, then never exist, and are not rounded. Each matmul keeps its place, and
`reinplace` lets it write where it reads. float16 is left alone, as in `widen-products`.
"""

from __future__ import annotations

import torch

from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.pipelines.matmul import sums
from fusecut.pipelines.matmul.common import MatrixBuilder
from fusecut.pipelines.options import Options

aten = torch.ops.aten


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
    first, *rest = (node for node in builder.span(parts) if node in parts)
    layout = total.result.layout
    running = builder.add(first, aten.mm.dtype, [*first.args, torch.float32], layout)
    for node in rest:
        running = builder.add(node, aten.addmm.dtype, [running, *node.args, torch.float32, 1, 1], layout)
    kept = parts.pop(rest[-1])
    builder.substitute(kept, running)
    sums.drop(builder, total, parts.values())
