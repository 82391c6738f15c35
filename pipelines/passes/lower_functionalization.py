"""lower-functionalization: turns each functional wrapper of a mutation into a clone and a mutation.

    %r = "fusecut.update"(%x, %v)       ->      %c = "fusecut.clone"(%x)
                                                %r = "fusecut.update"(%c, %v) {fusecut.writes = array<i64: 0>}

`writes[i]` is the operand whose storage result i takes over, or -1. Scatters, custom ops, Triton kernels and fused
groups all say which operands they update in the same way, so this is the only rule.
"""

from __future__ import annotations

from itertools import count
from typing import Any

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import aliasing, attributes as attr, graph
from fusecut.dialects.ir.graph import Module, Node, Value, leaves
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with Builder(function) as builder:
            for node in builder:
                if attr.WRITES not in node.attrs and (updated := aliasing.updated_operands(node)):
                    _write_clones(builder, node, updated)


def _write_clones(builder: Builder, node: Node, updated: dict[int, int]) -> None:
    operands = leaves(node.args)
    for number, position in updated.items():
        attrs = {attr.OVERWRITTEN: True} if _overwrites_all(node, number) else {}
        operands[position] = builder.add(node, graph.CLONE, [operands[position]], node.results[number].twin(), **attrs)
    builder.rewrite(node, _refill(node.args, operands, count()))
    node.attrs[attr.WRITES] = tuple(updated.get(number, -1) for number in range(len(node.results)))


def _overwrites_all(node: Node, result: int) -> bool:
    update = node.body.outputs[result].node if node.body else node
    if update.target != graph.UPDATE or update.overload != facts.aten.copy_.default:
        return False
    return update.window.numel == update.result.layout.numel and not update.window.overlaps_itself


def _refill(args: list[Any], operands: list[Value], positions: count[int]) -> list[Any]:
    return [_refill(arg, operands, positions) if type(arg) is list else operands[next(positions)] for arg in args]
