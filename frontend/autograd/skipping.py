"""Tells from a module whether skipping dead rows may pay, and whether it fits a budget."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from fusecut.dialects import matmul
from fusecut.dialects.ir import attributes as attr, expr, graph, refusals, signature
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.dialects.target import Target
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.options import Options
from fusecut.pipelines.tiling.live.sets import NAME


def _matmuls(functions: Iterable[Graph]) -> list[Node]:
    ops = (op for each in functions for node in each.nodes for op in (node.body.nodes if node.body else [node]))
    return [op for op in ops if op.target == graph.MATMUL]


def largest_matmul(functions: Iterable[Graph]) -> Node | None:
    return max(_matmuls(functions), key=lambda node: expr.example(matmul.operations(node)), default=None)


def work(functions: Iterable[Graph]) -> Size:
    return sum(map(matmul.operations, _matmuls(functions)))


def seconds(operations: Size, sizes: Mapping[str, int], like: Node, target: Target) -> float:
    """For matmuls like this one, with the kernels between them."""
    layout, known = like.args[0].layout, expr.example_values(expr.symbols(operations)) | dict(sizes)
    rate = matmul.matrix_rate(target, layout.device, layout.dtype.itemsize)
    return expr.evaluate(operations, known) / rate * target.tuning.step_to_matmuls


def timer(functions: Sequence[Graph], target: Target) -> Callable[[Mapping[str, int]], float]:
    """Estimates their time at given sizes from their matmuls, or gives 0 if they have none."""
    largest = largest_matmul(functions)
    return partial(seconds, work(functions), like=largest, target=target) if largest else lambda sizes: 0


def _may_pay(module: Module, functions: Iterable[Graph]) -> bool:
    """At any sizes."""
    if NAME in Options.from_attributes(module.options).without or not (found := _matmuls(functions)):
        return False
    total = sum(seconds(matmul.operations(node), {}, node, module.target) for node in found)
    return any(node.symbols for node in found) or total >= module.tuning.min_skipped_seconds


def may_pay_in_backward(module: Module) -> bool:
    """For a module that has been cut."""
    return _may_pay(module, [module.functions["backward"]] if "backward" in module.functions else [])


def may_have_gates(module: Module) -> bool:
    """Whether an imported graph takes what could be labels or a mask. A second derivative needs all rows."""
    function = module.functions.get("joint") or module.functions["forward"]
    if attr.LIVE_ROWS in function.attrs or Options.from_attributes(module.options).double_backward:
        return False
    tensors = (arg for arg in signature.primals(function) if arg.layout)
    return any(not x.layout.dtype.is_floating_point or (attr.IS_DATA in x.attrs and x.layout.rank < 3) for x in tensors)


def may_pay_in_forward(module: Module) -> bool:
    """For a module that has been cut. A result with much of a matmul's size has all rows, and keeps them live."""
    forward = module.functions["forward"]
    outputs = (each for each in signature.results(forward).outputs if isinstance(each, Value) and each.layout)
    largest = max((expr.example(each.layout.numel) for each in outputs), default=0)
    by_weight = Counter[Value]()  # chunks count together
    for node in _matmuls([forward]):
        by_weight[node.args[1].root] += expr.example(node.result.layout.numel)
    widest = max(by_weight.values(), default=0)
    return widest >= module.tuning.min_dropped_ratio * largest and _may_pay(module, module.functions.values())


def share(counter: Graph, dense: Iterable[Graph]) -> float:
    """Of the work of these functions, what runs on a set of rows."""
    skippable = sum(map(expr.example, expr.parse_list(counter.attrs[attr.SKIPPABLE])))
    return min(skippable / max(expr.example(work(dense)), 1), 1)


def described(who: str, counter: Graph, dense: Iterable[Graph]) -> str:
    """For `explain`."""
    ends = (f". {each.reason} ({each.source})" for each in refusals.of(counter) if each.rewrite == NAME)
    return f"{who} can skip them in {share(counter, dense):.0%} of its matmuls' work{''.join(ends)}"


def fits(module: Module, half: Graph, args: Sequence[Any], budget: int | None) -> bool:
    """Whether a half of backward keeps to the budget. While the rows are counted, no saved value is freed."""
    if budget is None:
        return True
    sizes = signature.sizes_given(half, args)
    found = peak_memory.footprint(module.with_functions(module.functions | {"backward": half}), sizes)
    steps = [step for step in found.timeline if step.function == "backward"]
    if attr.SKIPPABLE in half.attrs:
        return found.saved + max(step.held + step.gradients for step in steps) <= budget
    last = max(position for position, arg in enumerate(half.args) if signature.role(arg) == signature.TANGENT)
    return sum(getattr(each, "nbytes", 0) for each in args[last + 1 :]) + max(step.held for step in steps) <= budget
