"""Keeps a graph with varying sizes to its budget: a call that would exceed it gets a plan of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import le
from typing import Any

import sympy

from fusecut.dialects.ir.graph import Module
from fusecut.frontend.dispatch.late import Compiled, LateCompiler
from fusecut.frontend.graphs.dynamo_graph import hint
from fusecut.frontend.importer.fake_values import values_by_name
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.budget import BudgetError

Sizes = Mapping[sympy.Symbol, int]


@dataclass
class _Plan:
    compiled: Compiled
    module: Module | None
    # Sizes that are known to fit, and known not to. A peak does not fall as a size grows.
    fitting: list[tuple[int, ...]] = field(default_factory=list)
    exceeding: list[tuple[int, ...]] = field(default_factory=list)


class Replanning:
    """`plan` compiles the graph for other sizes than Dynamo saw, or raises BudgetError."""

    def __init__(
        self,
        late: LateCompiler,
        budget: int,
        room: float,
        first: tuple[Compiled, Module] | None,
        plan: Callable[[Sizes, Sequence[Any]], tuple[Compiled, Module | None]],
    ) -> None:
        self.late, self.budget, self.room, self.plan = late, budget, room, plan
        self.plans = [_Plan(*first)] if first else []
        self.traced = tuple(hint(late.inputs[position]) for position in late.symbols)
        self.refused: dict[tuple[int, ...], int] = {}

    def __call__(self, *args: Any) -> Any:
        sizes = tuple(hint(args[position]) for position in self.late.symbols)
        with self.late.lock:
            plan = next((plan for plan in self.plans if self._fits(plan, sizes)), None) or self._add(sizes)
        return plan.compiled(*args)

    def _named(self, sizes: Sequence[int]) -> Sizes:
        return dict(zip(self.late.symbols.values(), sizes))

    def _fits(self, plan: _Plan, sizes: tuple[int, ...]) -> bool:
        if plan.module is None or any(all(map(le, sizes, known)) for known in plan.fitting):
            return True
        if any(all(map(le, known, sizes)) for known in plan.exceeding):
            return False
        values = values_by_name(plan.module.functions["forward"], self._named(sizes))
        fits = peak_memory.footprint(plan.module, values).peak <= self.budget
        (plan.fitting if fits else plan.exceeding).append(sizes)
        return fits

    def _add(self, sizes: tuple[int, ...]) -> _Plan:
        roomy = tuple(int(size * self.room) if size > traced else size for size, traced in zip(sizes, self.traced))
        for wanted in dict.fromkeys([roomy, sizes] if sizes not in self.refused else []):
            try:
                self.plans.append(self._planned(wanted))
                return self.plans[-1]
            except BudgetError as error:
                self.refused[wanted] = error.smallest
        raise BudgetError(self.budget, self.refused[sizes])

    def _planned(self, sizes: tuple[int, ...]) -> _Plan:
        modules: list[Module | None] = [None]

        def make(inputs: Sequence[Any]) -> Compiled:
            compiled, modules[0] = self.plan(self._named(sizes), inputs)
            return compiled

        return _Plan(self.late.compile(make), modules[0], [sizes])
