"""The loop body of a kernel: stores of terms over a nest of axes. Every target schedules the same body."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Address, Term
from fusecut.dialects.target import Processor, Target
from fusecut.dialects.tuning import Tuning

PACK = "pack"  # as a store's `combine`: eight booleans go to one byte


class Level(Enum):
    """The axes that a store runs over."""

    ALL = auto()
    ROW = auto()  # the kept axes
    COLUMN = auto()  # the reduced axes, for the result of a reduction across rows
    SEGMENT = auto()  # those and the axes of the segments


@dataclass(frozen=True)
class Store:
    # A `store` term: its data is the address, and its first argument the value.
    term: Term
    level: Level = Level.ALL
    combine: str | None = None

    @property
    def address(self) -> Address:
        return self.term.data

    @property
    def value(self) -> Term:
        return self.term.args[0]


@dataclass(frozen=True, eq=False)
class Body:
    # Axis -> size, outermost first. A row is one position of the kept axes.
    kept: dict[str, Size]
    reduced: dict[str, Size]
    stores: tuple[Store, ...]
    # By buffer number: the group's operands, then its results. None for a scalar.
    buffers: tuple[Layout | None, ...]
    device: str
    target: Target
    # The kept axes that some reductions across rows keep too, as a sum over each sample's tokens does.
    segments: frozenset[str] = field(default=frozenset(), kw_only=True)

    @property
    def processor(self) -> Processor:
        return self.target.processor(self.device)

    @property
    def tuning(self) -> Tuning:
        return self.target.tuning

    @cached_property
    def axes(self) -> dict[str, Size]:
        return self.kept | self.reduced

    @cached_property
    def terms(self) -> list[Term]:
        return terms.reachable(store.term for store in self.stores)

    @cached_property
    def accesses(self) -> list[Term]:
        return [term for term in self.terms if term.op in ("load", "store")]

    @cached_property
    def reductions(self) -> list[Term]:
        return [term for term in self.terms if term.op == "reduce"]

    @property
    def rows(self) -> Size:
        return expr.product(self.kept.values())

    @property
    def columns(self) -> Size:
        return expr.product(self.reduced.values())

    @property
    def segment_axes(self) -> dict[str, Size]:
        return {axis: size for axis, size in self.kept.items() if axis in self.segments}

    @cached_property
    def crosses_rows(self) -> bool:
        return any(term.data.across_rows for term in self.reductions)

    @cached_property
    def needs_whole_rows(self) -> bool:
        """Whether a row is read again once it has been reduced, so that it cannot be split between workgroups."""
        full = [store.term for store in self.stores if store.level is Level.ALL]
        return self.crosses_rows or any(t.reductions for t in (*full, *(r.args[0] for r in self.reductions)))

    def step(self, access: Term, axis: str) -> Size | None:
        """How far an access moves with `axis`. None if it does not move evenly."""
        steps = expr.coefficients(access.data.offset, self.axes)
        if any(monomial != (axis,) and axis in expr.symbols(expr.Expr({monomial: 1})) for monomial in steps):
            return None
        return steps.get((axis,), 0)

    def traffic(self, access: Term) -> int:
        """Bytes that an access touches, at the example sizes."""
        names = expr.symbols(*(t.data.offset for t in terms.reachable([access], False) if t.op in ("load", "index")))
        names = expr.symbols(access.data.offset) | (names if access.data.names else set())
        count = expr.example(expr.product(size for axis, size in self.axes.items() if axis in names))
        layout = self.buffers[access.data.buffer]
        return min(count * access.dtype.itemsize, layout.nbytes if layout else 0)

    @cached_property
    def contiguous_axes(self) -> dict[str, int]:
        """Axis -> the bytes that are accessed contiguously along it, most first."""
        found = dict.fromkeys(reversed(self.axes), 0)
        for access in self.accesses:
            for axis in found:
                # Masked positions are contiguous too, as far as they go.
                if self.step(access, axis) in (1, -1) or _is_masked_run(access.data.offset, axis):
                    found[axis] += self.traffic(access)
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    @cached_property
    def packed_axis(self) -> str | None:
        """The axis that vectors must run along, eight lanes at a time, because bits are packed along it."""
        packs = [store.term for store in self.stores if store.combine == PACK]
        return next((axis for axis in self.axes if packs and all(self.step(p, axis) == 1 for p in packs)), None)

    @property
    def vector_axis(self) -> str | None:
        return self.packed_axis or next(iter(self.contiguous_axes), None)

    def rewritten(self, values: dict[str, Size], ranges: dict[str, Size]) -> Body:
        """The body with axis symbols replaced in every address."""

        def change(term: Term) -> Term:
            if not isinstance(term.data, Address):
                return term
            known = ranges | dict(zip(term.data.names, _check_sizes(term)))
            offset = expr.substitute(term.data.offset, values, known)
            return terms.make(term.op, term.dtype, term.args, term.data._replace(offset=offset))

        return self.mapped(change)

    def mapped(self, change: Callable[[Term], Term]) -> Body:
        new = terms.rewrite([store.term for store in self.stores], change)
        return replace(self, stores=tuple(replace(store, term=new[store.term]) for store in self.stores))

    def coalesced(self) -> Body:
        """Merges axes that every address steps through as one."""
        offsets = {term.data.offset for term in self.terms if isinstance(term.data, Address)}
        gone: dict[str, Size] = {}
        kept, reduced = dict(self.kept), dict(self.reduced)
        for axes in (kept, reduced):
            for outer, inner in zip(list(axes), list(axes)[1:]):
                shifted = {inner: expr.symbol(inner) - axes[inner] * expr.symbol(outer)}
                wide = self.axes | {inner: axes[inner] * axes[outer]}
                are_alike = (outer in self.segments) == (inner in self.segments)
                if are_alike and all(_is_free_of(outer, offset, shifted, wide) for offset in offsets):
                    axes[inner], gone[outer] = axes[inner] * axes.pop(outer), 0
        return replace(self.rewritten(gone, kept | reduced), kept=kept, reduced=reduced) if gone else self

    def why_not_in_place(self, written: int, read: Iterable[int]) -> str | None:
        """Why buffer `written` may not share its storage, from the first element on, with the buffers `read`."""
        stores = [store for store in self.stores if store.address.buffer == written]
        loads = {term for term in self.accesses if term.op == "load" and term.data.buffer in read}
        if not loads:
            return None
        offsets = {store.address.offset for store in stores if not store.address.names}
        if any(load.data.offset not in offsets for load in loads):
            return "the kernel reads it at other indices than it writes"
        if stores[0].level is not Level.ALL:
            shared = [store.term for store in self.stores if store.level is not stores[0].level] + self.reductions
            if loads.intersection(terms.reachable(shared)):
                return "other threads of the kernel read it"
        return None


def _check_sizes(term: Term) -> list[Size]:
    return [expr.maximum(check.data.size, 2) for check in term.args[len(term.args) - len(term.data.names) :]]


def _is_free_of(axis: str, offset: Size, values: dict[str, Size], ranges: dict[str, Size]) -> bool:
    (inner,) = values
    calls = [atom for monomial in expr.terms(offset) for atom in monomial if isinstance(atom, expr.Call)]
    if any(call.symbols & {axis, inner} for call in calls):
        return False
    return axis not in expr.symbols(expr.substitute(offset, values, ranges))


def _is_masked_run(offset: Size, axis: str) -> bool:
    return any(
        factor == 1 and isinstance(atom, expr.Call) and atom.op != "//" and expr.terms(atom.args[0]).get((axis,)) == 1
        for monomial, factor in expr.terms(offset).items()
        for atom in monomial
    )
