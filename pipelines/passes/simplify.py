"""simplify: folds, merges equal ops and drops dead ones.

    %a = torch.aten.sin %x                      %a = torch.aten.sin %x
    %b = torch.aten.sin %x              ->      %c = torch.aten.mul.Tensor %a, %a
    %c = torch.aten.mul.Tensor %a, %b

It never merges two allocations, two effects, two ops that it does not know, or two results that the caller can tell
apart. It never lets a result come to share storage with an input, another result or a value that backward may read.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.facts import Kind, library
from fusecut.dialects.ir import aliasing, attributes as attr, expr, graph, signature
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Module, Node, Value, cast_arguments, frozen, leaves
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.options import Options

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
_MERGEABLE = (Kind.VIEW, Kind.POINTWISE, Kind.GATHER, Kind.REDUCTION, Kind.LIBRARY)


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with Builder(function) as builder:
            builder.remove_dead()
            _Simplifier(builder, module.tuning).run()
            builder.remove_dead()


class _Simplifier:
    def __init__(self, builder: Builder, tuning: Tuning) -> None:
        self.builder, self.tuning, function, nodes = builder, tuning, builder.function, builder.nodes
        self.is_joint = signature.has_backward(function) and attr.SAVED_TENSORS not in function.attrs
        self.visible = {value for output in function.returned() for value in (output, storage_root(output))}
        # The caller may write these before backward runs.
        outputs = signature.results(function).outputs if self.is_joint else ()
        self.handed_out = {storage_root(output) for output in outputs if isinstance(output, Value)}
        self.written = {node.args[0] for node in nodes if aliasing.writes_an_input(node)}
        self.read_whole = {storage_root(node.args[0]) for node in nodes if _sees_storage(node)}
        # What a custom op or a library does with a tensor's offset, alignment and storage is unknown.
        self.given_away = {storage_root(v) for node in nodes if _may_see_addresses(node) for v in node.operands}
        # Two fills that are merged and then both updated would need a copy, which costs more than the second fill.
        self.updated = {storage_root(leaves(n.args)[i]) for n in nodes for i in aliasing.updated_operands(n).values()}
        self.earlier: dict[Any, Node] = {}

    def run(self) -> None:
        for node in self.builder:
            _drop_unread_operands(self.builder, node)
            _skip_copy_into_window(self.builder, node)
            _merge_nested_updates(self.builder, node)
            self.skip_widening(node)
            if (same := _same_as_operand(node)) is not None and self.may_fold(node, same):
                self.builder.replace(node.result, same)
            elif self.is_mergeable(node):
                self.merge(node, self.earlier.setdefault(_key(node, self.tuning), node))

    def skip_widening(self, node: Node) -> None:
        """A cast of a value that was widened from half precision can read that value, and may then be no cast."""
        if node.target != aten._to_copy.default or node.args[0].layout.dtype != torch.float32:
            return
        read, wide = node.args[0], node.args[0].root
        if not wide.node or wide.node.target != aten._to_copy.default or attr.TANGENTS in wide.node.attrs:
            return
        narrow, storage = wide.node.args[0], storage_root(wide.node.args[0])
        if narrow.layout.dtype not in HALVES or narrow.layout.dtype != node.result.layout.dtype:
            return
        if facts.why_not_fusable(wide.node) or not narrow.layout.addresses_like(
            replace(wide.layout, dtype=narrow.layout.dtype)
        ):
            return
        # The caller may change an input or a result before backward, which must then find the copy.
        if storage.node is None or storage in self.handed_out or facts.why_not_fusable(node):
            return
        layout = replace(read.layout, dtype=narrow.layout.dtype).at(read.offset)
        source = narrow if read is wide else self.builder.add(node, graph.VIEW, [narrow], layout)
        self.builder.rewrite(node, [source, *node.args[1:]])

    def may_fold(self, node: Node, same: Value) -> bool:
        result, storage = node.result, storage_root(same)
        if result in self.visible or result in self.read_whole or storage in self.written:
            return False
        if self.is_joint and (attr.SNAPSHOT in node.attrs or attr.TANGENTS in node.attrs):
            return False
        is_whole = storage is same.root and same.offset == 0 and same.layout.extent == storage.layout.extent
        return result not in self.given_away or (is_whole and storage.node is not None)

    def is_mergeable(self, node: Node) -> bool:
        if facts.kind_of(node) not in _MERGEABLE or facts.has_effect(node) or node.body:
            return False
        is_destination = node.target == aten.full.default and node.result in self.updated
        return not is_destination and self.handed_out.isdisjoint(node.results)

    def merge(self, node: Node, first: Node) -> None:
        if first is not node and (self.visible.isdisjoint(first.results) or self.visible.isdisjoint(node.results)):
            for old, new in zip(node.results, first.results):
                self.builder.replace(old, new)
                self.visible.update([new] if old in self.visible else [])


def _sees_storage(node: Node) -> bool:
    return not node.is_view and library.about(node.target).sees_storage


def _may_see_addresses(node: Node) -> bool:
    is_particular = node.target in facts.ATTENTIONS or library.about(node.target).needs_its_layouts
    return is_particular or (facts.kind_of(node) is None and not node.callees)


def _key(node: Node, tuning: Tuning) -> Any:
    """A large value that is recomputed stays apart from backward's own, as one for both would live for longer."""
    is_small = not node.symbols and all(result.nbytes <= tuning.max_shared_recomputed_bytes for result in node.results)
    ignored = (attr.ORIGIN, attr.REASON, *[attr.RECOMPUTED] * is_small)
    attrs = {name: value for name, value in node.attrs.items() if name not in ignored}
    results = tuple(result.layout for result in node.results)
    return node.target, frozen(node.args, lambda value: value), results, frozen(sorted(attrs.items()), id)


def _same_as_operand(node: Node) -> Value | None:
    """The operand that holds exactly the result's elements, in the same order in memory."""
    same = None
    if node.target in _COPIES:
        same = node.args[0]
    elif node.target == aten.copy.default:
        same = node.args[1]
    elif node.target == graph.UPDATE and _puts_back_what_is_there(node):
        same = node.args[0]
    elif node.target == aten.cat.default and len(node.args[0]) == 1:
        same = node.args[0][0]
    elif node.target in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar) and node.args[1] == 1:
        same = node.args[0]
    elif facts.FACTS.get(node.target) == facts.FACTS[aten.sum.default] and node.args[0].layout.opaque is None:
        same = node.args[0]  # if the sizes are equal, nothing was summed
    if isinstance(same, Value) and same.layout and same.layout.addresses_like(node.result.layout):
        return None if node.arg("pin_memory") or same.layout.opaque is not None else same
    return None


def _puts_back_what_is_there(update: Node) -> bool:
    """`x[i] += y` ends by assigning `x[i]` to itself."""
    base, source = update.args[:2]
    if update.overload != aten.copy_.default or source.root is not base.root:
        return False
    return source.offset == base.offset + update.window.offset and source.layout.addresses_like(update.window)


def _drop_unread_operands(builder: Builder, node: Node) -> None:
    """An op that takes only its shape from an operand need not keep that operand alive."""
    kind = facts.kind_of(node)
    if kind is Kind.ALLOCATION and node.operands and node.result.layout.opaque is None and not node.arg("pin_memory"):
        layout = node.result.layout
        args = [list(layout.sizes), list(layout.strides), layout.dtype, None, torch.device(layout.device), None]
        builder.rewrite(node, args, aten.empty_strided.default)
    elif kind in (Kind.POINTWISE, Kind.GATHER):
        read, layout = facts.operands_read(node), node.result.layout
        if len(read) == len(node.operands) or facts.why_not_fusable(node) is not None:
            return
        if node.target == aten.cat.default:
            builder.rewrite(node, [read, *node.args[1:]])
        else:
            fill = node.arg("fill_value", node.arg("value"))
            if fill is None or (isinstance(fill, Value) and fill.layout):
                builder.rewrite(node, cast_arguments(read[0], layout.dtype), aten._to_copy.default)
            else:
                args = [list(layout.sizes), fill, layout.dtype, None, torch.device(layout.device), None]
                builder.rewrite(node, args, aten.full.default)


def _skip_copy_into_window(builder: Builder, node: Node) -> None:
    """`x[:, 1:] = y` is traced as a copy of `y` that has the window's gaps, which is then copied into the window."""
    if node.target != graph.UPDATE or node.overload != aten.copy_.default:
        return
    copy = node.args[1].node
    if copy is None or copy.target != aten.copy.default or not isinstance(source := copy.args[1], Value):
        return
    if source.layout and (copy.result.layout.dtype, source.layout.device) == (node.window.dtype, node.window.device):
        builder.rewrite(node, [node.args[0], source, *node.args[2:]])


def _merge_nested_updates(builder: Builder, node: Node) -> None:
    """Updating a view and copying it back over the same window is one update of the base."""
    if node.target != graph.UPDATE or node.overload != aten.copy_.default:
        return
    base, source = node.args[:2]
    inner, window = source.root.node, node.window
    if inner is None or inner.target != graph.UPDATE or source.offset != 0 or source.layout.dtype != window.dtype:
        return
    view, result = inner.args[0], inner.result.layout
    if view.root is not base.root or not base.layout.addresses_like(node.result.layout):
        return
    if view.offset != base.offset + window.offset:
        return
    if result.addresses_like(view.layout) and source.layout.addresses_like(window) and result.numel == window.numel:
        merged = inner.window.at(inner.window.offset + window.offset)
    elif attr.WINDOW not in inner.attrs and source.layout.addresses_like(result) and view.layout.addresses_like(window):
        merged = window
    else:
        return
    if expr.at_most(merged.offset + merged.extent, node.result.layout.extent):
        builder.rewrite(node, [base, *inner.args[1:]])
        node.attrs |= {attr.OP: inner.attrs[attr.OP], attr.WINDOW: replace(merged, opaque=None).text(with_sizes=True)}
