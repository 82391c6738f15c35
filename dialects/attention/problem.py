"""What one `fusecut.attention` computes, read from its body."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from fusecut.dialects.attention import ops
from fusecut.dialects.attention.masks import Mask
from fusecut.dialects.attention.scores import (
    AXES,
    GRADIENT,
    SCORE,
    ScoreElements,
    axes_of,
    streamlined,
    vanishes_with,
)
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.loops.lowering import signature
from fusecut.dialects.scalar.terms import Term

_RESULTS = {
    ops.ATTEND: ("output", "statistics"),
    ops.TILES: ("marks", "peaks"),
    ops.SEEN: ("seen", "peaks"),
    ops.QUERY_GRADIENT: ("query_gradient",),
    ops.KEY_GRADIENT: ("key_gradient",),
    ops.VALUE_GRADIENT: ("value_gradient",),
}


@dataclass(frozen=True, eq=False)
class Problem:
    # Batch, heads, queries and keys.
    sizes: tuple[Size, ...]
    device: str
    # By buffer number: the operands, then the results. None for a scalar.
    buffers: tuple[Layout | None, ...]
    # The buffers that the steps take and give, by the names of their arguments and those in `_RESULTS`.
    named: dict[str, int]
    # The softmax's input as a function of SCORE, and SCORE's gradient as one of GRADIENT too.
    score: Term
    gradient: Term | None
    # `store` terms of results with an element for each score, from which the gradient of a bias is summed.
    stores: tuple[Term, ...]
    zero_empty: bool
    dropout: float
    # The buffers among those in which the scores of several samples or heads meet. They are added to zeros.
    summed: frozenset[int] = frozenset()

    @cached_property
    def mask(self) -> Mask:
        return Mask(self.score)

    @cached_property
    def skips_empty_tiles(self) -> bool:
        """Whether whatever is stored for each score is zero in them."""
        return all(vanishes_with(store.args[0], GRADIENT) for store in self.stores)

    def layout(self, name: str) -> Layout:
        layout = self.buffers[self.named[name]]
        assert layout is not None
        return layout


def marks_sizes(mask: Mask, sizes: tuple[Size, ...]) -> tuple[list[Size], list[Size]]:
    """The sizes of the marks and of the rows' peaks. They are 1 along the axes that the mask does not depend on."""
    marked, floored = axes_of(mask.floor, mask.is_plain), axes_of(mask.floor) if mask.needs_peaks else ()
    counts = (*sizes[:2], *(expr.ceildiv(length, ops.TILE) for length in sizes[2:]))
    marks = [count if axis in marked else 1 for axis, count in zip(AXES, counts)]
    return marks, [size if axis in floored else 1 for axis, size in zip(AXES[:3], sizes)]


def structure(body: Graph) -> tuple:
    """Equal for bodies that describe the same problem."""
    numbers = {value: number for number, value in enumerate(body.values())}
    nodes = ((signature(node), *(numbers[value] for value in node.operands)) for node in body.nodes)
    return *(arg.layout for arg in body.args), *nodes, *(numbers[output] for output in body.outputs)


def describe(body: Graph) -> Problem:
    """Raises Unfusable. A last argument that no op reads holds the marks."""
    steps = [node for node in body.nodes if node.target in ops.STEPS]
    inputs = {node.arg("scores") for node in steps} - {None}
    gradients = {node.arg("gradient") for node in steps} - {None}
    if not inputs:
        raise Unfusable("it has no softmax")
    elements = ScoreElements(next(iter(inputs)), lambda root, offset: True, body.args)

    def only_term(values: set[Value]) -> Term:
        found = {streamlined(elements.element(value).to(torch.float32), {}) for value in values}
        if len(found) != 1:
            raise Unfusable("its steps read different scores")
        return found.pop()

    score, gradient = only_term(inputs), only_term(gradients) if gradients else None
    if SCORE not in elements.leaves or (gradient and not vanishes_with(gradient, GRADIENT)):
        raise Unfusable("its scores do not come from queries and keys")
    named = _arguments(steps, body.args)
    stores, summed = [], set()
    for number, output in enumerate(body.outputs, len(body.args)):
        if output.node.target in _RESULTS:
            named[_RESULTS[output.node.target][output.node.results.index(output)]] = number
        elif output.node.target == torch.ops.aten.sum.dim_IntList:
            value = streamlined(elements.element(output.node.args[0]).to(output.layout.dtype), {})
            strides = [0 if size == 1 else stride for size, stride in zip(output.layout.sizes, output.layout.strides)]
            stores.append(elements.addressed("store", value.dtype, number, expr.dot(elements.position, strides), value))
            summed.add(number)
        else:
            value = streamlined(elements.element(output), {})
            stores.append(elements.addressed("store", value.dtype, number, elements.offset_in(output), value))
    if body.args and all(body.args[-1] not in node.operands for node in body.nodes):
        named["marks"] = len(body.args) - 1
    buffers = tuple(value.layout for value in (*body.args, *body.outputs))
    zero_empty = any(node.arg("zero_empty") for node in steps)
    dropout = max(node.arg("dropout", 0.0) for node in steps) if "seed" in named else 0.0
    found = buffers, named, score, gradient, tuple(stores), zero_empty, dropout, frozenset(summed)
    return Problem(elements.sizes, elements.device, *found)


def _arguments(steps: list[Node], args: list[Value]) -> dict[str, int]:
    named: dict[str, int] = {}
    for node in steps:
        for name in filter(node.arg, ops.OPERANDS):
            operand = node.arg(name)
            if operand not in args or args[named.setdefault(name, args.index(operand))] is not operand:
                raise Unfusable(f"its steps do not take one operand as `{name}`")
    return named
