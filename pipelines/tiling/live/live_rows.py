"""live-rows: makes one of the two functions with which a program skips its dead rows.

    count(arguments)                                    ->  carried values, a flag for each row of each set, their sums
    skip(arguments, carried values, flags, sizes)       ->  the function's results

Between them the host waits for the sums. `skip` takes each as a size, so that any library can multiply its matrices,
and it allocates no more than they need. The pass runs before the cut, where forward skips rows too, and after it for a
backward alone. It does nothing to a function that asks for neither half.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph, signature
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.options import Options
from fusecut.pipelines.tiling.live.liveness import spaces_of
from fusecut.pipelines.tiling.live.sets import COUNT, compact, sets_in

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for name, function in list(module.functions.items()):
        if half := function.attrs.pop(attr.LIVE_ROWS, None):
            is_backward = name == "backward"
            with Builder(function) as builder:
                for space in spaces_of(builder)[: module.tuning.max_row_spaces]:
                    compact(builder, space, module.tuning, options, is_backward)
                (_count if half == COUNT else _skip)(builder, is_backward)
                builder.restore_order()
            if half == COUNT and not is_backward:
                module.functions = {"forward": function}


def _carried(builder: Builder, flags: Sequence[Value]) -> list[Value]:
    """The results of the library calls that counting needs. It is cheaper to make the other values again."""
    needed = graph.producers(each.node for each in flags if each.node)
    calls = (node for node in builder if node in needed and facts.kind_of(node) is Kind.LIBRARY)
    calls = (node for node in calls if node.target != graph.ATTENTION or node.results[0].layout.dtype != torch.bool)
    return [each for node in calls for each in node.results if each.layout and builder.reads(each)]


def _count(builder: Builder, is_backward: bool) -> None:
    """It has no results if no matmul could skip a row."""
    function, sets = builder.function, sets_in(builder)
    flags = [node.args[0] for node in sets]
    results = [*(_carried(builder, flags) if is_backward else ()), *flags]
    if flags:
        one = Layout.contiguous([1], torch.int64, flags[0].layout.device)
        sums = [builder.insert(Node(aten.sum.dim_IntList, [x, [0], True, None], [Value(one)]), None) for x in flags]
        joined = Node(aten.cat.default, [[each.result for each in sums], 0], [Value(replace(one, sizes=(len(sums),)))])
        results.append(builder.insert(joined, None).result)
    builder.keep_only(results)
    function.attrs[attr.SKIPPABLE] = f"[{', '.join(node.attrs[attr.SKIPPABLE] for node in sets)}]"
    if not is_backward:
        function.attrs.pop(attr.FORWARD_OUTPUTS, None)
        builder.set_arguments(signature.primals(function))


def _skip(builder: Builder, is_backward: bool) -> None:
    sets = sets_in(builder)
    flags = [node.args[0] for node in sets]
    for value in (*(_carried(builder, flags) if is_backward else ()), *flags):
        builder.replace(value, builder.add_argument(value.twin()))
    for node in sets:
        (name,) = expr.symbols(node.args[1])
        builder.add_argument(Value("int", attrs={attr.SIZE: name}))
    builder.remove_dead()
