"""copy-out-columns: gives a library call a copy of the few columns that it reads of a matmul's result.

    %y = fusecut.matmul %x, %w                  %y = fusecut.matmul %x, %w
    %q = rotate(%y[:, :64])             ->      %q = rotate(%y[:, :64])
    attention(%q, ..., %y[:, 64:])              attention(%q, ..., torch.aten.clone %y[:, 64:])

As a view, the values of a merged QKV would keep the whole result until backward, beside the rotated queries and keys.
With the copy only kernels read the result, so as the matmul's epilogues they need not write it at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.matmul import columns_of, with_pitch
from fusecut.pipelines.matmul.common import MatrixBuilder, accepts
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with MatrixBuilder(function, module.target) as builder:
            for node in (each.node for each in builder.matmuls()):
                if not node.is_backward and node.result.nbytes >= module.tuning.min_copied_out_bytes:
                    _copy_out(builder, node)


def _is_in_a_kernel(node: Node | None) -> bool:
    return node is not None and facts.why_not_fusable(node) is None


def _copy_out(builder: MatrixBuilder, node: Node) -> None:
    result, reads = node.result.layout, builder.reads(node.result)
    (rows, columns), calls = result.sizes, [(reader, view) for reader, view in reads if not _is_in_a_kernel(reader)]
    spans = {view: span for _, view in reads if (span := columns_of(view, columns))}
    if len(calls) in (0, len(reads)) or any(view not in spans for _, view in reads):
        return
    start, stop = min(spans[view].start for _, view in calls), max(spans[view].stop for _, view in calls)
    others = [read for read in reads if read not in calls]
    if any(start < spans[view].stop and spans[view].start < stop for _, view in others):
        return
    layouts = [with_pitch(view, columns, stop - start, -start) for _, view in calls]
    if not all(reader and layout and accepts(reader, view, layout) for (reader, view), layout in zip(calls, layouts)):
        return
    if 2 * (stop - start) > expr.example(columns) or _backward_needs(builder, [reader for reader, _ in others]):
        return
    following, moved = builder.after(node), list(filter(None, layouts))

    def add(target: Any, args: list[Any], layout: Layout) -> Value:
        return builder.insert(node.derive(target, args, layout), following).result

    part = replace(result, sizes=(rows, stop - start), offset=start)
    dense = Layout.contiguous(part.sizes, result.dtype, result.device)
    if moved[0].is_dense and moved[0].numel == dense.numel:  # in the call's shape it fuses with its neighbours
        part, dense = calls[0][1].layout.at(start), moved[0]
    copy = add(torch.ops.aten.clone.default, [add(graph.VIEW, [node.result], part), None], dense)
    views = [add(graph.VIEW, [copy], layout) for layout in moved]  # before `following` may go
    for (reader, old), new in zip(calls, views):
        builder.substitute(old, new, [reader])


def _backward_needs(builder: MatrixBuilder, readers: Sequence[Node | None]) -> bool:
    """Whether a kernel of backward reads the same or what they compute, as for a norm. The cut then saves it all."""
    pending, seen = list(readers), set(readers)
    while pending:
        node = pending.pop()
        if node is None or node.is_backward:
            return True
        following = {reader for each in node.results for reader, _ in builder.reads(each) if _is_in_a_kernel(reader)}
        pending += following - seen
        seen |= following
    return False
