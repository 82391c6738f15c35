"""Host programs: what runs a function of the final IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from fusecut.codegen import fallback
from fusecut.codegen.host_writer import write_function
from fusecut.codegen.kernel import Kernel
from fusecut.dialects import facts, graph
from fusecut.dialects.graph import Graph, Module, Node, Value

_SYNCING = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])


class Program:
    """`run(args)` empties the list that it is given, so that each argument is freed after its last use."""

    run: Callable[[list[Any]], list[Any]]

    def __init__(self, name: str, function: Graph, objects: Sequence[Any], kernels: Mapping[Node, Kernel]) -> None:
        self.name, self.graph, self.kernels = name, function, kernels
        # Only the arguments of forward are covered by Dynamo's guards.
        self.source, self.run = write_function(name, function, objects, kernels, trusts_arguments=name == "forward")

    @cached_property
    def gpu(self) -> int | None:
        """The one GPU on which every call queues the same work and never waits, as a CUDA graph requires, if any."""
        devices = set()
        for value in self.graph.values():
            if value.layout and (value.layout.opaque is not None or value.layout.symbols):
                return None
            # Attention's seeds are on the CPU, except during capture.
            if value.layout and (value.layout.is_cuda or not _may_be_a_seed(value, self.graph)):
                devices.add(torch.device(value.layout.device))
        takes_numbers = any(not arg.layout and arg.attrs.get("role") != "tangent" for arg in self.graph.args)
        if len(devices) != 1 or takes_numbers or any(map(_may_wait, self.graph.nodes)):
            return None
        device = devices.pop()
        return device.index or 0 if device.type == "cuda" else None


def _may_be_a_seed(value: Value, function: Graph) -> bool:
    touching = [value.node] if value.node else [node for node in function.nodes if value in node.operands]
    return bool(touching) and all(node.target in facts.ATTENTIONS for node in touching)


def _may_wait(node: Node) -> bool:
    if node.target == graph.CALL:
        return not node.name.startswith("triton.")
    if node.overload in (facts.aten.index.Tensor, facts.aten.index_put_.default):
        return any(index and index.layout.dtype in (torch.bool, torch.uint8) for index in node.args[1])
    return not _SYNCING.isdisjoint(getattr(node.overload, "tags", ())) or "linalg" in node.name


def build_programs(module: Module, objects: Sequence[Any]) -> dict[str, Program]:
    """A program for each function. Their kernels start to compile in the background."""
    kernels = {
        name: {node: Kernel(node, partial(fallback.in_pytorch, node)) for node in function.nodes if node.body}
        for name, function in module.functions.items()
    }
    Kernel.prepare([kernel for each in kernels.values() for kernel in each.values()])
    return {name: Program(name, function, objects, kernels[name]) for name, function in module.functions.items()}
