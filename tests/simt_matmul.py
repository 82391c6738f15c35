"""Runs generated matmuls on the emulator: the order of tiles, the summand, the staging and the epilogue.

Hopper's main loop cannot run there, so each thread sums its own elements from global memory.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from fusecut.codegen.backends.matmul.backend import PIPELINES
from fusecut.codegen.backends.matmul.order import order_of
from fusecut.codegen.backends.matmul.pipeline import start_of_row
from fusecut.codegen.backends.matmul.schedule import TEAMS
from fusecut.codegen.kernel.builder import bits
from fusecut.codegen.kernel.memory import element_of
from fusecut.codegen.tiles.accumulator import Accumulators, distance_of, half_of
from fusecut.codegen.tiles.cores import LOADED_WORDS, PANEL_COLUMNS, TILE, WARPGROUP
from fusecut.codegen.tiles.staging import STAGING_BYTES
from fusecut.dialects.ir import expr
from fusecut.dialects.target import Target, assuming
from tests.simt import EMULATED
from tests.simt_attention import EmulatedMma


class EmulatedStaging(EmulatedMma):
    def opaque(self, word):
        return word

    def meet_warp(self):
        self.barrier()

    def read_piece(self, address):
        return self.memory.read(self.tiles, self._at(self.builder.arith("shrui", address, 1)), 8, again=True)

    def load_words(self, buffer, offset, is_needed, instead):
        b, memory = self.builder, self.interface.memory(buffer)
        piece = self.memory.read(memory, offset, 32 * LOADED_WORDS // bits(element_of(memory)))
        words = self._bitcast(piece, "i32", LOADED_WORDS)
        found = [b.lane(words, lane) for lane in range(LOADED_WORDS)]
        return [b.select(is_needed, *pair) for pair in zip(found, instead)] if is_needed else found

    def store_matrices(self, address, words):
        b, addresses = self.builder, self._array("addresses", "i32", TEAMS * WARPGROUP)
        self.memory.write(addresses, self._slot(0), address)
        self.barrier()
        for matrix, word in enumerate(words):
            row = self.memory.read(addresses, self._slot(0, b.arith("addi", self._bits(2, 7), 8 * matrix)), again=True)
            at = b.arith("addi", b.arith("shrui", row, 1), b.arith("muli", self._bits(0, 3), 2))
            self.memory.write(self.tiles, self._at(at), self._bitcast(word, "i16", 2))
        self.barrier()


class EmulatedPipeline:
    """Both teams take every tile, since a barrier here is for all threads. In turns they write the same."""

    cores_type = EmulatedStaging
    threads = TEAMS * WARPGROUP

    def __init__(self, cores, schedule, maps):
        self.cores, self.schedule = cores, schedule
        self.staging = cores.shared_base(TEAMS * STAGING_BYTES)
        self.team = cores.builder.arith("divui", cores.number, WARPGROUP)

    def run(self, block, ends):
        def take(tile, _):
            loaded = ends(tile).load_early()
            ends(tile).finish([self.multiply(tile, *each) for each in enumerate(ends(tile).begin())], loaded)

        order_of(self.cores, self.schedule, block).each_tile(self.cores.word(0), 1, take)

    def element(self, factor, tile, across, depth):
        cores, b = self.cores, self.cores.builder
        index = cores.position(tile.batch), cores.position(across, factor.sizes[1]), depth
        offset = factor.offset + sum(position * stride for position, stride in zip(index, factor.strides))
        is_inside = b.compare("slt", across, cores.word(factor.sizes[1]))
        if (problem := self.schedule.problem).gather and factor is problem.pairs[0][0]:
            start = start_of_row(cores, problem, across)
            is_inside = b.both(is_inside, b.compare("sge", start, 0))
            offset = cores.position(b.arith("maxsi", start, 0)) + depth
        value = cores.memory.read(cores.interface.memory(factor.buffer), offset)
        return b.select(is_inside, cores.arithmetic.cast(value, cores.dtype, torch.float32), 0.0)

    def multiply(self, tile, slab, sums):
        cores, b, schedule = self.cores, self.cores.builder, self.schedule
        top = b.arith("addi", tile.row, slab * TILE if schedule.in_turns else b.arith("muli", self.team, TILE))
        own = Accumulators(cores, top, WARPGROUP)

        def add(left, right, depth, sums):
            def product(n):
                column = b.arith("addi", schedule.column_at(cores, tile, distance_of(n) - n % 2), own.column)
                pair = (left, own.rows[half_of(n)]), (right, b.arith("addi", column, n % 2))
                return b.arith("mulf", *(self.element(factor, tile, across, depth) for factor, across in pair))

            return [b.arith("addf", total, product(n)) for n, total in enumerate(sums)]

        for (left, right), steps in zip(schedule.problem.pairs, schedule.steps):
            start, stop = ((cores.position(tile.share) + n) * steps * PANEL_COLUMNS for n in (0, 1))
            bounds = start, expr.minimum(stop, left.depth), 1
            sums = cores.indices.loop(bounds, sums, partial(add, left, right), left.depth)
        return sums


PIPELINES["emulated"] = EmulatedPipeline


@contextmanager
def emulated_matmuls(**changes):
    """With few multiprocessors, so that a thread block takes several tiles."""
    torch.compiler.reset()
    try:
        with assuming(Target(cpu=replace(EMULATED.cpu, matmul_pipeline="emulated", multiprocessors=4, **changes))):
            yield
    finally:
        torch.compiler.reset()
