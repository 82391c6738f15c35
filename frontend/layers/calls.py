"""Puts a call in the place of each repeated stretch, and its body in the place of the call once all is traced.

The importer then sees the ops that a trace of the whole graph would give, so no pass knows of layers.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, fx

from fusecut.frontend.graphs import control_flow
from fusecut.frontend.graphs.dynamo_graph import copy_of, example
from fusecut.frontend.importer.markers import marker
from fusecut.frontend.layers import body, stretches
from fusecut.frontend.layers.body import Body, new_like
from fusecut.frontend.layers.stretches import Stretch, described
from fusecut.frontend.rewrites.ties import StandsForOps

# Its name among the rewrites and passes that can be left out.
LAYERS = "repeated-layers"
_bodies: WeakValueDictionary[int, Body] = WeakValueDictionary()
_calls = count()


def _like(nodes: Iterable[fx.Node]) -> list[Tensor]:
    return [new_like(node.meta["val"]) for node in nodes]


_FORWARD = fx.node.has_side_effect(
    marker("layer", "int call, Tensor[] inputs", fake=lambda call, _: _like(_bodies[call].results), results="Tensor[]")
)
_BACKWARD = marker(
    "layer_backward",
    "int call, Tensor?[] tangents",
    fake=lambda call, *_: _like(_bodies[call].gradients.values()),
    results="Tensor[]",
)


class Misfit(Exception):
    """These calls got other layouts than their body was traced for, or no gradient for some result."""

    def __init__(self, calls: Collection[int]) -> None:
        self.calls = calls


class _Call(StandsForOps):
    @staticmethod
    def forward(ctx: Any, call: int, *inputs: Any) -> tuple[Tensor, ...]:
        results = _FORWARD(call, [each for each in inputs if isinstance(each, Tensor)])
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for n, each in enumerate(results) if n not in _bodies[call].tangents))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        traced = _bodies[ctx.call]
        found = dict(zip(traced.gradients, _BACKWARD(ctx.call, [tangents[n] for n in traced.tangents])))
        return None, *map(found.get, range(len(traced.inputs)))


def _run(call: int, *inputs: Any) -> tuple[Tensor, ...]:
    return _Call.apply(call, *inputs)


class Layers:
    def __init__(self, gm: fx.GraphModule, fake_mode: Any) -> None:
        self.original = gm
        self.calls: dict[int, tuple[Stretch, Body]] = {}
        for kind in stretches.repeated(gm) if fake_mode and not control_flow.has_control_flow(gm) else ():
            if traced := body.traced(kind[0], fake_mode):
                self.calls |= {next(_calls): (stretch, traced) for stretch in kind}
        _bodies.update((call, traced) for call, (_, traced) in self.calls.items())

    def summary(self) -> str:
        kinds = len({id(traced) for _, traced in self.calls.values()})
        return f"{len(self.calls)} stretches share {kinds} trace{'s' * (kinds > 1)}" if kinds else ""

    def drop(self, calls: Collection[int]) -> None:
        self.calls = {call: each for call, each in self.calls.items() if call not in calls}

    def with_calls(self) -> fx.GraphModule:
        if not self.calls:
            return self.original
        gm = copy_of(self.original)
        copies = dict(zip(self.original.graph.nodes, gm.graph.nodes))
        for call, (stretch, _) in self.calls.items():
            with gm.graph.inserting_before(copies[stretch.nodes[0]]):
                made = gm.graph.call_function(_run, (call, *(copies[node] for node in stretch.inputs)))
                for number, node in enumerate(stretch.outputs):
                    copies[node].replace_all_uses_with(
                        result := gm.graph.call_function(operator.getitem, (made, number))
                    )
                    result.meta["example_value"] = example(node)
            for node in reversed(stretch.nodes):
                gm.graph.erase_node(copies[node])
            copies.update(zip(stretch.outputs, made.users))
        gm.recompile()
        return gm

    def expand(self, functional: fx.GraphModule) -> None:
        """Raises Misfit. The graph is for the importer, and can no longer run."""
        nodes = [node for node in functional.graph.nodes if node.target in (_FORWARD, _BACKWARD)]
        if misfits := {node.args[0] for node in nodes if not self._fits(node)}:
            raise Misfit(misfits)
        checkpoints = count(1 + max((node.meta.get("ac_graph_id") or 0 for node in functional.graph.nodes), default=0))
        copiers = {call: _Copier(functional, traced, checkpoints) for call, (_, traced) in self.calls.items()}
        for node in nodes:
            traced = self.calls[node.args[0]][1]
            if node.target is _FORWARD:
                copiers[node.args[0]].replace(node, self._given(node), traced.forward, traced.results)
            else:
                copiers[node.args[0]].replace(node, self._given(node), traced.backward, [*traced.gradients.values()])

    def _given(self, node: fx.Node) -> dict[fx.Node, fx.Node | None]:
        traced = self.calls[node.args[0]][1]
        tensors = [each for each in traced.inputs if isinstance(each.meta["val"], Tensor)]
        return dict(zip(tensors if node.target is _FORWARD else traced.tangents.values(), node.args[1], strict=True))

    def _fits(self, node: fx.Node) -> bool:
        pairs = self._given(node).items()
        return all(given and described(given.meta["val"]) == described(arg.meta["val"]) for arg, given in pairs)


class _Copier:
    def __init__(self, into: fx.GraphModule, traced: Body, checkpoints: count[int]) -> None:
        self.into, self.traced, self.checkpoints = into, traced, checkpoints
        self.copies: dict[fx.Node, Any] = {}
        self.numbers: dict[int, int] = {}

    def replace(self, call: fx.Node, given: Mapping[fx.Node, Any], nodes: Sequence[fx.Node], results: Any) -> None:
        graph, is_forward = self.into.graph, call.target is _FORWARD
        self.copies |= given
        with graph.inserting_before(call):
            for size in (each for each in self.traced.inputs if each not in self.copies):
                self.copies[size] = graph.call_function(operator.pos)  # the importer reads a size from its example
                self.copies[size].meta["val"] = size.meta["val"]
            for node in nodes:
                self.copy(node).meta["partitioner_tag"] = "is_forward" if is_forward else "is_backward"
        own = set(nodes)
        for user in list(call.users):
            result = results[user.args[1]]
            if result in own:  # or it would seem to share storage with the same result of the layer before
                self.copies[result].meta["val"] = user.meta["val"]
            user.replace_all_uses_with(self.copies[result])
            graph.erase_node(user)
        graph.erase_node(call)

    def copy(self, node: fx.Node) -> fx.Node:
        self.copies[node] = copy = self.into.graph.node_copy(node, self.copies.__getitem__)
        if node.op == "get_attr":
            copy.target = f"{node.target}_of_{id(self.traced)}"
            setattr(self.into, copy.target, getattr(self.traced.gm, node.target))
        if (checkpoint := node.meta.get("ac_graph_id")) is not None:
            if checkpoint not in self.numbers:
                self.numbers[checkpoint] = next(self.checkpoints)
            copy.meta["ac_graph_id"] = self.numbers[checkpoint]
        return copy
