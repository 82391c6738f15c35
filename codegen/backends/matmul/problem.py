"""What a group with a matmul as its root computes: sums of matmuls, and a loop body over their rounded result."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

import torch

from fusecut.codegen.kernel.emitter import CHECKS, shift_of
from fusecut.codegen.kernel.memory import known_factor
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.ir.layout import dense_strides
from fusecut.dialects.loops import lowering
from fusecut.dialects.loops.body import Body, Level
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.loops.epilogue import ROOT, lower_epilogue, lower_stretches
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Term
from fusecut.dialects.target import Target

# The halves in 16 bytes. The copy engine steps by whole pieces, and each thread of an epilogue takes one at a time.
PIECE = 8
_ROWS, _COLUMNS = "arow", "acolumn"


class Misaligned(Unfusable):
    """The copy engine cannot load an operand."""


class Operand(NamedTuple):
    """Its dimensions are the batch, the result's rows or columns, and the terms of the sum or the other of the two."""

    buffer: int
    offset: Size
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]

    @property
    def depth(self) -> Size:
        return self.sizes[2]

    @property
    def is_transposed(self) -> bool:
        """Whether the terms of a sum lie apart."""
        return self.strides[2] != 1


@dataclass(frozen=True, eq=False)
class Problem:
    dtype: torch.dtype
    # The result is the sum of each left factor times its right one, and of the summand.
    pairs: tuple[tuple[Operand, Operand], ...]
    summand: Operand | None
    body: Body
    # The body's axes that run over the rows of all batches, and over the columns. Outermost first.
    row_axes: dict[str, Size]
    column_axes: dict[str, Size]
    # What the body reads of the result at one point. With two, as in SwiGLU, runs of `apart` columns alternate.
    parts: tuple[Term, ...]
    apart: Size
    # The buffer that says where each group of rows ends, if each has a right factor of its own.
    ends: int | None = None
    # What would write the first left factor, if its rows are picked from elsewhere.
    gather: Body | None = None
    # By their first columns: stretches of the result with epilogues of their own. Its own body then does nothing.
    stretches: dict[int, Problem] = field(default_factory=dict)

    @property
    def bodies(self) -> list[Body]:
        return [each.body for each in self.stretches.values()] or [self.body]

    def wide_loads(self, body: Body) -> list[Term]:
        """What its body, or a form of that, loads anew for each piece of a row."""
        (*_, vector), loads = self.column_axes, (each for each in body.accesses if each.op == "load")
        return [x for x in loads if vector in (axes := _axes_of(x)) and axes & self.row_axes.keys()]

    @cached_property
    def reread_bytes(self) -> int:
        """Of those loads, all but each element's first."""
        count = expr.example(self.body.rows * self.body.columns)
        own = sum(count * load.dtype.itemsize - self.body.traffic(load) for load in self.wide_loads(self.body))
        return own + sum(each.reread_bytes for each in self.stretches.values())

    @property
    def operands(self) -> list[Operand]:
        return [*(each for pair in self.pairs for each in pair), *filter(None, [self.summand])]

    @property
    def groups(self) -> Size:
        return self.pairs[0][1].sizes[0]

    @property
    def elements(self) -> Size:
        return self.batches * self.rows * self.columns

    @property
    def is_wide(self) -> bool:
        """Whether the result is in float32."""
        return self.parts[0].dtype != self.dtype

    @property
    def copy(self) -> int | None:
        """The buffer that gets the result as it is, if the body does nothing else."""
        (store, *others), part = self.body.stores, self.parts[0]
        is_copy = not others and store.value is part and store.address.offset == part.data.offset
        return store.address.buffer if is_copy else None

    @property
    def batches(self) -> Size:
        return self.pairs[0][0].sizes[0]

    @property
    def rows(self) -> Size:
        return self.pairs[0][0].sizes[1]

    @property
    def columns(self) -> Size:
        return self.pairs[0][1].sizes[1]

    @property
    def reduces_rows(self) -> bool:
        """Whether it has a result for each row, as a softmax does. Else any reduction gives one for each column."""
        return bool(self.body.reductions) and self.body.reduced.keys() == self.column_axes.keys()


def _axes_of(*roots: Term) -> frozenset[str]:
    return expr.symbols(*(x.data.offset for x in terms.reachable(roots) if isinstance(x.data, terms.Address)))


def describe(group: Graph, target: Target) -> Problem:
    """Raises Unfusable."""
    matmuls = [node for node in group.nodes if node.target in graph.MATMULS]
    result, dtype = matmuls[-1].result, matmuls[0].args[0].layout.dtype
    ends, summand = _ends(matmuls[-1]), matmuls[0].args[2] if matmuls[0].target == graph.MATMUL else None
    if any(later.args[2] is not node.result or node.result in group.outputs for node, later in pairwise(matmuls)):
        raise Unfusable("its matmuls are not one sum")
    given = [*(factor for node in matmuls for factor in node.args[:2]), *filter(None, [summand])]
    if dtype not in HALVES or any(each.layout.dtype != dtype for each in given):
        raise Unfusable("it is not in half precision")
    gather = _gather(group, given[0], target) if given[0].root.node and len(matmuls) == 1 else None
    if (
        any(each.root.node for each in (*given[bool(gather) :], *filter(None, [ends])))
        or not result.layout.is_contiguous
    ):
        raise Unfusable("it reads what its own kernel computes")
    pairs = tuple((_factor(group, node.args[0], False, gather), _factor(group, node.args[1], True)) for node in matmuls)
    (*outer, columns), first = result.layout.sizes, summand and _operand(group, summand)
    buffer = group.args.index(ends.root) if ends else None

    def ending_in(body: Body, width: Size) -> Problem:
        body = _with_rows(body, width)
        row_axes, column_axes, parts, apart = _arrangement(body, expr.product(outer), width)
        _check(body, row_axes, column_axes)
        return Problem(dtype, pairs, first, body, row_axes, column_axes, parts, apart, buffer)

    if bodies := lower_stretches(group, result, target):
        stretches = {span.start: ending_in(body, len(span)) for span, body in bodies.items()}
        if stretches[0].is_wide or any(each.body.reduced for each in stretches.values()):
            raise Unfusable("its epilogue needs more than one tile at a time")
        idle, part = replace(stretches[0].body, stores=()), stretches[0].parts[:1]
        found = Problem(dtype, pairs, first, idle, stretches[0].row_axes, {_COLUMNS: columns}, part, columns, buffer)
        found = replace(found, stretches=stretches)
    else:
        found = ending_in(lower_epilogue(group, result, target), columns)
    if ends and (found.is_wide or (found.body.reductions and not found.reduces_rows)):
        raise Unfusable("its epilogue needs more than one tile at a time")
    return replace(found, gather=gather)


def _ends(node: Node) -> Value | None:
    """Those of a grouped matmul's rows. The library keeps the forms in which they divide its terms or its columns."""
    if node.target == graph.MATMUL:
        return None
    (left, right, ends), groups = node.args[:3], node.args[1].layout.sizes[0]
    if (left.layout.rank, right.layout.rank) != (2, 3) or node.arg("bias") or not expr.at_most(1, groups):
        raise Unfusable("its groups are not groups of rows")
    if ends.offset != 0 or ends.layout.strides != (1,) or ends.layout.dtype != torch.int32:
        raise Unfusable("the ends of its groups lie apart")
    return ends


def picked_by(gather: Body) -> tuple[Term, ...]:
    """What it loads, and then the mask that makes that zero, if there is one."""
    value = gather.stores[0].value
    if value.op == "cast" and (inner := value.args[0]).op == "select":  # halves are selected in float32
        value = terms.select(inner.args[0], *(each.to(value.dtype) for each in inner.args[1:]))
    return (value.args[2], value.args[0]) if value.op == "select" and value.args[1].is_const(0) else (value,)


def _gather(group: Graph, left: Value, target: Target) -> Body:
    """Checks that each of the factor's rows is zeros, or a copy of aligned elements that lie side by side."""
    assert left.root.node
    needed = graph.producers([left.root.node])
    if any(each.node in needed for each in group.outputs) or left.layout.rank != 2 or not left.layout.is_contiguous:
        raise Unfusable("it reads what its own kernel computes")
    (body,) = lowering.lower(Graph(group.args, [node for node in group.nodes if node in needed], [left.root]), target)
    (store, *others), (*_, column) = body.stores, body.axes or [""]
    load, position = (
        picked_by(body)[0],
        expr.dot(list(map(expr.symbol, body.axes)), dense_strides(list(body.axes.values()))),
    )
    if others or body.reduced or load.op != "load" or store.combine or store.address.offset != position + left.offset:
        raise Unfusable("it reads what its own kernel computes")
    start = load.data.offset - expr.symbol(column)
    is_whole = body.axes[column] == left.layout.sizes[1] and body.rows == left.layout.numel
    varies = column in expr.symbols(start) | _axes_of(*load.args, *picked_by(body)[1:])
    if not is_whole or varies or known_factor(start) % PIECE:
        raise Unfusable("it reads what its own kernel computes")
    return body


def _operand(group: Graph, value: Value, gather: Body | None = None) -> Operand:
    layout, buffer = value.layout, picked_by(gather)[0].data.buffer if gather else group.args.index(value.root)
    sizes, missing = layout.sizes, 3 - layout.rank
    strides = tuple(0 if size == 1 else stride for size, stride in zip(sizes, layout.strides))
    return Operand(buffer, value.offset, (1,) * missing + sizes, (0,) * missing + strides)


def _factor(group: Graph, value: Value, is_right: bool, gather: Body | None = None) -> Operand:
    found = _operand(group, value, gather)
    if is_right:
        sizes, strides = ((each[0], each[2], each[1]) for each in (found.sizes, found.strides))
        found = found._replace(sizes=sizes, strides=strides)
    batch, *strides_of_matrix = found.strides
    pitch = strides_of_matrix[found.is_transposed]
    if not expr.at_most(1, found.depth) or 1 not in strides_of_matrix or pitch == 0:
        raise Misaligned("a factor may be empty, or has neither contiguous rows nor contiguous columns")
    if any(expr.exact_div(step, PIECE) is None for step in (found.offset, pitch, batch)):
        raise Misaligned("the rows of a factor do not start on 16 bytes")
    return found


def _with_rows(body: Body, columns: Size) -> Body:
    """Splits the axis, if there is one, that runs on from a row's end into the next row."""
    for root, (axis, size) in product([term for term in body.terms if term.op == ROOT][:1], body.axes.items()):
        inner = expr.exact_div(columns, body.step(root, axis) or 0)
        if inner is not None and inner != 1 and (outer := expr.exact_div(size, inner)) not in (None, 1):
            name = "kept" if axis in body.kept else "reduced"
            changed = replace(body, **{name: {_ROWS: outer} | getattr(body, name) | {axis: inner}})
            return changed.rewritten({axis: expr.symbol(_ROWS) * inner + expr.symbol(axis)}, changed.axes)
    return body


def _arrangement(
    body: Body, rows: Size, columns: Size
) -> tuple[dict[str, Size], dict[str, Size], tuple[Term, ...], Size]:
    """Checks that the body reads each element of the result once, at the place where it lies."""
    parts = [term for term in body.terms if term.op == ROOT]
    starts = {term: expr.coefficients(term.data.offset, body.axes).get((), 0) for term in parts}
    parts.sort(key=lambda term: expr.example(starts[term]))
    if len(parts) not in (1, 2) or any(term.args for term in parts) or starts[parts[0]] != 0:
        raise Unfusable("its epilogue reads the result in too many places")
    apart, offset = starts[parts[-1]] or columns, parts[0].data.offset
    order = sorted(body.axes, key=lambda axis: expr.example(body.step(parts[0], axis) or 0))
    along: dict[str, Size] = {}
    across: dict[str, Size] = {}
    step: Size = 1
    for axis in order:
        offset -= step * expr.symbol(axis)
        (across if expr.product(along.values()) * len(parts) == columns else along)[axis] = body.axes[axis]
        step *= body.axes[axis] * (len(parts) if step * body.axes[axis] == apart else 1)
    is_even = parts[-1].data.offset - parts[0].data.offset == starts[parts[-1]]
    if offset != 0 or not is_even or not along or not across or step != rows * columns:
        raise Unfusable("its epilogue does not follow the result's rows and columns")
    if expr.product(across.values()) != rows or expr.exact_div(along[order[0]], PIECE) is None:
        raise Unfusable("its rows do not fill whole pieces")
    return dict(reversed(across.items())), dict(reversed(along.items())), tuple(parts), apart


def _check(body: Body, rows: dict[str, Size], columns: dict[str, Size]) -> None:
    vector = list(columns)[-1]
    large = (access for access in body.accesses if expr.symbols(access.data.offset) & rows.keys())
    steps = {body.step(access, vector) for access in large}  # None for bits, and for a padded tensor
    if body.packed_axis not in (None, vector) or not steps <= {0, 1, None}:
        raise Unfusable("its epilogue moves across the result's rows")
    if any(term.op == ROOT for term in terms.reachable(term for term in body.terms if term.op in CHECKS)):
        raise Unfusable("its result is used as an index")  # and what lies past a matrix's edge would be checked too
    if not body.reductions:
        return
    is_along_rows = body.reduced.keys() == columns.keys()
    waits = any(store.term.reductions for store in body.stores if store.level is Level.ALL)
    for term in (each for each in body.reductions if each.args[0].reductions):
        waits |= not is_along_rows or term.data.op != "add" or shift_of(term.args[0]) is None
    if waits or body.crosses_rows or not (is_along_rows or body.reduced.keys() == rows.keys()):
        raise Unfusable("its epilogue needs more than one tile at a time")
