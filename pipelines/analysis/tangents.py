"""Finds the tangents that each value of backward depends on."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import or_

from fusecut.dialects import facts
from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Graph, Node, Value


def mask(numbers: Iterable[int]) -> int:
    """A set of tangents, as one bit for each."""
    return reduce(or_, (1 << number for number in numbers), 0)


def numbers(bits: int) -> tuple[int, ...]:
    return tuple(number for number in range(bits.bit_length()) if bits >> number & 1)


def of_op(node: Node, known: dict[Value, int]) -> int:
    """An operand that only lends its shape does not count: `simplify` drops it."""
    read = () if facts.kind_of(node) is facts.Kind.ALLOCATION else facts.operands_read(node)
    read = node.operands if node.target == graph.UPDATE else read
    return reduce(or_, (known.get(operand, 0) for operand in read), mask(node.attrs.get(attr.TANGENTS, ())))


def dependence(function: Graph) -> dict[Value, int]:
    """For each value that depends on any tangent, the mask of those."""
    known = {tangent: 1 << number for number, tangent in enumerate(signature.tangents(function))}
    for node in function.nodes if known else ():
        if bits := of_op(node, known):
            known.update(dict.fromkeys(node.results, bits))
    return known
