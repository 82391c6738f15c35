"""The backend for `fusecut.row_scatter`. A thread block sums a few rows in shared memory, and then writes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fusecut.codegen.backends.base import Backend
from fusecut.codegen.backends.one_stage import OneStage
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import CudaPrimitives
from fusecut.codegen.kernel.kernel import AligningKernel, Kernel, shared_variants
from fusecut.codegen.kernel.stages import Piece, Stage
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops.body import Body
from fusecut.dialects.row_scatter import ROW_SCATTER
from fusecut.dialects.target import Target
from fusecut.dialects.tuning import Tuning

INDEX, SOURCE, RESULT = range(3)
THREADS = 128
# The rows whose halves fill a sector where the source is transposed, and the loads that a thread has in flight.
_ROWS, _IN_FLIGHT = 16, 8


class RowScatterBackend(Backend):
    def can_run(self, node: Node, target: Target) -> bool:
        return node.target == ROW_SCATTER

    def generate(self, node: Node, target: Target, fallback: Callable[[], Callable[..., Any]]) -> Kernel:
        layouts = tuple(each.layout.at(0) for each in (*node.operands, node.result))
        body = Body({}, {}, (), layouts, layouts[0].device, target)
        stage = Stage([body], THREADS, lambda primitives: _Threads(primitives, layouts, target.tuning).pieces())
        make = partial(OneStage, "fusecut_row_scatter", stage, enumerate(layouts), [RESULT])
        return AligningKernel.of(node, shared_variants.get((ROW_SCATTER, layouts, target), make), fallback)


class _Threads:
    def __init__(self, primitives: CudaPrimitives, layouts: tuple[Layout, ...], tuning: Tuning) -> None:
        self.primitives, self.layouts = primitives, layouts
        self.builder, self.indices = primitives.builder, primitives.indices
        *self.outer, self.columns = self.layouts[SOURCE].sizes
        self.length = expr.example(self.layouts[RESULT].sizes[-1])
        self.rows = min(_ROWS, tuning.shared_scatter_sums // self.length)
        self.sums = primitives.shared_memory("f32", self.rows * self.length, 0)

    def pieces(self) -> Iterator[Piece]:
        """No block has rows of two matrices."""
        grid = {f"d{dim}": size for dim, size in enumerate(self.outer[:-1])}
        grid["block"] = expr.ceildiv(self.outer[-1], self.rows)

        def emit(workgroup: Size) -> None:
            *matrix, block = self.indices.unflatten(workgroup, grid).values()
            lanes = math.gcd(self.length, 4)
            self.each(self.rows * self.length // lanes, partial(self.clear, lanes))
            self.primitives.barrier()
            self.each(self.rows * self.columns, partial(self.add, matrix, block * self.rows), _IN_FLIGHT)
            self.primitives.barrier()
            self.each(self.rows * self.length // lanes, partial(self.store, matrix, block * self.rows, lanes))

        yield Piece(expr.product(grid.values()), emit)

    def each(self, count: Size, visit: Callable[[list[Size]], None], at_once: int = 1) -> None:
        """The first of each visit's numbers is below `count`."""
        bounds = self.primitives.thread(THREADS), count, THREADS * at_once
        self.indices.loop(bounds, [], lambda first, _: visit([first + n * THREADS for n in range(at_once)]))

    def clear(self, lanes: int, numbers: list[Size]) -> None:
        self.primitives.memory.write(self.sums, numbers[0] * lanes, self.builder.constant(0, "f32", lanes))

    def load(self, buffer: int, *index: Size) -> Val:
        memory = self.primitives.interface.memory(buffer)
        return self.primitives.memory.read(memory, expr.dot(index, self.layouts[buffer].strides))

    def add(self, matrix: list[Size], first: Size, numbers: list[Size]) -> None:
        b, source, terms = self.builder, self.layouts[SOURCE], []
        grid = {"row": self.rows, "column": self.columns}
        grid = dict(reversed(grid.items())) if source.strides[-2] == 1 else grid
        for wanted in numbers:
            number, is_there = self.indices.clamped(wanted, self.rows * self.columns)
            place = self.indices.unflatten(number, grid)
            row, is_a_row = self.indices.clamped(first + place["row"], self.outer[-1])
            index, value = (self.load(buffer, *matrix, row, place["column"]) for buffer in (INDEX, SOURCE))
            terms.append((b.both(is_there, is_a_row, b.compare("ult", index, self.length)), place["row"], index, value))
        for term in terms:  # a branch would hold back its loads
            self.merge(*term)

    def merge(self, valid: Any, row: Size, index: Val, value: Val) -> None:
        if (dtype := self.layouts[SOURCE].dtype) != torch.float32:
            value = self.primitives.arithmetic.cast(value, dtype, torch.float32)
        place = row * self.length + self.indices.named(index, self.length)
        # An atomic in shared memory is a loop, and under a mask most values are zeros.
        matters = self.builder.both(valid, self.builder.compare("une", value, 0.0))
        self.builder.when(matters, partial(self.primitives.merge, "add", torch.float32, self.sums, place, value))

    def store(self, matrix: list[Size], first: Size, lanes: int, numbers: list[Size]) -> None:
        primitives, layout = self.primitives, self.layouts[RESULT]
        value = primitives.memory.read(self.sums, numbers[0] * lanes, lanes, again=True)
        value = value if layout.dtype == torch.float32 else primitives.arithmetic.round_to_half(value, layout.dtype)
        start = expr.dot([*matrix, first, 0], layout.strides) + numbers[0] * lanes
        is_a_row = self.indices.below(first * self.length + numbers[0] * lanes, self.outer[-1] * self.length)
        self.builder.when(is_a_row, partial(primitives.memory.write, primitives.interface.memory(RESULT), start, value))
