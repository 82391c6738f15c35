"""keep-strides: keeps eager's strides where tracing would lose them, which is mostly at in-place and `out=` ops.

    x.scatter_(0, index, source)        ->      x.copy_(x.clone().scatter_(0, index, source))

Functionalization puts an op's out-of-place result in the place of the tensor. For scatters, scans and matmuls that
result is contiguous whatever the tensor was, which changes the strides of all that follows and breaks later views.
A few pointwise ops are traced through formulas that order their result otherwise than their kernels do.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusecut.frontend.graphs.dynamo_graph import argument, called, example, hint, in_order, is_plain, with_bodies
from fusecut.frontend.graphs.storage import storage_of
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.torch_api.tensors import (
    DisableTorchFunction,
    disable_current_modes,
    suggest_memory_format,
    tree_leaves,
    tree_map,
)

_KEEPING = ("copy_", "fill_", "zero_", "index_put_", "detach_", "requires_grad_", "set_", "resize_", "resize_as_")
_KEEPING_TAGS = frozenset([torch.Tag.pointwise, torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded])


# Tracing orders their results otherwise than eager does. A test over PyTorch's op database keeps the list whole.
MISORDERED = frozenset(
    """copysign floordiv floor_divide __floordiv__ __rfloordiv__ ldexp logaddexp logaddexp2 logical_and logical_or
    logical_xor heaviside xlogy xlog1py special_xlogy special_xlog1py log_sigmoid logsigmoid huber_loss
    binary_cross_entropy""".split()  # noqa: SIM905
)


def run(gm: fx.GraphModule, context: Context) -> None:
    for module in with_bodies(gm):
        _keep_strides(module)


def _keep_strides(gm: fx.GraphModule) -> None:
    nodes = [node for node in gm.graph.nodes if node.op in ("call_method", "call_function") and _loses_strides(node)]
    for node in nodes:
        out = node.kwargs.get("out")
        tensor = out or node.args[0]
        with gm.graph.inserting_before(node):
            clone = gm.graph.call_method("clone", (tensor,))
            args, kwargs = (node.args, node.kwargs | {"out": clone}) if out else ((clone, *node.args[1:]), node.kwargs)
            written = gm.graph.create_node(node.op, node.target, args, kwargs)
        clone.meta, written.meta = dict(node.meta), dict(node.meta)
        node.op, node.target, node.args, node.kwargs = "call_method", "copy_", (tensor, written), {}
    unpooled = [
        node for node in gm.graph.nodes if called(node) == "max_unpool2d" and _is_channels_last_on_the_cpu(node)
    ]
    for node in unpooled:
        with gm.graph.inserting_before(node):
            traced = gm.graph.node_copy(node)
        node.op, node.target, node.args = "call_method", "contiguous", (traced,)
        node.kwargs = {"memory_format": torch.channels_last}
    rolls = [node for node in gm.graph.nodes if called(node) == "roll" and _is_channels_last_on_the_cpu(node)]
    for node in rolls:
        node.op, node.target = "call_function", _roll_by_cat
    for node in filter(_is_misordered, gm.graph.nodes):
        op = getattr(Tensor, node.target) if node.op == "call_method" else node.target
        node.op, node.target = "call_function", _in_eagers_order(op)


def _is_misordered(node: fx.Node) -> bool:
    name, result = called(node).partition(".")[0], example(node)
    rounds = name in ("div", "divide") and node.kwargs.get("rounding_mode") is not None
    return (rounds or name in MISORDERED) and is_plain(result) and result.dim() > 1 and "out" not in node.kwargs


@cache
def _in_eagers_order(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Runs the op for real on a few elements, in the order that its operands have when AOTAutograd traces it."""

    def in_eagers_order(*args: Any, **kwargs: Any) -> Tensor:
        result, operands = op(*args, **kwargs), tree_leaves((args, kwargs))
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        if not any(map(_is_permuted, tensors)) or any(hint(size) is None for size in result.shape):
            return result
        with disable_current_modes(), DisableTorchFunction():
            small_args, small_kwargs = tree_map(_shrunk, (args, kwargs))
            order = op(*small_args, **small_kwargs).dim_order()
        return in_order(result, order)

    in_eagers_order.__name__ = f"{op.__name__.strip('_').partition('.')[0]}_in_eagers_order"
    return in_eagers_order


def _shrunk(arg: Any) -> Any:
    """Ones, with at most two along each dimension, and strides in the same order."""
    if not isinstance(arg, Tensor):
        return hint(arg)
    sizes, steps = [min(hint(size), 2) for size in arg.shape], [hint(stride) for stride in arg.stride()]
    ranks = sorted(set(steps))
    strides = [step and 1 << ranks.index(step) for step in steps]
    return torch.ones(sum(strides) + 1, dtype=arg.dtype, device=arg.device).as_strided(sizes, strides)


def _is_channels_last_on_the_cpu(node: fx.Node) -> bool:
    """Unpooling and `roll` then keep that order, but are traced as contiguous."""
    first = example(argument(node, 0, "input"))
    return is_plain(first) and first.is_cpu and suggest_memory_format(first) != torch.contiguous_format


def _roll_by_cat(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    """As eager does it on the CPU, so that `cat` decides the strides."""
    shifts, dims = ([each] if isinstance(each, int | torch.SymInt) else each for each in (shifts, dims))
    if not dims or input.numel() == 0:
        return input.roll(shifts, dims)
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.shape[dim]
        start = (size - shift) % size
        input = torch.cat([input.narrow(dim, start, size - start), input.narrow(dim, 0, start)], dim)
    return input


def _loses_strides(node: fx.Node) -> bool:
    if isinstance(node.kwargs.get("out"), fx.Node):
        return any(_is_permuted(example(operand)) for operand in node.all_input_nodes)
    if not node.args or not isinstance(node.args[0], fx.Node):
        return False
    name = called(node).partition(".")[0]
    return _returns_contiguous(name) and _is_permuted(example(node.args[0]))


@cache
def _returns_contiguous(name: str) -> bool:
    if not name.endswith("_") or name.startswith("_") or name in _KEEPING:
        return False
    if name in ("masked_fill_", "xlogy_"):  # pointwise, but traced with other strides than their first operand's
        return True
    packets = [getattr(torch.ops.aten, each, None) for each in (name, name[:-1])]
    if packets[0] is None:
        return False
    overloads = (getattr(packet, each) for packet in packets if packet for each in packet.overloads())
    return all(_KEEPING_TAGS.isdisjoint(overload.tags) for overload in overloads)


def _is_permuted(tensor: Tensor) -> bool:
    if storage_of(tensor) is None:
        return False
    strides = [step for size, step in zip(tensor.shape, tensor.stride()) if not statically_known_true(size == 1)]
    return any(statically_known_true(outer < inner) for outer, inner in pairwise(strides))
