"""Warns of the differences from eager that come from PyTorch's tracing and that no backend can remove."""

from __future__ import annotations

import warnings
from functools import cache

from torch import Tensor, fx

from fusecut.frontend.graphs.dynamo_graph import bodies_of, called, example, op_name, with_bodies
from fusecut.frontend.graphs.effects import NORMS_WITH_STATISTICS, Effects, known_writes, setting
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.torch_api.patches import HOPS

# The ops that read only a tensor's description, or pass no gradient back to it.
_WITHOUT_GRADIENT = ("size", "dim", "stride", "numel", "detach", "new_ones", "new_zeros", "zeros_like", "ones_like")


@cache
def warn_once(message: str) -> None:
    warnings.warn(f"fusecut: {message}. See docs/numerics.md.", stacklevel=1)


def warn_of_writes_in_checkpoints(gm: fx.GraphModule) -> None:
    graphs = (module.graph for module in with_bodies(gm))
    calls = (n for graph in graphs for n in graph.find_nodes(op="call_function", target=HOPS.tag_activation_checkpoint))
    for body in (body for call in calls for body in bodies_of(call)):
        if not any(getattr(example(node), "requires_grad", False) for node in body.graph.nodes):
            continue
        effects = Effects(body.graph)
        writers = (writer for arg in body.graph.find_nodes(op="placeholder") for writer in effects.writers(arg))
        if writer := next(filter(_surely_writes, writers), None):
            warn_once(
                f"`{called(writer)}` at {source_of(writer.stack_trace)} writes a tensor inside a checkpoint. Eager "
                "repeats the write when it recomputes, and compiled code does not"
            )


def _surely_writes(node: fx.Node) -> bool:
    if op_name(node) in NORMS_WITH_STATISTICS:
        return setting(node, "running_mean") is not None and bool(setting(node, "training"))
    return bool(known_writes(node))


def results_used_inside(gm: fx.GraphModule) -> list[int]:
    """The positions of the results whose gradient in eager would include that of their uses in the graph."""

    def passes_a_gradient(user: fx.Node) -> bool:
        value = example(user)
        is_differentiable = value.requires_grad if isinstance(value, Tensor) else isinstance(value, tuple | list)
        return user.op != "output" and is_differentiable and op_name(user) not in _WITHOUT_GRADIENT

    (results,) = gm.graph.output_node().args
    return [
        position
        for position, node in enumerate(results if isinstance(results, tuple | list) else ())
        if isinstance(node, fx.Node) and node.op != "placeholder" and getattr(example(node), "requires_grad", False)
        if any(map(passes_a_gradient, node.users))
    ]
