"""follow-permutations: uses what is known of the indices that route tokens to experts.

    %_, %p = torch.aten.sort %experts                   %q = the inverse of %p
    %r = index_put_ %zeros, [%p], %g, accumulate  ->    %r = torch.aten.add %zeros, (index_select %g, 0, %q)

A scatter by a permutation is a gather by its inverse, which needs no atomics and fuses with its readers. A scatter by
`p // k` is that gather, summed over k rows. And a sort of small integers gets narrow keys, as each byte costs a pass.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.graph import Module, Node, Value, cast_arguments, overloads
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.options import Options

aten = torch.ops.aten
_SORTS = frozenset(overloads("sort.default sort.stable"))


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if any(node.target in _SORTS for node in function.nodes):
            with Builder(function) as builder:
                for node in builder:
                    if node.target in _SORTS:
                        _narrow_keys(builder, node, module.tuning)
                    elif node.target == graph.UPDATE:
                        _gather_instead(builder, node)
                builder.remove_dead()
                builder.restore_order()


def _whole(value: Value) -> Value | None:
    """The root of a value that has all its elements, in their order."""
    layout, root = value.layout, value.root
    is_whole = value.offset == 0 and layout.is_contiguous and root.layout.is_contiguous
    return root if is_whole and layout.opaque is None and layout.numel == root.layout.numel else None


def _scatter(node: Node | None, accumulates: bool) -> tuple[Value, Value] | None:
    """The indices and the rows of an op that writes or adds whole rows of a tensor."""
    if node is None or node.target != graph.UPDATE or attr.WINDOW in node.attrs:
        return None
    if node.overload == aten.index_put_.default and node.arg("accumulate") == accumulates:
        (index, *others), rows = node.arg("indices"), node.arg("values")
    elif (
        node.overload == aten.index_add_.default and accumulates and (node.arg("dim"), node.arg("alpha")) == (0, 1)
    ) or (node.overload == aten.index_copy_.default and not accumulates and node.arg("dim") == 0):
        index, others, rows = node.arg("index"), [], node.arg("source")
    else:
        return None
    into = node.result.layout
    if (
        others
        or index is None
        or index.layout.rank != 1
        or index.layout.dtype != torch.int64
        or into.opaque is not None
    ):
        return None
    fits = rows.layout.sizes == (*index.layout.sizes, *into.sizes[1:]) and rows.layout.dtype == into.dtype
    return (index, rows) if fits and rows.layout.device == index.layout.device == into.device else None


def _inverted_by(node: Node | None) -> Value | None:
    """The permutation p, if the op is `result[p] = arange(len(p))`."""
    if node is None or (found := _scatter(node, accumulates=False)) is None:
        return None
    index, rows = map(_whole, found)
    counts = rows is not None and rows.node is not None and rows.node.target == aten.arange.default
    is_full = node.result.layout.sizes == found[0].layout.sizes and node.result.layout.dtype == torch.int64
    return index if counts and is_full and index is not None and _is_permutation(index) else None


def _is_permutation(value: Value) -> bool:
    node = value.node
    if node and node.target in _SORTS:
        return value is node.results[1] and value.layout.rank == 1
    return _inverted_by(node) is not None


def _inverse(builder: Builder, permutation: Value, before: Node) -> Value:
    if known := _inverted_by(permutation.node):
        return known
    for reader, _ in builder.reads(permutation):
        if reader and _inverted_by(reader) is permutation and reader.is_backward <= before.is_backward:
            return reader.result
    layout = permutation.layout
    placed = [layout.dtype, None, torch.device(layout.device), None]
    empty = builder.add(before, aten.empty_strided.default, [list(layout.sizes), list(layout.strides), *placed], layout)
    positions = builder.add(before, aten.arange.default, [layout.sizes[0], *placed], layout)
    args = [empty, [permutation], positions, False]
    return builder.add(before, graph.UPDATE, args, layout, **{attr.OP: str(aten.index_put_.default)})


def _quotient(value: Value) -> tuple[Value | None, Any]:
    """`value` as a dividend and a divisor."""
    node = value.node
    if node and (node.target == aten.floor_divide.default or node.arg("rounding_mode") in ("floor", "trunc")):
        dividend, divisor = node.args[:2]
        if isinstance(dividend, Value) and dividend.layout and type(divisor) is int:
            return _whole(dividend), divisor
    return value, 1


def _gather_instead(builder: Builder, node: Node) -> None:
    added, into = _scatter(node, accumulates=True), node.result.layout
    found = added or _scatter(node, accumulates=False)
    if found is None or not into.dtype.is_floating_point or (index := _whole(found[0])) is None:
        return
    (permutation, count), rows = _quotient(index), found[1]
    if permutation is None or not _is_permutation(permutation) or permutation.layout.numel != count * into.sizes[0]:
        return
    if (
        facts.has_effect(node)
        or not (into.is_dense if added else into.is_contiguous and count == 1)
        or expr.example(into.numel) == 0
    ):
        return

    def laid_out(*sizes: Any) -> Layout:
        return Layout.contiguous((*sizes, *into.sizes[1:]), into.dtype, into.device)

    args = [rows, 0, _inverse(builder, permutation, node)]
    total = builder.add(node, aten.index_select.default, args, laid_out(rows.layout.sizes[0]))
    if count > 1:
        groups = builder.add(node, graph.VIEW, [total], laid_out(into.sizes[0], count))
        total = builder.add(node, aten.sum.dim_IntList, [groups, [1], False, None], laid_out(into.sizes[0]))
    builder.replace(node.result, builder.add(node, aten.add.Tensor, [node.args[0], total, 1], into) if added else total)


def _limit(value: Value) -> int | None:
    """A number above all elements of an integer tensor, if none is negative."""
    root = value.root
    node = root.node
    if node and node.target == aten.topk.default and root is node.results[1] and node.args[0].layout.rank:
        size = node.args[0].layout.sizes[node.arg("dim")]
        return size if isinstance(size, int) else None
    if node and node.target == aten.clamp.default and type(node.arg("min")) is type(node.arg("max")) is int:
        return node.arg("max") + 1 if 0 <= node.arg("min") <= node.arg("max") else None
    return None


def _narrow_keys(builder: Builder, node: Node, tuning: Tuning) -> None:
    keys, (values, order) = node.args[0], node.results
    if keys.layout.rank != 1 or keys.layout.dtype != torch.int64 or keys.layout.opaque is not None:
        return
    limit = _limit(keys)
    if limit is None or limit > 1 << 15 or expr.example(keys.layout.numel) <= tuning.max_wide_keys:
        return
    narrow = replace(values.layout, dtype=torch.uint8 if limit <= 256 else torch.int16)
    cast = builder.add(node, aten._to_copy.default, cast_arguments(keys, narrow.dtype), narrow)
    sort = node.derive(node.target, [cast, *node.args[1:]], narrow, order)
    args = cast_arguments(sort.result, torch.int64)
    builder.expand(node, [sort, node.derive(aten._to_copy.default, args, values)])
