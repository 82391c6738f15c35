"""Gives a traced call the arguments and results of the exported functions, with their names, on the target device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusecut.codegen.standalone.errors import ExportError
from fusecut.dialects.dtypes import KERNEL_DTYPES
from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Graph, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.frontend.export.capture import Captured
from fusecut.frontend.torch_api.aot import GradAOTOutput, InputMutationAOTOutput, PlainAOTInput

aten = torch.ops.aten
_ROLES = (signature.INPUT, signature.STATE, signature.PARAMETER, None, signature.TANGENT)


@dataclass(frozen=True)
class Boundary:
    function: Graph
    # For `forward`, and `backward` if there is one: the names of the results.
    results: dict[str, list[str]]
    # By the id of the tensor that was traced: its argument.
    inputs: dict[int, Value]
    # By name: the tensors that the inputs and the state start as, and the parameters.
    examples: dict[str, Tensor]
    parameters: dict[str, Tensor]


def boundary(captured: Captured, inputs: Sequence[Tensor], names: Mapping[int, str], device: str) -> Boundary:
    """`inputs` are the call's tensors. `names` has the module's name for a parameter or buffer, by its id."""
    function = captured.function
    described = dict(zip(captured.arguments, function.args))
    tensors = _tensors_of_arguments(captured)
    written = {described[each.mutated_input] for each in captured.results if isinstance(each, InputMutationAOTOutput)}

    by_id = {id(tensor): arg for arg, tensor in tensors.items()}
    for number, tensor in enumerate(inputs):
        if id(tensor) not in by_id:  # the call ignores it, but the module still takes it
            by_id[id(tensor)] = Value(Layout.contiguous(tensor.shape, tensor.dtype, device))
        arg = by_id[id(tensor)]
        arg.attrs, tensors[arg] = {attr.ROLE: signature.INPUT, attr.NAME: f"input{number}"}, tensor
    order = {key: number for number, key in enumerate([*map(id, inputs), *names])}
    tensors = dict(sorted(tensors.items(), key=lambda item: order.get(id(item[1]), len(order))))
    for number, (arg, tensor) in enumerate(tensors.items()):
        role = signature.STATE if arg in written else signature.PARAMETER
        arg.attrs = arg.attrs or {attr.ROLE: role, attr.NAME: names.get(id(tensor), f"captured{number}")}
        if arg.layout.opaque is not None or arg.layout.dtype not in KERNEL_DTYPES or not tensor.numel():
            raise ExportError(f"cannot export {arg.attrs['name']}: it is empty, not strided, or a {tensor.dtype}")
        if arg in written and not arg.layout.is_contiguous:
            raise ExportError(f"cannot export {arg.attrs['name']}: the call writes it, and it is not contiguous")

    ((name, count),) = Counter(arg.attrs[attr.NAME] for arg in tensors).most_common(1) or [("", 0)]
    if count > 1:
        raise ExportError(f"cannot export a parameter or buffer called {name}, which is the name of another argument")

    results = _name_results(captured, described, list(tensors))
    function.args = sorted(
        dict.fromkeys([*tensors, *function.args]), key=lambda a: _ROLES.index(a.attrs.get(attr.ROLE))
    )
    _move(function, device)
    examples, parameters = dict[str, Tensor](), dict[str, Tensor]()
    for arg, tensor in tensors.items():
        if signature.role(arg) == signature.STATE:
            arg.attrs[attr.NAME] = f"state.{arg.attrs['name']}"
        (parameters if signature.role(arg) == signature.PARAMETER else examples)[arg.attrs[attr.NAME]] = tensor
    return Boundary(function, results, {id(tensor): by_id[id(tensor)] for tensor in inputs}, examples, parameters)


def _tensors_of_arguments(captured: Captured) -> dict[Value, Tensor]:
    """Constants become arguments too."""
    function, tensors = captured.function, {}
    for described, arg in zip(captured.arguments, function.args):
        if signature.role(arg) != signature.TANGENT and arg.layout:
            if not isinstance(described, PlainAOTInput):
                raise ExportError("cannot export a call that has effects, tensor subclasses, or writes shared storage")
            tensors[arg] = captured.inputs[described.idx]
    constants = [node for node in function.nodes if node.target == graph.CONSTANT and node.result.nbytes]
    for node in constants:
        function.nodes.remove(node)
        tensors[node.result], node.result.node = captured.examples.objects[node.attrs[attr.OBJECT]], None
    return tensors


def _name_results(captured: Captured, described: Mapping[Any, Value], order: list[Value]) -> dict[str, list[str]]:
    """Puts the call's results first, then new values of what it writes, then gradients in their arguments' order."""
    function = captured.function
    outputs: dict[str, Value] = {}
    updates: dict[Value, Value] = {}
    gradients: dict[Value, Value] = {}
    names = {}
    for result, value in zip(captured.results, function.outputs):
        if isinstance(result, InputMutationAOTOutput):
            updates[described[result.mutated_input]] = value
        elif isinstance(result, GradAOTOutput) and value is not None:
            gradients[described[result.grad_of]] = value
        elif value is not None:
            names[result] = f"tangent{len(outputs)}"
            if value.layout.opaque is None and value.layout.numel == 0:
                raise ExportError(f"cannot export output{len(outputs)}: it is empty")
            outputs[f"output{len(outputs)}"] = _without_copy(value)
    for argument, arg in described.items():
        if signature.role(arg) == signature.TANGENT:
            if argument.output not in names:
                raise ExportError("cannot export a call that writes an input which needs a gradient")
            arg.attrs = {attr.ROLE: signature.TANGENT, attr.NAME: names[argument.output]}

    outputs |= {f"new.{arg.attrs['name']}": updates[arg] for arg in order if arg in updates}
    backward = {f"grad.{arg.attrs['name']}": gradients[arg] for arg in order if arg in gradients}
    function.outputs = [*outputs.values(), *backward.values()]
    if not signature.has_backward(function):
        return {"forward": list(outputs)}
    function.attrs[attr.FORWARD_OUTPUTS] = len(outputs)
    return {"forward": list(outputs), "backward": list(backward)}


def _without_copy(result: Value) -> Value:
    """Each result was cloned to be contiguous, which most are already."""
    node = result.node
    if node and node.target == aten.clone.default and node.args[0].layout.is_contiguous and node.args[0].root.node:
        return node.args[0]
    return result


def _move(function: Graph, device: str) -> None:
    for value in function.values():
        if value.layout:
            value.layout = replace(value.layout, device=device)
    for node in function.nodes:
        node.args = [torch.device(device) if isinstance(arg, torch.device) else arg for arg in node.args]
        if attr.WINDOW in node.attrs:
            node.attrs[attr.WINDOW] = replace(node.window, device=device).text(with_sizes=True)
