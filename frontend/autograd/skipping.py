"""Decides in each call whether skipping its dead rows pays, and counts them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

from fusecut.codegen.host.program import Program
from fusecut.dialects import matmul
from fusecut.dialects.ir import attributes as attr, expr, graph, refusals, signature
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.dialects.target import Target
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.options import Options
from fusecut.pipelines.tiling.live.sets import NAME
from fusecut.runtime import torch_api
from fusecut.runtime.graphs.sized import Grid


def _matmuls(functions: Iterable[Graph]) -> list[Node]:
    ops = (op for each in functions for node in each.nodes for op in (node.body.nodes if node.body else [node]))
    return [op for op in ops if op.target == graph.MATMUL]


def _work(functions: Iterable[Graph]) -> Size:
    return sum(map(matmul.operations, _matmuls(functions)))


def _seconds(operations: Size, sizes: Mapping[str, int], like: Node, target: Target) -> float:
    """For matmuls like this one, with the kernels between them."""
    layout, known = like.args[0].layout, expr.example_values(expr.symbols(operations)) | dict(sizes)
    rate = matmul.matrix_rate(target, layout.device, layout.dtype.itemsize)
    return expr.evaluate(operations, known) / rate * target.tuning.step_to_matmuls


def _may_pay(module: Module, functions: Iterable[Graph]) -> bool:
    """At any sizes."""
    if NAME in Options.from_attributes(module.options).without or not (matmuls := _matmuls(functions)):
        return False
    seconds = sum(_seconds(matmul.operations(node), {}, node, module.target) for node in matmuls)
    return any(node.symbols for node in matmuls) or seconds >= module.tuning.min_skipped_seconds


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
    return min(skippable / max(expr.example(_work(dense)), 1), 1)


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


class Capacities:
    """Sizes for the sets of rows that repeat, so that a CUDA graph serves. They grow at once, and shrink late."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self.units, self.wanted = tuning, list[int](), list[list[int]]()

    def __call__(self, units: Sequence[int], totals: Sequence[int]) -> list[int]:
        steps = [-(-total // self.tuning.live_row_capacities) for total in totals]
        self.wanted.append([min(-(-count // step) * step, total) for count, step, total in zip(units, steps, totals)])
        if len(self.wanted) == self.tuning.calls_to_shrink:
            self.units, self.wanted = [max(each) for each in zip(*self.wanted)], []
        else:
            self.units = list(map(max, self.wanted[-1], self.units or self.wanted[-1]))
        return self.units


class Counting:
    """Gives the further arguments of `skip`, or None. A call with too few dead rows makes the next looks rarer.

    `dense` is the function that takes the same arguments. With `replays`, `skip` can be a CUDA graph.
    """

    def __init__(self, module: Module, dense: Program, counter: Callable[[], Program], replays: bool = False) -> None:
        self.dense, self.counter, self.replays = dense, cache(counter), replays
        self.target, self.tuning, self.calls_to_wait, self.misses = module.target, module.tuning, 0, 0
        halves = list((module.functions | {dense.name: dense.graph}).values())
        self.step, self.own = _work(halves), _work([dense.graph] if dense.name == "backward" else halves)
        # None once it is known that nothing can be skipped.
        self.largest = max(_matmuls([dense.graph]), key=lambda x: expr.example(matmul.operations(x)), default=None)
        queued = sum(not node.is_view for each in halves for node in each.nodes)
        self.host_seconds = queued * self.tuning.host_seconds_per_op if dense.uses_a_gpu else 0.0
        given = enumerate(signature.given(dense.graph))
        self.symbols = {arg.attrs[attr.SIZE]: position for position, arg in given if attr.SIZE in arg.attrs}
        self.varying = [n for n, arg in enumerate(signature.given(dense.graph)) if arg.layout and arg.layout.symbols]
        # By the sizes that have been seen.
        self.capacities = defaultdict[tuple[int, ...], Capacities](partial(Capacities, self.tuning))
        self.grid, self.rounded = Grid(self.tuning), dict[tuple[int, ...], bool]()

    def __call__(self, args: list[Any], may_count: Callable[[Graph], bool] = bool) -> list[Any] | None:
        if not self.largest or (self.dense.uses_a_gpu and torch_api.is_capturing()):
            return None
        if self.calls_to_wait:
            self.calls_to_wait -= 1
            return None
        sizes = {name: args[position] for name, position in self.symbols.items()}
        seconds = partial(_seconds, sizes=sizes, like=self.largest, target=self.target)
        step, replays = seconds(self.step), self.replays and self._recur(key := tuple(sizes.values()), args)
        if not self._pays(seconds(self.own) * self.tuning.max_dead_share, step, replays):
            return None
        if not (counter := self.counter()).graph.outputs:
            self.largest = None
            return None
        if not may_count(counter.graph):
            return self.miss()
        *given, sums = counter.run(list(args))
        multiple, counts = self.tuning.live_row_multiple, sums.tolist()
        rows = [flags.numel() for flags in given[-len(counts) :]]
        units = [-(-count // multiple) for count in counts]
        gain = partial(self._gain, list(map(seconds, self.skippable)), rows)
        if replays and self.host_seconds > self.tuning.min_host_share * (step - gain(units)):
            units = self.capacities[key](units, [-(-count // multiple) for count in rows])
        if 0 in counts or not self._pays(gain(units), step, replays):
            return self.miss()
        self.misses = 0
        return [*given, *units]

    def _recur(self, sizes: tuple[int, ...], args: Sequence[Any]) -> bool:
        """Whether these sizes are likely to get a CUDA graph."""
        if sizes in self.rounded:
            return self.rounded[sizes] or len(self.rounded) <= self.tuning.max_replayed_sizes
        return self.rounded.setdefault(sizes, self.grid.has(args, self.varying))

    @cached_property
    def skippable(self) -> Sequence[Size]:
        return expr.parse_list(self.counter().graph.attrs[attr.SKIPPABLE])

    def miss(self) -> Any:
        self.calls_to_wait = min(2**self.misses - 1, self.tuning.max_calls_uncounted)
        self.misses += self.calls_to_wait < self.tuning.max_calls_uncounted

    def _gain(self, seconds: Sequence[float], rows: Sequence[int], units: Sequence[int]) -> float:
        multiple = self.tuning.live_row_multiple
        return sum(time * (1 - live * multiple / max(count, 1)) for time, count, live in zip(seconds, rows, units))

    def _pays(self, gain: float, step: float, replays: bool) -> bool:
        """Without a CUDA graph the host must be able to keep up, beside whatever else it does in a step."""
        if not replays and self.host_seconds:
            gain = min(gain, step - self.host_seconds - self.tuning.max_other_seconds)
        return gain >= max(self.tuning.min_skipped_seconds, self.tuning.min_skipped_share * step)
