"""chunk-rows: runs a large linear layer, and the ops after it that treat each row alone, in chunks of rows.

    linear(x, w).log_softmax(-1).gather(-1, t)    ->    cat([checkpoint(the same, *each) for each in chunks(x, t)])

It takes what `chunk-loss` leaves: any loss, distillation, per-token log-probabilities. Backward computes each chunk's
logits again, so only one chunk is ever alive, at the price of one more matmul.
"""

from __future__ import annotations

from contextlib import suppress
from operator import getitem

from torch import fx

from fusecut.dialects.tuning import Tuning
from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs import modes
from fusecut.frontend.graphs.dynamo_graph import argument, example, is_plain, op_name
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.rewrites import chunk_sizes
from fusecut.frontend.rewrites.chunked_chain import Chunked
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.rewrites.row_chains import Chain, chain_of, is_alike_for_all_rows


def run(gm: fx.GraphModule, context: Context) -> None:
    counts = {node: _chunks(node, context.tuning) for node in gm.graph.nodes if _is_source(node)}
    sources, done = {node: count for node, count in counts.items() if count > 1}, set[fx.Node]()
    for linear in sources:
        with suppress(Refused):  # most large layers are no output layers, and `chunk-loss` tells of those that are
            if linear not in done:
                chain = chain_of(linear, lambda node: node in sources and node not in done)
                _rewrite(chain, min(sources[node] for node in chain.nodes if node in sources), gm)
                done.update(chain.nodes)
                lines = {source_of(node.stack_trace) for node in chain.nodes}
                context.refusals[:] = [
                    x for x in context.refusals if x.rewrite != "chunk-loss" or x.source not in lines
                ]


def _is_source(node: fx.Node) -> bool:
    if op_name(node) != "linear" or not all(is_plain(example(each)) for each in (node, *node.all_input_nodes)):
        return False
    is_squared = argument(node, 0, "input") is argument(node, 1, "weight")
    return is_alike_for_all_rows(node) and not is_squared


def _chunks(linear: fx.Node, tuning: Tuning) -> int:
    logits, weight = example(linear), example(argument(linear, 1, "weight"))
    return chunk_sizes.count(tuning, logits, logits.itemsize, weight) if logits.dim() > 1 else 1


def _place(chain: Chain, gm: fx.GraphModule) -> fx.Node:
    """The op before which the whole chain can run."""
    effects, inside = Effects(gm.graph), set(chain.nodes)
    operands = {each: node for node in reversed(chain.nodes) for each in node.all_input_nodes if each not in inside}
    users = (user for end in chain.ends for user in end.users if user not in inside)
    place = min((chain.nodes[-1], *users), key=effects.position.__getitem__)
    if any(effects.position[each] >= effects.position[place] for each in operands):
        raise Refused("an operand is made after a result is used")
    last = chain.nodes[-1].next
    if any(map(effects.is_written, chain.nodes)) or any(
        effects.is_written_between(each, min(user, place, key=effects.position.__getitem__), last)
        for each, user in operands.items()
    ):
        raise Refused("an operand or a result may be written")
    mode = dict(zip(gm.graph.nodes, modes.before_each(gm.graph.nodes, set(effects.switches))))
    if (here := mode[place]) is None or any(
        (its := mode[node]) is None or its.autocasts != here.autocasts or its.has_grad > here.has_grad
        for node in chain.nodes
    ):
        raise Refused("autocast or gradient mode changes along it")
    # A view that is made under `no_grad` has `requires_grad`, and yet passes no gradient on.
    if any(example(node).requires_grad and (its := mode[node]) and not its.has_grad for node in chain.nodes):
        raise Refused("it has a view that is made without gradients")
    return place


def _rewrite(chain: Chain, chunks: int, gm: fx.GraphModule) -> None:
    if not chain.ends:
        raise Refused("nothing reads it")
    place = _place(chain, gm)
    chunked = Chunked(chain, chunks)
    with gm.graph.inserting_before(place):
        made = gm.graph.call_function(chunked.function, tuple(chunked.operands))
        made.meta = chain.nodes[0].meta | {"example_value": tuple(map(example, chain.ends))}
        for number, end in enumerate(chain.ends):
            end.replace_all_uses_with(gm.graph.call_function(getitem, (made, number)), propagate_meta=True)
    for node in reversed(chain.nodes):
        gm.graph.erase_node(node)
