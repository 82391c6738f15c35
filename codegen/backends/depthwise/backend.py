"""The backend for depthwise convolutions, alone or as the root of a group of pointwise ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusecut.codegen.backends.base import Backend
from fusecut.codegen.backends.depthwise.threads import THREADS, Operand, Problem, Threads
from fusecut.codegen.backends.loops.backend import name_of
from fusecut.codegen.backends.one_stage import OneStage
from fusecut.codegen.kernel.emitter import CHECKS
from fusecut.codegen.kernel.kernel import AligningKernel, Kernel, shared_variants
from fusecut.codegen.kernel.stages import Stage
from fusecut.dialects.depthwise import CONVOLVE, CORRELATE, LANES
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Graph, Node
from fusecut.dialects.ir.layout import dense_strides
from fusecut.dialects.loops import cost, lowering
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.loops.epilogue import ROOT, lower_epilogue
from fusecut.dialects.memo import Memo
from fusecut.dialects.target import Target

_problems: Memo[Problem | None] = Memo(4096)


def _describe(group: Graph, target: Target) -> Problem | None:
    """None unless its other ops take each element of the result once, where it lies, and along its channels."""
    (root,) = (node for node in group.nodes if node.target in (CONVOLVE, CORRELATE))
    if any(each.root.node or expr.mod(each.offset, LANES) != 0 for each in root.operands):
        return None
    try:
        body = lower_epilogue(group, root.result, target)
    except Unfusable:
        return None
    part, *others = (term for term in body.terms if term.op == ROOT)
    order = sorted(body.axes, key=lambda axis: -expr.example(body.step(part, axis) or 0))
    axes = {axis: body.axes[axis] for axis in order}
    position = expr.dot(list(map(expr.symbol, axes)), dense_strides(list(axes.values())))
    if (
        others
        or body.reduced
        or body.packed_axis
        or part.data.offset != position
        or body.rows != root.result.layout.numel
    ):
        return None
    if any(term.op in CHECKS for term in body.terms) or expr.mod(axes[order[-1]], LANES) != 0:
        return None
    if any(body.step(access, order[-1]) not in (0, 1) for access in body.accesses):
        return None
    image, other = (Operand(group.args.index(x.root), x.layout.at(x.offset)) for x in root.operands)
    steps = {name: tuple(root.arg(name, (1, 1))) for name in ("padding", "stride", "spread")}
    return Problem(root.target == CONVOLVE, image, other, root.result.layout, **steps, body=body, part=part, axes=axes)


def _as_a_group(node: Node) -> Graph:
    if node.body:
        return node.body
    mapping = {each: each.twin() for each in node.operands}
    args = list(mapping.values())
    return Graph(args, [node.copy(mapping)], [mapping[node.result]])


def _problem(node: Node, target: Target) -> Problem | None:
    group = _as_a_group(node)
    return _problems.get((lowering.structure(group), target), partial(_describe, group, target))


class DepthwiseBackend(Backend):
    def roots(self, target: Target, device: str) -> Sequence[Any]:
        return [CONVOLVE]

    def can_run(self, node: Node, target: Target) -> bool:
        if node.target == graph.GROUP:
            return bool(node.root and node.root.target == CONVOLVE and _problem(node, target))
        return node.target in (CONVOLVE, CORRELATE)

    def busy_seconds(self, node: Node, target: Target) -> float:
        problem = _problem(node, target)
        assert problem
        places, taps = problem.result, problem.other.layout
        places, taps = (places, taps) if problem.is_forward else (taps, places)
        products = expr.example(places.numel * taps.sizes[-3] * taps.sizes[-2]) / (
            problem.spread[0] * problem.spread[1]
        )
        work = target.tuning.instructions_per_tap * products + cost.instructions(problem.body)
        return work / problem.body.processor.scalar_rate

    def generate(self, node: Node, target: Target, fallback: Callable[[], Callable[..., Any]]) -> Kernel:
        problem, name = _problem(node, target), f"fusecut_{(node.root or node).target.overloadpacket.__name__}"
        assert problem
        stage = Stage([problem.body], THREADS, lambda primitives: Threads(primitives, problem).pieces())
        make = partial(OneStage, name_of(node, name) if node.body else name, stage, (problem.image, problem.other))
        return AligningKernel.of(node, shared_variants.get((problem,), make), fallback)
