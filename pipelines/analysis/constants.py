"""Works out values that follow from constants alone, with PyTorch's kernels on the CPU."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Node, Value


def result_of(node: Node, known: Mapping[Value, Tensor]) -> Tensor:
    """For one of ATen's ops with fixed sizes. `known` has its operands' roots, with the strides of their layouts."""
    views = {x: known[x.root].as_strided(x.layout.sizes, x.layout.strides, x.offset) for x in node.operands}  # type: ignore[arg-type]
    given = dict(zip((each.name for each in node.target._schema.arguments), graph.remap(node.args, views)))
    with torch.autocast("cpu", enabled=False):
        found = node.target(**given | ({"device": torch.device("cpu")} if "device" in given else {}))
    return found.new_empty_strided(node.result.layout.sizes, node.result.layout.strides).copy_(found)
