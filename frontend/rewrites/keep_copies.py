"""keep-copies: keeps a `reshape` or `contiguous` of an input with gaps the copy that it is in eager.

    y = x.reshape(-1)        ->      y = x.clone(memory_format=torch.contiguous_format).reshape(-1)

Functionalization replaces a written input by a tensor without gaps. These ops would return a view of that one, and a
write to either would then show in the other.
"""

from __future__ import annotations

import torch
from torch import fx

from fusecut.frontend.graphs.dynamo_graph import called, may_have_gaps
from fusecut.frontend.graphs.storage import storage_of
from fusecut.frontend.rewrites.context import Context

_RESHAPES = ("reshape", "reshape_as", "flatten", "ravel")


def run(gm: fx.GraphModule, context: Context) -> None:
    inputs = (node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder"))
    storages = {storage_of(example) for example in inputs if storage_of(example) and may_have_gaps(example)}
    for node in list(gm.graph.nodes) if storages else ():
        name = called(node)
        if name not in (*_RESHAPES, "contiguous") or not node.args or not isinstance(operand := node.args[0], fx.Node):
            continue
        source = storage_of(operand.meta.get("example_value"))
        if source not in storages or source == storage_of(node.meta.get("example_value")):
            continue
        order = {"memory_format": node.kwargs.get("memory_format", torch.contiguous_format)}
        with gm.graph.inserting_before(node):
            copy = gm.graph.call_method("clone", (operand,), order)
        copy.meta = dict(node.meta)
        node.update_arg(0, copy)
