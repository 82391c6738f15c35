"""min-cut: splits the joint function, choosing what forward saves and what backward recomputes.

    func.func @joint(%x, %g) {                  func.func @forward(%x) {
      %a = torch.aten.sin %x                      %b = torch.aten.sin (torch.aten.sin %x)
      %b = torch.aten.sin %a            ->        return %b, %x }
      %d = torch.aten.mul.Tensor %g, %a         func.func @backward(%x, %g) {
      return %b, %d }                             %a = torch.aten.sin %x {fusecut.recomputed}
                                                  return (torch.aten.mul.Tensor %g, %a) }

`@forward` returns its results, the saved tensors and the saved scalars. `@backward` takes the saved scalars, the saved
tensors and the tangents. Effects stay in their half and in order, and checkpoint policies are constraints. Under a
budget a plain checkpoint is only a hint, which is followed where no other plan fits.

Each repeated region is split first, in the same way. If a budget cannot be met with those splits, the regions are split
again to hold as little as they can.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fusecut.dialects.ir import attributes as attr, signature
from fusecut.dialects.ir.graph import Graph, Module
from fusecut.dialects.target import Target
from fusecut.pipelines.budget import BudgetError
from fusecut.pipelines.min_cut import budget_search, offloading, regions
from fusecut.pipelines.min_cut.budget_plans import BudgetPlans
from fusecut.pipelines.min_cut.costs import Costs
from fusecut.pipelines.min_cut.joint import Joint
from fusecut.pipelines.min_cut.journal import drop_unread_journal
from fusecut.pipelines.options import Options

_HINT = "prefer_recompute"


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes enough objects for several collections of the whole heap: a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def run(module: Module, options: Options, finished_peak: budget_search.FinishedPeak) -> None:
    cut = partial(_cut, options=options, finished_peak=finished_peak)
    if options.memory_budget is None:
        module.functions = cut(module, lean=False).functions
        return
    errors = []
    for candidate, lean in _attempts(module):
        try:
            module.functions = cut(candidate, lean=lean).functions
            return
        except BudgetError as error:
            errors.append(error)
    raise min(errors, key=lambda error: error.smallest)


def _attempts(module: Module) -> Iterator[tuple[Module, bool]]:
    """Copies of the module, from the one that gives the fastest plans. With each, whether its regions are lean."""
    hinted = (node.attrs.get(attr.POLICY) for function in module.functions.values() for node in function.nodes)
    if _HINT in hinted:
        free = module.copy()
        for node in (node for function in free.functions.values() for node in function.nodes):
            if node.attrs.get(attr.POLICY) == _HINT:
                del node.attrs[attr.POLICY]
                node.attrs.pop(attr.CHECKPOINT, None)
        yield free, False
    yield module.copy(), False
    if any(map(signature.has_backward, module.called().values())):
        yield module.copy(), True


def _cut(module: Module, options: Options, finished_peak: budget_search.FinishedPeak, lean: bool) -> Module:
    called, budget = module.called(), options.memory_budget
    halves = {name: function for name, function in module.functions.items() if name not in called}
    regions.split_regions(module, partial(_cut_region, target=module.target, lean=lean))
    if joint := halves.pop("joint", None):
        costs = Costs(Joint(joint), module.target)
        plan = costs.smallest(()) if options.saves_least else costs.cheapest(costs.avoided)
        if budget is not None:
            plan = budget_search.plan_within(budget, costs, plan, module, finished_peak, options.offload)
        else:
            plan = offloading.with_offloaded(costs, plan, offloading.hidden(costs, plan) if options.offload else ())
        halves |= costs.split(plan).functions
    result = regions.finish(halves, module)
    if joint:
        drop_unread_journal(result)
    elif budget is not None and "forward" in halves and (peak := finished_peak(result.copy())) > budget:
        raise BudgetError(budget, peak)  # inference leaves nothing to choose
    return result


def _cut_region(joint: Graph, target: Target, lean: bool) -> Module:
    costs = Costs(Joint(joint), target)
    plan = costs.cheapest(costs.avoided)
    return costs.split(list(BudgetPlans(costs, plan))[-1].plan if lean else plan)
