"""The backend for depthwise convolutions. A thread takes a few channels of a run of columns.

It loads each element of the run once for all the windows that span it, one row of the window at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fusecut.codegen.backends.base import Backend
from fusecut.codegen.backends.whole_op import THREADS, WholeOp
from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import CudaPrimitives
from fusecut.codegen.kernel.kernel import Kernel
from fusecut.codegen.kernel.stages import Piece
from fusecut.dialects.depthwise import CONVOLVE, CORRELATE, LANES
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.target import Target

# The buffers: the image, the weights or the gradient, and the result.
IMAGE, OTHER, RESULT = range(3)


class DepthwiseBackend(Backend):
    def can_run(self, node: Node, target: Target) -> bool:
        return node.target in (CONVOLVE, CORRELATE)

    def generate(self, node: Node, target: Target, fallback: Callable[[], Callable[..., Any]]) -> Kernel:
        return WholeOp.kernel(node, target, fallback, _Threads, tuple(node.arg("padding")))


class _Threads:
    def __init__(self, primitives: CudaPrimitives, op: WholeOp) -> None:
        self.primitives, self.builder, self.indices = primitives, primitives.builder, primitives.indices
        self.layouts, self.padding, self.is_forward = op.layouts, op.settings, op.op == CONVOLVE
        *_, self.height, width, self.channels = self.layouts[OTHER if self.is_forward else RESULT].sizes
        self.samples, self.rows, self.columns, _ = self.layouts[RESULT if self.is_forward else OTHER].sizes
        self.width, runs = expr.example(width), op.bodies[0].tuning.depthwise_runs
        # The length that leaves the least idle, or the first where sizes vary.
        columns = self.columns
        self.run = min(runs, key=lambda run: -columns % run) if isinstance(columns, int) else runs[0]
        self.runs = expr.ceildiv(self.columns, self.run)

    def pieces(self) -> Iterator[Piece]:
        """Neighbouring threads take the other channels, and then the rows that share most of the image."""
        grid: dict[str, Size] = {"sample": self.samples, "run": self.runs, "row": self.rows}
        grid = grid if self.is_forward else {"share": self.layouts[RESULT].sizes[0], "tap": self.height}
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

    def load(self, buffer: int, *index: Size) -> Val:
        """In float32. Rows and columns outside an image are zeros."""
        b, layout, primitives = self.builder, self.layouts[buffer], self.primitives
        memory, element = primitives.interface.memory(buffer), stored_element(layout.dtype)
        valid = b.both(*(self.inside(index[dim], layout.sizes[dim]) for dim in (1, 2) if layout.rank == 4))
        read = partial(primitives.memory.read, memory, expr.dot(index, layout.strides), LANES)
        value = b.either(valid, read, lambda: b.constant(0, element, LANES)) if valid else read()
        return (
            value if layout.dtype == torch.float32 else primitives.arithmetic.cast(value, layout.dtype, torch.float32)
        )

    def store(self, index: tuple[Size, ...], value: Val) -> None:
        layout, primitives = self.layouts[RESULT], self.primitives
        value = value if layout.dtype == torch.float32 else primitives.arithmetic.round_to_half(value, layout.dtype)
        primitives.memory.write(primitives.interface.memory(RESULT), expr.dot(index, layout.strides), value)

    def line(self, sample: Size, row: Size, run: Size, channels: Size) -> list[Val]:
        """What the windows of a run span of one row of the image."""
        first = run * self.run - self.padding[1]
        places = range(self.run + self.width - 1)
        return [self.load(IMAGE, sample, row - self.padding[0], first + n, LANES * channels) for n in places]

    def zeros(self, count: int) -> list[Val]:
        return [self.builder.constant(0, "f32", LANES)] * count

    def convolve(self, sample: Size, run: Size, row: Size, channels: Size) -> None:
        def add_row(tap: Size, sums: list[Val]) -> list[Val]:
            line = self.line(sample, row + tap, run, channels)
            for step in range(self.width):
                weight = self.load(OTHER, tap, step, LANES * channels)
                sums = [self.builder.intrinsic("fma", line[n + step], weight, total) for n, total in enumerate(sums)]
            return sums

        for n, total in enumerate(self.indices.loop((0, self.height, 1), self.zeros(self.run), add_row)):
            index = sample, row, run * self.run + n, LANES * channels
            self.builder.when(self.inside(index[2], self.columns), partial(self.store, index, total))

    def correlate(self, share: Size, tap: Size, channels: Size) -> None:
        """A share takes every so many runs, so that all work on one part of the image at a time."""
        grid = {"sample": self.samples, "row": self.rows, "run": self.runs}

        def add_run(number: Size, sums: list[Val]) -> list[Val]:
            sample, row, run = self.indices.unflatten(number, grid).values()
            line = self.line(sample, row + tap, run, channels)
            for n in range(self.run):
                gradient = self.load(OTHER, sample, row, run * self.run + n, LANES * channels)
                added = [self.builder.intrinsic("fma", line[n + k], gradient, total) for k, total in enumerate(sums)]
                is_there = self.inside(run * self.run + n, self.columns)  # or an infinity would meet its zero
                sums = [self.builder.select(is_there, *pair) for pair in zip(added, sums)] if is_there else added
            return sums

        bounds = share, expr.product(grid.values()), self.layouts[RESULT].sizes[0]
        for step, total in enumerate(self.indices.loop(bounds, self.zeros(self.width), add_run)):
            self.store((share, tap, step, LANES * channels), total)
