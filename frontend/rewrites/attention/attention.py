"""attention: gives each call of the library its cheapest form, which depends on what its mask holds.

    mask = (keys <= queries).expand(batch, 1, n, n)
    sdpa(q, repeat(k), repeat(v), attn_mask=mask)       ->      sdpa(q, k, v, is_causal=True, enable_gqa=True)

Inside a checkpoint, only a mask that comes from outside is read.
"""

from __future__ import annotations

from collections import Counter

from torch import fx

from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import bodies_of, copy_of, hint
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.rewrites.attention.choice import is_worth_reading
from fusecut.frontend.rewrites.attention.library_calls import Rewriter, chooses_kernels
from fusecut.frontend.rewrites.attention.matching import Match, Refuse, find_given_masks, find_matches, is_library_call
from fusecut.frontend.rewrites.attention.reading import MaskReading
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.torch_api.patches import HOPS
from fusecut.frontend.torch_api.tensors import FakeTensor, unset_fake_temporarily


def run(gm: fx.GraphModule, context: Context) -> None:
    checkpoints = _checkpoints(gm.graph)
    for node in gm.graph.nodes:
        if node not in checkpoints and any(_has_calls(body.graph) for body in bodies_of(node)):
            context.refuse(node, "attention inside a region or other subgraph stays as it is written")
    if not checkpoints and not _has_calls(gm.graph):
        return
    scopes = _scopes(gm.graph, context, context.refuse)
    if context.masks is None and any(matches for _, matches in scopes):
        _read_masks(copy_of(gm).graph, context)
    patterns = iter(context.patterns)
    for effects, matches in scopes:
        rewriter = Rewriter(effects, context.refuse)
        for match, pattern in zip(matches, patterns):
            try:
                rewriter.rewrite(match, pattern)
            except Refused as reason:
                context.refuse(match.result, reason)
        rewriter.finish()


def _has_calls(graph: fx.Graph) -> bool:
    return any(map(is_library_call, graph.nodes))


def _checkpoints(graph: fx.Graph) -> dict[fx.Node, fx.Graph]:
    """The checkpoints with attention, and their bodies. A policy for selective checkpointing names the user's ops."""
    calls = graph.find_nodes(op="call_function", target=HOPS.tag_activation_checkpoint)
    uses = Counter(body for node in graph.nodes for body in bodies_of(node))
    plain = {call: bodies_of(call)[0] for call in calls if "context_fn" not in call.kwargs}
    return {
        call: body.graph
        for call, body in plain.items()
        if uses[body] == 1 and "_checkpoint_context_fn" not in body.meta and _has_calls(body.graph)
    }


def _scopes(graph: fx.Graph, context: Context, refuse: Refuse) -> list[tuple[Effects, list[Match]]]:
    """The matches of the graph and of each checkpoint, less those whose masks are not worth reading."""
    options, outer = context.options, Effects(graph)
    scopes = [(outer, find_matches(graph, outer, options.eager_random, refuse))]
    chooses = chooses_kernels(outer.switches)
    for call, body in () if chooses else _checkpoints(graph).items():
        if not chooses_kernels((inner := Effects(body)).switches):
            scopes.append((inner, find_given_masks(call, body, outer, inner, options.eager_random)))
    if "generate-attention" in options.without or chooses:
        return scopes
    count = sum(len(found) for _, found in scopes)
    return [
        (effects, [x for x in found if x.keeps_eagers_kernel or is_worth_reading(x, context, count)])
        for effects, found in scopes
    ]


def _read_masks(graph: fx.Graph, context: Context) -> None:
    """`graph` is a copy that no rewrite edits, whose ops make the masks again before later calls."""
    matches = [match for _, found in _scopes(graph, context, lambda node, reason: None) for match in found]
    has_data = not any(isinstance(value, FakeTensor) for value in context.inputs)
    context.masks = MaskReading([match.to_read for match in matches], context.has_variants and has_data, context.tuning)
    with unset_fake_temporarily():
        context.patterns = context.masks.read([hint(value) for value in context.inputs])
