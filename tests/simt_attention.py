"""Runs the `mma.sync` schedules of tiles on the emulator, with each of their instructions written out in loops."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from fusecut.codegen.backends.attention.schedule import CORES
from fusecut.codegen.kernel.memory import element_of
from fusecut.codegen.tiles.mma import Mma
from fusecut.dialects.target import Target, assuming
from tests.simt import EMULATED, EmulatedPrimitives

_THREADS, _BATCH = 256, 32


class EmulatedMma(EmulatedPrimitives, Mma):
    rivals_the_library = True

    def _array(self, name, element, length):
        b, memref = self.builder, f"memref<{length}x{element}>"
        b.declarations[f'memref.global "private" @{name} : {memref} = uninitialized'] = None
        return b.hoisted(f"memref.get_global @{name} : {memref}", memref)

    def _at(self, word):
        return self.indices.named(word, 1 << 30)

    def _bitcast(self, value, element, lanes=1):
        to = f"vector<{lanes}x{element}>" if lanes > 1 else element
        return self.builder.op(f"llvm.bitcast {value} : {value.type} to {to}", element, lanes)

    def _slot(self, instruction, lane=None):
        """Where a lane of this warp, or this thread, leaves the operands of one instruction in a batch."""
        b = self.builder
        thread = self.number if lane is None else b.arith("addi", b.arith("andi", self.number, -32), lane)
        return instruction * _THREADS + self._at(thread)

    def _exchange(self, operands, compute, element):
        """Publishes each instruction's words, and gives what `compute` makes of any lane's: four values for each."""
        count, words = len(operands), len(operands[0])
        given, made = (
            self._array("given", "i32", _BATCH * _THREADS * 10),
            self._array(f"made{element}", element, _BATCH * _THREADS * 4),
        )
        for instruction, values in enumerate(operands):
            self.memory.write(given, words * self._slot(instruction), self.builder.pack(values))
        self.barrier()

        def one(instruction, _):
            def word(lane, number):
                return self.memory.read(given, words * self._slot(instruction, lane) + number, again=True)

            self.memory.write(made, 4 * self._slot(instruction), self.builder.pack(compute(word)))

        self.indices.loop((0, count, 1), [], one)
        self.barrier()
        results = [self.memory.read(made, 4 * self._slot(n), 4, again=True) for n in range(count)]
        return [[self.builder.lane(each, n) for n in range(4)] for each in results]

    def shared_base(self, size):
        self.tiles = self._array("tiles", "i16", size // 2)
        return self.builder.constant(0, "i32")

    def copy(self, to, buffer, offset, size, valid):
        b, memory = self.builder, self.interface.memory(buffer)

        def read():
            return self._bitcast(
                self.memory.read(memory, offset, 8 if element_of(memory) == "i16" else 1), "i16", size // 2
            )

        data = b.either(valid, read, lambda: b.constant(0, "i16", size // 2)) if valid else read()
        self.memory.write(self.tiles, self._at(b.arith("shrui", to, 1)), data)

    def finish_copies(self):
        pass

    def read_pair(self, address):
        halves = self.memory.read(self.tiles, self._at(self.builder.arith("shrui", address, 1)), 4, again=True)
        return [self.builder.lane(self._bitcast(halves, "f32", 2), n) for n in (0, 1)]

    def ballot(self, condition):
        b = self.builder

        def gather(word):
            total = b.constant(0, "i32")
            for lane in range(32):
                total = b.arith("ori", total, b.arith("shli", word(lane, 0), lane))
            return [total] * 4

        return self._exchange([[b.resize(condition, "i32", signed=False)]], gather, "i32")[0][0]

    def pack(self, low, high):
        return self._bitcast(self.arithmetic.round_to_half(self.builder.pack([low, high]), self.dtype), "i32")

    def exp2(self, x):
        return self.arithmetic._libm("exp2", x)

    def load_matrices(self, addresses, transposed):
        b, group, pair = self.builder, self._bits(2, 7), self.builder.arith("muli", self._bits(0, 3), 2)

        def load(word):
            def element(matrix, row, column):
                start = b.arith("shrui", word(b.arith("addi", row, 8 * matrix), 0), 1)
                return self.memory.read(self.tiles, self._at(b.arith("addi", start, column)), again=True)

            places = [(group, b.arith("addi", pair, n))[:: -1 if transposed else 1] for n in (0, 1)]
            return [self._bitcast(b.pack([element(m, *place) for place in places]), "i32") for m in range(4)]

        return self._exchange([[address] for address in addresses], load, "i32")

    def multiply(self, fragments):
        b = self.builder

        def dot(word):
            def vector(row, registers):
                """The 16 elements that the four lanes of a group hold in two registers each."""
                first = b.arith("muli", row, 4)
                words = b.pack([word(b.arith("addi", first, lane), each) for each in registers for lane in range(4)])
                return self.arithmetic.cast(self._bitcast(words, "i16", 16), self.dtype, torch.float32)

            rows = [vector(self._bits(2, 7), (half, half + 2)) for half in (0, 1)]
            columns = [vector(b.arith("addi", b.arith("muli", self._bits(0, 3), 2), n), (4, 5)) for n in (0, 1)]
            terms = (b.arith("mulf", row, column) for row in rows for column in columns)
            return [b.across_lanes(each, lambda x, y: b.arith("addf", x, y)) for each in terms]

        parts = self._exchange([[*each.left, *each.right] for each in fragments], dot, "f32")
        return [[b.arith("addf", *pair) for pair in zip(each.sums, part)] for each, part in zip(fragments, parts)]


CORES["emulated"] = EmulatedMma


@contextmanager
def emulated_tensor_cores(**changes):
    torch.compiler.reset()
    try:
        with assuming(Target(cpu=replace(EMULATED.cpu, matrix_instruction="emulated", **changes))):
            yield
    finally:
        torch.compiler.reset()
