"""CUDA's threads: their numbers, how they exchange values, atomics and the device-side assertion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fusecut.codegen.kernel import philox
from fusecut.codegen.kernel.arithmetic import Arithmetic
from fusecut.codegen.kernel.builder import Val, bits
from fusecut.codegen.kernel.cuda_math import CudaArithmetic
from fusecut.codegen.kernel.emitter import Primitives
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.scalar import indexing

WARP = 32
ALIGNMENT = 16
_MESSAGE = "fusecut: index out of bounds"
_REDUCTIONS = {"f32": ("f32", "f"), "f64": ("f64", "d"), "i32": ("u32", "r"), "i64": ("u64", "l")}


class CudaPrimitives(Primitives):
    alignment = ALIGNMENT
    arithmetic_type: type[Arithmetic] = CudaArithmetic

    def thread(self, threads: int) -> Size:
        return self.indices.named(self.builder.hoisted("gpu.thread_id x", "index"), threads)

    def each_workgroup(self, workgroups: Size, body: Callable[[Size], None]) -> None:
        body(self.indices.named(self.builder.hoisted("gpu.block_id x", "index"), workgroups))

    def barrier(self) -> None:
        self.builder.do("gpu.barrier")

    def shared_memory(self, element: str, length: int, number: int) -> Val:
        memref = f"memref<{length}x{element}, #gpu.address_space<workgroup>>"
        return self.builder.hoisted(f"memref.alloc() {{number = {number}}} : {memref}", memref)

    def swap_words(self, word: Val, distance: int) -> Val:
        """The word of the thread whose number differs from this one's by the bit `distance`."""
        b, other = self.builder, self.builder.fresh("i32")
        bit, width = b.constant(distance, "i32"), b.constant(WARP, "i32")
        b.do(f"{other}, {b.fresh('i1')} = gpu.shuffle xor {word}, {bit}, {width} : i32")
        return other

    def _swap(self, distance: int, value: Val) -> Val:
        b, integer = self.builder, f"i{bits(value.element)}"
        if value.element != integer:
            swapped = self._swap(distance, b.convert("arith.bitcast", value, integer))
            return b.convert("arith.bitcast", swapped, value.element)
        if integer != "i64":
            return b.resize(self.swap_words(b.resize(value, "i32"), distance), integer)
        low, high = (b.resize(self.swap_words(w, distance), "i64", signed=False) for w in philox.halves(b, value))
        return b.arith("ori", low, b.arith("shli", high, 32))

    def join(
        self,
        values: Sequence[Val],
        combines: Sequence[Callable[[Val, Val], Val]],
        stride: int,
        count: int,
        threads: int,
    ) -> list[Val]:
        """Folds each value over the `count` threads that lie `stride` apart. All of them get the same result."""
        values = list(values)
        distance = stride
        while distance < min(WARP, stride * count):
            others = [self.builder.per_lane(partial(self._swap, distance), value) for value in values]
            values = [combine(value, other) for combine, value, other in zip(combines, values, others)]
            distance *= 2
        if distance >= stride * count:
            return values
        through = partial(self._join_warps, stride, count, threads)
        if all(value.lanes == 1 for value in values):
            return through(list(zip(values, combines)))
        return [through([pair])[0] for pair in zip(values, combines)]  # one at a time, to share the memory

    def _join_warps(
        self, stride: int, count: int, threads: int, pairs: list[tuple[Val, Callable[[Val, Val], Val]]]
    ) -> list[Val]:
        b, ranges = self.builder, self.indices.ranges
        thread, distinct = self.thread(threads), min(stride, WARP)  # values in a warp
        slots = threads // WARP * distinct
        gap, peers = max(stride, WARP), stride * count // max(stride, WARP)

        def slot(number: Size) -> Size:
            return expr.floordiv(number, WARP, ranges) * distinct + expr.mod(number, distinct, ranges)

        first = expr.floordiv(thread, gap * peers, ranges) * gap * peers + expr.mod(thread, stride, ranges)
        memories = [
            self.shared_memory("i8" if value.element == "i1" else value.element, slots * value.lanes, number)
            for number, (value, _) in enumerate(pairs)
        ]

        def publish() -> None:
            for memory, (value, _) in zip(memories, pairs):
                stored = b.resize(value, "i8", signed=False) if value.element == "i1" else value
                for lane in range(value.lanes):
                    self.memory.write(memory, lane * slots + slot(thread), b.lane(stored, lane))

        self.barrier()  # the last round's readers are done
        b.when(self.indices.below(expr.mod(thread, WARP, ranges), distinct) if distinct < WARP else None, publish)
        self.barrier()
        results = []
        for memory, (value, combine) in zip(memories, pairs):
            total = None
            for peer in range(peers):
                at = slot(first) + peer * gap // WARP * distinct
                part = b.pack([self.memory.read(memory, k * slots + at, again=True) for k in range(value.lanes)])
                part = b.resize(part, "i1") if value.element == "i1" else part
                total = part if total is None else combine(total, part)
            assert total is not None
            results.append(total)
        return results

    def fail(self, error: int) -> None:
        if error == indexing.ZERO_DIVISION:  # eager gives some integer, and no error
            return
        b = self.builder
        b.declarations[f'llvm.mlir.global internal constant @message("{_MESSAGE}\\00") {{addr_space = 0 : i32}}'] = None
        b.declarations["llvm.func @__assertfail(!llvm.ptr, !llvm.ptr, i32, !llvm.ptr, i64)"] = None
        text = b.op("llvm.mlir.addressof @message : !llvm.ptr", "!llvm.ptr")
        operands = f"{text}, {text}, {b.constant(0, 'i32')}, {text}, {b.constant(1, 'i64')}"
        b.do(f"llvm.call @__assertfail({operands}) : (!llvm.ptr, !llvm.ptr, i32, !llvm.ptr, i64) -> ()")

    def merge(self, op: str, dtype: torch.dtype, memory: Val, first: Size, value: Val) -> None:
        if op == "mul" or (op != "add" and dtype.is_floating_point):
            self.compare_and_swap(op, dtype, memory, first, value)
            return
        b, (suffix, register) = self.builder, _REDUCTIONS[value.element]
        suffix = suffix if op == "add" else suffix.replace("u", "s")
        space = "shared" if "workgroup" in memory.type else "global"
        instruction = f'"red.{space}.{op}.{suffix} [$0], $1;", "l,{register},~{{memory}}"'
        base = b.op(f"memref.extract_aligned_pointer_as_index {memory} : {memory.type} -> index", "index")
        for lane in range(value.lanes):
            offset = b.arith("muli", self.indices.subscript(first + lane), dtype.itemsize)
            address, part = b.convert("arith.index_cast", b.arith("addi", base, offset), "i64"), b.lane(value, lane)
            b.do(f"llvm.inline_asm has_side_effects {instruction} {address}, {part} : (i64, {part.type}) -> ()")

    def compare_and_swap(self, op: str, dtype: torch.dtype, memory: Val, first: Size, value: Val) -> None:
        b, element = self.builder, value.element
        for lane in range(value.lanes):
            at, part, old = self.indices.subscript(first + lane), b.lane(value, lane), b.fresh(element)
            b.do(f"{b.fresh(element)} = memref.generic_atomic_rmw {memory}[{at}] : {memory.type} {{")
            b.do(f"^bb0({old}: {element}):")
            with b.scope():
                b.do(f"memref.atomic_yield {self.arithmetic.apply(op, dtype, old, part)} : {element}")
            b.do("}")
