"""merge-matmuls: makes one matmul of several that share a factor, or whose results are only summed.

    %q = fusecut.matmul %x, %a                  %y = fusecut.matmul %x, (torch.aten.cat [%a, %b], 1)
    %k = fusecut.matmul %x, %b          ->      %q = fusecut.view %y
                                                %k = fusecut.view %y

    (fusecut.matmul %g, %a) + (fusecut.matmul %h, %b)  ->   fusecut.matmul (cat [%g, %h], 1), (cat [%a, %b], 0)

The first form covers projections of one input and their weight gradients. The second covers their input gradient, and
the gradient of a weight that many steps use. A `cat` is free where it fuses with the kernels that make its pieces.

Thin matmuls that share nothing, as the gradients of the adapters on Q, K and V, become blocks of one result. They are
bound by reading their left factors, so the other blocks cost nothing, and nothing reads those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.analysis import tangents
from fusecut.pipelines.matmul import sums
from fusecut.pipelines.matmul.common import (
    ALIGNMENT,
    Matmul,
    Matrix,
    MatrixBuilder,
    comes_from_a_kernel,
    copy_seconds,
)
from fusecut.pipelines.options import Options

aten = torch.ops.aten
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)

# Which of a matmul's rows, terms and columns its members lie side by side in, or in both rows and columns.
_ROWS, _TERMS, _COLUMNS, _BLOCKS = range(4)


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with MatrixBuilder(function, module.target) as builder:
            _Merger(builder).run()


@dataclass(frozen=True)
class _Join:
    """Matrices side by side along a dimension."""

    pieces: tuple[Matrix, ...]
    dim: int

    @property
    def by_rows(self) -> _Join:
        return self if self.pieces[0].inner else _Join(tuple(p.transposed for p in self.pieces), 1 - self.dim)

    @property
    def key(self) -> tuple[frozenset[Matrix], int]:
        """Equal for joins that differ only in order and transposition."""
        return frozenset(self.by_rows.pieces), self.by_rows.dim

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def parts(self, whole: Matrix) -> list[Matrix]:
        sizes = [piece.sizes[self.dim] for piece in self.pieces]
        return [whole.part(self.dim, end - size, size) for size, end in zip(sizes, accumulate(sizes))]


@dataclass
class _Merge:
    members: list[Matmul]
    axis: int
    # For a sum: the addition that ends it, and its operands that stand for the members.
    total: Node | None = None
    summands: Sequence[Value] = ()

    @property
    def joins(self) -> list[_Join]:
        lefts, rights = zip(*(member.factors for member in self.members))
        if self.axis == _ROWS:
            return [_Join(lefts, 0)]
        if self.axis == _TERMS:
            return [_Join(lefts, 1), _Join(rights, 0)]
        if self.axis == _BLOCKS:
            return [_Join(lefts, 0), *([] if _side_by_side(rights) else [_Join(rights, 1)])]
        biases = tuple(bias for member in self.members if (bias := member.bias))
        return [_Join(rights, 1), *([_Join(biases, 1)] if biases else [])]

    @property
    def shape(self) -> list[Size]:
        shape = list(self.members[0].shape)
        for axis in self.axes:
            shape[axis] = sum(member.shape[axis] for member in self.members)
        return shape

    @property
    def axes(self) -> list[int]:
        return [_ROWS, _COLUMNS] if self.axis == _BLOCKS else [self.axis]


def _side_by_side(matrices: Sequence[Matrix]) -> Matrix | None:
    """The matrix whose columns these are, in any order."""
    first, *rest = sorted(matrices, key=lambda each: expr.example(each.offset))
    whole = replace(first, sizes=(first.sizes[0], sum(each.sizes[1] for each in matrices)))
    return whole if first.strides[1] == 1 and _Join((first, *rest), 1).parts(whole) == [first, *rest] else None


def _may_round_once(matmul: Matmul) -> bool:
    """Whether results that are summed in float32 may be summed inside the matmul, and rounded to its dtype after.

    In forward such a cast is one that the user wrote. In float16 the total can overflow where no term does.
    """
    return matmul.node.is_backward and matmul.node.result.layout.dtype == torch.bfloat16


def _by_width(matmuls: Collection[Matmul], axis: int) -> list[list[Matmul]]:
    """Adapters are joined at next to no cost. Joining them to their layers would copy the layers' weights."""
    widest = max(expr.example(matmul.shape[axis]) for matmul in matmuls)
    thin = [
        matmul
        for matmul in matmuls
        if matmul.target.tuning.thin_matmul_ratio * expr.example(matmul.shape[axis]) <= widest
    ]
    return [group for group in ([matmul for matmul in matmuls if matmul not in thin], thin) if group]


class _Merger:
    def __init__(self, builder: MatrixBuilder) -> None:
        self.builder, self.depends = builder, tangents.dependence(builder.function)
        self.joined: dict[tuple[frozenset[Matrix], int], tuple[_Join, Matrix]] = {}
        self.wanted: Counter[tuple[frozenset[Matrix], int]] = Counter()
        chains = (sums.chain(builder, total, self.depends) for total in sums.totals(builder))
        # For a matmul that can add to another's result unless it is merged: the time which that would save.
        self.forgone = {
            each.node: _spared(first) for first, *rest in map(dict.values, filter(None, chains)) for each in rest
        }

    def run(self) -> None:
        totals = self._sums()
        summed = {member for merge in totals for member in merge.members}
        matmuls = [matmul for matmul in self.builder.matmuls() if matmul not in summed]
        self._merge_all([*self._sharing(matmuls, _COLUMNS), *totals, *self._sharing(matmuls, _ROWS)])
        # A tree that has been edited is found again, for its other kind of summands.
        self._merge_all(self._sums())
        self._merge_all(self._blocks())
        for join, whole in self.joined.values():
            self._merge_column_sums(join, whole)
            for piece, part in zip(join.pieces, join.parts(whole)):
                self.builder.share(piece, part)

    def _merge_all(self, merges: Sequence[_Merge]) -> None:
        self.wanted.update(join.key for merge in merges for join in merge.joins)
        for merge in merges:
            nodes = {member.node for member in merge.members}
            if any(node.result not in self.builder for node in nodes):
                continue
            self._adopt_order(merge)
            if self._is_possible(merge) and self._pays(merge) and self.builder.can_run_together(nodes):
                self._apply(merge)
            else:
                self.wanted.subtract(join.key for join in merge.joins)

    def _kind(self, matmul: Matmul) -> tuple[Any, ...]:
        """Equal for matmuls that one op can stand for."""
        node, orders = matmul.node, (factor.inner for factor in matmul.factors)
        return matmul.bias is None, node.result.layout.dtype, sums.standing(matmul, self.depends), *orders

    def _merge_column_sums(self, join: _Join, whole: Matrix) -> None:
        """Makes one sum of the biases' gradients, which the kernel that joins their summands can compute as well."""
        builder, joiner = self.builder, whole.root.node
        if join.dim != 1 or joiner is None or any(m.root not in builder for m in (whole, *join.pieces)):
            return
        found = [node for piece in join.pieces if (node := self._column_sum(piece))]
        if len(set(found)) < len(join.pieces) or any(node.is_backward != joiner.is_backward for node in found):
            return
        if not builder.can_run_together({*found, joiner}):
            return
        last = builder.span([*found, joiner])[-1]
        layout = Layout.contiguous((1, whole.sizes[1]), whole.root.layout.dtype, whole.root.layout.device)
        total = builder.add(last, aten.sum.dim_IntList, [whole.root, [0], True, None], layout)
        for node, part in zip(found, join.parts(Matrix.of(total))):
            builder.move_result(node, part)
        builder.restore_order()

    def _column_sum(self, piece: Matrix) -> Node | None:
        for reader, value in self.builder.reads(piece.root):
            if reader is None or reader.target != aten.sum.dim_IntList or value.layout.rank != 2:
                continue
            row = Layout.contiguous((1, piece.sizes[1]), value.layout.dtype, value.layout.device)
            if Matrix.of(value) == piece and facts.reduced_dims(reader) == {0} and reader.result.layout == row:
                return reader
        return None

    def _sharing(self, matmuls: Sequence[Matmul], axis: int) -> list[_Merge]:
        groups: dict[Any, list[Matmul]] = {}
        for matmul in matmuls:
            left, right = matmul.factors
            shared = left if axis == _COLUMNS else (right, matmul.bias)
            groups.setdefault((shared, self._kind(matmul)), []).append(matmul)
        batches: list[list[Matmul]] = []
        for first, *rest in (part for group in groups.values() for part in _by_width(group, axis)):
            batches.append([first])
            for matmul in rest:
                nodes = {member.node for member in (*batches[-1], matmul)}
                if len(nodes) <= facts.MAX_CAT_PIECES and self.builder.can_run_together(nodes):
                    batches[-1].append(matmul)
                else:
                    batches.append([matmul])
        return [_Merge(batch, axis) for batch in batches if len(batch) > 1]

    def _blocks(self) -> list[_Merge]:
        """Thin matmuls belong together if their right factors come from one matrix, but for a scale."""
        groups: dict[Any, list[Matmul]] = {}
        for matmul in self.builder.matmuls():
            (rows, terms, columns), right = matmul.shape, matmul.factors[1].root
            if not matmul.bias and expr.at_most(matmul.target.tuning.thin_matmul_ratio * columns, rows):
                scaled = right.node.operands if right.node and right.node.target in _PRODUCTS else []
                source = scaled[0].root if len(scaled) == 1 else right
                groups.setdefault((source, terms, self._kind(matmul)), []).append(matmul)
        merges = (_Merge(group, _BLOCKS) for group in groups.values() if 1 < len(group) <= facts.MAX_CAT_PIECES)
        return [each for each in merges if all(len(join.key[0]) == len(join.pieces) for join in each.joins)]

    def _sums(self) -> list[_Merge]:
        merges = []
        for total in sums.totals(self.builder):
            groups: dict[Any, dict[Matmul, Value]] = {}
            for value in sums.summands(self.builder, total):
                found = sums.matmul_behind(self.builder, value)
                if found and found[0].bias is None and value.layout.addresses_like(total.result.layout):
                    matmul, steps = found
                    if _may_round_once(matmul) or all(is_view for is_view, _ in steps):
                        key = steps, matmul.node.result.layout, self._kind(matmul)
                        groups.setdefault(key, {})[matmul] = value
            parts = [(part, group) for group in groups.values() for part in _by_width(group, _TERMS) if len(part) > 1]
            for part, group in sorted(parts, key=lambda pair: -len(pair[0])):
                merges.append(_Merge(part, _TERMS, total, [group[matmul] for matmul in part]))
        return merges

    def _adopt_order(self, merge: _Merge) -> None:
        """Orders the members so that a join that exists can be used again."""
        for join in sorted(merge.joins, key=lambda join: -join.nbytes):
            if join.key in self.joined and len(join.key[0]) == len(join.pieces):
                order = self.joined[join.key][0].pieces
                ranks = dict(zip(merge.members, map(order.index, join.by_rows.pieces)))
                merge.members.sort(key=ranks.__getitem__)
                return

    def _existing(self, join: _Join) -> Matrix | None:
        known, whole = self.joined.get(join.key, (None, None))
        return whole if whole and known == join.by_rows and whole.root in self.builder else None

    def _is_possible(self, merge: _Merge) -> bool:
        # An earlier merge may have moved the factor that the members share.
        shared = {_ROWS: 1, _COLUMNS: 0}.get(merge.axis)
        if shared is not None and len({member.factors[shared] for member in merge.members}) > 1:
            return False
        if merge.total and merge.total.result not in self.builder:
            return False
        joins = merge.joins
        # Each part must start on a boundary that the library's kernels can load from.
        are_beside = _COLUMNS in merge.axes or any(join.by_rows.dim == 1 for join in joins)
        sizes = (member.shape[axis] for member in merge.members for axis in merge.axes)
        if are_beside and any(expr.exact_div(size, ALIGNMENT) is None for size in sizes):
            return False
        # These may be chunks of rows, made one after the other so that the whole never exists.
        if merge.axis == _ROWS:
            joins = [*joins, _Join(tuple(Matrix.of(member.node.result) for member in merge.members), 0)]
        limits = self.builder.target.tuning.row_chunk_bytes, self.builder.target.tuning.max_merged_bytes
        return all(join.nbytes <= limits[join.by_rows.dim] for join in joins)

    def _pays(self, merge: _Merge) -> bool:
        gpu = merge.members[0].processor
        before = sum(member.seconds() for member in merge.members)
        after = merge.members[0].seconds(shape=tuple(merge.shape))
        results = [Matrix.of(member.node.result) for member in merge.members]
        if merge.axis == _TERMS:
            # The kernel that adds reads each partial result.
            before += sum(result.nbytes for result in results[1:]) / gpu.bytes_per_second
        else:
            after += sum(self.forgone.get(member.node, 0) for member in merge.members)
            for result in results:
                if self.builder.needs_a_copy(result, replace(result, strides=(merge.shape[_COLUMNS], 1))):
                    after += copy_seconds(gpu, result.nbytes)
        is_backward = merge.members[0].node.is_backward
        for join in merge.joins:
            if self._existing(join) is None:
                fuses = len(join.pieces) <= facts.MAX_CAT_PIECES
                copied = [p.nbytes for p in join.pieces if not (fuses and _is_made_in(p, is_backward))]
                after += copy_seconds(gpu, sum(copied)) / max(1, self.wanted[join.key])
        return after < before

    def _join(self, before: Node, join: _Join) -> Matrix:
        rows = join.by_rows
        if (whole := self._existing(join)) is None:
            sizes, like = list(rows.pieces[0].sizes), rows.pieces[0].root.layout
            sizes[rows.dim] = sum(piece.sizes[rows.dim] for piece in rows.pieces)
            args = [[self.builder.view(before, piece) for piece in rows.pieces], rows.dim]
            whole = Matrix.of(
                self.builder.add(before, aten.cat.default, args, Layout.contiguous(sizes, like.dtype, like.device))
            )
            self.joined[join.key] = rows, whole
        return whole if rows is join else whole.transposed

    def _apply(self, merge: _Merge) -> None:
        builder, first = self.builder, merge.members[0]
        last = builder.span([member.node for member in merge.members])[-1]
        (left, right), joined = first.factors, [self._join(last, join) for join in merge.joins]
        if merge.axis == _TERMS:
            self._inherit(whole := builder.multiply(last, *joined), last)
            self._replace_sum(merge, last, whole)
        elif merge.axis == _BLOCKS:
            self._replace_by_blocks(merge, last, *joined)
        else:
            is_rows = merge.axis == _ROWS
            whole = builder.multiply(last, *((joined[0], right, first.bias) if is_rows else (left, *joined)))
            self._inherit(whole, last)
            results = _Join(tuple(Matrix.of(member.node.result) for member in merge.members), 0 if is_rows else 1)
            for member, part in zip(merge.members, results.parts(whole)):
                builder.move_result(member.node, part)
        builder.restore_order()

    def _replace_by_blocks(self, merge: _Merge, last: Node, left: Matrix, right: Matrix | None = None) -> None:
        rights = [member.factors[1] for member in merge.members]
        if right:
            starts = list(accumulate((each.sizes[1] for each in rights), initial=0))
        elif right := _side_by_side(rights):
            starts = [each.offset - right.offset for each in rights]
        assert right
        self._inherit(whole := self.builder.multiply(last, left, right), last)
        results = _Join(tuple(Matrix.of(member.node.result) for member in merge.members), 0)
        for member, rows, start in zip(merge.members, results.parts(whole), starts):
            self.builder.move_result(member.node, rows.part(1, start, member.shape[_COLUMNS]))

    def _inherit(self, whole: Matrix, member: Node) -> None:
        if member.result in self.depends:
            self.depends[whole.root] = self.depends[member.result]

    def _replace_sum(self, merge: _Merge, last: Node, whole: Matrix) -> None:
        """The last member becomes the whole matmul, and the others drop out of their additions."""
        builder = self.builder
        assert merge.total is not None
        behind = {value: sums.matmul_behind(builder, value) for value in merge.summands}
        dropped = [value for value, found in behind.items() if found and found[0].node is not last]
        builder.substitute(last.result, whole.root)
        sums.drop(builder, merge.total, dropped)


def _is_made_in(piece: Matrix, is_backward: bool) -> bool:
    """Whether a kernel of the same half of the function computes the piece."""
    return piece.root.node is not None and piece.root.node.is_backward == is_backward and comes_from_a_kernel(piece)


def _spared(thin: Matmul) -> float:
    """No kernel reads its result again, and where matmuls are generated it is no launch of its own."""
    gpu = thin.processor
    return thin.node.result.nbytes / gpu.bytes_per_second + (thin.seconds() if gpu.matmul_pipeline else 0)
