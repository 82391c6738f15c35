"""Chooses how a body is laid over CUDA's threads."""

from __future__ import annotations

from dataclasses import dataclass

from fusecut.codegen.kernel.assumptions import Assumptions, power_of_two
from fusecut.codegen.kernel.cuda_threads import ALIGNMENT, WARP
from fusecut.codegen.kernel.indices import unclamped
from fusecut.codegen.kernel.memory import known_factor
from fusecut.dialects.ir import expr
from fusecut.dialects.loops.body import Body
from fusecut.dialects.scalar.terms import Term

THREADS_PER_MULTIPROCESSOR = 2048
THREADS = 256
MAX_LANES = 8


@dataclass(frozen=True)
class Teams:
    """A workgroup holds `teams` teams of `members` threads. A team reduces one row, or one vector of rows."""

    lanes: int
    members: int
    teams: int
    # Whether the row stays in registers. If not, each pass loops over it, `unroll` steps at a time.
    in_registers: bool
    unroll: int = 1
    shares: int = 1

    @property
    def threads(self) -> int:
        return self.members * self.teams


def _large(body: Body) -> list[Term]:
    most = max(map(body.traffic, body.accesses))
    return [access for access in body.accesses if 16 * body.traffic(access) >= most]


def widest(body: Body) -> int:
    """The lanes at which the narrowest large tensor moves 16 bytes at a time."""
    return min(MAX_LANES, ALIGNMENT // min(access.dtype.itemsize for access in _large(body)))


def lanes_along(body: Body, axis: str | None) -> int:
    if axis is None:
        return 1
    if body.packed_axis:
        return 8
    if any(store.combine for store in body.stores):  # atomics coalesce only between threads
        return 1

    def is_aligned(access: Term, lanes: int) -> bool:
        ranges = body.axes | {"unit": expr.floordiv(body.axes[axis], lanes), "lane": lanes}
        lane = expr.symbol("lane")
        offset = expr.substitute(access.data.offset, {axis: lanes * expr.symbol("unit") + lane}, ranges)
        offset, _ = unclamped(offset, "lane".__eq__)
        firsts = [first for first in (offset - lane, offset + lane - lanes + 1) if "lane" not in expr.symbols(first)]
        return any(known_factor(first) % min(lanes, ALIGNMENT // access.dtype.itemsize) == 0 for first in firsts)

    lanes = widest(body)
    while lanes > 1:
        aligned = sum(body.traffic(access) for access in body.accesses if is_aligned(access, lanes))
        if (
            expr.example(body.axes[axis]) >= lanes
            and aligned >= body.tuning.min_aligned_share * body.contiguous_axes[axis]
        ):
            break
        lanes //= 2
    return lanes


def teams_for(body: Body, assumptions: Assumptions, may_split: bool) -> Teams:
    multiprocessors, tuning = body.processor.multiprocessors, body.tuning
    all_threads = multiprocessors * THREADS_PER_MULTIPROCESSOR
    lanes = lanes_along(body, body.vector_axis)
    along_rows = body.vector_axis in body.reduced
    if not along_rows and not body.packed_axis and lanes * len(body.reductions) > tuning.register_elements:
        lanes = min(lanes, 4)
    if sum(term.data.across_rows for term in body.reductions) > tuning.max_wide_crossings and not body.packed_axis:
        lanes = min(lanes, 4)
    loads = [access for access in _large(body) if access.op == "load"]
    step_bytes = lanes * max(1, sum(load.dtype.itemsize for load in loads))
    unroll = min(16, power_of_two(tuning.bytes_in_flight // step_bytes))
    while unroll > 1 and unroll * lanes * len(body.terms) > tuning.max_unrolled_terms:
        unroll //= 2
    # Rows and columns are counted in units of one step.
    rows = assumptions.most(expr.ceildiv(body.rows, 1 if along_rows else lanes), all_threads // WARP, floor=64)
    columns = assumptions.most(expr.ceildiv(body.columns, lanes if along_rows else 1), 1 << 24, floor=16)
    may_split = may_split and not body.needs_whole_rows and rows * columns * step_bytes >= tuning.min_split_bytes

    def shares(members: int) -> int:
        wanted = min(all_threads // 2 // (rows * members), columns // (members * tuning.min_split_steps))
        return wanted if may_split and wanted > 1 else 1

    if not along_rows:
        wide = may_split or rows >= WARP * multiprocessors
        teams = min(WARP if wide else 4, power_of_two(rows))
        members = min(THREADS // teams, power_of_two(columns // (tuning.min_split_steps if rows > 4096 else 1)))
        in_registers = (
            columns * lanes * max(len(loads), 1) <= members * 3 * tuning.register_elements and columns <= 4 * members
        )
        return Teams(lanes, members, THREADS // members, in_registers, unroll, 1 if in_registers else shares(members))

    held = max(len(loads), 1) + sum(term.data.across_rows for term in body.reductions)
    steps = max(1, min(tuning.max_register_steps, tuning.register_elements // (held * lanes)))
    if rows < 4 * multiprocessors:  # too few rows to fill the device with small teams
        steps = 1
    fitting = [size for size in tuning.row_teams if size * steps >= columns and size >= min(columns, 8)]
    roomy = (
        columns * lanes * held <= tuning.row_teams[-1] * tuning.max_register_elements
        and columns <= tuning.row_teams[-1] * 16
    )
    if fitting or body.crosses_rows or (roomy and body.needs_whole_rows):
        members = min(fitting[:2] or tuning.row_teams[-1:], key=lambda size: -(-columns // size) * size)
        if not body.crosses_rows:
            return Teams(lanes, members, max(1, tuning.min_row_threads // members), True)
        if members > tuning.max_crossing_team and columns <= 2 * tuning.max_crossing_team:
            members = tuning.max_crossing_team
        sums = -(-columns // members) * lanes * sum(term.data.across_rows for term in body.reductions)
        threads, resident = tuning.light_crossing if sums <= MAX_LANES else tuning.heavy_crossing
        teams = max(1, threads // members)
        workgroups = multiprocessors * max(1, resident // (members * teams))
        if body.segments:
            return Teams(lanes, members, teams, True, 1, _shares_of_a_segment(body, assumptions, workgroups, teams))
        groups = -(-assumptions.most(body.rows, workgroups * teams, floor=1024) // teams)
        return Teams(lanes, members, teams, True, 1, groups)
    members = next((size for size in tuning.looped_teams[lanes > 1 :] if columns >= size * unroll * 2), THREADS)
    return Teams(lanes, members, 1, False, unroll, shares(members))


def _shares_of_a_segment(body: Body, assumptions: Assumptions, resident: int, teams: int) -> int:
    """The fewest with which the last wave of workgroups leaves little of the device idle."""
    tuning = body.tuning
    segments = assumptions.most(expr.product(body.segment_axes.values()), tuning.max_waves * resident)
    rows = assumptions.most(
        expr.product(size for axis, size in body.kept.items() if axis not in body.segments), 1 << 16
    )
    most = max(1, rows // (teams * tuning.min_split_steps))
    choices = (min(most, max(1, waves * resident // segments)) for waves in range(1, tuning.max_waves + 1))
    return max(choices, key=lambda shares: min(0.85, segments * shares / resident / -(-segments * shares // resident)))
