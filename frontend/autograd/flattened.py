"""Absent tangents and gradients in a graph whose tensor subclasses, such as DTensors, AOTAutograd has taken apart.

It can neither take None apart nor put a subclass together from None. So stand-ins cross it in both directions.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend.graphs.joint_graph import is_tangent, outputs_of
from fusecut.frontend.torch_api.aot import PlainAOTOutput, TangentAOTInput
from fusecut.frontend.torch_api.tensors import is_traceable_wrapper_subclass
from fusecut.runtime.graphs.replayable import Run


def _whole(described: Any) -> Any:
    """Of a part of a subclass, the description of the subclass."""
    return _whole(described.base) if type(described).__name__.startswith("Subclass") else described


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _zeros_later(tensor: Any) -> Callable[[], Any]:
    """A maker of zeros like `tensor` that does not keep its elements alive."""
    if is_traceable_wrapper_subclass(tensor):
        names, context = tensor.__tensor_flatten__()
        parts = {name: _zeros_later(getattr(tensor, name)) for name in names}
        build, rest = type(tensor).__tensor_unflatten__, (context, tensor.shape, tensor.stride())
        return lambda: build({name: make() for name, make in parts.items()}, *rest)
    if _is_inexact(tensor):
        return partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return lambda: tensor


def _stands_for_none(gradient: Any) -> bool:
    if is_traceable_wrapper_subclass(gradient):
        return any(_stands_for_none(getattr(gradient, name)) for name in gradient.__tensor_flatten__()[0])
    return hasattr(gradient, "fusecut_stands_for_none")


@cache
def _let_none_pass(function: Any) -> None:
    """Autograd hands one of DTensor's own functions plain zeros in place of None, on which it would raise."""
    usual = function.backward

    def backward(ctx: Any, tangent: Any) -> Any:
        return (None,) * len(ctx.needs_input_grad) if type(tangent) is Tensor else usual(ctx, tangent)

    function.backward = staticmethod(backward)


class Flattened:
    def __init__(self, joint: fx.GraphModule, forward_outputs: int) -> None:
        tangents = [node.meta for node in joint.graph.find_nodes(op="placeholder") if is_tangent(node)]
        wholes = [_whole(each.get("desc")) for each in tangents]
        # The tangents that may be absent. And for those that are part of a result, its position.
        self.optional = [
            number
            for number, (each, whole) in enumerate(zip(tangents, wholes))
            if isinstance(whole, TangentAOTInput) and _is_inexact(each.get("val"))
        ]
        self.results = {
            number - len(tangents): wholes[number].output.idx
            for number in self.optional
            if wholes[number] is not tangents[number]["desc"] and type(wholes[number].output) is PlainAOTOutput
        }
        described = joint.graph.output_node().meta["desc"][forward_outputs:]
        self.stand_ins = {
            position: partial(torch.empty, [0] * value.dim(), dtype=value.dtype, device=value.device)
            for position, (node, each) in enumerate(zip(outputs_of(joint)[forward_outputs:], described))
            if _whole(each) is not each and isinstance(node, fx.Node) and _is_inexact(value := node.meta.get("val"))
        }
        self.is_needed = bool(self.stand_ins) or any(a is not b.get("desc") for a, b in zip(wholes, tangents))
        self.running = threading.local()
        if self.stand_ins and (api := sys.modules.get("torch.distributed.tensor._api")):
            _let_none_pass(api._FromTorchTensor)
            _let_none_pass(api.Redistribute)

    def note_results(self, node: Any, results: Sequence[Any]) -> None:
        node.subclass_results = {
            results[position].output_nr: (position, _zeros_later(results[position]))
            for position in self.results.values()
            if results[position].grad_fn is node
        }

    def outside(self, usual: Callable[..., Any], ctx: Any, *given: Any) -> Any:
        """Around AOTAutograd's backward. Newer releases pass it one list."""
        is_boxed = len(given) == 1 and isinstance(given[0], list)
        tangents = given[0] if is_boxed else list(given)
        if all(each is None for each in tangents):
            return (None,) * len(ctx.needs_input_grad)
        self.running.absent = absent = set()
        for number, (position, make) in ctx.subclass_results.items():
            if tangents[number] is None:
                tangents[number] = make()
                absent.add(position)
        try:
            gradients = usual(ctx, tangents) if is_boxed else usual(ctx, *tangents)
        finally:
            self.running.absent = ()
        return tuple(None if _stands_for_none(each) else each for each in gradients)

    def inside(self, backward: Run, args: list[Any]) -> list[Any]:
        """Around our own."""
        for place, position in self.results.items():
            if position in getattr(self.running, "absent", ()):
                args[place] = None
        gradients = backward(args)
        for position, make in self.stand_ins.items():
            if gradients[position] is None:
                gradients[position] = make()
                gradients[position].fusecut_stands_for_none = True
        return gradients
