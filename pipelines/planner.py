"""Meets a memory budget with the first plan of the ladder whose peak fits.

A plan's peak is found by running the remaining passes on it, so it is the peak of the program that will run. As the
ladder does not depend on the budget, a smaller budget can only choose a plan with a lower peak.
"""

from __future__ import annotations

import importlib

from fusecut.dialects.graph import Module
from fusecut.pipelines import memory
from fusecut.pipelines.budget import BudgetError
from fusecut.pipelines.joint import Plan
from fusecut.pipelines.ladder import Ladder, Rung
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import PASSES, PIPELINE
from fusecut.pipelines.pricing import Prices


def plan_within(budget: int, prices: Prices, default: Plan, options: Options) -> Plan:
    def need(rung: Rung) -> int:
        return max(rung.estimate, finished_peak(prices.split(rung.plan), options))

    needs, skipped = [], []
    for rung in Ladder(prices, default):
        # The estimate is optimistic, and far cheaper than the passes.
        if rung.estimate > budget:
            skipped.append(rung)
            continue
        needs.append(need(rung))
        if needs[-1] <= budget:
            return rung.plan
    for rung in reversed(skipped):
        if not needs or rung.estimate < min(needs):
            needs.append(need(rung))
    raise BudgetError(budget, min(needs))


def check_within(budget: int, module: Module, options: Options) -> None:
    """For a module that leaves nothing to choose, as in inference."""
    peak = finished_peak(Module({name: function.copy() for name, function in module.functions.items()}), options)
    if peak > budget:
        raise BudgetError(budget, peak)


def finished_peak(module: Module, options: Options) -> int:
    """Runs the passes that follow min-cut on `module`, and predicts its peak."""
    for name in PIPELINE[PIPELINE.index("min-cut") + 1 :]:
        importlib.import_module(PASSES[name]).run(module, options)
    return memory.footprint(module).peak
