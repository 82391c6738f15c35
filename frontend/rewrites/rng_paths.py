"""rng-paths: names each place from which a region, a branch or a loop is run, before autograd traces its body again.

    y = cond(p, left, right, (x,))          ->      y = cond(p, left, right, (x, site()))
                                                    site()
    def left(x): ...                                def left(x, path): enter(path, None, 0); ...; leave()

PyTorch differentiates these ops by tracing the body again for backward, where a dropout would draw a new mask. The path
is an ordinary operand, so autograd hands backward the one that forward had, and a loop carries its iteration number for
the same purpose. The importer turns both into counters. Run uncompiled, the three ops do nothing.
"""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend.graphs.control_flow import CONTROL_FLOW, has_control_flow
from fusecut.frontend.graphs.dynamo_graph import in_order
from fusecut.frontend.importer.markers import ENTER, LEAVE, SITE, nothing
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.torch_api.dynamo import detect_fake_mode
from fusecut.frontend.torch_api.patches import HOPS


def run(gm: fx.GraphModule, context: Context) -> None:
    if has_control_flow(gm):
        _Namer().edit(gm)


def _copied(gm: fx.GraphModule) -> fx.GraphModule:
    twin = fx.GraphModule(gm, copy.deepcopy(gm.graph))
    twin.meta.update(gm.meta)
    return twin


def _is_named(node: fx.Node) -> bool:
    return any(operand.target is SITE for operand in node.all_input_nodes)


class _Namer:
    def __init__(self) -> None:
        self.fake_mode = detect_fake_mode()
        # A repeated region stays one graph.
        self.regions: dict[fx.GraphModule, fx.GraphModule] = {}

    def described(self, node: fx.Node) -> fx.Node:
        if self.fake_mode:
            with self.fake_mode:
                node.meta["example_value"] = nothing()
        return node

    def call(self, graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
        return self.described(graph.call_function(target, args))

    def edit(self, gm: fx.GraphModule) -> None:
        replaced: dict[str, fx.GraphModule] = {}
        for node in list(gm.graph.nodes):
            attributes = [arg.target for arg in node.all_input_nodes if arg.op == "get_attr"]
            found = {name: operator.attrgetter(name)(gm) for name in attributes}
            bodies = {name: body for name, body in found.items() if isinstance(body, fx.GraphModule)}
            if node.target not in CONTROL_FLOW:
                for name in (name for name, body in bodies.items() if has_control_flow(body)):
                    self.edit(replaced.setdefault(name, _copied(bodies[name])))
            elif not _is_named(node) and not node.kwargs.get("mutated_arg_indices"):
                replaced.update(self.name(node, bodies))
        for name, body in replaced.items():
            gm.add_submodule(name, body)
        gm.recompile()

    def name(self, node: fx.Node, bodies: dict[str, fx.GraphModule]) -> dict[str, fx.GraphModule]:
        """Passes the op its path, and returns the bodies that take it."""
        graph = node.graph
        with graph.inserting_after(node):
            self.call(graph, SITE)
        with graph.inserting_before(node):
            path = self.call(graph, SITE)
            if node.target is HOPS.while_loop:
                condition, step, carried, rest = node.args
                node.args = condition, step, (*carried, self.call(graph, nothing)), (*rest, path)
                names = enumerate([condition.target, step.target])
                return {name: self.loop_body(bodies[name], part, len(carried)) for part, name in names}
        if node.target is HOPS.cond:
            node.args = (*node.args[:3], (*node.args[3], path))
            return {name: self.body(body, part) for part, (name, body) in enumerate(bodies.items())}
        # PyTorch caches its traces by the identifier, and has seen the old graph under the old one.
        region, identifier, *operands = node.args
        node.args = region, f"{identifier}_with_path", *operands, path
        if (old := bodies[region.target]) not in self.regions:
            self.regions[old] = self.body(old, 0)
        return {region.target: self.regions[old]}

    def body(self, old: fx.GraphModule, part: int) -> fx.GraphModule:
        graph = (gm := _copied(old)).graph
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            self.call(graph, ENTER, self.described(graph.placeholder("fusecut_path")), None, part)
        with graph.inserting_before(graph.output_node()):
            self.call(graph, LEAVE)
        self.edit(gm)
        return gm

    def loop_body(self, old: fx.GraphModule, part: int, count: int) -> fx.GraphModule:
        """Part 0 is the condition and part 1 the step, which counts the iterations."""
        graph = (gm := self.body(old, part)).graph
        arguments = graph.find_nodes(op="placeholder")
        with graph.inserting_before(arguments[count]):
            iteration = self.described(graph.placeholder("fusecut_iteration"))
        (enter,) = graph.find_nodes(op="call_function", target=ENTER)
        enter.update_arg(1, iteration)
        if part == 1:
            with graph.inserting_before(enter):
                for carried in arguments[:count]:
                    _keep_memory_order(carried)
            with graph.inserting_before(output := graph.output_node()):
                output.args = ((*output.args[0], self.call(graph, operator.add, iteration, 1)),)
        gm.recompile()
        return gm


def _keep_memory_order(carried: fx.Node) -> None:
    """Backward takes a carried tensor from a contiguous stack, and draws follow the order in memory."""
    example = carried.meta.get("example_value")
    if isinstance(example, Tensor) and example.layout == torch.strided and not example.is_contiguous():
        restored = carried.graph.call_function(in_order, (carried, example.dim_order()))
        restored.meta["example_value"] = example
        carried.replace_all_uses_with(restored, lambda user: user is not restored)
