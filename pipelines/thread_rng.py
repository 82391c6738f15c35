"""thread-rng: makes each random op a pure function of one explicit state and a counter of its own.

    %r = torch.aten.rand ...        ->      %state = "fusecut.rng_state"()
                                            %counter = "fusecut.counter"() {fusecut.value = 0}
                                            %r = "fusecut.draw"(%state, %counter) {fusecut.distribution = "uniform"}

Counters follow program order, before any op is moved or copied, so the numbers do not depend on fusion or on what is
recomputed. lift-rng later turns the placeholder into an argument.
"""

from __future__ import annotations

import torch

from fusecut.dialects import facts, graph
from fusecut.dialects.facts import Kind
from fusecut.dialects.graph import Module, Node, Value
from fusecut.dialects.layout import Layout
from fusecut.pipelines.options import Options

# The modulo that maps 63 random bits to a range is unbiased to within 2**-23 up to this many values.
MAX_INTEGER_RANGE = 1 << 40


def run(module: Module, options: Options) -> None:
    if options.eager_random:
        return
    for function in module.functions.values():
        states: dict[str, Node] = {}
        nodes: list[Node] = []
        draws = 0
        for node in function.nodes:
            if _can_thread(node):
                device = node.result.layout.device
                if device not in states:
                    state = Value(Layout.contiguous([2], torch.int64, device), "rng")
                    states[device] = Node(graph.RNG_STATE, [], [state], source=node.source)
                nodes.append(node.derive(graph.COUNTER, [], Value("int"), value=draws))
                draws += 1
                distribution = facts.FACTS[node.target].lowering
                bounds = [node.arg("low", 0), node.arg("high")] if distribution == "integer" else []
                args = [states[device].result, nodes[-1].result, *bounds]
                node = node.derive(graph.DRAW, args, node.result, distribution=distribution)
            nodes.append(node)
        function.nodes = [*states.values(), *nodes]


def _can_thread(node: Node) -> bool:
    if facts.kind_of(node) is not Kind.RANDOM or node.arg("pin_memory"):
        return False
    layout = node.result.layout
    if layout.opaque is not None or layout.dtype not in facts.KERNEL_DTYPES or layout.numel == 0:
        return False
    if torch.device(layout.device).type not in ("cpu", "cuda"):
        return False
    if facts.FACTS[node.target].lowering != "integer":
        return layout.dtype.is_floating_point
    low, high = node.arg("low", 0), node.arg("high")
    if type(low) is not int or type(high) is not int or layout.dtype not in (torch.int64, torch.int32):
        return False
    info = torch.iinfo(layout.dtype)
    return info.min <= low < high <= info.max and high - low <= MAX_INTEGER_RANGE
