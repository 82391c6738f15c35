"""Predicts the memory that a finished module holds, op by op, through forward and then backward.

It follows the host plan: an op allocates its results before anything is freed, and a storage is freed after the
last use of any value in it. Arguments belong to the caller, who also keeps forward's results until backward ends.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fusecut.codegen.host.plan import HostPlan
from fusecut.dialects import facts
from fusecut.dialects.ir import expr, graph, signature
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.pipelines.budget import describe

# PyTorch's CUDA allocator hands out multiples of this.
_CUDA_BLOCK = 512


class Step(NamedTuple):
    function: str
    node: Node
    held: int  # bytes in use while the op runs, apart from gradients
    gradients: int  # bytes of backward's results so far


@dataclass(frozen=True)
class Footprint:
    timeline: list[Step]
    saved: int  # bytes that forward holds only for backward
    results: int = 0  # and those of its results, where it has a backward

    @property
    def peak(self) -> int:
        """What `memory_budget` bounds."""
        return max((step.held for step in self.timeline), default=0)

    @property
    def peak_with_gradients(self) -> int:
        """What an allocator sees."""
        return max((step.held + step.gradients for step in self.timeline), default=0)

    def __str__(self) -> str:
        lines = [f"{'':9}{'held':>14}{'gradients':>14}  op"]
        for step in self.timeline:
            place = f" at {step.node.source}" if step.node.source else ""
            lines.append(f"{step.function:9}{step.held:14}{step.gradients:14}  {step.node.name}{place}")
        return "\n".join([*lines, f"saved: {describe(self.saved)}", f"peak: {describe(self.peak)}"])


def footprint(module: Module, sizes: Mapping[str, int] | None = None) -> Footprint:
    """`sizes` are values for symbols, in place of their examples."""
    if "forward" not in module.functions:
        raise ValueError("memory is predicted for @forward and @backward: run min-cut first")
    forward, backward = module.functions["forward"], module.functions.get("backward")
    plan, peaks = HostPlan(forward, module.target), _Peaks(module, sizes or {})
    timeline = list(_steps("forward", plan, {}, 0, set(), peaks))
    if backward is None:
        return Footprint(timeline, 0)

    results = {plan.owner[output] for output in signature.results(forward).outputs if isinstance(output, Value)}
    # Two saved values may share a storage; backward then frees it with the one that it reads last.
    argument_of = {plan.owner[value]: arg for value, arg in signature.saved_pairs(forward, backward) if arg.layout}
    saved = {arg: peaks.allocated(storage) for storage, arg in argument_of.items() if storage not in results}
    plan = HostPlan(backward, module.target)
    gradients = {plan.owner[output] for output in backward.returned()}
    timeline += _steps("backward", plan, saved, sum(map(peaks.allocated, results)), gradients, peaks)
    return Footprint(timeline, sum(saved.values()), sum(map(peaks.allocated, results)))


def peak_of_a_replay(module: Module, sizes: Mapping[str, int] | None = None) -> int:
    """What a budget must allow for CUDA graphs: their pool holds the gradients too, and the results are copies."""
    results = {
        output.root for output in signature.results(module.functions["forward"]).outputs if isinstance(output, Value)
    }
    return footprint(module, sizes).peak_with_gradients + sum(map(_Peaks(module, sizes or {}).allocated, results))


def allocated(value: Value, nbytes: int | None = None) -> int:
    """Bytes that the op which makes this value takes from the device's allocator."""
    if value.node is None or value.node.target in (graph.CONSTANT, graph.OFFLOAD) or not value.layout:
        return 0
    nbytes = value.nbytes if nbytes is None else nbytes
    return -(-nbytes // _CUDA_BLOCK) * _CUDA_BLOCK if value.layout.is_cuda else nbytes


class _Peaks(dict[str, int]):
    """The most that each called function allocates at one time, its results included."""

    def __init__(self, module: Module, sizes: Mapping[str, int]) -> None:
        self.module, self.sizes = module, sizes

    def nbytes(self, value: Value) -> int:
        if not self.sizes or not value.layout:
            return value.nbytes
        values = expr.example_values(expr.symbols(extent := value.layout.extent)) | dict(self.sizes)
        return expr.evaluate(extent, values) * value.layout.dtype.itemsize

    def allocated(self, value: Value) -> int:
        return allocated(value, self.nbytes(value))

    def scaled(self, workspace: int, node: Node) -> int:
        """A backend's workspace is for the example sizes, and is taken to grow as the op's results do."""
        usual = sum(result.nbytes for result in node.results) if workspace else 0
        return workspace * sum(map(self.nbytes, node.results)) // usual if usual else workspace

    def __missing__(self, name: str) -> int:
        steps = _steps(name, HostPlan(self.module.functions[name], self.module.target), {}, 0, set(), self)
        self[name] = max((step.held for step in steps), default=0)
        return self[name]

    def workspace(self, node: Node) -> int:
        """What the functions that an op calls hold, beyond its results."""
        peak = max((self[name] for name in node.callees), default=0)
        # A step runs while the results of the one before are still held.
        return peak if node.target == graph.WHILE else max(0, peak - sum(map(self.allocated, node.results)))


def _unconverted(function: Graph, owner: dict[Value, Value], gradients: Collection[Value]) -> set[Value]:
    """The storages that only wait for an elementwise kernel, such as autocast's conversion, to make them gradients."""
    waiting: dict[Value, bool] = {}
    for node in function.nodes:
        if not node.is_view:
            converts = node.target == graph.GROUP or facts.kind_of(node) is facts.Kind.POINTWISE
            converts = converts and all(owner[result] in gradients for result in node.results)
            sizes = {result.layout.numel for result in node.results if converts}
            for storage in (owner[operand] for operand in node.operands if operand.layout):
                waiting[storage] = waiting.get(storage, True) and storage.layout.numel in sizes
    return {storage for storage, waits in waiting.items() if waits and storage.node}


def _steps(
    name: str, plan: HostPlan, saved: dict[Value, int], outside: int, gradients: set[Value], peaks: _Peaks
) -> Iterator[Step]:
    live = {arg: size for arg, size in saved.items() if arg not in plan.unused_arguments}
    total, in_gradients, allowance = outside + sum(live.values()), 0, sum(map(peaks.allocated, gradients))
    gradients = gradients | _unconverted(plan.function, plan.owner, gradients)
    for step in plan.steps:
        node = step.node
        for result in node.results:
            if plan.owner[result] is result:
                live[result] = peaks.allocated(result)
                total += live[result]
                in_gradients += live[result] if result in gradients else 0
        exempt = min(in_gradients, allowance)
        workspace = peaks.scaled(step.backend.workspace(node, plan.target), node) + peaks.workspace(node)
        yield Step(name, node, total + workspace - exempt, exempt)
        for storage in step.frees:
            if storage in live:
                in_gradients -= live[storage] if storage in gradients and storage.node else 0
                total -= live.pop(storage)
