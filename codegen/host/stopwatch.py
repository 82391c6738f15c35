"""Times one fusion group on its device, with made-up operands of the traced sizes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from fusecut.codegen.host.program import build_programs
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.dialects.loops import lowering
from fusecut.dialects.memo import Memo
from fusecut.dialects.target import Target
from fusecut.runtime import torch_api

# The GPU first spins for this many cycles for each launch, while the host queues them all.
_CYCLES_AHEAD = 400_000

_times: Memo[float] = Memo(4096)


def seconds(group: Node, target: Target, as_one_kernel: bool) -> float:
    """Of its kernel, or else of its ops in the library. Equal groups are timed once."""
    assert group.body
    key = lowering.structure(group.body), attr.lowering_key(group.attrs), target, as_one_kernel
    return _times.get(key, lambda: _timed(_call(group, target, as_one_kernel), group.result.layout.device, target))


def _call(group: Node, target: Target, as_one_kernel: bool) -> Callable[[], Any]:
    assert group.body
    function, sizes = group.body.copy(), expr.example_values(sorted(group.symbols))
    operands = [_operand(arg, function) for arg in function.args]
    if as_one_kernel:
        args, results = ([each.twin() for each in part] for part in (function.args, function.outputs))
        function = Graph(args, [Node(graph.GROUP, args, results, group.attrs, group.source, function)], results)
    function.args = [*function.args, *(Value("int", attrs={attr.SIZE: name}) for name in sizes)]
    run = build_programs(Module({"forward": function}, target), ())["forward"].run
    return lambda: run([*operands, *sizes.values()])


def _operand(arg: Value, body: Graph) -> Any:
    """Zeros would spare the tensor cores power, and make them faster. An index of 0 is valid for any table."""
    if not (layout := arg.layout):
        return {"float": 1.0, "bool": True}.get(arg.kind, 1)
    flat = torch.zeros(expr.example(layout.extent), dtype=layout.dtype, device=layout.device)
    if flat.is_floating_point() and flat.itemsize > 1:
        flat.normal_(std=0.1, generator=torch.Generator(layout.device).manual_seed(0))
    for node in (each for each in body.nodes if each.target == graph.GROUPED_MATMUL and each.args[2].root is arg):
        flat.copy_(torch.linspace(0, expr.example(node.result.layout.sizes[0]), len(flat) + 1)[1:])
    return flat.as_strided(*(list(map(expr.example, part)) for part in (layout.sizes, layout.strides)))


def _timed(call: Callable[[], Any], device: str, target: Target) -> float:
    count = target.tuning.timed_launches
    with torch.no_grad(), torch_api.DisableAutocast():
        call()
        if device == "cpu":
            began = time.perf_counter()
            for _ in range(count):
                call()
            return (time.perf_counter() - began) / count
        with torch.cuda.device(device):
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            torch_api.spin(_CYCLES_AHEAD * count)
            events[0].record()
            for _ in range(count):
                call()
            events[1].record()
            events[1].synchronize()
    return events[0].elapsed_time(events[1]) / 1000 / count
