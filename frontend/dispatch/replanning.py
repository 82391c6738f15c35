"""Keeps each call of a graph to its budget. One whose sizes would exceed it gets a plan of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import le
from typing import Any

import sympy
from torch import Tensor

from fusecut.dialects.ir.graph import Module
from fusecut.dialects.memo import Memo
from fusecut.dialects.tuning import Tuning
from fusecut.frontend.dispatch.late import Compiled, LateCompiler
from fusecut.frontend.dispatch.shared_budget import Way, ledger_for
from fusecut.frontend.graphs.dynamo_graph import hint
from fusecut.frontend.importer.fake_values import values_by_name
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.budget import BudgetError
from fusecut.runtime import torch_api

Sizes = Mapping[sympy.Symbol, int]


@dataclass
class _Plan:
    compiled: Compiled
    module: Module | None
    # Sizes that are known to fit, and known not to. A peak does not fall as a size grows.
    fitting: list[tuple[int, ...]] = field(default_factory=list)
    exceeding: list[tuple[int, ...]] = field(default_factory=list)
    ways: Memo[Way] = field(default_factory=lambda: Memo(1024))


class Replanning:
    """`plan` compiles the graph for other sizes than Dynamo saw, or to save the least. It may raise BudgetError."""

    def __init__(
        self,
        late: LateCompiler,
        budget: int,
        tuning: Tuning,
        first: tuple[Compiled, Module] | None,
        plan: Callable[[Sizes, Sequence[Any], bool], tuple[Compiled, Module | None]],
    ) -> None:
        self.late, self.budget, self.tuning, self.plan = late, budget, tuning, plan
        self.lean: _Plan | None = None
        self.plans = [_Plan(*first, [] if late.symbols else [()])] if first else []
        self.traced = tuple(hint(late.inputs[position]) for position in late.symbols)
        self.refused: dict[tuple[int, ...], int] = {}

    def __call__(self, *args: Any) -> Any:
        sizes = tuple(hint(args[position]) for position in self.late.symbols)
        with self.late.lock:
            plan = next((plan for plan in self.plans if self._fits(plan, sizes)), None) or self._add(sizes)
        # Under hooks, such as a checkpoint's, what is saved does not stay.
        if not plan.module or "backward" not in plan.module.functions or torch_api.saved_tensor_hooks():
            return plan.compiled(*args)
        device = next((arg.device for arg in args if isinstance(arg, Tensor) and arg.requires_grad), None)
        ledger = ledger_for(self.budget, device, self.tuning.unplanned_budget_share)
        return ledger.call(usual := self._way(plan, sizes), partial(self._lean_way, usual, sizes), args)

    def _way(self, plan: _Plan, sizes: tuple[int, ...]) -> Way:
        def measured() -> Way:
            found = self._footprint(plan, sizes)
            return Way(plan.compiled, found.saved + found.results, found.peak)

        return plan.ways.get(sizes, measured)

    def _lean_way(self, usual: Way, sizes: tuple[int, ...], is_needed: bool) -> Way | None:
        with self.late.lock:
            if is_needed and not self.lean and usual.kept > self.tuning.min_lean_share * self.budget:
                self.lean = self._planned(sizes, saves_least=True)
        return self._way(self.lean, sizes) if self.lean and self.lean.module else None

    def _footprint(self, plan: _Plan, sizes: tuple[int, ...]) -> peak_memory.Footprint:
        assert plan.module
        return peak_memory.footprint(plan.module, values_by_name(plan.module.functions["forward"], self._named(sizes)))

    def _named(self, sizes: Sequence[int]) -> Sizes:
        return dict(zip(self.late.symbols.values(), sizes))

    def _fits(self, plan: _Plan, sizes: tuple[int, ...]) -> bool:
        if plan.module is None or any(all(map(le, sizes, known)) for known in plan.fitting):
            return True
        if any(all(map(le, known, sizes)) for known in plan.exceeding):
            return False
        fits = self._way(plan, sizes).peak <= self.budget
        (plan.fitting if fits else plan.exceeding).append(sizes)
        return fits

    def _add(self, sizes: tuple[int, ...]) -> _Plan:
        room = self.tuning.replanning_room
        roomy = tuple(int(size * room) if size > traced else size for size, traced in zip(sizes, self.traced))
        for wanted in dict.fromkeys([roomy, sizes] if sizes not in self.refused else []):
            try:
                self.plans.append(self._planned(wanted))
                return self.plans[-1]
            except BudgetError as error:
                self.refused[wanted] = error.smallest
        raise BudgetError(self.budget, self.refused[sizes])

    def _planned(self, sizes: tuple[int, ...], saves_least: bool = False) -> _Plan:
        modules: list[Module | None] = [None]

        def make(inputs: Sequence[Any]) -> Compiled:
            compiled, modules[0] = self.plan(self._named(sizes), inputs, saves_least)
            return compiled

        return _Plan(self.late.compile(make), modules[0], [sizes])
