"""Finds and edits trees of additions, whose summands the passes over matmuls regroup."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.ir import attributes as attr, expr
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.matmul.common import Matmul, MatrixBuilder

aten = torch.ops.aten
# For each op between a matmul and a summand: whether it is a view, and its layout. The others widen to float32.
Steps = tuple[tuple[bool, Layout], ...]


def _is_addition(node: Node | None) -> bool:
    if node is None or node.target != aten.add.Tensor or node.arg("alpha") != 1 or node.args[0] is node.args[1]:
        return False
    result = node.result.layout
    layouts = [getattr(arg, "layout", None) for arg in node.args[:2]]
    return all(a and (a.sizes, a.dtype, a.device) == (result.sizes, result.dtype, result.device) for a in layouts)


def totals(builder: MatrixBuilder) -> Iterator[Node]:
    """The addition that ends each tree."""
    for node in filter(_is_addition, builder):
        if not (builder.is_private(node.result) and _is_addition(next(iter(builder.users[node.result])))):
            yield node


def summands(builder: MatrixBuilder, total: Node) -> list[Value]:
    """The operands of a tree of additions whose partial sums nothing else reads."""
    found, stack = [], total.args[1::-1]
    while stack:
        value = stack.pop()
        if _is_addition(value.node) and builder.is_private(value):
            stack += value.node.args[1::-1]
        else:
            found.append(value)
    return found


def matmul_behind(builder: MatrixBuilder, value: Value) -> tuple[Matmul, Steps] | None:
    """The matmul that a value is, but for views and casts, if nothing else reads any of them."""
    steps: list[tuple[bool, Layout]] = []
    while value.node and builder.is_private(value):
        node = value.node
        if matmul := Matmul.of(node, builder.target):
            return matmul, tuple(steps)
        widens = node.target == aten._to_copy.default and value.layout.dtype == torch.float32
        if not (node.is_view or (widens and facts.why_not_fusable(node) is None)):
            break
        steps.append((node.is_view, value.layout))
        value = node.args[0]
    return None


def standing(matmul: Matmul, depends: Mapping[Value, int]) -> tuple[Any, ...]:
    """Equal for matmuls of one half and one checkpoint, which the same tangents reach.

    One that an absent tangent drops would stay behind as zeros in a joint op, and NaN gets through those.
    """
    return *map(matmul.node.attrs.get, attr.INHERITED), depends.get(matmul.node.result)


def chain(builder: MatrixBuilder, total: Node, depends: Mapping[Value, int]) -> dict[Value, Matmul]:
    """Two or more summands whose matmuls could each add to the one before at no cost. At most one has a bias."""
    if not builder.target.has_generator:
        return {}
    groups: dict[Any, dict[Value, Matmul]] = {}
    for value in summands(builder, total):
        if value.layout.addresses_like(total.result.layout) and (found := matmul_behind(builder, value)):
            matmul, result = found[0], found[0].node.result.layout
            is_whole = value.root is matmul.node.result and value.layout.is_dense and value.layout.numel == result.numel
            if is_whole and matmul.node.is_backward == total.is_backward:
                groups.setdefault((result, standing(matmul, depends)), {})[value] = matmul
    largest: dict[Value, Matmul] = max(groups.values(), key=len, default={})
    chosen: dict[Value, Matmul] = {}
    for value, matmul in sorted(largest.items(), key=lambda item: expr.example(item[1].shape[1])):
        is_second_bias = matmul.bias and any(each.bias for each in chosen.values())
        if not chosen or (not is_second_bias and _adds_for_free(matmul)):
            chosen[value] = matmul
    return chosen if len(chosen) > 1 and builder.can_run_together({each.node for each in chosen.values()}) else {}


def _adds_for_free(matmul: Matmul) -> bool:
    """A generated kernel keeps the sum in its registers, and the library hides the read behind its arithmetic."""
    return bool(matmul.processor.matmul_pipeline) or matmul.seconds(accumulates=True) <= matmul.seconds()


def drop(builder: MatrixBuilder, total: Node, dropped: Collection[Value]) -> None:
    """Adds up only the other summands."""
    first, *rest = (value for value in summands(builder, total) if value not in dropped)
    for value in rest:
        first = builder.add(total, aten.add.Tensor, [first, value, 1], total.result.layout)
    builder.substitute(total.result, first)
