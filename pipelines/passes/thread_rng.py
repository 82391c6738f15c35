"""thread-rng: makes each random op a pure function of one explicit state and a counter of its own.

    %r = torch.aten.rand ...        ->      %state = "fusecut.rng_state"()
                                            %counter = "fusecut.counter"() {fusecut.value = 0}
                                            %r = "fusecut.draw"(%state, %counter) {fusecut.distribution = "uniform"}

Counters follow program order, before any op is moved or copied, so the numbers do not depend on fusion or on what is
recomputed. A draw that follows a counter, as each one in a region, branch or loop does, is numbered from that: the
counter holds the path of the call. Called functions take the state as a further argument, and lift-rng later turns the
placeholder into one.

A random op that stays in PyTorch draws from the generator, in program order. Where there is a backward, it gets a
journal and a counter, with which it can be run again.
"""

from __future__ import annotations

from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import KERNEL_DTYPES
from fusecut.dialects.facts import Kind, library, why_not_repeatable
from fusecut.dialects.ir import aliasing, attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Graph, Module, Node, Value, cast_arguments
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.ir.verify import InvalidIR
from fusecut.dialects.scalar import random_ops
from fusecut.pipelines.options import Options

aten = torch.ops.aten
# The modulo that maps 63 random bits to a range is unbiased to within 2**-23 up to this many values.
# For a power of two it is exact.
MAX_INTEGER_RANGE = 1 << 40
_JOURNAL = "journal"


def run(module: Module, options: Options) -> None:
    called = module.called()
    has_backward = any(map(signature.has_backward, module.functions.values()))
    threaders: dict[str, _Threader | None] = {}

    def thread(name: str) -> _Threader:
        if name not in threaders:
            threaders[name] = None
            function = module.functions[name]
            callees = {callee: thread(callee) for node in function.nodes for callee in node.callees}
            threaders[name] = _Threader(function, name in called, callees, options, has_backward)
        if (threader := threaders[name]) is None:
            raise InvalidIR(f"input: @{name} calls itself")
        return threader

    for name in module.functions:
        thread(name)


class _Threader:
    """Threads one function, after those that it calls."""

    def __init__(
        self, function: Graph, is_called: bool, callees: dict[str, _Threader], options: Options, has_backward: bool
    ) -> None:
        self.function, self.is_called = function, is_called
        # By device, and the journal.
        self.states: dict[str, Value] = {}
        self.parents: list[Value] = []
        self.draws = 0
        with Builder(function) as self.builder:
            for node in self.builder:
                # Without a path, every call of a function would give the same numbers.
                is_named = bool(self.parents) or not is_called
                if node.target == graph.COUNTER:
                    self.parents, self.draws = [node.result], 0
                elif node.callees:
                    self.pass_states(node, [callees[name] for name in node.callees])
                elif is_named and _can_thread(node) and not options.eager_random:
                    self.builder.expand(node, [self.draw(node)])
                elif facts.draws_from_generator(node):
                    self.keep_in_pytorch(node, journaled=is_named and has_backward)

    def keep_in_pytorch(self, node: Node, journaled: bool) -> None:
        if attr.THREADS in node.attrs:
            self.builder.expand(node, pieces := _as_eager_draws(node))
            node = pieces[0]
        if journaled and _can_journal(node):
            self.builder.rewrite(node, [*node.args, self.state(_JOURNAL), self.counter(node)])
            node.attrs[attr.JOURNALED] = True

    def state(self, key: str) -> Value:
        if key not in self.states:
            self.states[key] = state = graph.new_journal() if key == _JOURNAL else _new_state(key)
            if self.is_called:
                self.builder.add_argument(state)
            else:
                first = next(node for node in self.builder if node.target != graph.RNG_STATE)
                self.builder.insert(Node(graph.RNG_STATE, [], [state]), first)
        return self.states[key]

    def counter(self, draw: Node) -> Value:
        self.draws += 1
        return self.builder.add(draw, graph.COUNTER, self.parents, Value("int"), value=self.draws - 1)

    def draw(self, node: Node) -> Node:
        distribution = facts.FACTS[node.target].lowering
        bounds = [node.arg("low", 0), node.arg("high")] if distribution == "integer" else []
        args = [self.state(node.result.layout.device), self.counter(node), *bounds]
        return node.derive(graph.DRAW, args, node.result, distribution=distribution)

    def pass_states(self, call: Node, callees: list[_Threader]) -> None:
        """Both branches of a `cond`, and both functions of a loop, take the same operands."""
        keys = sorted({key for callee in callees for key in callee.states})
        for callee in callees:
            states = [callee.state(key) for key in keys]
            callee.builder.set_arguments([*(arg for arg in callee.function.args if arg not in states), *states])
        self.builder.rewrite(call, [*call.args, *map(self.state, keys)])
        inside = [node for callee in callees for node in callee.function.nodes]
        if any(map(facts.has_effect, inside)):
            call.attrs[attr.EFFECT] = True
        if not any(why_not_repeatable(node) for node in inside if node.target != graph.CLONE):
            call.attrs[attr.REPEATABLE] = True


def _new_state(device: str) -> Value:
    return Value(Layout.contiguous([2], torch.int64, device), "rng")


def _can_journal(node: Node) -> bool:
    if not node.results or not node.result.layout or aliasing.writes_an_input(node):
        return False
    is_ours = torch.device(node.result.layout.device).type in ("cpu", "cuda")
    return is_ours and not library.about(node.target).has_own_rng


def _as_eager_draws(dropout: Node) -> list[Node]:
    """A `native_dropout` whose attributes say how PyTorch's CUDA kernel would draw it, as ops that fuse."""
    (x, p, _), (result, mask) = dropout.args, dropout.results
    threads, width, unit = (dropout.attrs[name] for name in (attr.THREADS, attr.WIDTH, attr.UNIT))
    wide = Layout(result.layout.sizes, result.layout.strides, torch.float32, result.layout.device)
    nodes: list[Node] = []

    def add(target: Any, args: list[Any], made: Layout | Value, **attrs: Any) -> Value:
        nodes.append(dropout.derive(target, args, made, **attrs))
        return nodes[-1].result

    def converted(value: Value, made: Layout | Value, dtype: torch.dtype) -> Value:
        return add(aten._to_copy.default, cast_arguments(value, dtype), made)

    state = add(
        graph.RESERVE, [random_ops.eager_advance(wide.numel, threads, unit)], _new_state(wide.device), effect=True
    )
    add(graph.DRAW, [state, threads, width, random_ops.eager_threshold(p)], mask, distribution="eager_mask")
    kept = add(aten.mul.Tensor, [converted(x, wide, torch.float32), mask], wide)
    converted(add(aten.mul.Scalar, [kept, 1 / random_ops.single(1 - p)], wide), result, result.layout.dtype)
    return nodes


def _can_thread(node: Node) -> bool:
    if facts.kind_of(node) is not Kind.RANDOM or node.arg("pin_memory"):
        return False
    layout = node.result.layout
    if layout.opaque is not None or layout.dtype not in KERNEL_DTYPES or layout.numel == 0:
        return False
    if torch.device(layout.device).type not in ("cpu", "cuda"):
        return False
    if facts.FACTS[node.target].lowering != "integer":
        return layout.dtype.is_floating_point
    low, high = node.arg("low", 0), node.arg("high")
    if type(low) is not int or type(high) is not int or layout.dtype not in (torch.int64, torch.int32):
        return False
    info = torch.iinfo(layout.dtype)
    is_unbiased = high - low <= MAX_INTEGER_RANGE or ((high - low).bit_count() == 1 and high - low < 1 << 63)
    return info.min <= low < high <= info.max and is_unbiased
