"""Splits a reduction between workgroups: one body writes partial results to workspaces, and a second folds them.

Atomics would save the second launch, but their order, and so the result, would change from run to run.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.layout import Layout, dense_strides
from fusecut.dialects.loops.body import Body, Level, Store
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Address, Fold, Term, apply

SHARE = "share"  # the axis of the first body that numbers the workgroups which share a result


@dataclass(frozen=True, eq=False)
class _Shared(Body):
    """Its vectors run as those of the whole body do, whichever way its partial results lie."""

    whole: Body

    @property
    def vector_axis(self) -> str | None:
        return self.whole.vector_axis


def split(body: Body, shares: Size) -> list[Body]:
    """Splits the reductions across rows if there are any, else those along them. Each segment has `shares`.

    The first body is followed by one for each level of results.
    """
    across = body.crosses_rows
    axes = _innermost(body.reduced if across else body.kept, body.vector_axis)
    levels = (Level.COLUMN, Level.SEGMENT) if across else (Level.ROW,)
    # The workgroups of a segment are neighbours.
    by_segment: dict[str, Size] = body.segment_axes | {SHARE: shares}
    in_all = {SHARE: expr.product(by_segment.values())}

    buffers, partials = list(body.buffers), []
    folded: dict[Term, Term] = {}
    for term in body.reductions:
        if term.data.across_rows is across:
            written, read = (_dense(len(buffers), each | axes) for each in (in_all, by_segment))
            buffers.append(Layout.contiguous([expr.product((in_all | axes).values())], term.dtype, body.device))
            partials.append(Store(terms.make("store", term.dtype, (term,), written), levels[0]))
            load = terms.make("load", term.dtype, (), read if term.data.by_segment else written)
            if not across and term.args[0].reductions:
                load, term = _rescaled(load, term.args[0], folded), _after(term, folded)
            folded[term] = terms.make("reduce", term.dtype, (load,), Fold(term.data.op))

    kept = body.kept if across else {SHARE: shares} | body.kept
    stores = (*(store for store in body.stores if store.level not in levels), *partials)
    shared = (tuple(buffers), body.device, body.target)
    bodies: list[Body] = [_Shared(kept, body.reduced, stores, *shared, body, segments=body.segments)]
    for level in levels:
        if last := [store for store in body.stores if store.level is level]:
            stores = tuple(Store(_after(store.term, folded), Level.ROW, store.combine) for store in last)
            outer, summed = (body.segment_axes, shares) if level is Level.SEGMENT else ({}, in_all[SHARE])
            bodies.append(Body(outer | axes, {SHARE: summed}, stores, *shared))
    return bodies


def _after(term: Term, folded: Mapping[Term, Term]) -> Term:
    """As the second body computes it."""
    return terms.rewrite([term], lambda each: folded.get(each, each))[term]


def _rescaled(partial_sum: Term, exponential: Term, folded: Mapping[Term, Term]) -> Term:
    """A share's sum of exponentials, which is shifted by its own finite maximum, as if it were by the row's."""
    shift, largest = exponential.args[0].args[1], torch.finfo(partial_sum.dtype).max
    (peak,) = shift.reductions
    own = apply("min", apply("max", folded[peak].args[0], -largest), largest)
    return partial_sum * apply("exp", own - _after(shift, folded))


def _dense(buffer: int, axes: Mapping[str, Size]) -> Address:
    return Address(buffer, expr.dot(list(map(expr.symbol, axes)), dense_strides(list(axes.values()))))


def _innermost(axes: Mapping[str, Size], last: str | None) -> dict[str, Size]:
    return dict(sorted(axes.items(), key=lambda item: item[0] == last))
