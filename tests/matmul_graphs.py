"""Builds joint functions for the passes over matmuls, and runs them op by op in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from fusecut.dialects.ir import graph, graph as ir_ops
from fusecut.dialects.ir.graph import Graph, Module, Node, Value, remap
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.options import Options
from fusecut.pipelines.passes import simplify

aten = torch.ops.aten
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def with_gradients(function: Callable[..., Any], *args: Tensor) -> list[Tensor]:
    """The results of a function under autocast, then the gradients of the first result's sum."""
    with torch.autocast(DEVICE, torch.bfloat16):
        results = function(*args)
    results = [results] if isinstance(results, Tensor) else list(results)
    leaves = [arg for arg in args if arg.requires_grad]
    return results + (list(torch.autograd.grad(results[0], leaves, torch.ones_like(results[0]))) if leaves else [])


def joint(function: Callable[..., Any], *args: Tensor, device: str = "cuda:0") -> Module:
    """The simplified joint function, with layouts that name `device` wherever the arguments really are."""
    table = {op: rule for op, rule in core_aten_decompositions().items() if "scaled_dot" not in str(op)}
    traced = make_fx(lambda *a: with_gradients(function, *a), table, tracing_mode="fake")(*args)
    count = len(traced.graph.output_node().args[0]) - sum(arg.requires_grad for arg in args)
    last = max(traced.graph.output_node().args[0][:count])
    return Module({"joint": imported(traced.graph, count, lambda node: node > last, device)})


def imported(traced: fx.Graph, count: int, is_backward: Callable[[fx.Node], bool], device: str) -> Graph:
    def value_of(tensor: Any, offset: int = 0) -> Value:
        if not isinstance(tensor, Tensor):
            return Value("any")
        return Value(Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, device, offset))

    function = Graph([], [], [], {"forward_outputs": count})
    values: dict[fx.Node, Any] = {}
    for node in traced.nodes:
        found = node.meta.get("val")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            function.args.append(values.setdefault(node, value_of(found)))
        elif node.op == "output":
            function.outputs = list(args[0])
        elif node.target is getitem:
            values[node] = args[0][args[1]]
        else:
            rest = node.target._schema.arguments[len(args) :]
            args = [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]
            args = [list(arg) if isinstance(arg, list) else arg for arg in args]
            attrs = {"origin": "backward"} if is_backward(node) else {}
            if node.target in (aten.split_with_sizes.default, aten.split.Tensor, aten.unbind.int):
                start = node.args[0].meta["val"].storage_offset()
                values[node] = [value_of(piece, piece.storage_offset() - start) for piece in found]
                function.nodes += [Node(graph.VIEW, args[:1], [piece], attrs) for piece in values[node]]
                continue
            if isinstance(found, tuple | list):
                results = values[node] = [value_of(tensor) for tensor in found]
            else:
                is_view = node.target in graph.VIEWS
                offset = found.storage_offset() - node.args[0].meta["val"].storage_offset() if is_view else 0
                results = [values.setdefault(node, value_of(found, offset))]
            function.nodes.append(Node(node.target, args, results, attrs))
    simplify.run(Module({"joint": function}), Options())
    return function


def evaluate(function: Graph, args: Sequence[Tensor]) -> list[Tensor]:
    """Gives each value exactly the layout that it claims, so that a wrong layout gives wrong numbers."""
    values: dict[Value, Any] = {value: arg.detach() for value, arg in zip(function.args, args, strict=True)}
    for node in function.nodes:
        assert all(operand in values for operand in node.operands), f"{node} comes before one of its operands"
        given = remap(node.args, values)
        if node.is_view:
            layout = node.result.layout
            values[node.result] = given[0].as_strided(
                layout.sizes, layout.strides, given[0].storage_offset() + layout.offset
            )
            if node.target != graph.VIEW:
                assert _layout(_call(node, given), layout).addresses_like(layout), f"{node} misstates its layout"
            continue
        results = _call(node, given)
        for value, result in zip(node.results, [results] if isinstance(results, Tensor) else results):
            if layout := value.layout:
                assert (result.shape, result.dtype) == (layout.sizes, layout.dtype), f"{node} misstates its type"
                stored = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=result.device)
                result = stored.copy_(result)
            values[value] = result
    return remap(function.outputs, values)


def _layout(tensor: Tensor, like: Layout) -> Layout:
    return replace(like, sizes=tuple(tensor.shape), strides=tensor.stride())


def _call(node: Node, args: Sequence[Any]) -> Any:
    if node.target == ir_ops.MATMUL:
        left, right, summand = args
        return (left.float() @ right.float() + (0 if summand is None else summand)).to(node.result.layout.dtype)
    named = list(zip(node.target._schema.arguments, args, strict=True))
    keywords = {a.name: DEVICE if a.name == "device" else value for a, value in named if a.kwarg_only}
    return node.target(*(value for a, value in named if not a.kwarg_only), **keywords)
