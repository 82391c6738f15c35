"""What tiles ask of a GPU: copies into shared memory, and two forms of `dot`.

`shared.py` says how a tile lies in shared memory, and `accumulator.py` how a result lies in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusecut.codegen.kernel.arithmetic import Arithmetic
from fusecut.codegen.kernel.builder import Val, bits
from fusecut.codegen.kernel.cuda_math import CudaArithmetic
from fusecut.codegen.kernel.cuda_threads import CudaPrimitives
from fusecut.codegen.kernel.memory import element_of
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body

WARPGROUP = 128
# The rows of a tile, which are those of a warpgroup's instruction.
TILE = 64
PANEL_COLUMNS = 64
ROW_BYTES = 2 * PANEL_COLUMNS
PANEL_BYTES = TILE * ROW_BYTES
# The swizzle repeats after eight rows, and a tile must start where it does.
TILE_ALIGNMENT = 8 * ROW_BYTES
# The most that a thread loads at once.
LOADED_WORDS = 4
# The depth of one matrix instruction.
DEPTH = 16
# For a position whose range simplifies nothing.
_ANY = 1 << 40
_CONSTRAINTS = {"i32": "r", "i64": "l", "f32": "f"}


def tile_bytes(columns: int) -> int:
    return -(-columns // PANEL_COLUMNS) * PANEL_BYTES


def padded(columns: int) -> int:
    """With the zeros that fill the last instruction."""
    return -(-columns // DEPTH) * DEPTH


class SharedTile(NamedTuple):
    address: Val
    columns: int


def slots(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"


class _CoarseArithmetic(CudaArithmetic):
    """Whatever is computed from an accumulator is rounded to half precision in the end."""

    def library(self, op: str, operands: list[Val], coarse: bool) -> Val:
        if op == "tanh" and operands[0].element == "f32":
            return self.instruction("tanh.approx", *operands)
        return super().library(op, operands, coarse=True)


class TensorCores(CudaPrimitives):
    """Addresses in shared memory are 32-bit numbers of bytes."""

    arithmetic_type: type[Arithmetic] = _CoarseArithmetic
    # What IREE must compile for, if not for the usual architecture.
    target = ""
    # Whether its kernels were measured to be about as fast as the library's.
    rivals_the_library = False

    def __init__(self, body: Body, wide: bool, dtype: torch.dtype, threads: int) -> None:
        super().__init__([body], {}, wide)
        self.dtype, self.half = dtype, "bf16" if dtype == torch.bfloat16 else "f16"
        self.number = self.builder.resize(self.indices.value(self.thread(threads)), "i32")

    def word(self, size: Size) -> Val:
        return self.builder.resize(self.indices.value(size), "i32")

    def position(self, word: Val, limit: Size | None = None) -> Size:
        """A symbol for `word`, which is first brought below `limit` if there is one."""
        return self.indices.named(
            word if limit is None else self.builder.arith("minsi", word, self.word(limit - 1)), _ANY
        )

    def opaque(self, word: Val) -> Val:
        """Nothing that follows from the result is computed any earlier, where it would hold registers."""
        return self.assembly("mov.b32 $0, $1;", ["i32"], [word])[0]

    def dot(self, pairs: Sequence[tuple[SharedTile, SharedTile]]) -> list[list[Val]]:
        """For each two tiles of one width: the first times the transpose of the second."""
        raise NotImplementedError

    def dot_add(self, triples: Sequence[tuple[Sequence[Val], Sequence[Val], SharedTile]]) -> list[list[Val]]:
        """For each: sums, plus a square of packed halves in registers times a tile that is as wide as the sums."""
        raise NotImplementedError

    def assembly(
        self,
        code: str,
        results: Sequence[str],
        operands: Sequence[Val],
        initial: Sequence[Val] = (),
        pure: bool = False,
    ) -> list[Val]:
        """PTX whose slots are numbered results first. `initial` are the results' values before it runs."""
        b, given = self.builder, [*operands, *initial]
        constraints = [f"={_CONSTRAINTS[kind]}" for kind in results] + [_CONSTRAINTS[each.type] for each in operands]
        constraints += map(str, range(len(initial)))
        kind = results[0] if len(results) == 1 else f"!llvm.struct<({', '.join(results)})>" if results else "()"
        text = f'llvm.inline_asm {"" if pure else "has_side_effects"} "{code}", "{",".join(constraints)}" '
        text += f"{', '.join(map(str, given))} : ({', '.join(each.type for each in given)}) -> {kind}"
        if not results:
            b.do(text)
            return []
        made = (b.op if pure else b.effect)(text, kind)
        if len(results) == 1:
            return [made]
        return [b.op(f"llvm.extractvalue {made}[{number}] : {kind}", each) for number, each in enumerate(results)]

    def shared_base(self, size: int) -> Val:
        """The launch gives it `size` and TILE_ALIGNMENT more bytes."""
        b = self.builder
        b.declarations["llvm.mlir.global external @tiles() {addr_space = 3 : i32} : !llvm.array<0 x i8>"] = None
        start = b.convert("llvm.ptrtoint", b.op("llvm.mlir.addressof @tiles : !llvm.ptr<3>", "!llvm.ptr<3>"), "i32")
        return b.arith("andi", b.arith("addi", start, TILE_ALIGNMENT - 1), -TILE_ALIGNMENT)

    def address(self, buffer: int, offset: Size) -> Val:
        """Of an element in global memory."""
        b, memory = self.builder, self.interface.memory(buffer)
        base = b.op(f"memref.extract_aligned_pointer_as_index {memory} : {memory.type} -> index", "index")
        distance = b.arith("muli", self.indices.subscript(offset), bits(element_of(memory)) // 8)
        return b.convert("arith.index_cast", b.arith("addi", base, distance), "i64")

    def copy(self, to: Val, buffer: int, offset: Size, size: int, valid: Val | None) -> None:
        """Starts to copy 4 or 16 bytes into shared memory. Unless `valid`, it reads nothing and writes zeros."""
        b, operands = self.builder, [to, self.address(buffer, offset)]
        operands += [b.select(valid, b.constant(size, "i32"), 0)] if valid else []
        cache = "cg" if size == 16 else "ca"
        self.assembly(f"cp.async.{cache}.shared.global [$0], [$1], {size}{', $2' if valid else ''};", [], operands)

    def load_words(self, buffer: int, offset: Size, is_needed: Val | None, instead: Sequence[Val]) -> list[Val]:
        """From global memory, in order with the stores around it. Unless `is_needed`, it gives those `instead`."""
        code, operands = f"ld.global.v4.b32 {slots(0, LOADED_WORDS)}, [$4];", [self.address(buffer, offset)]
        if is_needed:
            code = f"{{ .reg .pred needed; setp.ne.b32 needed, $5, 0; @needed {code} }}"
            operands.append(self.builder.resize(is_needed, "i32", signed=False))
        return self.assembly(code, ["i32"] * LOADED_WORDS, operands, instead if is_needed else ())

    def finish_copies(self) -> None:
        """After the next barrier, all threads see what this one has copied."""
        self.assembly("cp.async.wait_all;", [], [])

    def read_pair(self, address: Val) -> list[Val]:
        return self.assembly("ld.shared.v2.f32 {$0, $1}, [$2];", ["f32"] * 2, [address])

    def read_piece(self, address: Val) -> Val:
        """Eight halves."""
        words = self.builder.pack(self.assembly(f"ld.shared.v4.b32 {slots(0, 4)}, [$4];", ["i32"] * 4, [address]))
        return self.builder.op(f"llvm.bitcast {words} : {words.type} to vector<8xi16>", "i16", 8)

    def store_matrices(self, address: Val, words: Sequence[Val]) -> None:
        """One word of each of four 8 x 8 matrices, on Hopper. Lane 8 * m + r points at row r of matrix m."""
        self.assembly(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {slots(1, 4)};", [], [address, *words])

    def meet_warp(self) -> None:
        self.assembly("bar.warp.sync -1;", [], [])

    def ballot(self, condition: Val) -> Val:
        """One bit from each lane of the warp."""
        b = self.builder
        return b.effect(f"nvvm.vote.sync ballot {b.constant(-1, 'i32')}, {condition} -> i32", "i32")

    def pack(self, low: Val, high: Val) -> Val:
        return self.assembly(f"cvt.rn.{self.half}x2.f32 $0, $1, $2;", ["i32"], [high, low], pure=True)[0]

    def exp2(self, x: Val) -> Val:
        return self.assembly("ex2.approx.ftz.f32 $0, $1;", ["f32"], [x], pure=True)[0]

    def larger(self, a: Val, b: Val) -> Val:
        """Beside NaN, the other."""
        return self.builder.intrinsic("maxnum", a, b)
