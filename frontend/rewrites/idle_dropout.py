"""idle-dropout: removes each dropout that needs no random numbers.

    y = dropout(x, 0.1, training=False)     ->      y = x

Eager returns the input itself where nothing is dropped, and draws nothing where all is. Traced, the first would be a
copy and the second would move the generator.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import fx

from fusecut.frontend.graphs.dynamo_graph import SAME_STORAGE, example, with_bodies
from fusecut.frontend.rewrites.context import Context

# For each op, the name of its switch and whether that is on by default.
_SWITCHES = {
    **dict.fromkeys([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d], ("training", True)),
    **dict.fromkeys([F.alpha_dropout, F.feature_alpha_dropout], ("training", False)),
    **dict.fromkeys([torch.dropout, torch.feature_dropout], ("train", True)),
    **dict.fromkeys([torch.alpha_dropout, torch.feature_alpha_dropout], ("train", True)),
}


def run(gm: fx.GraphModule, context: Context | None = None) -> None:
    for graph in (module.graph for module in with_bodies(gm)):
        for node in [node for node in graph.nodes if node.op == "call_function" and node.target in _SWITCHES]:
            _remove_if_idle(node)


def _remove_if_idle(node: fx.Node) -> None:
    switch, default = _SWITCHES[node.target]
    given = dict(zip(("input", "p", switch, "inplace"), node.args)) | node.kwargs
    x, p, is_on = given["input"], given.get("p", 0.5), given.get(switch, default)
    if is_on is False or (isinstance(p, int | float) and p == 0):
        x.meta[SAME_STORAGE] = [*x.meta.get(SAME_STORAGE, ()), example(node)]
        node.replace_all_uses_with(x)
        node.graph.erase_node(node)
    elif is_on is True and isinstance(p, int | float) and p == 1 and node.target in (F.dropout, torch.dropout):
        with node.graph.inserting_before(node):
            zeros = node.graph.call_method("mul_" if given.get("inplace") else "mul", (x, 0))
        node.replace_all_uses_with(zeros, propagate_meta=True)
        node.graph.erase_node(node)
