"""Checks what MLIR's verifier cannot see: the attributes, and that each view and window lies inside its storage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Module, Node, leaves
from fusecut.dialects.ir.layout import Layout


class InvalidIR(Exception):
    """IR that MLIR accepts but the passes cannot work on. The message starts with its location."""


def verify(module: Module) -> None:
    for name, function in module.functions.items():
        described = [(function.attrs, attr.ON_FUNCTION), *((arg.attrs, attr.ON_ARGUMENT) for arg in function.args)]
        for attrs, place in described:
            if problem := _attribute_problem(attrs, place):
                raise InvalidIR(f"input: @{name}: {problem}")
        _verify_ops(function)


def _verify_ops(function: Graph, knows_storage: bool = True) -> None:
    for node in function.nodes:
        problem = _attribute_problem(node.attrs, attr.ON_OP) or _position_problem(node) or _matmul_problem(node)
        if problem := problem or (_bounds_problem(node) if knows_storage else None):
            raise InvalidIR(f"{node.source or 'input'}: '{node.target}' {problem}")
        if node.body is not None:
            # The operand of a group of views may itself be a part of the storage that they lie in.
            _verify_ops(node.body, knows_storage=not all(op.is_view for op in node.body.nodes))


def _attribute_problem(attrs: Mapping[str, Any], place: str) -> str | None:
    return next(filter(None, (attr.problem(name, value, place) for name, value in attrs.items())), None)


def _position_problem(node: Node) -> str | None:
    for name in (attr.UPDATES, attr.WRITES, attr.ALIASES):
        positions = node.attrs.get(name)
        if positions and (len(positions) != len(node.results) or max(positions) >= len(leaves(node.args))):
            return f"needs an operand's position, or -1, for each result in 'fusecut.{name}'"
    return None


def _matmul_problem(node: Node) -> str | None:
    if node.target != graph.MATMUL:
        return None
    ranks = {getattr(getattr(value, "layout", None), "rank", 0) for value in (*node.args[:2], node.result)}
    return None if ranks in ({2}, {3}) else "takes two matrices or two batches of them, and gives the same"


def _bounds_problem(node: Node) -> str | None:
    if node.is_view:
        return _outside(node.result.layout, node.result.offset, node.result.root.layout)
    if node.target != graph.UPDATE or attr.WINDOW not in node.attrs:
        return None
    try:
        window = node.window
    except (ValueError, SyntaxError) as error:
        return f"has a window that is no layout: {error}"
    return _outside(window, window.offset, node.result.layout)


def _outside(part: Layout, offset: Size, whole: Layout) -> str | None:
    """Symbolic sizes are checked at their traced values."""
    start, extent, room = map(expr.example, (offset, part.extent, whole.extent))
    if expr.example(part.numel) and not 0 <= start <= room - extent:
        return f"reaches elements {start} to {start + extent - 1} of a storage that has {room}"
    return None
