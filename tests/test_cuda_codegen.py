"""CUDA kernels compile on any machine. These tests read the PTX, and assemble it where `ptxas` is installed."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fusecut
from benchmarks.kernel_zoo import KERNELS
from fusecut.codegen.backends.loops.variants import make_variant
from fusecut.codegen.iree import compiler
from fusecut.dialects.target import Target
from fusecut.runtime.cuda import ptx_and_shared_bytes
from tests.support import observing


def ptx_of(fn, *args):
    with observing() as observed:
        fusecut.compile(fn, fuse_single_ops=True)(*args)
    texts = []
    for kernel in observed.record.graphs[0].programs["forward"].kernels.values():
        bodies = [replace(body, device="cuda:0") for body in kernel.variants.bodies]
        for dispatch in make_variant(kernel.name, bodies, kernel.variants.shared, {}).dispatches:
            ptx, _ = ptx_and_shared_bytes(compiler.wait(dispatch.source, Target().architecture))
            if shutil.which("ptxas"):
                subprocess.run(["ptxas", "-arch=sm_90", "-o", "/dev/null", "-"], input=ptx, check=True)
            texts.append(ptx.decode())
    return "\n".join(texts)


@pytest.mark.parametrize("name", KERNELS)
def test_memory_bound_kernels_move_16_bytes_at_a_time(name):
    ptx = ptx_of(KERNELS[name].function, *(x.bfloat16() for x in KERNELS[name].inputs("cpu", small=True)))
    assert "ld.global.nc.v4" in ptx
    assert "ld.global.nc.b16" not in ptx


def test_a_product_is_rounded_before_it_is_added():
    ptx = ptx_of(lambda x, y: x * y + y, torch.randn(64), torch.randn(64))
    assert "mul.rn.f32" in ptx and "fma" not in ptx


def test_a_bad_index_asserts_and_a_scatter_adds_atomically():
    ptx = ptx_of(lambda x, i: x.index_add(0, i, F.embedding(i, x) * 2), torch.randn(9, 8), torch.arange(4))
    assert "__assertfail" in ptx and "red.global.add.f32" in ptx


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_every_library_function_links(dtype):
    names = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc lgamma sin cos tan asin acos atan sinh cosh tanh"
    names += " asinh acosh atanh floor ceil trunc round sigmoid"

    def fn(x, y):
        binary = x.pow(y) + x.atan2(y) + x.hypot(y) + x.fmod(y) + x / y + x.maximum(y) + x.copysign(y)
        return sum(getattr(x, name)() for name in names.split()) + binary

    assert ".extern .func" not in ptx_of(fn, torch.rand(3).to(dtype), torch.rand(3).to(dtype))


def test_integer_extremes_are_merged_without_a_loop():
    ptx = ptx_of(lambda x, i: x.scatter_reduce(0, i, i * 2, "amin"), torch.arange(9), torch.arange(4))
    assert "red.global.min.s64" in ptx and "atom.global.cas" not in ptx


def test_activations_in_half_precision_need_no_library():
    ptx = ptx_of(lambda x: F.gelu(x) * F.silu(x), torch.randn(64).bfloat16())
    assert ptx.count("ex2.approx.ftz") == 16 and "selp.f32" in ptx
