"""The passes over one row of a body with reductions. A schedule says how to walk the row and how to join threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TypeAlias

import torch

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.emitter import Emitter, Step, shift_of
from fusecut.codegen.kernel.indices import Point
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Level, Store
from fusecut.dialects.scalar.terms import Term

Visit: TypeAlias = Callable[[Sequence[Step], list[Val]], list[Val]]
Join: TypeAlias = Callable[[Sequence[Term], list[Val]], list[Val]]


@dataclass
class Pass:
    reductions: list[Term] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)


class Row:
    """`width` is the lanes of a running result: those of the row's own point, or of the steps along it."""

    def __init__(self, emitter: Emitter, online: bool) -> None:
        self.emitter, self.body = emitter, emitter.body
        self.builder, self.arithmetic = emitter.builder, emitter.arithmetic
        along = [term for term in self.body.reductions if not term.data.across_rows]
        # A sum of exponentials -> the maximum that it is shifted by. The two are found in one pass.
        peaks = {term: shift_of(term.args[0]) for term in along if term.data.op == "add" and term.args[0].args}
        self.peak_of = {term: peak for term, peak in peaks.items() if peak is not None and online}

        depth: dict[Term, int] = {}

        def after(term: Term) -> int:
            return max((depth[earlier] + 1 for earlier in term.reductions), default=0)

        for term in along:
            depth[term] = depth[self.peak_of[term]] if term in self.peak_of else after(term.args[0])
        stores = {store: after(store.term) for store in self.body.stores if store.level is Level.ALL}
        self.passes = [Pass() for _ in range(1 + max([0, *depth.values(), *stores.values()]))]
        for term, number in depth.items():
            self.passes[number].reductions.append(term)
        for store, number in stores.items():
            in_place = store.term.data.buffer in emitter.primitives.interface.shared
            self.passes[-1 if in_place else number].stores.append(store)

    def run(
        self,
        point: Point,
        width: int,
        walk: Callable[[Pass, list[Val], Visit], list[Val]],
        join: Join,
    ) -> None:
        """Makes every pass, and binds each reduction's result at `point`."""
        for each in self.passes:
            self.bind(each, point, walk(each, self.start(each.reductions, width), partial(self.visit, each)), join)

    def bind(self, each: Pass, point: Point, state: list[Val], join: Join, is_partial: bool = False) -> None:
        """Joins the threads' running results. A partial sum of exponentials stays shifted by its finite maximum."""
        running, joined = dict(zip(each.reductions, state)), dict[Term, Val]()

        def rescaled(term: Term) -> Val:
            peak, shift = self.peak_of[term], term.args[0].args[0].args[1]
            by = self._finite(joined[peak], term.dtype) if is_partial else self.emitter.value(shift, point)
            return self._scaled(running[term], running[peak], by, term.dtype)

        shifted = [term for term in each.reductions if term in self.peak_of]
        for wave in ([term for term in each.reductions if term not in shifted], shifted):
            own = [rescaled(term) if term in shifted else running[term] for term in wave]
            joined.update(zip(wave, join(wave, own) if wave else ()))
            for term in wave:
                self.emitter.bind(term, point, joined[term])

    def start(self, reductions: Sequence[Term], width: int) -> list[Val]:
        return [self.arithmetic.identity(term.data.op, term.dtype, width) for term in reductions]

    def combine(self, term: Term, left: Val, right: Val) -> Val:
        return self.arithmetic.apply(term.data.op, term.dtype, left, right)

    def fold(self, term: Term, running: Val, values: Sequence[Val], steps: Sequence[Step]) -> Val:
        b, combine = self.builder, partial(self.combine, term)
        neutral = self.arithmetic.identity(term.data.op, term.dtype)
        parts = []
        for value, step in zip(values, steps):
            value = b.splat(value, step.lanes)
            if running.lanes == 1:
                value = b.across_lanes(value, combine)
            elif value.lanes == 1:
                value = b.pack([value] + [neutral] * (running.lanes - 1))
            parts.append(b.select(step.valid, value, neutral) if step.valid else value)
        return combine(running, reduce(combine, parts)) if parts else running

    def visit(self, each: Pass, steps: Sequence[Step], state: list[Val]) -> list[Val]:
        emitter = self.emitter
        before = dict(zip(each.reductions, state))
        after: dict[Term, Val] = {}
        for term, running in before.items():
            if peak := self.peak_of.get(term):
                shift = self._finite(after[peak], term.dtype)
                running = self._scaled(running, before[peak], shift, term.dtype)
                values = [self._decay(emitter.value(peak.args[0], step.point), shift, term.dtype) for step in steps]
            else:
                values = [emitter.value(term.args[0], step.point) for step in steps]
            after[term] = self.fold(term, running, values, steps)
        emitter.store(each.stores, steps)
        return list(after.values())

    def _finite(self, peak: Val, dtype: torch.dtype) -> Val:
        largest = torch.finfo(dtype).max
        floor = self.arithmetic.apply("max", dtype, *self.builder.alike(peak, -largest))
        return self.arithmetic.apply("min", dtype, *self.builder.alike(floor, largest))

    def _decay(self, value: Val, shift: Val, dtype: torch.dtype) -> Val:
        return self.arithmetic.apply("decay", dtype, self.builder.arith("subf", value, shift))

    def _scaled(self, total: Val, peak: Val, shift: Val, dtype: torch.dtype) -> Val:
        """A sum of exponentials that was shifted by `peak`, as if it had been shifted by `shift`."""
        return self.builder.arith("mulf", total, self._decay(self._finite(peak, dtype), shift, dtype))

    def loop(
        self,
        each: Pass,
        bounds: tuple[Size, Size, int],
        limit: Size,
        runs: Sequence[int],
        state: list[Val],
        body: Callable[[Size, list[Val]], list[Val]],
    ) -> list[Val]:
        """A loop over part of a row. Float32 sums start afresh after each of `runs` trips, which bounds their error."""
        indices = self.emitter.indices
        if not runs or not any(map(self._restarts, each.reductions)):
            return indices.loop(bounds, state, body, limit)
        (start, stop, step), (*shorter, length) = bounds, runs

        def run(first: Size, outer: list[Val]) -> list[Val]:
            end = self.builder.arith("minsi", indices.value(first + length * step), indices.value(stop))
            inner = (first, indices.named(end, limit + 1), step)
            return self.afresh(each, outer, lambda fresh: self.loop(each, inner, limit, shorter, fresh, body))

        return indices.loop((start, stop, length * step), state, run, limit)

    def afresh(self, each: Pass, outer: list[Val], part: Callable[[list[Val]], list[Val]]) -> list[Val]:
        """Sums `part` of a row from zero, and then adds it to `outer`."""
        pairs = list(zip(each.reductions, outer))
        inner = part([self.start([term], old.lanes)[0] if self._restarts(term) else old for term, old in pairs])
        return [self.combine(term, old, new) if self._restarts(term) else new for (term, old), new in zip(pairs, inner)]

    def _restarts(self, term: Term) -> bool:
        return term.data.op == "add" and term.dtype == torch.float32 and term not in self.peak_of
