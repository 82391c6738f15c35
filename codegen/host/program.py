"""Host programs: what runs a function of the final IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch

from fusecut.codegen.backends.base import Launchable
from fusecut.codegen.host import fallback
from fusecut.codegen.host.plan import HostPlan
from fusecut.codegen.host.writer import write_function
from fusecut.codegen.iree import compiler
from fusecut.dialects import facts
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Graph, Module, Node, Value


class Program:
    """`run(args)` empties the list that it is given, so that each argument is freed after its last use."""

    run: Callable[[list[Any]], list[Any]]

    def __init__(
        self,
        name: str,
        plan: HostPlan,
        objects: Sequence[Any],
        kernels: Mapping[Node, Launchable],
        callees: Mapping[str, Program],
    ) -> None:
        self.name, self.plan, self.graph, self.kernels, self.callees = name, plan, plan.function, kernels, callees
        runs = {callee: program.run for callee, program in callees.items()}
        # Only the arguments of forward are covered by Dynamo's guards.
        self.source, self.run = write_function(name, plan, objects, kernels, name == "forward", runs)

    def plans(self) -> list[HostPlan]:
        """Those of this program and of all that it calls."""
        return [self.plan, *(plan for program in self.callees.values() for plan in program.plans())]

    @cached_property
    def gpu(self) -> int | None:
        """The one GPU on which equal sizes queue the same work, without waiting, as a CUDA graph requires, if any."""
        if not self.uses_a_gpu or self.why_not_captured():
            return None
        return next(iter(self._devices)).index or 0

    @cached_property
    def _devices(self) -> set[torch.device]:
        # Attention's seeds are on the CPU, except during capture.
        return {
            torch.device(value.layout.device)
            for plan in self.plans()
            for value, touching in _makers_or_readers(plan.function).items()
            if value.layout and (value.layout.is_cuda or not _may_be_a_seed(value, touching))
        }

    @cached_property
    def uses_a_gpu(self) -> bool:
        return any(device.type == "cuda" for device in self._devices)

    def why_not_captured(self) -> str | None:
        plans = self.plans()
        if any(value.layout and value.layout.opaque is not None for plan in plans for value in plan.function.values()):
            return "a tensor's size depends on data, or it is not a plain strided tensor"
        if len(self._devices) > 1:
            return "it has tensors on the CPU or on another device"
        if any(arg.kind == "float" for arg in self.graph.args):
            return "it takes a Python float"
        steps = (step for plan in plans for step in plan.steps if not step.backend.can_capture(step.node))
        return next((f"`{step.node.name}` may wait for the device or do work on the host" for step in steps), None)


def _makers_or_readers(function: Graph) -> dict[Value, list[Node]]:
    """The op that makes each value, or those that read it if it is an argument."""
    found = {value: [value.node] if value.node else [] for value in function.values()}
    for node in function.nodes:
        for operand in node.operands:
            found[operand] += [] if operand.node else [node]
    return found


def _may_be_a_seed(value: Value, touching: list[Node]) -> bool:
    if value.kind == "journal":  # what it holds is true of one capture, and forward and backward get one each
        return False
    return bool(touching) and all(node.target in facts.ATTENTIONS or node.target == graph.INVOKE for node in touching)


@compiler.stopping_on_ctrl_c()
def build_programs(module: Module, objects: Sequence[Any]) -> dict[str, Program]:
    """A program for each function. Their kernels start to compile in the background."""
    plans = {name: HostPlan(function, module.target) for name, function in module.functions.items()}
    kernels: dict[str, dict[Node, Launchable]] = {name: {} for name in plans}
    for name, step in ((name, step) for name, plan in plans.items() for step in plan.steps):
        if kernel := step.backend.generate(step.node, module.target, partial(fallback.in_pytorch, step.node)):
            kernel.prepare()
            kernels[name][step.node] = kernel

    @cache
    def program(name: str) -> Program:
        callees = {callee: program(callee) for node in module.functions[name].nodes for callee in node.callees}
        return Program(name, plans[name], objects, kernels[name], callees)

    return {name: program(name) for name in module.functions}
