"""Traces one stretch by itself, forward and backward."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.dialects.ir import graph as ir
from fusecut.frontend import tracing
from fusecut.frontend.graphs.dynamo_graph import example, extent_of, is_plain
from fusecut.frontend.graphs.joint_graph import backward_nodes, outputs_of
from fusecut.frontend.graphs.storage import storage_of
from fusecut.frontend.importer.builder import SPLITS
from fusecut.frontend.layers.stretches import Stretch
from fusecut.frontend.rewrites.ties import tie_gradients
from fusecut.frontend.torch_api.aot import (
    GradAOTOutput,
    PlainAOTInput,
    PlainAOTOutput,
    TangentAOTInput,
    aot_module_simplified,
)
from fusecut.frontend.torch_api.tensors import enable_python_dispatcher, tree_leaves


@dataclass(frozen=True)
class Body:
    """A functional graph. `tangents` and `gradients` go by the position of their result and of their input."""

    gm: fx.GraphModule
    inputs: list[fx.Node]
    results: list[fx.Node]
    tangents: dict[int, fx.Node]
    gradients: dict[int, fx.Node]
    forward: list[fx.Node]
    backward: list[fx.Node]


def new_like(value: Tensor) -> Tensor:
    """A tensor with the same layout and storage of its own. Call it under a fake mode."""
    made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    if isinstance(offset := value.storage_offset(), int) and offset == 0:
        return made
    return made.new_empty(offset + extent_of(value)).as_strided(value.shape, value.stride(), offset)


def traced(stretch: Stretch, fake_mode: Any) -> Body | None:
    """None if it must be traced in its place."""
    with fake_mode, enable_python_dispatcher():
        given = list(map(example, stretch.inputs))
        inputs = [new_like(x).requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in given]
    gm = _outlined(stretch)
    try:
        with stretch.mode.entered():
            settings = {"partition_fn": tracing.stop, "keep_inference_input_mutations": True}
            tracing.trace(gm, lambda: aot_module_simplified(gm, inputs, tracing.stop, **settings))
    except tracing.Traced as outcome:
        return _body_of(outcome.args[0], len(stretch.outputs))
    except RuntimeError:  # the trace of the whole graph meets it again, and tells whose fault it is
        pass
    return None


def _outlined(stretch: Stretch) -> fx.GraphModule:
    graph = fx.Graph()
    inputs = [graph.placeholder(f"input_{number}") for number in range(len(stretch.inputs))]
    copies: dict[fx.Node, fx.Node] = {}

    def operand(user: fx.Node, node: fx.Node) -> fx.Node:
        if (user, node) in stretch.uses:
            return inputs[stretch.uses[user, node]]
        return copies[node] if node in copies else graph.node_copy(node)

    for node in stretch.nodes:
        copies[node] = graph.node_copy(node, partial(operand, node))
    results, whole = tuple(copies[node] for node in stretch.outputs), stretch.nodes[0].graph
    if whole.find_nodes(op="call_function", target=tie_gradients):
        graph.call_function(tie_gradients, results)
    graph.output(results)
    return fx.GraphModule(whole.owning_module, graph)


def _body_of(gm: fx.GraphModule, count: int) -> Body | None:
    placeholders, outputs = gm.graph.find_nodes(op="placeholder"), outputs_of(gm)
    inputs = [node for node in placeholders if type(node.meta["desc"]) is PlainAOTInput]
    tangents, gradients = dict[int, fx.Node](), dict[int, fx.Node]()
    for node in placeholders[len(inputs) :]:
        described = node.meta["desc"]
        if type(described) is not TangentAOTInput or type(described.output) is not PlainAOTOutput:
            return None
        tangents[described.output.idx] = node
    descriptions = gm.graph.output_node().meta["desc"]
    if list(descriptions[:count]) != [PlainAOTOutput(number) for number in range(count)]:
        return None
    for described, node in zip(descriptions[count:], outputs[count:]):
        if node is not None and (type(described) is not GradAOTOutput or not is_plain(node.meta["val"])):
            return None
        gradients |= {} if node is None else {described.grad_of.idx: node}
    border = {storage_of(node.meta.get("val")) for node in (*placeholders, *filter(None, outputs))} - {None}
    nodes = [node for node in gm.graph.nodes if node.op not in ("placeholder", "output")]
    if not all(_can_be_copied(node, gm, border) for node in nodes) or (tangents and not gradients):
        return None
    late = backward_nodes(gm, outputs[:count], list(tangents.values())) if tangents else set()
    halves = [node for node in nodes if node not in late], [node for node in nodes if node in late]
    return Body(gm, inputs, outputs[:count], tangents, gradients, *halves)


def _can_be_copied(node: fx.Node, gm: fx.GraphModule, border: set[Any]) -> bool:
    """The copies share their examples, so no symbol may be made here, nor an alias be known only by its storage."""
    if node.op == "get_attr":
        return isinstance(getattr(gm, node.target), Tensor)
    if node.meta.get("unbacked_bindings") or getattr(getattr(node.target, "_schema", None), "is_mutable", False):
        return False
    if node.target in ir.VIEWS or node.target in SPLITS or node.target is operator.getitem:
        return True
    return border.isdisjoint(_storages([node]) & _storages(node.all_input_nodes))


def _storages(nodes: Sequence[fx.Node]) -> set[Any]:
    return {storage_of(leaf) for node in nodes for leaf in tree_leaves(node.meta.get("val"))}
