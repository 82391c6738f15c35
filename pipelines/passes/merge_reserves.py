"""merge-reserves: reserves the generator's offsets once for a run of dropouts that draw eager's numbers.

    %a = fusecut.reserve 8                      %a = fusecut.reserve 12
    %m = fusecut.draw %a, ...           ->      %m = fusecut.draw %a, ..., (fusecut.counter 0), 1
    %b = fusecut.reserve 4                      %n = fusecut.draw %a, ..., (fusecut.counter 8), 1
    %n = fusecut.draw %b, ...

Each reservation takes a copy to the device, or two launches in a CUDA graph. A draw skips its counter times a unit,
which is the whole advance where that depends on sizes. So equal layers still share their kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if runs := [each for each in _runs(function) if len(each) > 1]:
            with Builder(function) as builder:
                for reserves in runs:
                    _merge(builder, reserves)


def _counted(reserve: Node) -> tuple[int, Size]:
    """Its advance, as a number of units."""
    advance = reserve.args[0]
    return (advance, 1) if isinstance(advance, int) else (1, advance)


def _runs(function: Graph) -> Iterator[list[Node]]:
    """Reservations of one generator in one unit, between which nothing else may use it."""
    found: list[Node] = []
    for node in function.nodes:
        is_reserve = node.target == graph.RESERVE
        if (
            is_reserve
            and found
            and (_counted(node)[1], node.result.layout) == (_counted(found[0])[1], found[0].result.layout)
        ):
            found.append(node)
        elif facts.has_effect(node) or node.callees or node.target == graph.CALL:
            yield found
            found = [node] * is_reserve
    yield found


def _merge(builder: Builder, reserves: Sequence[Node]) -> None:
    first, skipped, unit = reserves[0], 0, _counted(reserves[0])[1]
    for reserve in reserves:
        for draw in list(builder.users[reserve.result]):
            counter = builder.add(draw, graph.COUNTER, [], Value("int"), value=skipped)
            builder.rewrite(draw, [first.result, *draw.args[1:], counter, unit])
        skipped += _counted(reserve)[0]
    builder.rewrite(first, [skipped * unit, *first.args[1:]])
    for reserve in reserves[1:]:
        builder.erase(reserve)
