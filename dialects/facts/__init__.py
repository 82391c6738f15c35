"""The one table of op facts, keyed by overload. Fusion, recomputation and lowering all ask it.

An op without an entry runs in PyTorch, is never merged with another and is never recomputed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from fusecut.dialects.attention.either import EITHER
from fusecut.dialects.attention.ops import STEPS
from fusecut.dialects.depthwise import CONVOLVE, CORRELATE
from fusecut.dialects.dtypes import FLOAT8S, HALVES, KERNEL_ELEMENTS
from fusecut.dialects.facts import library
from fusecut.dialects.facts.library import Family
from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.ir.graph import VIEWS, Node, Value, leaves, overload_named, overloads
from fusecut.dialects.live_rows import LIVE_ROWS
from fusecut.dialects.row_scatter import ROW_SCATTER
from fusecut.dialects.scalar import indexing, pooling, random_ops
from fusecut.dialects.scalar.pointwise import FORMULAS

aten = torch.ops.aten


class Kind(Enum):
    VIEW = auto()  # changes metadata only
    POINTWISE = auto()  # each element comes from the same position of its broadcast operands
    GATHER = auto()  # each element comes from positions that the op computes
    REDUCTION = auto()
    SCATTER = auto()  # writes part of its first operand
    RANDOM = auto()  # draws from PyTorch's generator; thread-rng makes it a pure draw
    ALLOCATION = auto()  # returns uninitialized memory
    LIBRARY = auto()  # pure, but it needs a kernel to itself: mostly a vendor's
    HOST = auto()  # a step of the host program that launches no kernel of ours


def _accept(node: Node) -> str | None:
    return None


@dataclass(frozen=True)
class Fact:
    kind: Kind
    # POINTWISE, GATHER: element of the result. REDUCTION: the primitive that folds. SCATTER: an indexing.Scatter.
    # RANDOM: the distribution.
    lowering: Any = None
    # Why this particular use of the op cannot be lowered, if so.
    refuse: Callable[[Node], str | None] = _accept

    def __post_init__(self) -> None:
        if not isinstance(self.kind, Kind):
            raise TypeError("every op fact must state its kind")


CONVOLUTIONS, ATTENTIONS = (
    frozenset(overload_named(name) for name, op in library.TABLE.items() if op.family is family)
    for family in (Family.CONVOLUTION, Family.ATTENTION)
)
# Gathers that read a whole window for each element.
POOLING = {
    graph.MAX_POOL: pooling.maximum,
    graph.MAX_POOL_POSITION: pooling.position_of_maximum,
    graph.MAX_POOL_GRADIENT: pooling.gradient,
    graph.AVERAGE_POOL: pooling.average,
    graph.AVERAGE_POOL_GRADIENT: pooling.gradient_of_average,
}
# Each piece of a fused `cat` is evaluated for every element, unless the pieces are equal.
MAX_CAT_PIECES = 8


def _refuse_cat(node: Node) -> str | None:
    return f"joins more than {MAX_CAT_PIECES} tensors" if len(indexing.pieces_of_cat(node)) > MAX_CAT_PIECES else None


def _refuse_masks(node: Node) -> str | None:
    indices = [index for index in node.args[1] if index is not None]
    if not indices or any(index.layout.dtype not in indexing.INDEX_DTYPES for index in indices):
        return "indexes with a mask"
    return None


def _refuse_indices(node: Node) -> str | None:
    index = (node.arg("index") or node.arg("indices")).layout
    is_a_table = node.target == aten.index_select.default and index.rank > 1
    return "eager refuses its index" if is_a_table or index.dtype not in indexing.INDEX_DTYPES else None


def _refuse_transfer(node: Node) -> str | None:
    source = node.arg("src") or node.args[0]
    return "copies between devices" if source.layout.device != node.result.layout.device else None


def _refuse_overflow(node: Node) -> str | None:
    """Eager raises for these scalars, and so does the op when it runs in PyTorch."""
    dtype = node.result.layout.dtype
    if dtype == torch.bool:
        return None
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    for scalar in map(node.arg, ("fill_value", "value", "min", "max")):
        is_checked = isinstance(scalar, int | float) and (math.isfinite(scalar) or not dtype.is_floating_point)
        if is_checked and not limits.min <= scalar <= limits.max:
            return f"{scalar} does not fit {dtype}"
    exponent = node.arg("exponent")
    is_negative = isinstance(exponent, int) and exponent < 0
    return "a negative power of integers" if is_negative and not dtype.is_floating_point else None


def _refuse_scatter(node: Node) -> str | None:
    if node.window.overlaps_itself:
        return "writes a view that overlaps itself"
    if node.overload == aten.index_put_.default and (reason := _refuse_masks(node)):
        return reason
    if not indexing.SCATTERS[node.overload].fits(node):
        return "its operands are not known to fit each other"
    if node.overload == aten.copy_.default:
        return _refuse_transfer(node)
    if not node.arg("include_self", True) or node.arg("reduce", "sum") not in indexing.SCATTER_REDUCTIONS:
        return "needs more than one pass"
    combines = indexing.SCATTERS[node.overload].combine(node) is not None
    if combines and node.window.dtype in HALVES:
        return "accumulates in half precision"
    if node.window.is_cuda:
        if node.attrs.get(attr.DETERMINISTIC):
            return "deterministic algorithms are on"
        if combines and node.window.dtype.itemsize < 4:
            return "there is no atomic for its dtype"
    return None


def _table() -> dict[Any, Fact]:
    table: dict[Any, Fact] = dict.fromkeys(VIEWS, Fact(Kind.VIEW))
    table |= {op: Fact(Kind.POINTWISE, formula) for op, formula in FORMULAS.items()}
    table |= {op: Fact(Kind.SCATTER, scatter, _refuse_scatter) for op, scatter in indexing.SCATTERS.items()}
    table |= {overload_named(name): Fact(Kind.LIBRARY) for name, op in library.TABLE.items() if op.is_pure}
    ours = graph.MATMUL, graph.ATTENTION, *STEPS, EITHER, CONVOLVE, CORRELATE, ROW_SCATTER, LIVE_ROWS
    table |= dict.fromkeys([*ours, aten.addmm_.default], Fact(Kind.LIBRARY))

    def add(names: str, *fact: Any) -> None:
        table.update(dict.fromkeys(overloads(names), Fact(*fact)))

    for op in (aten._to_copy.default, aten.copy.default):
        table[op] = Fact(Kind.POINTWISE, FORMULAS[op], _refuse_transfer)
    checking = "full.default full_like.default new_full.default fill.Scalar masked_fill.Scalar pow.Tensor_Scalar"
    for op in overloads(f"{checking} clamp.default clamp_min.default clamp_max.default"):
        table[op] = Fact(Kind.POINTWISE, FORMULAS[op], _refuse_overflow)
    add("cat.default", Kind.GATHER, indexing.cat, _refuse_cat)
    add("constant_pad_nd.default", Kind.GATHER, indexing.pad)
    add("flip.default", Kind.GATHER, indexing.flip)
    add("arange.default arange.start arange.start_step", Kind.GATHER, indexing.arange)
    add("embedding.default", Kind.GATHER, indexing.embedding, _refuse_indices)
    add("gather.default", Kind.GATHER, indexing.gather, _refuse_indices)
    add("index_select.default", Kind.GATHER, indexing.index_select, _refuse_indices)
    add("index.Tensor _unsafe_index.Tensor", Kind.GATHER, indexing.advanced_index, _refuse_masks)

    add("sum.default sum.dim_IntList", Kind.REDUCTION, "add")
    add("mean.default mean.dim", Kind.REDUCTION, "mean")
    add("prod.default prod.dim_int", Kind.REDUCTION, "mul")
    add("amax.default max.default", Kind.REDUCTION, "max")
    add("amin.default min.default", Kind.REDUCTION, "min")
    add("any.default any.dim any.dims", Kind.REDUCTION, "or")
    add("all.default all.dim all.dims", Kind.REDUCTION, "and")

    add("rand.default", Kind.RANDOM, "uniform")
    add("randn.default", Kind.RANDOM, "normal")
    add("randint.default randint.low", Kind.RANDOM, "integer")
    add("empty.memory_format empty_strided.default empty_like.default empty_permuted.default", Kind.ALLOCATION)
    add("new_empty.default new_empty_strided.default", Kind.ALLOCATION)

    table[graph.DRAW] = Fact(Kind.GATHER, random_ops.draw)
    table[graph.UNPACK_BITS] = Fact(Kind.GATHER, indexing.unpack_bits)
    table[graph.PACK_BITS] = Fact(Kind.GATHER)  # a way of storing: it has no elements to read
    table |= {op: Fact(Kind.GATHER, lowering) for op, lowering in POOLING.items()}
    table |= dict.fromkeys([graph.CONSTANT, graph.COUNTER, graph.OFFLOAD, graph.FETCH, graph.ARRIVED], Fact(Kind.HOST))
    return table


FACTS = _table()
_FUSABLE = (Kind.POINTWISE, Kind.GATHER, Kind.REDUCTION, Kind.SCATTER)
_MOVES = frozenset(overloads("_to_copy.default clone.default copy.default copy_.default cat.default"))
# The reasons for running in PyTorch that cost no time.
LIBRARY_CALL = "a library call"
NOTHING_TO_FUSE = "it has nothing to fuse with, and PyTorch's kernel is as fast"
PLAIN_COPY = "it is a copy"


def kind_of(node: Node) -> Kind | None:
    fact = FACTS.get(node.overload)
    if fact is None or (fact.kind is Kind.VIEW and not node.is_view):
        return None
    if (fact.kind is Kind.SCATTER or node.overload is aten.addmm_.default) != (node.target == graph.UPDATE):
        return None
    return fact.kind


def why_not_fusable(node: Node) -> str | None:
    """Why an op that is not a view cannot be part of a kernel, or None if it can."""
    kind = kind_of(node)
    if kind is Kind.LIBRARY:
        return LIBRARY_CALL
    if kind not in _FUSABLE:
        return "no kernel is known for it"
    result = node.result.layout
    if not result.device.startswith(("cpu", "cuda")) or node.arg("pin_memory"):
        return "its result is not in ordinary CPU or CUDA memory"
    read = [node.args[0]] if kind is Kind.SCATTER else []
    read += indexing.pieces_of_cat(node) if node.target == aten.cat.default else operands_read(node)
    for value in (node.result, *read):
        layout = value.layout
        if layout is None:
            if value.kind == "any":
                return "an argument is a Python object"
        elif layout.opaque is not None:
            return "a tensor is not strided, or its size depends on run-time values"
        elif layout.dtype in FLOAT8S and (node.overload not in _MOVES or layout.device != result.device):
            return f"kernels only convert and copy {layout.dtype}"
        elif layout.dtype not in KERNEL_ELEMENTS:
            return f"kernels do not handle {layout.dtype}"
        elif layout.numel == 0 or (kind is Kind.SCATTER and node.window.numel == 0):
            return "a tensor is empty"
        elif layout.device != result.device and (layout.is_cuda or value.root.layout.numel != 1):
            return "its operands are on different devices"
    if kind is not Kind.SCATTER and not result.is_dense:
        return "its result has gaps"
    return FACTS[node.overload].refuse(node)


def operands_read(node: Node) -> list[Value]:
    """The operands whose contents a kernel would read: not a scatter's destination, nor a model for the shape."""
    fact = FACTS.get(node.overload)
    if fact and fact.kind is Kind.POINTWISE and fact.lowering.names:
        args = [node.arg(name) for name in fact.lowering.names]
    elif node.target == aten.cat.default:
        args = indexing.pieces_of_cat(node)
    else:
        args = node.args[1:] if node.target == graph.UPDATE else node.args
    return [leaf for leaf in leaves(args) if isinstance(leaf, Value)]


def reduced_dims(node: Node) -> set[int]:
    rank, dims = node.args[0].layout.rank, node.arg("dim")
    if dims is None or (dims == [] and node.target not in (aten.any.dims, aten.all.dims)):
        return set(range(rank))
    return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims) if rank}


@cache
def _is_seeded(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def draws_from_generator(node: Node) -> bool:
    if not _is_seeded(node.target):
        return False
    if node.target in ATTENTIONS:  # backward replays from the seed that forward returns
        return node.arg("dropout_p") != 0 and not library.about(node.target).is_gradient
    return True


def has_effect(node: Node) -> bool:
    """Whether the op must run, and in program order among its like, whatever becomes of its results."""
    return bool(node.attrs.get(attr.EFFECT)) or _always_has_effect(node.target) or draws_from_generator(node)


@cache
def _always_has_effect(target: Any) -> bool:
    if isinstance(target, str):
        return target in (graph.WRITE_BACK, graph.RNG_STATE)
    return target._schema.is_mutable or not target._schema.returns or target.namespace in library.COLLECTIVES


def why_not_repeatable(node: Node) -> str | None:
    """Why running an op a second time could give another result, or be noticed."""
    if node.attrs.get(attr.JOURNALED) or node.attrs.get(attr.REPEATABLE):
        return None
    if draws_from_generator(node):
        return "running it again would draw other numbers"
    if has_effect(node):
        return "its op has an effect"
    if kind_of(node) is None and getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return "its op is not known to give the same result twice"
    return None
