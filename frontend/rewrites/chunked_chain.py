"""A chain of ops as one function that runs it on chunks of rows. `chunk-rows` puts that into a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import argument, example, op_name, same
from fusecut.frontend.rewrites.chunk_sizes import sizes
from fusecut.frontend.rewrites.row_chains import ALONG_A_ROW, RESHAPES, Chain, is_by_row, is_total
from fusecut.frontend.torch_api.patches import HOPS
from fusecut.frontend.torch_api.tensors import enable_python_dispatcher

_REDUCTION = {"cross_entropy": 6, "nll_loss": 6, "kl_div": 4}


class Chunked:
    """`function(*operands)` gives the chain's ends. Raises Refused."""

    def __init__(self, chain: Chain, chunks: int) -> None:
        self.chain, self.graph = chain, fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        # Each operand with the function that makes its chunks, and its argument in the body.
        self.arguments: dict[tuple, tuple[Callable[..., Iterable[Any]], fx.Node]] = {}
        first = chain.nodes[0]
        with example(first).fake_mode, enable_python_dispatcher():
            self.leading = reduce(getitem, chain.slices[first], example(first)).shape[:-1]
        for node in chain.nodes:
            self.copies[node] = self.copy(node)
        outputs, finishes = zip(*map(self.end, chain.ends))
        self.graph.output(outputs)
        self.operands = [node for node, *_ in self.arguments]
        splits = [split for split, _ in self.arguments.values()]
        hidden = self.operands.index(argument(first, 0, "input")), chain.slices[first]
        self.function = _function(fx.GraphModule(torch.nn.Module(), self.graph), splits, finishes, hidden, chunks)

    def operand(self, user: fx.Node, node: fx.Node) -> fx.Node:
        if node in self.copies:
            return self.copies[node]
        split: Any
        if is_by_row(user, node):
            split = partial(_rows, slices=self.chain.slices[user])
        elif op_name(user) == "linear":
            split = partial(_weight, dtype=example(user).dtype)
        else:
            split = partial(_repeated)
        if (key := (node, split.func, str(split.keywords))) not in self.arguments:
            with self.graph.inserting_before(
                next((x for x in self.graph.nodes if x.op != "placeholder"), self.graph._root)
            ):
                self.arguments[key] = split, self.graph.placeholder(f"operand_{len(self.arguments)}")
        return self.arguments[key][1]

    def copy(self, node: fx.Node) -> fx.Node:
        name = op_name(node)
        if name in (*RESHAPES, "getitem") or (is_total(node) and name in ALONG_A_ROW):
            copy = self.copies[node.all_input_nodes[0]]
        else:
            copy = self.graph.node_copy(node, partial(self.operand, node))
            copy.meta = {"stack_trace": node.stack_trace}
            if name == "gather" and same(example(node).shape[-1], 1):
                copy.op, copy.target = "call_function", _pick
                copy.args, copy.kwargs = (argument(copy, 0, "input"), argument(copy, 2, "index")), {}
            elif name in ALONG_A_ROW:
                _set(copy, 1, "dim", -1)
            elif name in _REDUCTION:
                _set(copy, _REDUCTION[name], "reduction", "none")
        # It may have run under `no_grad`, as a teacher does.
        return copy if example(node).requires_grad else self.graph.call_method("detach", (copy,))

    def end(self, node: fx.Node) -> tuple[fx.Node, Callable[..., Tensor]]:
        """What the body gives for each row, and the function that makes the result of those for all rows."""
        name, value, rows = op_name(node), example(node), self.copies[node]
        if not is_total(node):
            drops = value.dim() < example(node.all_input_nodes[0]).dim()
            leading = value.shape if drops else value.shape[:-1]
            if not value.is_contiguous() or (len(leading) > 1 and not same(leading, self.leading)):
                raise Refused("a result has its rows in another shape or order")
            return rows, partial(_shaped, is_flat=len(leading) == 1)
        source = example(argument(node, 0, "input"))
        reduction = argument(node, _REDUCTION[name], "reduction", "mean") if name in _REDUCTION else name
        if reduction == "batchmean" and source.dim() > 2 and not same(source.shape[:-1], self.leading):
            raise Refused("a loss has its rows in another shape")
        reduction = "rows" if reduction == "batchmean" and source.dim() == 2 else reduction
        if name in ("cross_entropy", "nll_loss") and example(labels := argument(node, 1, "target")).dim() == 1:
            given = labels, argument(node, 2, "weight"), argument(node, 4, "ignore_index", -100)
            pair = self.graph.call_function(_with_weights, (rows, *fx.node.map_arg(given, partial(self.operand, node))))
            return pair, partial(_weighted_total, is_mean=reduction == "mean", dtype=value.dtype)
        sums = self.graph.call_function(_row_totals, (rows, reduction == "mean", value.dtype))
        return sums, partial(_total, reduction=reduction, dtype=value.dtype)


def _set(node: fx.Node, position: int, name: str, value: Any) -> None:
    node.update_arg(position, value) if position < len(node.args) else node.update_kwarg(name, value)


def _function(
    body: fx.GraphModule, splits: Sequence[Callable], finishes: Sequence[Callable], hidden: tuple, chunks: int
) -> Callable[..., tuple]:
    def in_chunks(*operands: Any) -> tuple:
        pieces = (split(operand, chunks) for split, operand in zip(splits, operands))
        results = [HOPS.tag_activation_checkpoint(body, *each, use_reentrant=False) for each in zip(*pieces)]
        leading = reduce(getitem, hidden[1], operands[hidden[0]]).shape[:-1]
        return tuple(finish(torch.cat(parts), leading) for finish, parts in zip(finishes, zip(*results)))

    return in_chunks


def _rows(tensor: Tensor, chunks: int, slices: Sequence[Any]) -> Sequence[Tensor]:
    rows = reduce(getitem, slices, tensor)
    rows = rows.flatten(0, -2) if rows.dim() > 2 else rows
    return rows.split(sizes(rows.shape[0], chunks))


def _repeated(operand: Any, chunks: int) -> Sequence[Any]:
    return [operand] * chunks


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _weight(weight: Tensor, chunks: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Each is made just before its chunk, so that backward adds its gradient just after."""
    wide, cast = weight.to(_wide(weight.dtype)), weight.detach().to(dtype)
    return (_Cast.apply(wide, cast) for _ in range(chunks))


class _Cast(torch.autograd.Function):
    """Gives `cast` and sends its gradient to `wide`, so that the chunks' gradients are not added in half precision."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, cast: Tensor) -> Tensor:
        return cast.view_as(cast)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(_wide(gradient.dtype)), None


def _pick(rows: Tensor, index: Tensor) -> Tensor:
    return _Pick.apply(rows, index)


class _Pick(torch.autograd.Function):
    """One element of each row. Its gradient is a comparison, which fuses, where `gather`'s is a scatter."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.columns = rows.shape[1]
        return rows.gather(1, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        return gradient.where(torch.arange(ctx.columns, device=index.device) == index, 0), None


def _shaped(rows: Tensor, leading: Sequence[Any], is_flat: bool) -> Tensor:
    return rows if is_flat else rows.unflatten(0, leading)


def _row_totals(rows: Tensor, is_mean: bool, dtype: torch.dtype) -> Tensor:
    rows = rows.to(_wide(dtype))
    return rows if rows.dim() == 1 else rows.mean(1) if is_mean else rows.sum(1)


def _total(rows: Tensor, leading: Sequence[Any], reduction: str, dtype: torch.dtype) -> Tensor:
    total = rows.sum()
    return (total if reduction == "sum" else total / (leading[0] if reduction == "batchmean" else rows.shape[0])).to(
        dtype
    )


def _with_weights(losses: Tensor, labels: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    counts = labels != ignored
    weights = counts if weight is None else weight[labels.where(counts, 0).long()].where(counts, 0)
    return torch.stack([each.to(_wide(losses.dtype)) for each in (losses, weights)], 1)


def _weighted_total(pairs: Tensor, leading: Sequence[Any], is_mean: bool, dtype: torch.dtype) -> Tensor:
    total, weight = pairs.sum(0)
    return (total / weight.detach() if is_mean else total).to(dtype)
