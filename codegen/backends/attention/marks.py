"""The loop bodies that read a mask: they mark each tile of scores, or each key that some of the queries see."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusecut.dialects.attention import ops
from fusecut.dialects.attention.problem import Problem
from fusecut.dialects.attention.scores import AXES, BATCH, KEY, QUERY, axes_of
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body, Level, Store
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Address, Fold, Term, select
from fusecut.dialects.target import Target

# The position within a tile, along queries and along keys.
_WITHIN = {QUERY: "a4", KEY: "a5"}


def _dims(name: str) -> Sequence[str]:
    return {"queries": (BATCH, QUERY), "seen": (BATCH, KEY)}.get(name, AXES)


def _axes(problem: Problem, name: str) -> dict[str, Size]:
    return {axis: size for axis, size in zip(_dims(name), problem.layout(name).sizes) if size != 1}


def _access(problem: Problem, op: str, name: str, *value: Term) -> Term:
    layout, axes = problem.layout(name), _axes(problem, name)
    offset = sum((expr.symbol(axis) * stride for axis, stride in zip(_dims(name), layout.strides) if axis in axes), 0)
    return terms.make(op, layout.dtype, value, Address(problem.named[name], offset))


def _folded(op: str, term: Term, reduced: dict[str, Size]) -> Term:
    return terms.make("reduce", term.dtype, (term,), Fold(op)) if reduced else term


def _body(problem: Problem, target: Target, name: str, value: Term, reduced: dict[str, Size]) -> Body:
    store = Store(_access(problem, "store", name, value), Level.ROW if reduced else Level.ALL)
    return Body(_axes(problem, name), reduced, (store,), problem.buffers, problem.device, target)


def _by_tiles(problem: Problem, target: Target, tests: Sequence[Term], used: set[str]) -> list[Term]:
    """In the result, the axes of queries and keys count tiles. Past the end, any other position stands in."""
    lengths = {axis: size for axis, size in zip(AXES, problem.sizes) if axis in _WITHIN and axis in used}
    ranges = _axes(problem, "marks") | {_WITHIN[axis]: ops.TILE for axis in lengths}
    tiles = {axis: expr.symbol(axis) if axis in ranges else 0 for axis in lengths}
    values = {
        axis: expr.within(ops.TILE * tiles[axis] + expr.symbol(_WITHIN[axis]), size, ranges)
        for axis, size in lengths.items()
    }
    stores = tuple(Store(terms.make("use", test.dtype, (test,))) for test in tests)
    body = Body({}, {}, stores, problem.buffers, problem.device, target).rewritten(values, ranges)
    return [store.value for store in body.stores]


def _marks(problem: Problem, target: Target, is_dropped: Term) -> Body:
    tests = [is_dropped, problem.mask.is_plain]
    used = axes_of(*tests)
    reduced: dict[str, Size] = {within: ops.TILE for axis, within in _WITHIN.items() if axis in used}
    is_dropped, is_plain = _by_tiles(problem, target, tests, used)
    kept = select(_folded("and", is_plain, reduced), ops.FULL, terms.const(ops.PARTIAL, torch.uint8))
    return _body(problem, target, "marks", select(_folded("and", is_dropped, reduced), ops.EMPTY, kept), reduced)


def _seen(problem: Problem, target: Target, is_dropped: Term) -> Body:
    sees = _access(problem, "load", "queries") & ~is_dropped
    reduced = {axis: size for axis, size in zip(AXES, problem.sizes) if axis in axes_of(sees) - {BATCH, KEY}}
    return _body(problem, target, "seen", _folded("or", sees, reduced), reduced)


def bodies(problem: Problem, target: Target) -> dict[str, Body]:
    """By the results that they write. They run one after the other."""
    mask, found, peak = problem.mask, {}, None
    if mask.needs_peaks:
        keys = {KEY: problem.sizes[3]} if KEY in axes_of(mask.floor) else {}
        found["peaks"] = _body(problem, target, "peaks", _folded("max", mask.floor, keys), keys)
        peak = _access(problem, "load", "peaks")
    name, make = ("seen", _seen) if "seen" in problem.named else ("marks", _marks)
    return found | {name: make(problem, target, mask.is_dropped(peak))}
