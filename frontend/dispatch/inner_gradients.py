"""Graphs that call `torch.autograd.grad` themselves, which Dynamo captures under its setting `trace_autograd_ops`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend import record
from fusecut.frontend.dispatch.compilation import Compilation
from fusecut.frontend.dispatch.double_backward import refuse_custom_functions
from fusecut.frontend.dispatch.late import Compiled
from fusecut.frontend.graphs.dynamo_graph import argument, example, with_bodies

LEAVES_THE_GRAPH = "it calls `autograd.grad`, and an input has a history or a hook that eager's call might reach"


def calls(gm: fx.GraphModule) -> list[fx.Node]:
    return [node for module in with_bodies(gm) for node in module.graph.nodes if node.target is torch.autograd.grad]


def check(gm: fx.GraphModule) -> None:
    if any(argument(call, 4, "create_graph", False) for call in calls(gm)):
        refuse_custom_functions(gm)


def around(compiled: Compiled, compilation: Compilation) -> Compiled:
    """The trace takes each input for a leaf without hooks, and Dynamo guards neither fact.

    An input may have a history if it is all that the calls differentiate by, as they then stop at it.
    """
    if not calls(gm := compilation.gm):
        return compiled
    ends: set[int] = set()  # by their examples, since an op such as `to` may return its operand
    for call in calls(gm):
        fx.map_arg(argument(call, 1, "inputs"), lambda node: ends.add(id(example(node))))
    inputs = [id(example(node)) for node in gm.graph.find_nodes(op="placeholder")]
    must_be_leaves = [ends != {each} and not ends.isdisjoint(inputs) for each in inputs]

    def run(*args: Any) -> Any:
        for arg, must_be_leaf in zip(args, must_be_leaves):
            if isinstance(arg, Tensor) and (arg._backward_hooks or (must_be_leaf and not arg.is_leaf)):
                record.uncompiled(LEAVES_THE_GRAPH)
                return compilation.uncompiled(*args)
        return compiled(*args)

    return run
