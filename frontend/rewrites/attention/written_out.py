"""Finds attention that is written out, with any elementwise ops between its first matmul and its softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import ELEMENTWISE, argument, called, example, hint, is_plain, op_name, same
from fusecut.frontend.graphs.effects import Effects

MATMULS = ("matmul", "bmm", "baddbmm", "einsum")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_RESHAPES = ("view", "reshape", "flatten", "unflatten")
_ON_SCORES = ELEMENTWISE - {"detach"} | {*"tanh sigmoid clamp_min clamp_max relu type_as max".split(), *_RESHAPES}  # noqa: SIM905


class Matmul(NamedTuple):
    """`(left.permute(left_order) @ right.permute(right_order)).permute(order)`."""

    node: fx.Node
    left: fx.Node
    right: fx.Node
    left_order: Sequence[int]
    right_order: Sequence[int]
    order: Sequence[int]

    def shape(self, operand: fx.Node, order: Sequence[int]) -> list[Any]:
        return [example(operand).shape[dim] for dim in order]


class WrittenOut(NamedTuple):
    first: Matmul
    # The softmax's input, and the ops from the softmax to the second matmul.
    scores: fx.Node
    steps: list[fx.Node]
    second: Matmul
    heads: Any
    dropout: Any
    # One more score for each row, whose weight goes to no value.
    sink: fx.Node | None


def _matmul(node: fx.Node) -> Matmul | None:
    name = op_name(node)
    operands = node.args[name in ("baddbmm", "einsum") :]
    if name not in MATMULS or len(operands) != 2 or node.kwargs.keys() - {"alpha", "beta"}:
        return None
    if not all(is_plain(example(each)) and example(each).dim() == example(node).dim() for each in (node, *operands)):
        return None
    rank = example(node).dim()
    orders = _orders(node.args[0], rank) if name == "einsum" else [list(range(rank))] * 3
    if rank not in (3, 4) or orders is None:
        return None
    matmul = Matmul(node, *operands, *orders)
    left, right = matmul.shape(matmul.left, orders[0]), matmul.shape(matmul.right, orders[1])
    return matmul if same([*left[:-2], left[-1]], right[:-1]) else None


def _orders(equation: str, rank: int) -> list[list[int]] | None:
    """For an equation that is one batched matmul."""
    left, right, result = [*equation.replace(" ", "").replace("->", ",").split(","), ""][:3]
    if any(len(set(each)) != rank or not each.isalpha() or len(each) != rank for each in (left, right, result)):
        return None
    batch = [letter for letter in result if letter in left and letter in right]
    rows, columns, summed = set(left) - set(right), set(right) - set(left), set(left) - set(result)
    if len(batch) != rank - 2 or len(rows) != 1 or len(summed) != 1 or not rows | columns <= set(result):
        return None
    made = [*batch, *rows, *columns]
    return [
        [left.index(letter) for letter in (*batch, *rows, *summed)],
        [right.index(letter) for letter in (*batch, *summed, *columns)],
        [made.index(letter) for letter in result],
    ]


def _is_in_order(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)


def _keeps_rows(node: fx.Node) -> bool:
    """Whether an op changes no more than the dtype of its first operand, or how its matrices are numbered."""
    if op_name(node) not in (*_CASTS, *_RESHAPES) or not node.args:
        return False
    new, old = example(node), example(node.args[0])
    return is_plain(old) and is_plain(new) and same(new.shape[-2:], old.shape[-2:]) and new.device == old.device


def _dropout(steps: Sequence[fx.Node]) -> Any:
    """`idle-dropout` has removed each that is known to drop nothing."""
    found = [step for step in steps if op_name(step) == "dropout"]
    if len(found) > 1 or any(
        argument(step, 2, "training", step.kwargs.get("train", True)) is not True for step in found
    ):
        raise Refused("it has several dropouts, or one that may be off")
    return argument(found[0], 1, "p", 0.5) if found else 0.0


def find(result: fx.Node, effects: Effects) -> WrittenOut | None:
    """The attention whose second matmul is `result`, if any. Raises Refused for a near match."""
    if op_name(result) == "baddbmm" or (second := _matmul(result)) is None:
        return None
    steps = [second.left]
    while _keeps_rows(steps[-1]) or (op_name(steps[-1]) in ("dropout", "getitem") and steps[-1].args):
        steps.append(steps[-1].args[0])
    softmax = steps[-1]
    if op_name(softmax) != "softmax" or not softmax.args:
        return None
    if argument(softmax, 1, "dim") not in (-1, example(softmax).dim() - 1) or not _is_in_order(second.left_order):
        raise Refused("the softmax is not over the keys")
    if any(example(step).dtype.itemsize < 2 or not example(step).is_floating_point() for step in steps):
        raise Refused("a cast rounds its weights")
    scores, shift = _unshifted(softmax.args[0])
    sink = None
    if slices := [step for step in steps if op_name(step) == "getitem"]:
        shift.append(scores)
        scores, sink = _beside_a_sink(scores, slices)
        if effects.is_written_between(sink, shift[-1], result):
            raise Refused("its sink may be written")
    shapes, steps = [example(step).shape for step in steps], steps + shift
    if not effects.in_one_mode([*steps, result]):
        raise Refused("autocast or gradient mode may change between its steps")
    if any(map(effects.is_written, steps)) or effects.is_written_between(
        scores, min(steps, key=effects.position.__getitem__), result
    ):
        raise Refused("its scores or weights may be written")
    if example(softmax).dtype.itemsize < example(scores).dtype.itemsize or example(scores).dtype.itemsize > 4:
        raise Refused("its scores are rounded by the softmax, or are in float64")
    first, chain = _first_matmul(scores)
    if any(_readers(step) - {*chain, *steps, result} for step in (*chain, *steps)) or second.right in (*chain, *steps):
        raise Refused("something else reads or returns the scores or probabilities")
    if any(map(effects.is_written, chain)):
        raise Refused("its scores or weights may be written")
    shapes[:0] = (example(step).shape for step in chain)
    outer = next((shape[:2] for shape in shapes if len(shape) == 4), (shapes[0][0], 1))
    if not all(same(shape[:-2], outer) or same(shape[:-2], [outer[0] * outer[1]]) for shape in shapes):
        raise Refused("its scores are broadcast or regrouped")
    return WrittenOut(first, scores, steps, second, outer[1], _dropout(steps), sink)


def _unshifted(scores: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    """The scores before each row's maximum is taken from them, which a softmax does anyway, and the ops that do so."""
    if op_name(scores) != "sub" or scores.kwargs or not all(isinstance(arg, fx.Node) for arg in scores.args):
        return scores, []
    source, steps = scores.args[0], [scores, scores.args[1]]
    while op_name(steps[-1]) == "detach" or (
        called(steps[-1]) in ("getitem", "getattr") and steps[-1].args[1] in (0, "values")
    ):
        steps.append(steps[-1].args[0])
    top = steps[-1]
    if op_name(top) not in ("max", "amax") or top.args[:1] != (source,) or argument(top, 2, "keepdim") is not True:
        return scores, []
    is_of_rows = argument(top, 1, "dim") in (-1, example(source).dim() - 1)
    unread = [user for user in top.users if not user.users]  # the positions of the maxima
    is_kept = same(example(steps[1]).shape, (*example(source).shape[:-1], 1))
    return (source, steps + unread) if is_of_rows and is_kept else (scores, [])


def _beside_a_sink(joined: fx.Node, slices: Sequence[fx.Node]) -> tuple[fx.Node, fx.Node]:
    """The scores and the column that `joined` puts beside them, if the slices drop just that column's weights."""
    rank, index = example(joined).dim(), slices[0].args[1]
    pieces: Any = argument(joined, 0, "tensors") if op_name(joined) == "cat" else ()
    if (
        len(slices) == 1
        and len(pieces) == 2
        and argument(joined, 1, "dim") in (-1, rank - 1)
        and isinstance(index, tuple)
    ):
        for kept, (scores, sink) in ((slice(None, -1), pieces), (slice(1, None), pieces[::-1])):
            is_dropped = index in ((..., kept), (*[slice(None)] * (rank - 1), kept))
            if is_dropped and is_plain(example(sink)) and same(example(sink).shape, (*example(scores).shape[:-1], 1)):
                return scores, sink
    raise Refused("its weights are sliced")


def _readers(node: fx.Node) -> set[fx.Node]:
    return {user for user in node.users if op_name(user) != "size"}


def _first_matmul(scores: fx.Node) -> tuple[Matmul, list[fx.Node]]:
    """The one matmul that the scores follow from, and the ops from it to them."""
    shape, found = example(scores).shape, list[Matmul]()
    follows: dict[fx.Node, bool] = {}

    def visit(node: fx.Node) -> bool:
        if node not in follows:
            value = example(node)
            follows[node] = False
            if is_plain(value) and same(value.shape[-2:], shape[-2:]) and hint(value.numel()) == hint(shape.numel()):
                if (matmul := _matmul(node)) and _is_in_order(matmul.order):
                    found.append(matmul)
                    follows[node] = True
                elif op_name(node) in _ON_SCORES:
                    follows[node] = any([visit(operand) for operand in node.all_input_nodes])  # noqa: C419
        return follows[node]

    visit(scores)
    if len(found) != 1:
        raise Refused(f"the scores come from `{called(scores) or scores.op}`, and not elementwise from one matmul")
    return found[0], [node for node, does in follows.items() if does]
