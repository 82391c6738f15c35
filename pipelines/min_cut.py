"""min-cut: splits the joint function, choosing what forward saves and what backward recomputes.

    func.func @joint(%x, %g) {                  func.func @forward(%x) {
      %a = torch.aten.sin %x                      %b = torch.aten.sin (torch.aten.sin %x)
      %b = torch.aten.sin %a            ->        return %b, %x }
      %d = torch.aten.mul.Tensor %g, %a         func.func @backward(%x, %g) {
      return %b, %d }                             %a = torch.aten.sin %x {fusecut.recomputed}
                                                  return (torch.aten.mul.Tensor %g, %a) }

`@forward` returns its results, the saved tensors and the saved scalars. `@backward` takes the saved scalars, the saved
tensors and the tangents. Effects stay in their half and in order, and checkpoint policies are constraints.
"""

from __future__ import annotations

from fusecut.dialects.graph import Module
from fusecut.pipelines import planner
from fusecut.pipelines.joint import Joint
from fusecut.pipelines.options import Options
from fusecut.pipelines.pricing import Prices


def run(module: Module, options: Options) -> None:
    budget = options.memory_budget
    if "joint" not in module.functions:
        if budget is not None and "forward" in module.functions:
            planner.check_within(budget, module, options)
        return
    prices = Prices(Joint(module.functions["joint"]))
    plan = prices.cheapest(prices.avoided)
    if budget is not None:
        plan = planner.plan_within(budget, prices, plan, options)
    del module.functions["joint"]
    module.functions.update(prices.split(plan).functions)
