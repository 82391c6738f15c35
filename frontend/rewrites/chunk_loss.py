"""chunk-loss: computes a linear layer and its cross-entropy in chunks of rows, where nothing else needs the logits.

    cross_entropy(linear(x, w)[:, :-1].reshape(-1, classes), labels)    ->    linear_cross_entropy(x[:, :-1], w, labels)

Each chunk's gradients are computed with its loss, so no matmul is repeated and only one chunk of logits is alive.
"""

from __future__ import annotations

import torch
from torch import fx

from fusecut.dialects.tuning import Tuning
from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import argument, emit, erase_unused, example, is_plain, op_name
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.rewrites import chunk_sizes
from fusecut.frontend.rewrites.chunked_cross_entropy import linear_cross_entropy
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.rewrites.row_chains import large_losses, path_from_linear, reduction_of


def run(gm: fx.GraphModule, context: Context) -> None:
    for loss in large_losses(gm.graph, context.tuning):
        try:
            _rewrite(loss, Effects(gm.graph), context.tuning)
        except Refused as reason:
            context.refuse(loss, reason)


def _rewrite(loss: fx.Node, effects: Effects, tuning: Tuning) -> None:
    logits, labels = argument(loss, 0, "input"), argument(loss, 1, "target")
    ignored, reduction = argument(loss, 4, "ignore_index", -100), reduction_of(loss)
    smoothing = argument(loss, 7, "label_smoothing", 0.0)
    if argument(loss, 2, "weight") is not None or reduction not in ("mean", "sum"):
        raise Refused("the loss has class weights, or is not a mean or sum")
    if not isinstance(smoothing, int | float) or not 0 <= smoothing <= 1:
        raise Refused("the label smoothing is not a constant")
    if example(logits).dim() != 2 or not is_plain(example(labels)) or example(labels).dtype != torch.int64:
        raise Refused("the loss does not take rows of logits and one label for each")
    linear, *_ = path = path_from_linear(logits, effects)
    hidden, weight, bias = (argument(linear, number, name) for number, name in enumerate(("input", "weight", "bias")))
    operands = [node for node in (hidden, weight, bias) if node is not None]
    if not effects.in_one_mode([linear, loss]):
        raise Refused("autocast or gradient mode may change between the linear layer and the loss")
    if any(effects.is_written_between(node, linear, loss) for node in operands):
        raise Refused("an operand of the linear layer may be written before the loss")
    if not all(is_plain(example(node)) for node in operands):
        raise Refused("an operand of the linear layer is not an ordinary tensor")
    if (dtype := example(linear).dtype) == torch.float16:
        raise Refused("in float16 the gradients need the loss scale, which is not known until backward")
    if chunk_sizes.count(tuning, example(logits), dtype.itemsize) < 2:
        raise Refused("before they are widened, the logits are no larger than one chunk")
    if (chunks := chunk_sizes.count(tuning, example(logits), dtype.itemsize, example(weight))) < 2:
        raise Refused("the logits have too few rows for chunks to save memory")

    for step in path:
        if op_name(step) == "getitem":
            hidden = emit(loss, step.target, hidden, step.args[1])
    settings = (ignored, float(smoothing), reduction == "mean", chunks, dtype, example(loss).dtype)
    with loss.graph.inserting_before(loss):
        new = loss.graph.call_function(linear_cross_entropy, (hidden, weight, bias, labels, *settings))
    new.meta = dict(loss.meta)
    loss.replace_all_uses_with(new)
    erase_unused([loss], also=[loss, linear])
