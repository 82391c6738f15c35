"""Puts back the assignments to `.data` that Dynamo has written as something else."""

from __future__ import annotations

import torch
from torch import fx

from fusecut.frontend.graphs.dynamo_graph import called, with_bodies


def assign_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    tensor.data = data
    return tensor


def restore_data_assignments(gm: fx.GraphModule) -> None:
    """Dynamo writes `tensor.data = ...` as `set_`, after which the tensor's earlier uses give it no gradient."""
    for module in with_bodies(gm):
        for node in [node for node in module.graph.nodes if called(node) == "_lower_version_count_by_1"]:
            node.args[0].target = assign_data
            module.graph.erase_node(node)
            module.recompile()
