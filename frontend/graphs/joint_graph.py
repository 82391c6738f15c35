"""Reads the joint graph that AOTAutograd traces."""

from __future__ import annotations

from typing import Any

from torch import fx

from fusecut.frontend.torch_api.tensors import tree_leaves


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def outputs_of(gm: fx.GraphModule) -> list[Any]:
    return tree_leaves(gm.graph.find_nodes(op="output")[0].args)


def backward_nodes(gm: fx.GraphModule, results: list[Any], tangents: list[fx.Node]) -> set[fx.Node]:
    needed = {output for output in results if isinstance(output, fx.Node)}
    for node in reversed(gm.graph.nodes):
        if node in needed or node.meta.get("partitioner_tag") == "must_be_in_forward":
            needed.update(node.all_input_nodes)
    backward = set(tangents)
    tags = [node.meta.get("partitioner_tag") for node in gm.graph.nodes]
    end_of_forward = max((position for position, tag in enumerate(tags) if tag == "is_forward"), default=len(tags))
    for position, (node, tag) in enumerate(zip(gm.graph.nodes, tags)):
        # The backward of an `autograd.Function` carries no tags.
        is_late = tag is None and position > end_of_forward
        tagged = is_late or tag in ("is_backward", "must_be_in_backward")
        if (
            node not in needed
            and node.op != "placeholder"
            and (tagged or not backward.isdisjoint(node.all_input_nodes))
        ):
            backward.add(node)
    return backward
