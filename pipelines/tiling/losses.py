"""The policy for an output layer whose logits lead only to small results: chunks of rows, so that one is alive.

Where one number carries all of the tangents that reach the logits, as for any scalar loss, each chunk's gradients are
made with its loss, for a tangent of 1, and backward scales them. Otherwise backward computes each chunk again, at the
price of a fourth matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import math_type
from fusecut.dialects.facts.axes import is_linear
from fusecut.dialects.ir import attributes as attr, expr, graph, refusals
from fusecut.dialects.ir.graph import Graph, Node, Value, cast_arguments
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.matmul import is_of_matrices
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.analysis import tangents
from fusecut.pipelines.options import Options
from fusecut.pipelines.tiling.live import sets
from fusecut.pipelines.tiling.live.liveness import Space
from fusecut.pipelines.tiling.region import Region, Untileable, wider_than
from fusecut.pipelines.tiling.tiler import Tiler, even_bounds

aten = torch.ops.aten
Method = Callable[[Region, Node, int], None]


def run(function: Graph, tuning: Tuning, options: Options) -> None:
    if attr.LIVE_ROWS in function.attrs:
        _skip_rows(function, tuning, options)
    for matmul in [node for node in function.nodes if _is_large(node, tuning)]:
        if matmul not in function.nodes:  # a teacher's, which went with its student's
            continue
        terms, columns = map(expr.example, matmul.args[1].layout.sizes)
        region = None
        try:
            if _is_output_layer(region := _region(Builder(function), matmul)):
                methods: list[Method] = [_with_early_gradients, _with_recomputation]
                methods = [_as_it_is] if matmul.is_backward else methods
                _apply_first(methods, function, matmul, _chunks(region, matmul, tuning))
        except Untileable as reason:
            if region or columns >= tuning.min_output_widening * terms:
                refusals.add(function, "tile", f"its logits stay whole: {reason}", matmul.source)


def _skip_rows(function: Graph, tuning: Tuning, options: Options) -> None:
    """Runs output layers on their live rows, which then are what is cut. Rows that a slice drops go first."""

    def heads() -> list[Node]:
        found = []
        for matmul in (node for node in function.nodes if _is_large(node, tuning)):
            with suppress(Untileable):
                found += [matmul] if _is_output_layer(_region(Builder(function), matmul)) else []
        return found

    for matmul in (each for each in heads() if each in function.nodes):
        with suppress(Untileable):
            _apply_first([_only_sliced, _sliced_and_recomputed], function, matmul, 1)
    found = heads()
    with Builder(function) as builder:
        for rows in dict.fromkeys(each.result.layout.sizes[:1] for each in found):
            matmuls = tuple(each for each in found if each.result.layout.sizes[:1] == rows)
            sets.compact(builder, Space(rows, matmuls), tuning, options)


def _only_sliced(region: Region, matmul: Node, chunks: int) -> None:
    if region.close().selection:
        _as_it_is(region, matmul, chunks)


def _sliced_and_recomputed(region: Region, matmul: Node, chunks: int) -> None:
    wide = (step for step in region.steps.values() if step.node.result in region.wide)
    if any(not x.seen_through(view)[1].is_whole for x in wide for _, view in region.builder.reads(x.node.result)):
        _with_recomputation(region, matmul, chunks)


def _as_it_is(region: Region, matmul: Node, chunks: int) -> None:
    _cut(region.builder, matmul, chunks)


def _is_large(node: Node, tuning: Tuning) -> bool:
    is_gradient = node.is_backward and attr.RECOMPUTED not in node.attrs
    if not is_of_matrices(node) or is_gradient or node.result.nbytes <= tuning.row_chunk_bytes:
        return False
    terms, columns = map(expr.example, node.args[1].layout.sizes)
    return columns > terms


def _region(builder: Builder, matmul: Node) -> Region:
    terms, columns = map(expr.example, matmul.args[1].layout.sizes)
    return Region(builder, matmul, [0], wider_than(max(terms, columns // 2)))


def _is_output_layer(region: Region) -> bool:
    """In an MLP a matmul narrows the wide values again."""
    early = [node for node in region.steps if not node.is_backward and node.result not in region.wide]
    is_recomputed = attr.RECOMPUTED in next(iter(region.steps)).attrs
    return is_recomputed or (bool(early) and all(node.target != graph.MATMUL for node in early))


def _chunks(region: Region, matmul: Node, tuning: Tuning) -> int:
    """Where the weight is trained, there are two chunks, or none has fewer bytes than its float32 gradient."""
    if any(attr.POLICY in node.attrs for node in region.steps):
        raise Untileable("they are in a checkpoint")
    rows, terms = map(expr.example, matmul.args[0].layout.sizes)
    most = tuning.max_row_chunks
    if tuning.min_rows_per_column and any(x.is_folded and x.node.target == graph.MATMUL for x in region.steps.values()):
        if rows < tuning.min_rows_per_column * terms:
            raise Untileable("they have too few rows for chunks to save memory")
        most = min(most, max(2, rows // terms * matmul.result.layout.dtype.itemsize // 4))
    return min(-(-matmul.result.nbytes // tuning.row_chunk_bytes), most)


def _apply_first(methods: Sequence[Method], function: Graph, matmul: Node, chunks: int) -> None:
    """A method may find out that it does not apply after its first edits, so it is tried on a copy."""

    def apply(method: Method, to: Graph) -> None:
        seed = to.nodes[function.nodes.index(matmul)]
        with Builder(to) as builder:
            method(_region(builder, seed), seed, chunks)
            builder.remove_dead()

    for method in methods:
        try:
            apply(method, function.copy())
        except Untileable:
            if method is methods[-1]:
                raise
        else:
            return apply(method, function)


def _cut(builder: Builder, matmul: Node, chunks: int, prepare: Callable[[Region], None] | None = None) -> None:
    builder.remove_dead()
    builder.restore_order()
    if prepare:
        prepare(_region(builder, matmul))
    region = _region(builder, matmul).close()
    live, rows = region.live_length(), expr.example(matmul.result.layout.sizes[0])
    Tiler(region).run(even_bounds(live, min(-(-chunks * expr.example(live) // rows), expr.example(live))))


def _copy(builder: Builder, nodes: list[Node], new: dict[Value, Value], before: Node | None, **attrs: Any) -> None:
    """Copies ops, which then read what `new` has for their operands' roots, and adds their results to that."""
    for node in nodes:
        given = {each: _twin(builder, each, new, node, before) for each in node.operands}
        copy = node.copy(given)
        copy.attrs = {
            name: each for name, each in copy.attrs.items() if name not in (attr.ORIGIN, attr.TANGENTS)
        } | attrs
        new[node.result] = builder.insert(copy, before).result


def _twin(builder: Builder, value: Value, new: dict[Value, Value], like: Node, before: Node | None) -> Value:
    if value.root not in new or value.root is value:
        return new.get(value, value)
    return builder.insert(like.derive(graph.VIEW, [new[value.root]], value.layout.at(value.offset)), before).result


def _with_recomputation(region: Region, matmul: Node, chunks: int) -> None:
    builder = region.builder
    span = [node for node in builder.span(region.steps) if node in region.steps]
    late, new = [node for node in span if node.is_backward], dict[Value, Value]()
    if late:
        wide = [node for node in span if not node.is_backward and node.result in region.wide]
        _copy(builder, wide, new, late[0], **{attr.ORIGIN: "backward", attr.RECOMPUTED: True})
    for node in late:
        builder.rewrite(node, graph.remap(node.args, {x: _twin(builder, x, new, node, node) for x in node.operands}))
    _cut(builder, matmul, chunks)
    seeds = [each.node for each in new.values() if each.node and each.node.target == graph.MATMUL]
    for seed in (each for each in seeds if each.result in builder):
        _cut(builder, seed, chunks)


def _with_early_gradients(region: Region, matmul: Node, chunks: int) -> None:
    builder = region.builder
    late = tangents.dependence(builder.function)
    results = [step.node for step in region.results() if step.node.result in late]
    factor, nodes = _up_to_one_factor(region, results, late)
    if any(node.result.layout.dtype == torch.float16 for node in nodes):
        raise Untileable("in float16 the gradients need the loss scale")
    before = builder.after(builder.span([node for node in region.steps if not node.is_backward])[-1])
    like = factor.layout
    one = matmul.derive(
        aten.full.default, [list(like.sizes), 1, like.dtype, None, torch.device(like.device), None], like
    )
    new = {factor: builder.insert(one, before).result}
    _copy(builder, nodes, new, before)
    widened = [_scale(builder, node, new[node.result], factor) for node in results]
    _cut(builder, matmul, chunks, _pick_by_sums)
    for cast in widened:  # a sum of chunks is scaled before it is rounded
        total = cast.node.args[0].node if cast.node and cast in builder else None
        if total and total.target == aten._to_copy.default and total.args[0].layout == cast.layout:
            builder.replace(cast, total.args[0])


def _up_to_one_factor(region: Region, results: list[Node], late: Collection[Value]) -> tuple[Value, list[Node]]:
    """The last number in which these results are linear, and the ops of backward that make them from it."""
    wanted, nodes, factor = {node.result for node in results}, list[Node](), None
    for node in (each for each in reversed(region.builder.nodes) if not wanted.isdisjoint(each.results)):
        result = node.result
        if not node.is_backward:
            continue
        if facts.why_not_repeatable(node) or len(node.results) != 1 or not result.layout:
            raise Untileable(f"`{node.name}` cannot run in forward")
        is_the_only_one = result in late and sum(each in late for each in wanted) == 1
        if is_the_only_one and result.layout.numel == 1 and node not in region.steps:
            factor = result
        elif result in late and not is_linear(node, [each for each in node.operands if each in late]):
            raise Untileable(f"`{node.name}` is not linear in the tangents")
        else:
            nodes.append(node)
            wanted.update(each.root for each in node.operands)
        wanted.discard(result)
    found = [factor] if factor else [each for each in wanted if each in late]
    if len(found) != 1 or not found[0].layout or found[0].layout.numel != 1:
        raise Untileable("several tangents reach it")
    return found[0], nodes[::-1]


def _scale(builder: Builder, node: Node, unscaled: Value, factor: Value) -> Value:
    """Replaces a gradient, and returns its widened form. Zeros stay, as eager's do in a mean over no labels."""
    add, layout = partial(builder.add, node), node.result.layout
    wide = replace(layout, dtype=math_type(layout.dtype))
    value = add(aten._to_copy.default, cast_arguments(unscaled, wide.dtype), wide)
    is_zero = add(aten.eq.Scalar, [value, 0], replace(layout, dtype=torch.bool))
    number = add(graph.VIEW, [factor], replace(factor.layout, sizes=(), strides=()))
    scaled = add(aten.masked_fill.Scalar, [add(aten.mul.Tensor, [value, number], wide), is_zero, 0], wide)
    builder.replace(node.result, add(aten._to_copy.default, cast_arguments(scaled, layout.dtype), layout))
    return value


def _pick_by_sums(region: Region) -> None:
    """A gather would keep the kernel for a chunk's gradient from overwriting its logits. That reads them all anyway."""
    for node in (each for each in region.steps if each.target == aten.gather.default):
        source, index, layout = node.args[0], node.arg("index"), node.args[0].layout
        is_one = node.arg("dim") in (-1, layout.rank - 1) and index.layout.sizes == (*layout.sizes[:-1], 1)
        if not is_one or not layout.dtype.is_floating_point:
            continue
        add, device = partial(region.builder.add, node), torch.device(layout.device)
        row = Layout.contiguous(layout.sizes[-1:], torch.int64, layout.device)
        columns = add(aten.arange.default, [layout.sizes[-1], torch.int64, None, device, None], row)
        spread = add(graph.VIEW, [columns], replace(row, sizes=layout.sizes, strides=(*[0] * (layout.rank - 1), 1)))
        checked = add(node.target, [spread, *node.args[1:]], replace(node.result.layout, dtype=torch.int64))
        is_other = add(aten.ne.Tensor, [columns, checked], Layout.contiguous(layout.sizes, torch.bool, layout.device))
        alone = add(aten.masked_fill.Scalar, [source, is_other, 0], replace(is_other.layout, dtype=layout.dtype))
        region.builder.replace(node.result, add(aten.sum.dim_IntList, [alone, [-1], True, None], node.result.layout))
        region.builder.erase(node)
