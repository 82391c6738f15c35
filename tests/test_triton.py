"""Users' Triton kernels inside a compiled program."""

import pytest
import torch

from tests.support import check, noise

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def double(source, destination, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(destination + at, 2 * tl.load(source + at, at < count), at < count)


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("Triton needs a GPU")
    return device


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("autotuned", [False, True])
def test_kernel_writes_an_allocation(autotuned, dynamic, gpu):
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
    kernel, settings = (triton.autotune(configs, key=[])(double), {}) if autotuned else (double, {"BLOCK": 32})

    def fn(x):
        y, count = x.sin() + 1, x.numel()
        out = torch.empty_like(y)
        kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](y, out, count, **settings)
        return out.cos() * 2

    observed = check(fn, lambda: [noise(gpu, 100)], dynamic=dynamic)
    assert observed.ops()["triton.double"] == 1 and not observed.copies


def test_kernel_writes_part_of_an_input(gpu):
    def fn(x, cache):
        double[(4,)](x.sin() + 1, cache[3], 100, BLOCK=32)

    observed = check(fn, lambda: [noise(gpu, 100), noise(gpu, 64, 100)])
    assert all(node.result.nbytes <= 400 for node in observed.nodes() if node.name == "fusecut.clone")
