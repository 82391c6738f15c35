"""Programs that PyTorch's functionalization gets wrong before any backend sees them. They run uncompiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusecut.dialects.ir import expr
from fusecut.dialects.ir.graph import Graph
from fusecut.dialects.ir.layout import Layout
from fusecut.frontend.errors import Uncompilable
from fusecut.frontend.graphs.dynamo_graph import called, may_have_gaps, with_bodies
from fusecut.frontend.graphs.effects import IN_PLACE_OPERATORS, Effects, setting
from fusecut.frontend.graphs.storage import overlap, span, storage_of
from fusecut.frontend.torch_api import patches
from fusecut.frontend.torch_api.dynamo import TensorifyState
from fusecut.frontend.torch_api.tensors import CreationMeta, get_creation_meta, tree_leaves

_DETACHING = ("detach", "_get_data_attr")
_ASSIGN_DATA = ("assign_data", "_lower_version_count_by_1", "shallow_copy_data_")
_UNIQUE = ("unique", "unique_consecutive", "unique_dim", "unique_dim_consecutive")
_VIEW_SCATTERS = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")
_STRIDED_READS = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
_BLENDING_MODES = ("linear", "bilinear", "trilinear", "bicubic")
_BLENDING_OPS = frozenset(
    ["upsample_bilinear", "upsample_linear1d", "upsample_trilinear3d"]
    + [name for mode in ("bilinear", "bicubic") for name in (f"upsample_{mode}2d", f"_upsample_{mode}2d_aa")]
)


def check_before_tracing(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    """Raises Uncompilable for what Dynamo's graph shows."""
    check_histories(gm, example_inputs)
    check_pullbacks(gm)
    for module in with_bodies(gm):
        check_destinations(module)
        check_traced_ops(module)
        check_scatters_with_gaps(module)


def _op(node: fx.Node) -> str:
    """The name of what a node calls, without an overload's."""
    return called(node).partition(".")[0]


def check_written_input(layout: Layout) -> None:
    """A write to part of an input is put back by copying the whole of it."""
    sizes, strides = (tuple(map(expr.example, each)) for each in (layout.sizes, layout.strides))
    if Layout(sizes, strides, layout.dtype).overlaps_itself:
        raise Uncompilable("an input that is written overlaps itself")


def check_windows(function: Graph) -> None:
    """A write through `unfold` is put back with `unfold_backward`, which zeroes whatever no window covers."""
    for node in function.nodes:
        if node.target == torch.ops.aten.unfold_backward.default and not node.is_backward:
            windows, whole = node.args[0].layout, node.result.layout
            tiles = node.arg("size") == node.arg("step") and windows.numel == whole.numel
            if not tiles or whole.opaque is not None or expr.symbols(whole.numel):
                raise Uncompilable(f"{node.source}: it writes through `unfold` windows that do not tile their tensor")


def check_histories(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    """Writes after which autograd's history of some alias would differ from eager's."""
    views = (each for each in _strided_examples(list(gm.graph.nodes)) if each._is_view())
    viewed = {storage_of(view) for view in views if view.requires_grad and not view._base.is_leaf}
    for node in gm.graph.nodes:
        name = called(node)
        # It would be rebuilt as a plain view of its base.
        if name in _DETACHING and any(example.grad_fn for example in _strided_examples(node)):
            raise Uncompilable("it writes a value that requires a gradient into a detached alias")
        # The write would not reach the history of a view's base, nor in eager that of the tensor's earlier views.
        is_foreach = name.startswith("_foreach_") and name.partition(".")[0].endswith("_") and node.args
        if is_foreach and any(storage_of(each) in viewed for each in _strided_examples(node.args[0])):
            raise Uncompilable(f"`{name}` writes a view that requires a gradient, or the base of one")
    traced = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
    sharers = Counter(map(storage_of, traced))
    for given, example in zip(example_inputs, traced):
        is_shared = storage_of(example) is not None and sharers[storage_of(example)] > 1
        if is_shared and example.requires_grad and not given.requires_grad:
            raise Uncompilable("it writes a value that requires a gradient into one of several views that it is given")


def check_pullbacks(gm: GraphModule) -> None:
    """The history that it would differentiate is not in the graph, and torch 2.11 then traces zeros."""
    for node in gm.graph.nodes:
        if called(node) == "_autograd_grad" and any(each.op == "placeholder" for each in tree_leaves(node.args[1])):
            raise Uncompilable("it calls a function that `torch.func.vjp` returned outside the graph")


def check_returned_pieces(gm: GraphModule, written: Collection[int]) -> None:
    """A piece of a `split` or `unbind` that requires a gradient is not rebuilt as a view of a written input."""
    placeholders = gm.graph.find_nodes(op="placeholder")
    storages = {storage_of(node.meta.get("example_value")) for i, node in enumerate(placeholders) if i in written}
    for example in _strided_examples(gm.graph.find_nodes(op="output")[0].args):
        is_view = storage_of(example) in storages and example.requires_grad and example._is_view()
        if is_view and get_creation_meta(example) == CreationMeta.MULTI_OUTPUT_NODE:
            raise Uncompilable("it returns a piece of an input that it writes and that requires a gradient")


def check_destinations(gm: GraphModule) -> None:
    """Functionalization drops the checks that eager makes of what an in-place or `out=` op writes."""
    for node in gm.graph.nodes:
        name = called(node)
        is_in_place = name in IN_PLACE_OPERATORS or (name.endswith("_") and _writes_elements(name))
        if not (is_in_place and node.args) and node.kwargs.get("out") is None:
            continue
        written = _strided_examples(node.args[0] if is_in_place else node.kwargs["out"])
        read = _strided_examples([node.args[is_in_place:], {**node.kwargs, "out": None}])
        for tensor in written:
            if any(statically_known_true((step == 0) & (n > 1)) for n, step in zip(tensor.shape, tensor.stride())):
                raise Uncompilable(f"`{name}` writes a broadcast tensor")
            if any(_overlaps_in_part(tensor, other) for other in read):
                raise Uncompilable(f"`{name}` writes memory that it also reads at other indices")
            # Tracing checks no dtype for `multinomial`, whose result has none of its operand's.
            usual = [torch.int64] + [torch.bool, *(other.dtype for other in read)] * (name != "multinomial")
            if not is_in_place and tensor.dtype not in usual:
                raise Uncompilable(f"`{name}` converts its result to the dtype of `out`")


@cache
def _writes_elements(name: str) -> bool:
    packet = None if name.startswith("_") or name == "requires_grad_" else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return bool(overloads) and all(torch.Tag.inplace_view not in overload.tags for overload in overloads)


def _strided_examples(args: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    fx.node.map_arg(args, lambda node: found.append(node.meta.get("example_value")))
    return [example for example in found if storage_of(example) is not None]


def _overlaps_in_part(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Eager notices this only between tensors without gaps."""
    layouts = [(each.storage_offset(), each.numel(), *each.stride()) for each in (first, second)]
    if storage_of(first) != storage_of(second) or any(type(n) is not int for each in layouts for n in each):
        return False
    starts, spans = [each.storage_offset() * each.itemsize for each in (first, second)], [first.nbytes, second.nbytes]
    is_same = layouts[0][:2] == layouts[1][:2] and (first.shape != second.shape or layouts[0] == layouts[1])
    return not is_same and spans == [span(first), span(second)] and overlap(starts, spans, [True, False])


def check_traced_ops(gm: GraphModule) -> None:
    """Ops that tracing describes wrongly: with another rounding, shape or history."""
    for node in gm.graph.nodes:
        name = _op(node)
        if name in _ASSIGN_DATA:  # the tensor would lose its gradient, and recomputed ops would see the new elements
            raise Uncompilable("it assigns to a tensor's `.data`")
        if name in _UNIQUE and any(type(arg) is int and arg == -1 for arg in (*node.args, node.kwargs.get("dim"))):
            raise Uncompilable("it finds unique slices along dimension -1")
        blends = name in _BLENDING_OPS or (
            name in ("interpolate", "upsample") and setting(node, "mode") in _BLENDING_MODES
        )
        if blends and getattr(node.meta.get("example_value"), "dtype", None) == torch.uint8:
            raise Uncompilable(f"`{name}` blends the pixels of a uint8 image")


def with_dense_tangents(gm: GraphModule) -> AbstractContextManager[Any]:
    """A tangent is copied into the strides of its output, which loses elements if those overlap, as `unfold`'s do."""
    for example in _strided_examples(gm.graph.find_nodes(op="output")[0].args):
        is_static = all(type(size) is int for size in (*example.shape, *example.stride()))
        layout = Layout(tuple(example.shape), example.stride(), example.dtype)
        if example.requires_grad and is_static and layout.overlaps_itself:
            return patches.with_contiguous_tangents()
    return nullcontext()


def protect_scalar_writes(gm: GraphModule) -> bool:
    """Whether the graph writes a 0-d float64 input on the CPU, which Dynamo takes for a Python float.

    When it traces the graph again to specialize on such floats, it drops the write. Marking them as specialized now
    keeps them from asking for that.
    """
    writes = (node.meta.get("example_value") for node in gm.graph.nodes if node.op != "placeholder")
    memos = [memo for example in writes if isinstance(memo := getattr(example, "item_memo", None), torch.SymFloat)]
    names = [str(memo.node._expr) for memo in memos if memo.node._expr.is_Symbol and memo.node.has_hint()]
    for name in names:
        TensorifyState.specialize(name)
    return bool(names)


def check_custom_op_views(gm: GraphModule, written: Collection[fx.Node]) -> None:
    """The view that a custom op writes is described as if its base had always started its storage."""
    writes_at_an_offset = any(map(_has_offset, written))
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.auto_functionalized_v2):
        for name in node.kwargs:
            if not name.endswith("_base_index") or node.kwargs[name] is None:
                continue
            base, prefix = node.kwargs["_all_bases"][node.kwargs[name]], name.removesuffix("base_index")
            is_slice = f"{prefix}slice_dim" in node.kwargs
            is_view = is_slice or f"{prefix}storage_offset" in node.kwargs
            if (is_slice and _has_offset(base)) or (is_view and writes_at_an_offset and base.op != "placeholder"):
                raise Uncompilable(f"{node.args[0]} writes a view of a tensor that starts inside its storage")


def _has_offset(node: fx.Node) -> bool:
    example = node.meta.get("val")
    offset = example.storage_offset() if storage_of(example) else 0
    return not isinstance(offset, int) or offset != 0


def check_strided_reads(gm: GraphModule, written: Collection[int]) -> None:
    """A written tensor is replaced by a dense one at offset 0, in which `as_strided` finds other elements."""
    placeholders = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
    moved = {storage_of(placeholders[position]) for position in written if position < len(placeholders)}
    graphs = [module.graph for module in with_bodies(gm)]
    nodes = [node for graph in graphs for node in graph.nodes]
    readers = [node for node in nodes if _op(node) in _STRIDED_READS]
    if not readers:
        return
    seen = {None}
    for node in nodes:
        example = node.meta.get("example_value")
        if (storage := storage_of(example)) not in seen:
            seen.add(storage)
            if node.op != "placeholder" and not _fills_its_storage(example):
                moved.add(storage)
    moved.discard(None)
    if any(storage_of(node.all_input_nodes[0].meta.get("example_value")) in moved for node in readers):
        raise Uncompilable("it uses `as_strided` on an input that it writes, or on a tensor with gaps")


def check_scatters_with_gaps(gm: GraphModule) -> None:
    """The `*_scatter` ops copy their operand with its gaps. A write to either tensor loses them."""
    for node in gm.graph.nodes:
        name = _op(node)
        has_gaps = name in _VIEW_SCATTERS and any(map(may_have_gaps, _strided_examples(node)))
        if has_gaps and any(map(Effects(gm.graph).is_written, (node, *node.all_input_nodes[:1]))):
            raise Uncompilable(f"`{name}` copies a tensor with gaps, and the graph writes one of the two")


def _fills_its_storage(example: torch.Tensor) -> bool:
    return bool(example.numel() * example.element_size() == example.untyped_storage().nbytes())
