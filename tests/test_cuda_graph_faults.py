"""What a replay or a capture once let show: flags, version checks, workspaces, the generator and the allocator."""

import gc
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusecut
from fusecut.codegen.backends.aten import AtenBackend
from fusecut.runtime import trace
from fusecut.runtime.graphs import timing
from sweeps import replays
from tests.support import noise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STEPS = 8


@pytest.fixture(autouse=True)
def replayed(monkeypatch, tune):
    """Makes every graph worth capturing, and counts the replays of forward."""
    monkeypatch.setattr(timing, "favour_a_graph", lambda *args: True)
    # Other tests may hold up the GPU, and their peak says nothing of this one's.
    tune(patience_seconds=0.75)
    torch.cuda.reset_peak_memory_stats()
    before = trace.replays
    return lambda: trace.replays - before


def steps(count=STEPS):
    for step in range(count):
        yield step
        torch.cuda.synchronize()


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64), nn.Tanh()).cuda()


def test_a_retained_backward_after_a_replay_of_attention_with_dropout(replayed):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25).tanh()

    compiled = fusecut.compile(fn, eager_random=True)
    for step in steps():
        args, found = [noise("cuda", 2, 4, 32, 16, grad=True) for _ in range(3)], []
        for run in (compiled, fn):
            torch.manual_seed(step)
            found.append(torch.autograd.grad(run(*args).sum(), args, retain_graph=step >= 5))
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert replayed() >= 3


@pytest.mark.parametrize("written", ["weight", "input", "result"])
def test_a_write_between_forward_and_backward_raises(written, replayed):
    weight = nn.Parameter(noise("cuda", 64, 64))
    compiled, inputs = fusecut.compile(lambda x: ((x @ weight).sin() @ weight).cumsum(1).exp()), []
    for _ in steps():
        inputs.append(noise("cuda", 8, 64) / 64)
        compiled(inputs[-1]).sum().backward()
    before, result = replayed(), compiled(x := noise("cuda", 8, 64))
    {"weight": weight, "input": x, "result": result}[written].detach().mul_(0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    assert replayed() == before + 1


def test_a_change_of_cudnns_flags(replayed):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Tanh()).cuda()
    compiled = fusecut.compile(model)
    for allowed in (True, False):
        torch._C._set_cudnn_allow_tf32(allowed)  # off is what the other tests expect
        before = replayed()
        for _ in steps():
            with torch.no_grad():
                x = noise("cuda", 8, 64, 32, 32)
                torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=5e-3 if allowed else 2e-5)
        assert replayed() > before


def test_a_failed_capture_leaves_the_generator_and_the_allocator_working(replayed, monkeypatch):
    def fn(x):
        return torch.isin((x * 9).long(), (x[:8] * 3).long()) * x.sin()

    monkeypatch.setattr(AtenBackend, "can_capture", lambda self, node: True)
    compiled = fusecut.compile(fn)
    with pytest.warns(UserWarning, match="its capture failed"):
        for _ in steps():
            torch.testing.assert_close(compiled(x := noise("cuda", 64, 64)), fn(x))
    torch.cuda.empty_cache()
    idle = torch.cuda.memory_reserved()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= idle and not replayed()
    assert fusecut.verify(mlp(), noise("cuda", 8, 64)).replayed


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_allocators(setting):
    code = """
import torch, fusecut
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)).cuda()
from fusecut.runtime.graphs import timing
timing.favour_a_graph = lambda *args: True
report = fusecut.verify(model, torch.randn(8, 64, device="cuda"))
assert report.ok and report.replayed == (torch.cuda.get_allocator_backend() == "native"), report
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}, check=True)


def long_sums(factor):
    """A function whose matmuls use cuBLAS's workspace, with its arguments."""

    def fn(a, b, c):
        for _ in range(8):
            c = (a @ (b * c[0, 0].sin())).tanh() + c * factor
        return c

    return fn, (noise("cuda", 32, 1 << 16) / 16, noise("cuda", 1 << 16, 32) / 16, noise("cuda", 32, 32))


def test_graphs_on_two_streams_share_no_workspace(replayed):
    jobs = [(*long_sums(factor), torch.cuda.Stream()) for factor in (0.5, 0.25)]
    compiled = [fusecut.compile(fn, dynamic=False) for fn, _, _ in jobs]
    expected = [fn(*args) for fn, args, _ in jobs]
    for _ in steps(20):
        found = []
        torch.cuda._sleep(20_000_000)
        for run, (_, args, stream) in zip(compiled, jobs):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                found.append(run(*args))
        torch.cuda.synchronize()
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
    assert replayed() > 20


def test_a_workspace_outlives_other_graphs_and_inductors_clearing(replayed):
    (first, given), (fn, args) = long_sums(0.5), long_sums(0.25)
    assert fusecut.verify(first, *given[:2], given[2].requires_grad_()).replayed
    compiled, _ = fusecut.compile(fn), args[2].requires_grad_()
    for _ in steps():
        compiled(*args).sum().backward()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystanders, before = [torch.zeros(8 << 20, device="cuda") for _ in range(8)], replayed()
    torch.testing.assert_close(compiled(*args), fn(*args), rtol=1e-2, atol=1e-2)
    assert replayed() > before and not any(tensor.any() for tensor in bystanders)


def test_no_capture_starts_while_another_thread_may_draw(replayed, tune):
    tune(calls_before_retry=1)
    done, drawn = threading.Event(), []

    def augment():
        while not done.wait(0.0002):
            torch.randn(16, device="cuda")
        drawn.append(True)

    compiled, x = fusecut.compile(mlp()), noise("cuda", 8, 64)
    compiled(x).sum().backward()
    (thread := threading.Thread(target=augment, name="augment")).start()
    with pytest.warns(UserWarning, match="thread 'augment'"):
        for _ in steps():
            compiled(x).sum().backward()
        done.set()
    thread.join()
    assert drawn and not replayed()
    for _ in steps():
        compiled(x).sum().backward()
    assert replayed()


def test_float16_accumulation(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    with torch.autocast("cuda", torch.float16):
        assert (report := fusecut.verify(mlp(), noise("cuda", 64, 64))).ok, report


def test_a_slice_of_the_replay_fuzzer():
    assert [result["status"] for result in replays.sweep("cuda", range(3))] == [replays.REPLAYED] * 3
