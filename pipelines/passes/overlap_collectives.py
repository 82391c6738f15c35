"""overlap-collectives: starts each collective as early as it can, and waits for it as late.

    %dx = fusecut.matmul %g, %w                   %dx = fusecut.matmul %g, %w
    %dw = fusecut.matmul %x, %g           ->      %r = all_reduce(%dx)
    %r = all_reduce(%dx)                          %dw = fusecut.matmul %x, %g
    %s = wait_tensor(%r)                          %s = wait_tensor(%r)

An op moves past one collective at most, which bounds the memory that this costs. Collectives keep their order, which
every rank must share, and nothing moves across any other effect.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import aliasing, graph
from fusecut.dialects.ir.graph import Module, Node
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if any(map(_starts, function.nodes)):
            with Builder(function) as builder:
                builder.reorder(list(_waiting_late(list(_starting_early(function.nodes)))))


def _is_functional(node: Node) -> bool:
    return node.name.startswith("_c10d_functional.") and not node.name.split(".")[1].endswith(("_", "_out"))


def _waits(node: Node) -> bool:
    return node.name == "_c10d_functional.wait_tensor.default"


def _starts(node: Node) -> bool:
    return _is_functional(node) and not _waits(node)


def _is_barrier(node: Node) -> bool:
    return facts.has_effect(node) and not _is_functional(node)


def _starting_early(nodes: Sequence[Node]) -> Iterator[Node]:
    held: dict[Node, None] = {}
    for node in nodes:
        if _starts(node):
            needed = graph.producers([node], held.__contains__)
            yield from (each for each in (*held, node) if each in needed)
            yield from (each for each in held if each not in needed)
            held.clear()
        elif _is_barrier(node):
            yield from (*held, node)
            held.clear()
        else:
            held[node] = None
    yield from held


def _waiting_late(nodes: Sequence[Node]) -> Iterator[Node]:
    """A collective may still be reading its operand, so every wait precedes an op that may overwrite a value."""
    held: dict[Node, None] = {}
    for node in nodes:
        if _waits(node) or (node.is_view and any(operand.node in held for operand in node.operands)):
            held[node] = None
            continue
        needs_all = _is_barrier(node) or aliasing.updated_operands(node)
        needed = set(held) if needs_all else graph.producers([node], held.__contains__)
        yield from (each for each in (*held, node) if each in needed or each is node)
        held = {each: None for each in held if each not in needed}
    yield from held
