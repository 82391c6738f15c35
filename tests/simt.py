"""Runs the CUDA schedules on the CPU, with one OpenMP thread for each thread of a workgroup.

It checks everything about a schedule but CUDA's own instructions, on machines without a GPU.
"""

from contextlib import contextmanager
from dataclasses import replace

import torch

from fusecut.codegen.backends.loops.cpu_schedule import CpuPrimitives
from fusecut.codegen.backends.loops.variants import CUDA, GENERATORS
from fusecut.codegen.kernel.cpu_math import CpuArithmetic
from fusecut.codegen.kernel.cuda_threads import CudaPrimitives
from fusecut.dialects.target import H100, Target, assuming

_SHARED_BYTES = 48 * 1024
_MAX_THREADS = 1024


class EmulatedPrimitives(CudaPrimitives):
    arithmetic_type = CpuArithmetic
    fail = CpuPrimitives.fail

    def prepare(self, bodies):
        CpuPrimitives.prepare(self, bodies)
        self.shared = {}

    def thread(self, threads):
        return self.indices.named(self.builder.hoisted("hal.interface.workgroup.id[0] : index", "index"), threads)

    def each_workgroup(self, workgroups, body):
        def step(workgroup, _):
            body(workgroup)
            self.barrier()

        self.indices.loop((0, workgroups, 1), [], step)

    def barrier(self):
        self.builder.declarations["llvm.func @GOMP_barrier() attributes {hal.import.static}"] = None
        self.builder.do("llvm.call @GOMP_barrier() : () -> ()")

    def shared_memory(self, element, length, number):
        key, b = (element, length, number), self.builder
        if key not in self.shared:
            name = f"shared{len(self.shared)}"
            self.shared[key] = name
            memref = f"memref<{length}x{element}>"
            b.declarations[f'memref.global "private" @{name} : {memref} = uninitialized'] = None
            assert sum(n * int(e[1:]) // 8 for e, n, k in self.shared if k >= 0) <= _SHARED_BYTES
        memref = f"memref<{length}x{element}>"
        return b.hoisted(f"memref.get_global @{self.shared[key]} : {memref}", memref)

    def swap_words(self, word, distance):
        words, thread = self.shared_memory("i32", _MAX_THREADS, -1), self.thread(_MAX_THREADS)
        self.memory.write(words, thread, word)
        self.barrier()
        other = self.indices.named(self.builder.arith("xori", self.indices.value(thread), distance), _MAX_THREADS)
        result = self.memory.read(words, other, again=True)
        self.barrier()
        return result

    merge = CudaPrimitives.compare_and_swap


GENERATORS["emulated"] = replace(CUDA, name="emulated", primitives=EmulatedPrimitives, emulates_blocks=True)
EMULATED = Target(
    cpu=replace(H100, generator="emulated", has_tensor_cores=False, matrix_instruction="", matmul_pipeline="")
)


@contextmanager
def emulated_gpu():
    torch.compiler.reset()
    try:
        with assuming(EMULATED):
            yield
    finally:
        torch.compiler.reset()
