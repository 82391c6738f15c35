"""skip-rows: gives the output layer only the rows that have a label.

    cross_entropy(linear(model(x), w), labels)    ->    cross_entropy(linear(model(x)[rows], w), labels[rows])

Their number differs from batch to batch, so the graph is split. The model keeps its sizes and its CUDA graph, and the
head is compiled on its own, for any number of rows. Each call counts the labels first, and waits for that count
only once the model is queued, so that the GPU does not run dry.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.dialects.ir.refusals import Refusal
from fusecut.dialects.tuning import Tuning
from fusecut.frontend import record
from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import argument, call, copy_of, erase_unused, example, hint, op_name
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.labelled.head import CASTS, RESHAPES, Head, head_of, ignored_label, large_losses, makers_of_labels
from fusecut.frontend.rewrites.attention.reading import is_capturing
from fusecut.frontend.torch_api.dynamo import maybe_mark_dynamic
from fusecut.frontend.torch_api.patches import with_own_code
from fusecut.frontend.torch_api.tensors import FakeTensor

Function = Callable[..., Any]
SKIP_ROWS = "skip-rows"


def split(gm: fx.GraphModule, inputs: Sequence[Any], tuning: Tuning) -> Split | None:
    """None where there is no such head, or where it does not pay."""
    losses = [loss for loss in large_losses(gm.graph, tuning) if _has_rows(loss)]
    if len(losses) != 1 or is_capturing() or any(isinstance(each, FakeTensor) for each in inputs):
        return None
    loss, effects = losses[0], Effects(gm.graph)
    try:
        labels = _Labels(gm, loss, effects)
    except Refused:  # nothing says that there are rows to skip
        return None
    given = labels([hint(each) for each in inputs])
    total, kept = len(given), int((given != labels.ignored).sum())
    logits = example(argument(loss, 0, "input"))
    if (
        total - kept < tuning.min_unlabelled_share * total
        or (total - kept) * _row_bytes(logits) < tuning.row_chunk_bytes
    ):
        return None
    try:
        return Split(gm, head_of(loss, effects), labels, tuning)
    except Refused as reason:
        record.refused([Refusal(SKIP_ROWS, str(reason), source_of(loss.stack_trace))])
        return None


def _row_bytes(logits: Tensor) -> int:
    return hint(logits.shape[-1]) * logits.itemsize


def _has_rows(loss: fx.Node) -> bool:
    logits = example(argument(loss, 0, "input"))
    return logits.dim() == 2 and logits.device.type in ("cpu", "cuda") and isinstance(ignored_label(loss), int)


class _Labels:
    """Computes them from the graph's arguments."""

    def __init__(self, gm: fx.GraphModule, loss: fx.Node, effects: Effects) -> None:
        self.makers, self.ignored = makers_of_labels(loss, effects), ignored_label(loss)
        self.positions = {node: number for number, node in enumerate(gm.graph.find_nodes(op="placeholder"))}

    def __call__(self, args: Sequence[Any]) -> Tensor:
        values: dict[fx.Node, Any] = {}
        for node in self.makers:
            values[node] = args[self.positions[node]] if node in self.positions else call(node, values.__getitem__)
        return values[self.makers[-1]]

    def start_counting(self, labels: Tensor, multiple: int) -> Callable[[], Tensor]:
        """Gives a function that waits for the rows with a label, and adds a few without.

        Under a capture, which may not wait, it gives all rows.
        """
        is_ignored = labels == self.ignored
        order = is_ignored.argsort(stable=True)
        if is_capturing():
            return lambda: order
        ignored = is_ignored.sum().to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

        def rows() -> Tensor:
            if arrival:
                arrival.synchronize()
            return order[: max(-((int(ignored) - len(labels)) // multiple), 1) * multiple]

        return rows


class Split:
    """`body` is the graph without its head. It returns its other results, and then what the head takes from it."""

    def __init__(self, gm: fx.GraphModule, head: Head, labels: _Labels, tuning: Tuning) -> None:
        self.tuning = tuning
        self.labels, self.mode, self.row_bytes = labels, head.mode, _row_bytes(example(head.path[0]))
        self.slices = [node.args[1] for node in head.path if op_name(node) == "getitem"]
        outputs, inside = list(gm.graph.output_node().args[0]), set(head.nodes)
        taken = [each for each in head.operands if each is not head.labels and each not in labels.positions]
        of_body = [each for each in outputs if each not in inside]
        of_body += [each for each in taken if each not in of_body]
        of_head = [each for each in outputs if each in inside]
        self.body, self.head = _body(gm, head, of_body), _head(head, of_head)
        # Positions among the arguments, the body's results and the head's, one after the other.
        known = [*labels.positions, *of_body, *of_head]
        self.operands = [known.index(each) for each in head.operands if each is not head.labels]
        self.results = [known.index(each, len(labels.positions)) for each in outputs]

    def joined(self, body: Function, compile_: Callable[[Function], Function]) -> Function:
        heads: dict[int, Function] = {}

        def run(*args: Any) -> list[Any]:
            wait_for_rows = self.labels.start_counting(labels := self.labels(args), self.tuning.labelled_row_multiple)
            values = [*args, *body(*args)]
            rows = wait_for_rows()
            hidden, *others = (values[position] for position in self.operands)
            # The number of chunks is fixed when the head is compiled, so each doubling of the logits compiles it again.
            if (size := (len(rows) * self.row_bytes // (2 * self.tuning.row_chunk_bytes)).bit_length()) not in heads:
                heads[size] = compile_(with_own_code(lambda *operands: self.head.forward(*operands)))
            with self.mode.entered():
                for index in self.slices:
                    hidden = hidden[index]
                chosen = hidden.flatten(0, -2).index_select(0, rows), labels.index_select(0, rows)
                for each in chosen:
                    maybe_mark_dynamic(each, 0)
                values += heads[size](*chosen, *others)
            return [values[position] for position in self.results]

        return run


def _body(gm: fx.GraphModule, head: Head, results: Sequence[Any]) -> fx.GraphModule:
    body = copy_of(gm)
    twins = dict(zip(gm.graph.nodes, body.graph.nodes))
    body.graph.output_node().args = (tuple(twins.get(each, each) for each in results),)
    for node in reversed(head.nodes):
        body.graph.erase_node(twins[node])
    erase_unused([twins[head.labels]])
    body.recompile()
    return body


def _head(head: Head, results: Sequence[fx.Node]) -> fx.GraphModule:
    """It takes the chosen rows of the hidden states and of the labels, and then the other operands."""
    graph = fx.Graph()
    made = {each: graph.placeholder(f"operand{number}") for number, each in enumerate(head.operands)}
    for node in head.nodes:
        if node in head.path and (op_name(node) in RESHAPES or op_name(node) == "getitem"):
            made[node] = made[node.args[0]]
        elif node in head.path and op_name(node) in CASTS:
            made[node] = graph.call_method("to", (made[node.args[0]], example(node).dtype))
        else:
            made[node] = graph.node_copy(node, made.__getitem__)
            made[node].meta = {}
    graph.output(tuple(map(made.__getitem__, results)))
    return fx.GraphModule({}, graph)
