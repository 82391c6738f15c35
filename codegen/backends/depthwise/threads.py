"""The schedule of depthwise convolutions. A thread takes a few channels of a run of columns.

It loads each element of the run once for all the windows that span it, one row of the window at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import CudaPrimitives
from fusecut.codegen.kernel.emitter import Emitter, Step
from fusecut.codegen.kernel.stages import Piece
from fusecut.dialects.depthwise import LANES
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops.body import Body
from fusecut.dialects.scalar.terms import Term

THREADS = 128


class Operand(NamedTuple):
    buffer: int
    layout: Layout


@dataclass(frozen=True, eq=False)
class Problem:
    is_forward: bool
    # The image, and the weights or the gradient.
    image: Operand
    other: Operand
    result: Layout
    padding: tuple[int, ...]
    stride: tuple[int, ...]
    spread: tuple[int, ...]
    # What follows, the term for an element of the result, and the body's axes in the result's order.
    body: Body
    part: Term
    axes: dict[str, Size]


class Threads:
    def __init__(self, primitives: CudaPrimitives, problem: Problem) -> None:
        self.primitives, self.builder, self.indices = primitives, primitives.builder, primitives.indices
        self.problem, self.is_forward, self.emitter = problem, problem.is_forward, Emitter(primitives, problem.body)
        taps, places = (problem.other.layout, problem.result)[:: 1 if self.is_forward else -1]
        *_, self.height, width, self.channels = taps.sizes
        self.samples, self.rows, self.columns, _ = places.sizes
        self.width = expr.example(width)
        runs = [run for run in problem.body.tuning.depthwise_runs if run % problem.spread[1] == 0]
        # The length that leaves the least idle, or the first where sizes vary.
        columns = self.columns
        self.run = min(runs, key=lambda run: -columns % run) if isinstance(columns, int) else runs[0]
        self.runs = expr.ceildiv(self.columns, self.run)

    def pieces(self) -> Iterator[Piece]:
        """Neighbouring threads take the other channels, and then the rows that share most of the image."""
        grid: dict[str, Size] = {"sample": self.samples, "run": self.runs, "row": self.rows}
        grid = grid if self.is_forward else {"share": self.problem.result.sizes[0], "tap": self.height}
        grid["channels"] = expr.floordiv(self.channels, LANES)
        count, visit = expr.product(grid.values()), self.convolve if self.is_forward else self.correlate

        def emit(workgroup: Size) -> None:
            number, valid = self.indices.clamped(workgroup * THREADS + self.primitives.thread(THREADS), count)
            self.builder.when(valid, lambda: visit(**self.indices.unflatten(number, grid)))

        yield Piece(expr.ceildiv(count, THREADS), emit)

    def inside(self, position: Size, size: Size) -> Val | None:
        if expr.in_range(position, size, self.indices.ranges):
            return None
        return self.builder.compare("ult", self.indices.value(position), self.indices.value(size))

    def load(self, operand: Operand, *index: Size) -> Val:
        """In float32. Rows and columns outside an image are zeros."""
        b, (buffer, layout), primitives = self.builder, operand, self.primitives
        memory, element = primitives.interface.memory(buffer), stored_element(layout.dtype)
        valid = b.both(*(self.inside(index[dim], layout.sizes[dim]) for dim in (1, 2) if layout.rank == 4))
        read = partial(primitives.memory.read, memory, layout.offset + expr.dot(index, layout.strides), LANES)
        value = b.either(valid, read, lambda: b.constant(0, element, LANES)) if valid else read()
        return (
            value if layout.dtype == torch.float32 else primitives.arithmetic.cast(value, layout.dtype, torch.float32)
        )

    def store(self, index: tuple[Size, ...], value: Val) -> None:
        """Rounds the result, and runs what follows on it."""
        problem, (*_, inner), indices = self.problem, self.problem.axes, self.indices
        dtype, counts = problem.result.dtype, problem.axes | {inner: expr.floordiv(problem.axes[inner], LANES)}
        point = indices.unflatten(expr.floordiv(expr.dot(index, problem.result.strides), LANES), counts)
        point[inner] = LANES * point[inner] + indices.lane(LANES)
        value = value if dtype == torch.float32 else self.primitives.arithmetic.round_to_half(value, dtype)
        self.emitter.bind(problem.part, point, value)
        self.emitter.store(problem.body.stores, [Step(point, LANES)])

    def line(self, sample: Size, row: Size, tap: Size, run: Size, channels: Size) -> dict[int, Val]:
        """What the windows of a run span of one row of the image, by its distance from the first one's start."""
        problem, (down, across), spread = self.problem, self.problem.stride, self.problem.spread
        row = expr.floordiv(row * down + tap - problem.padding[0], spread[0], self.indices.ranges)
        first, places = run * (self.run * across // spread[1]), range((self.run - 1) * across + self.width)
        columns = {n: first + at // spread[1] for n in places if (at := n - problem.padding[1]) % spread[1] == 0}
        return {n: self.load(problem.image, sample, row, column, LANES * channels) for n, column in columns.items()}

    def zeros(self, count: int) -> list[Val]:
        return [self.builder.constant(0, "f32", LANES)] * count

    def convolve(self, sample: Size, run: Size, row: Size, channels: Size) -> None:
        problem, spread = self.problem, self.problem.spread[0]

        def add_row(tap: Size, sums: list[Val]) -> list[Val]:
            line, sums = self.line(sample, row, tap, run, channels), list(sums)
            for step, n in product(range(self.width), range(self.run)):
                if pixel := line.get(n * problem.stride[1] + step):
                    weight = self.load(problem.other, tap, step, LANES * channels)
                    sums[n] = self.builder.intrinsic("fma", pixel, weight, sums[n])
            return sums

        taps = expr.mod(problem.padding[0] + row * (spread - 1), spread, self.indices.ranges), self.height, spread
        for n, total in enumerate(self.indices.loop(taps, self.zeros(self.run), add_row)):
            index = sample, row, run * self.run + n, LANES * channels
            self.builder.when(self.inside(index[2], self.columns), partial(self.store, index, total))

    def correlate(self, share: Size, tap: Size, channels: Size) -> None:
        """A share takes every so many runs, so that all work on one part of the image at a time."""
        grid = {"sample": self.samples, "row": self.rows, "run": self.runs}

        def add_run(number: Size, sums: list[Val]) -> list[Val]:
            sample, row, run = self.indices.unflatten(number, grid).values()
            line, stride = self.line(sample, row, tap, run, channels), self.problem.stride[1]
            for n in range(self.run):
                gradient = self.load(self.problem.other, sample, row, run * self.run + n, LANES * channels)
                added = [
                    self.builder.intrinsic("fma", line[n * stride + k], gradient, total) for k, total in enumerate(sums)
                ]
                is_there = self.inside(run * self.run + n, self.columns)  # or an infinity would meet its zero
                sums = [self.builder.select(is_there, *pair) for pair in zip(added, sums)] if is_there else added
            return sums

        bounds = share, expr.product(grid.values()), self.problem.result.sizes[0]
        for step, total in enumerate(self.indices.loop(bounds, self.zeros(self.width), add_run)):
            self.store((share, tap, step, LANES * channels), total)
