"""Cuts axes into units of one vector each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product

from fusecut.codegen.kernel.indices import Indices
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body


@dataclass(frozen=True)
class Box:
    """Part of a nest of axes. Unit u of an axis covers `widths[axis]` positions, from `starts[axis] + u * width`."""

    counts: dict[str, Size]  # outermost first
    starts: dict[str, Size] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    vector_axis: str | None = None

    @property
    def units(self) -> Size:
        return expr.product(self.counts.values())

    @property
    def lanes(self) -> int:
        return self.widths.get(self.vector_axis or "", 1)

    def point(self, indices: Indices, units: Mapping[str, Size]) -> dict[str, Size]:
        point = {axis: self.starts.get(axis, 0) + unit * self.widths.get(axis, 1) for axis, unit in units.items()}
        if self.lanes > 1 and self.vector_axis:
            point[self.vector_axis] += indices.lane(self.lanes)
        return point

    def at(self, indices: Indices, unit: Size) -> dict[str, Size]:
        return self.point(indices, indices.unflatten(unit, self.counts))


def boxes(axes: Mapping[str, Size], widths: Mapping[str, int], vector_axis: str | None) -> list[Box]:
    """Covers `axes`: whole units first, then what is left over one by one. Axes with a width go innermost."""
    order = [axis for axis in axes if axis not in widths] + [axis for axis in widths if axis in axes]

    def segments(axis: str) -> list[tuple[Size, Size, int]]:
        size, width = axes[axis], widths.get(axis, 1)
        whole, rest = expr.floordiv(size, width), expr.mod(size, width)
        return [segment for segment in ((whole, 0, width), (rest, whole * width, 1)) if segment[0] != 0]

    found = []
    for chosen in product(*map(segments, order)):
        counts, starts, sizes = (dict(zip(order, column)) for column in zip(*chosen)) if chosen else ({}, {}, {})
        found.append(Box(counts, starts, sizes, vector_axis))
    return found


def crosswise_axis(body: Body) -> str | None:
    """A second axis along which much is accessed contiguously: the body transposes."""
    vector = body.vector_axis
    if vector is None or body.reduced or body.packed_axis:
        return None
    total = sum(map(body.traffic, body.accesses))
    for axis in body.contiguous_axes:
        strided = [a for a in body.accesses if body.step(a, axis) == 1 and body.step(a, vector) not in (0, 1, None)]
        if 8 * sum(body.traffic(access) for access in strided if not access.data.names) > total:
            return axis
    return None
