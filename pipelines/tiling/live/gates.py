"""Derives from a function's data alone which rows of a value may not be zero, and which can change a result.

A gate is any op through which data zeroes or drops rows: a product with a mask, a `where`, a slice, a gather, or
attention's mask. Both questions are answered from formulas and strides, and the answer is all rows wherever in doubt.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusecut.dialects import facts, live_rows
from fusecut.dialects.attention import ops
from fusecut.dialects.attention.problem import describe, structure
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.facts.axes import formula_of
from fusecut.dialects.ir import attributes as attr, expr, graph, signature
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.ir.layout import dense_strides
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Term
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.tiling.live.attention import ROW_DIMS, Attention, Scores, with_seen
from fusecut.pipelines.tiling.live.flags import Flags, Hit, Nonzero, Seen, both, either, picked, placed
from fusecut.pipelines.tiling.live.rows import dims_with, runs_of, step_of, within_a_row
from fusecut.pipelines.tiling.region import PAD, Selection, Step, selected

aten = torch.ops.aten
Dims = tuple[int, ...]
_HEAVY = frozenset([*graph.ROOTS, *ops.STEPS, *facts.CONVOLUTIONS, *facts.ATTENTIONS, live_rows.LIVE_ROWS])
_SUMS = ("add", "sub", "neg", "cast")


class _Wild(Exception):
    """With zeros for an operand, the op might give an infinity, which a later product would make a NaN."""


class Gates:
    def __init__(self, builder: Builder, attentions: dict[Node, Attention], tuning: Tuning) -> None:
        self.builder, self.attentions, self.tuning = builder, attentions, tuning
        # What is cheap to make before anything else, and the part of that which no weight or activation enters.
        self.early = {arg for arg in builder.function.args if signature.role(arg) != signature.TANGENT}
        self.data = {arg for arg in self.early if _is_data(arg)}
        sets = {node.args[0] for node in builder if node.target == live_rows.LIVE_ROWS}
        for node in builder:
            is_cheap = node.target not in _HEAVY and not node.callees and not facts.why_not_repeatable(node)
            is_cheap = is_cheap and all(not each.layout or each.layout.opaque is None for each in node.results)
            for known in (self.early, self.data):
                if (is_cheap and known.issuperset(node.operands)) or not sets.isdisjoint(node.results):
                    known.update(node.results)
        self.masks: dict[tuple, Scores | None] = {}
        self.answers: dict[tuple, Flags] = {}
        self.depth = 0

    def mask_of(self, attention: Attention) -> Scores | None:
        """Its score function, if that drops keys and can run early. Equal ones are one object."""
        scores = attention.scores()
        key = structure(scores.body), *((each.root, each.offset) for each in scores.operands)
        if key not in self.masks:
            self.masks[key] = scores if self.early.issuperset(scores.operands) and _drops_keys(scores) else None
        return self.masks[key]

    def _once(self, find: Callable[[Value, Dims], Flags], root: Value, dims: Dims) -> Flags:
        if (key := (find, root, dims)) not in self.answers and self.depth < self.tuning.max_gate_depth:
            self.depth += 1
            self.answers[key] = find(root, dims)
            self.depth -= 1
        return self.answers.get(key, True)

    def support(self, value: Value, dims: Sequence[int]) -> Flags:
        """The rows that may not be zero."""
        layout, root = value.layout, value.root
        dims = tuple(dim for dim in dims if layout.sizes[dim] != 1)
        if not dims or layout.opaque is not None or not root.layout.is_dense:
            return True
        if self._is_a_mask(value, dims):
            return Nonzero(value, dims)
        runs = runs_of(layout, dims)
        if (own := dims_with(root.layout, runs)) and within_a_row(root.layout, runs, value, dims):
            return self._once(self._made, root, tuple(own))
        pitch = layout.strides[dims[-1]]
        length = pitch and expr.exact_div(root.layout.numel, pitch)
        own = dims_with(root.layout, Selection.of([length], [pitch])) if length else None
        if own and length and (found := selected(layout, value.offset, pitch, length)) and tuple(found[0]) == dims:
            return picked(self._once(self._made, root, tuple(own)), found[1])
        return True

    def _is_a_mask(self, value: Value, dims: Dims) -> bool:
        layout = value.layout
        width = expr.product(n for dim, n in enumerate(layout.sizes) if dim not in dims and layout.strides[dim] != 0)
        return value in self.data and isinstance(width, int) and width <= self.tuning.max_narrow_row

    def _made(self, root: Value, dims: Dims) -> Flags:
        node, layout = root.node, root.layout
        if node is None:
            return True
        if attention := self.attentions.get(node):
            return self._keys(attention, root, dims) if root in attention.for_keys else True
        if node.target == graph.UPDATE:
            return either(self.support(node.args[0], dims), self._written(node, dims))
        if node.target == PAD and node.args[2] == 0 and all(expr.at_most(0, amount) for amount in node.args[1]):
            before = dict(zip(reversed(range(layout.rank)), node.args[1][::2]))
            source, steps = node.args[0], dense_strides([layout.sizes[dim] for dim in dims])
            first, whole = expr.dot([before.get(dim, 0) for dim in dims], steps), runs_of(layout, dims).count
            kept = Selection.of([source.layout.sizes[dim] for dim in dims], steps, first, whole)
            return placed(self.support(source, dims), kept)
        if (formula := formula_of(node)) and formula.is_const(0):
            return False
        if not (step := step_of(node, root, dims)):
            return True
        if formula:
            return self._nonzero(formula, step)
        is_a_sum = facts.kind_of(node) is Kind.REDUCTION and step.axes.fold in ("add", "mean")
        return self._of_operand(step, node.args[0], self.support) if is_a_sum else True

    def _written(self, update: Node, dims: Dims) -> Flags:
        if update.overload != aten.copy_.default:
            return self._indexed(update, update.result, dims) if attr.WINDOW not in update.attrs else True
        window, runs, source = update.window, runs_of(update.result.layout, dims), update.args[1]
        if len(runs.sizes) != 1 or not (found := selected(window, window.offset, runs.strides[0], runs.count)):
            return True
        return placed(self.support(source, found[0]) if source.layout.sizes == window.sizes else True, found[1])

    def _of_operand(self, step: Step, value: Value, find: Callable[[Value, Dims], Flags]) -> Flags:
        """Flags of an operand's rows as those of the op's, along which it may be broadcast."""
        layout, labels = value.layout, step.axes.operands[value]
        dims = tuple(dim for dim in step.dims(value) if layout.sizes[dim] != 1 and layout.strides[dim] != 0)
        steps = dict(zip((labels[dim] for dim in dims), dense_strides([layout.sizes[dim] for dim in dims])))
        spread = Selection.of(step.sizes, [steps.get(x, 0) for x in step.labels], 0, runs_of(layout, dims).count)
        return picked(find(value, dims), spread) if dims else True

    def _holds(self, condition: Term, step: Step, is_negated: bool) -> Flags:
        def find(value: Value, dims: Dims) -> Flags:
            return Nonzero(value, dims, is_negated) if self._is_a_mask(value, dims) else True

        return self._of_operand(step, condition.data, find) if _is_a_tensor(condition) else True

    def _nonzero(self, term: Term, step: Step) -> Flags:
        parts = (self._nonzero(each, step) for each in term.args)
        if term.op in _SUMS:
            return either(*parts)
        match term.op, term.args:
            case "mul", _:
                return both(*parts)
            case "fma", _:
                return either(both(next(parts), next(parts)), next(parts))
            case "div" | "div_by_constant", _:
                return next(parts)
            case "select", (condition, *choices):
                found = (self._nonzero(each, step) for each in choices)
                return either(*(both(self._holds(condition, step, bool(n)), x) for n, x in enumerate(found)))
        return self._of_operand(step, term.data, self.support) if _is_a_tensor(term) else not term.is_const(0)

    def demand(self, reader: Node | None, view: Value, dims: Sequence[int]) -> Flags:
        """The rows of the view's root, whose `dims` they are, that can change a result through this reader.

        The others may be zeros.
        """
        root, runs = view.root.layout, runs_of(view.root.layout, dims)
        if reader is None or view.layout.opaque is not None:
            return True
        if (own := dims_with(view.layout, runs)) and within_a_row(root, runs, view, own):
            return self._read(reader, view, tuple(own))
        if len(runs.sizes) != 1 or not (found := selected(view.layout, view.offset, runs.strides[0], runs.count)):
            return True
        if view.layout.permuted(found[0]).overlaps_itself:
            return True
        return placed(self._read(reader, view, tuple(found[0])) if found[0] else True, found[1])

    def _needed(self, root: Value, dims: Dims) -> Flags:
        found: Flags = False
        for reader, view in self.builder.reads(root):
            if (found := either(found, self.demand(reader, view, dims))) is True:
                break
        return found

    def _read(self, node: Node, view: Value, dims: Dims) -> Flags:
        if attention := self.attentions.get(node):
            is_a_key = view in (attention.key, *attention.of_keys) and view is not attention.query
            return self._keys(attention, view, dims) if is_a_key else True
        if not (step := step_of(node, view, dims)):
            is_a_gather = facts.kind_of(node) is Kind.GATHER and view is node.args[0]
            return self._indexed(node, view, dims) if is_a_gather else True
        is_a_sum = facts.kind_of(node) is Kind.REDUCTION and step.axes.fold in ("add", "mean")
        if step.is_folded or runs_of(view.layout, dims).count != step.length:
            return True
        try:
            own = self._passes(formula, view, step) if (formula := formula_of(node)) else None
        except _Wild:
            return True
        if own is None and not is_a_sum:
            return True
        return both(True if own is None else own, self._once(self._needed, node.result, tuple(step.dims(node.result))))

    def _passes(self, term: Term, operand: Value, step: Step) -> Flags:
        """The rows in which the operand can change the term. Raises _Wild."""

        def has_it(each: Term) -> bool:
            return any(leaf.op == "operand" and leaf.data is operand for leaf in terms.reachable([each]))

        def scaled(first: Term, factor: Term) -> Flags:
            return has_it(first) and both(self._passes(first, operand, step), self._nonzero(factor, step))

        if not has_it(term) or term.op == "operand":
            return has_it(term)
        match term.op, term.args:
            case op, parts if op in _SUMS:
                return either(*(self._passes(each, operand, step) for each in parts))
            case "mul" | "fma", (left, right, *summand):
                rest = (self._passes(each, operand, step) for each in summand)
                return either(scaled(left, right), scaled(right, left), *rest)
            case "div" | "div_by_constant", (first, *others) if not any(map(has_it, others)):
                return self._passes(first, operand, step)
            case "select", (condition, *choices) if not has_it(condition):
                found = (self._passes(each, operand, step) for each in choices)
                return either(*(both(self._holds(condition, step, bool(n)), x) for n, x in enumerate(found)))
        raise _Wild

    def _keys(self, attention: Attention, matrix: Value, dims: Dims) -> Flags:
        """Those that any query sees."""
        are_rows = dims == tuple(dim for dim in ROW_DIMS if matrix.layout.sizes[dim] != 1)
        return Seen(scores, True) if are_rows and (scores := self.mask_of(attention)) else True

    def _indexed(self, node: Node, table: Value, dims: Dims) -> Flags:
        """The rows that a gather reads, or a scatter writes."""
        sizes, op, dim = table.layout.sizes, node.overload, node.arg("dim", 0) % table.layout.rank
        indices: list[Any]
        if op in (aten.index.Tensor, aten.index_put_.default):
            indices = node.args[1]
        elif op in (aten.index_select.default, aten.index_add_.default):
            indices = [*[None] * dim, node.arg("index")]
        elif op in (aten.gather.default, aten.scatter_add_.default) and dim in dims and node.arg("index") in self.data:
            return Hit(sizes, dims, (node.arg("index"),), dim)
        else:
            return True
        if (flags := _gathered_set(indices[0])) and dims == tuple(range(len(indices))):
            return Nonzero(flags, (0,)) if flags.layout.numel == runs_of(table.layout, dims).count else True
        given = {number: each for number, each in enumerate(indices) if each}
        are_numbers = all(each in self.data and each.layout.dtype == torch.int64 for each in given.values())
        kept = tuple(size if number in dims or number in given else 1 for number, size in enumerate(sizes))
        return Hit(kept, dims, tuple(indices)) if are_numbers and not given.keys().isdisjoint(dims) else True


def _is_data(arg: Value) -> bool:
    if arg.layout is None or arg.kind != "tensor":
        return arg.kind in ("int", "float", "bool")
    return arg.layout.opaque is None and (attr.IS_DATA in arg.attrs or not arg.layout.dtype.is_floating_point)


def _is_a_tensor(term: Term) -> bool:
    return term.op == "operand" and isinstance(term.data, Value)


def _gathered_set(index: Value | None) -> Value | None:
    """The flags, if this is the index with which `Compaction` gathers a set of rows, or its first coordinate."""
    maker = index and index.node
    if maker and maker.target == aten.div.Scalar_mode:
        index = maker.args[0]
    is_rows = index and index.node and index.node.target == live_rows.LIVE_ROWS and index is index.node.result
    return index.node.args[0] if is_rows and index and index.node else None


def _drops_keys(scores: Scores) -> bool:
    try:
        return not describe(with_seen(scores)).mask.floor.is_const()
    except Unfusable:
        return False
