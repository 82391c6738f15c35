"""Programs that are right in eager and use hooks, streams, the allocator or library flags. A replay must not show."""

import copy
import gc
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusecut
from fusecut.codegen.backends.aten import AtenBackend
from fusecut.runtime import cuda
from fusecut.runtime.graphs import gradient_blocks
from tests.support import noise
from tests.test_cuda_graph_faults import mlp, replayed, steps  # noqa: F401

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def hold_up(milliseconds):
    """Keeps the current stream busy, so that the host runs ahead of it."""
    torch.cuda._sleep(milliseconds * 1_700_000)


def loss_of(out):
    return (out.float() * torch.linspace(-1, 2, out.shape[-1], device=out.device)).sin().mean()


def assert_same_script(script, tolerance=2e-3, **options):
    """`script(wrap)` yields tensors. It runs in eager and compiled, and nothing is compared until the end."""
    runs = []
    for wrap in (fusecut.compile(**options), lambda fn: fn):
        torch.manual_seed(0)
        runs.append([each.detach().double() for each in list(script(wrap))])
    errors = [((ours - eager).norm() / eager.norm().clamp(min=1e-30)).item() for ours, eager in zip(*runs, strict=True)]
    assert errors and all(error <= tolerance for error in errors), errors


def gradients(model):
    return [each.grad.clone() for each in model.parameters()]


def in_a_process(function, **environment):
    code = f"from fusecut.runtime.graphs import timing as g; g.favour_a_graph = lambda *_: True; import {__name__} as t"
    subprocess.run([sys.executable, "-c", f"{code}; t.{function}"], env=os.environ | environment, check=True)


@pytest.fixture
def handed_over(monkeypatch):
    """How many gradients each backward left in its graph's memory."""
    counts, hand_over = [], gradient_blocks.GradientBlocks.hand_over
    monkeypatch.setattr(
        gradient_blocks.GradientBlocks, "hand_over", lambda self: counts.append(len(self.claimed)) or hand_over(self)
    )
    return counts


def test_gradients_of_every_size_stay_in_place(handed_over):
    widths = [8, 600, 600, 600, 1500, 1500, 3000, 40, 513, 513, 7]

    def script(wrap):
        layers = [each for pair in zip(widths, widths[1:]) for each in (nn.Linear(*pair), nn.Tanh())]  # noqa: RUF007
        run = wrap(model := nn.Sequential(*layers).cuda())
        for _ in steps():
            model.zero_grad()
            loss_of(run(noise("cuda", 700, 8))).backward()
            yield from gradients(model)

    assert_same_script(script)
    assert handed_over == [20] * 5


@pytest.mark.parametrize("first_step", [0, 6])
@pytest.mark.parametrize("place", ["after accumulation", "on the node", "before the node", "after backward"])
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_gradient_that_leaves_on_a_side_stream(place, first_step, accumulates, replayed):  # noqa: F811
    def script(wrap):
        model, side, logs = mlp(), torch.cuda.Stream(), []
        run, weight = wrap(model), model[0].weight
        node = torch.autograd.graph.get_gradient_edge(weight).node

        def send(gradient):
            logs.append(torch.empty_like(gradient))
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                hold_up(10)
                logs[-1].copy_(gradient)
            gradient.record_stream(side)

        def take(*_):
            send(weight.grad)
            weight.grad = torch.zeros_like(weight) if accumulates else None

        registers = {
            "after accumulation": lambda: weight.register_post_accumulate_grad_hook(take),
            "on the node": lambda: node.register_hook(take),
            "before the node": lambda: node.register_prehook(lambda given: send(given[0])),
        }
        for step in range(12):
            if step == first_step and place in registers:
                registers[place]()
            model.zero_grad(set_to_none=not accumulates)
            loss_of(run(noise("cuda", 8, 64))).backward()
            if step >= first_step and place == "after backward":
                take()
            if step < 6:
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        yield from logs

    assert_same_script(script)
    assert replayed() >= 6


def empty_the_cache_while_work_is_queued(keeps_a_gradient):
    model = nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.Tanh()).cuda()
    run, x = fusecut.compile(model), noise("cuda", 2048, 2048)
    for step in steps():
        if step < 7 or not keeps_a_gradient:
            model.zero_grad()
        loss_of(run(x)).backward()
    expected = gradients(model)
    torch.cuda.empty_cache()
    hold_up(300)
    if not keeps_a_gradient:
        model.zero_grad()
        loss_of(run(x)).backward()
    found = gradients(model)
    del model, run
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("keeps_a_gradient", [False, True])
def test_unmapping_expandable_segments(keeps_a_gradient):
    call = f"empty_the_cache_while_work_is_queued({keeps_a_gradient})"
    in_a_process(call, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")


class Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.save_for_backward(total)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].add_(gradient.abs().sum(0))
        return gradient, None


@pytest.mark.parametrize("part", [slice(None), slice(8, None)], ids=["whole", "a view"])
def test_a_buffer_that_backward_writes(part, replayed):  # noqa: F811
    def layer(x, weight, total):
        return Noted.apply((x @ weight).tanh(), total[part]).sin() + x

    def script(wrap):
        run, weights = wrap(layer), [nn.Parameter(noise("cuda", 64, 64) / 8) for _ in range(3)]
        totals = [torch.zeros(64 + (part.start or 0), device="cuda") for _ in weights]
        for _ in steps():
            x = noise("cuda", 8, 64, grad=True)
            for each in zip(weights, totals):
                x = run(x, *each)
            loss_of(x).backward()
        yield from totals

    assert_same_script(script)
    assert replayed()


@pytest.mark.parametrize("changed", ["input", "result"])
def test_backward_sees_a_change_through_data(changed, replayed):  # noqa: F811
    def script(wrap):
        weight, kept = nn.Parameter(noise("cuda", 64, 64) / 8), []
        run = wrap(lambda x: (x @ weight).cumsum(0).logcumsumexp(1))
        for _ in steps():
            kept += [x := noise("cuda", 80, 64) / 8, out := run(x)]
            (x if changed == "input" else out).data.add_(0.5)
            yield from torch.autograd.grad(out.sum(), weight)

    assert_same_script(script)
    assert replayed()


def train_under_a_cap(later_rows):
    """The cap is what the same job needs without CUDA graphs, and a tenth more."""
    for graphs in (False, True):
        model = nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(2048, 2048), nn.GELU()))).cuda()
        run, optimizer = fusecut.compile(model, cuda_graphs=graphs), torch.optim.AdamW(model.parameters(), 1e-4)
        for step in steps(12):
            optimizer.zero_grad()
            loss_of(run(noise("cuda", 2048 if step < 8 else later_rows, 2048))).backward()
            optimizer.step()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(1.1 * torch.cuda.max_memory_reserved() / total)
        del model, run, optimizer
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    assert bool(fusecut.runtime.trace.replays) == (later_rows > 2048)


@pytest.mark.parametrize("later_rows", [2048, 16384])
def test_a_job_that_fits_without_graphs_fits_with_them(later_rows):
    in_a_process(f"train_under_a_cap({later_rows})")


def test_a_deleted_model_frees_its_pool(replayed):  # noqa: F811
    def train():
        run = fusecut.compile(model := nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 8)).cuda())
        for _ in steps():
            model.zero_grad()
            run(noise("cuda", 1 << 14, 2048)).sum().backward()

    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved()
    train()
    assert replayed() and reserved() < before + (200 << 20)  # cuBLAS's workspaces stay


@pytest.mark.parametrize("has_context_events", [True, False])
@pytest.mark.parametrize("busy", ["another stream", "its own"])
def test_a_capture_does_not_wait_for_a_stream(busy, has_context_events, replayed, monkeypatch):  # noqa: F811
    if not has_context_events:
        monkeypatch.setattr(cuda, "_has_context_events", lambda: False)
    run, x = fusecut.compile(mlp()), noise("cuda", 8, 64)
    stream = torch.cuda.Stream() if busy == "another stream" else torch.cuda.current_stream()
    for step in steps():
        with torch.cuda.stream(stream):
            hold_up(1500 * (step in (3, 5)))
        loss_of(run(x)).backward()
        assert step not in (3, 5) or not stream.query()
    assert replayed() == 4


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout, self.qkv, self.out = dropout, nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = self.qkv(x).view(2, 32, 3, 4, 16).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return x + self.out(mixed.transpose(1, 2).flatten(2)).tanh()


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("each", [1, 2, 4])
def test_an_eager_checkpoint_around_compiled_layers(each, dropout, replayed):  # noqa: F811
    def script(wrap):
        layers = nn.ModuleList(Attention(dropout) for _ in range(4)).cuda()
        runs = list(map(wrap, layers))
        for _ in steps(10):
            layers.zero_grad()
            x = noise("cuda", 2, 32, 64, grad=True)
            for first in range(0, 4, each):
                x = checkpoint(nn.Sequential(*runs[first : first + each]), x, use_reentrant=False)
            loss_of(x).backward()
            yield from gradients(layers)

    assert_same_script(script, eager_random=True)
    assert replayed()


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.float8_e4m3fn], ids=str)
def test_arguments_and_results_of_rare_dtypes(dtype, replayed):  # noqa: F811
    def script(wrap):
        table = nn.Embedding(16, 64).cuda()
        run = wrap(lambda tokens: (table(tokens.long()).sin(), tokens.T.contiguous()))
        for tokens in [torch.randint(15, (8, 16)).to(dtype).cuda() for _ in range(8)]:
            out, following = run(tokens)
            yield from (following.long(), *torch.autograd.grad(loss_of(out), table.weight))
            torch.cuda.synchronize()

    assert_same_script(script)
    assert replayed()


@pytest.mark.filterwarnings("error:fusecut runs a graph without CUDA graphs")
@pytest.mark.parametrize("when", ["always", "in forward", "with a checkpoint"])
def test_cudnn_times_its_kernels(when, replayed, request):  # noqa: F811
    request.addfinalizer(lambda: torch._C._set_cudnn_benchmark(False))
    width = 24 + len(when)  # cuDNN has no plan for it yet
    layers = [
        each for n in (8, width) for each in (nn.Conv2d(n, width, 3, padding=1), nn.BatchNorm2d(width), nn.SiLU())
    ]
    twin = copy.deepcopy(model := nn.Sequential(*layers).cuda())
    compiled = fusecut.compile(model)
    for _ in steps():
        x, found = noise("cuda", 8, 8, 16, 16, grad=True), []
        for run, owner in ((compiled, model), (twin, twin)):
            torch._C._set_cudnn_benchmark(True)
            out = checkpoint(run, x, use_reentrant=False) if when == "with a checkpoint" else run(x)
            torch._C._set_cudnn_benchmark(when != "in forward")
            found.append(torch.autograd.grad(loss_of(out), [x, owner[0].weight, owner[3].weight]))
        assert all((ours - eager).norm() < 1e-2 * eager.norm() for ours, eager in zip(*found))
    assert replayed()


def test_a_failed_capture_of_backward_is_harmless(monkeypatch):
    class Waiting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return torch.isin((gradient * 9).long(), (gradient[:8] * 3).long()) * gradient

    def script(wrap):
        run = wrap(lambda x: Waiting.apply(x * 2))
        for _ in steps():
            yield from torch.autograd.grad(run(x := noise("cuda", 64, 64, grad=True)), x, noise("cuda", 64, 64))

    monkeypatch.setattr(AtenBackend, "can_capture", lambda self, node: True)
    with pytest.warns(UserWarning, match="its capture failed"):
        assert_same_script(script)


def test_a_critic_that_is_frozen_and_thawed(replayed):  # noqa: F811
    def script(wrap):
        make, judge = wrap(maker := mlp()), wrap(critic := mlp()[2:])
        for _ in steps(12):
            maker.zero_grad(), critic.zero_grad()
            loss_of(judge((fake := make(noise("cuda", 16, 64))).detach())).backward()
            critic.requires_grad_(False)
            loss_of(judge(fake)).backward()
            critic.requires_grad_(True)
            loss_of(judge(noise("cuda", 16, 64, grad=True))).backward()
            yield from (*gradients(maker), *gradients(critic))

    assert_same_script(script)
    assert replayed()


@pytest.mark.parametrize("eager_first", [False, True])
def test_cudnns_attention_with_gradients_in_several_layouts(eager_first):
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.dtype == torch.bfloat16 else SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v)

    def fn(q, k, v, a, b, c):
        first, second, third = attend(q, k, v), attend(k, q, v), attend(v, k, q)
        joined = torch.cat([third.transpose(1, 2).flatten(2), a.new_zeros(2, len(a), 64)], -1)
        return first @ b, second.transpose(1, 2).flatten(2) @ a.T, joined @ c

    length = 136 + 8 * eager_first
    shapes = [(2, 4, length, 64)] * 3 + [(length, 256), (64, 64), (320, 8)]
    args = [noise("cuda", *shape, dtype=torch.bfloat16, grad=len(shape) == 4) for shape in shapes]
    if eager_first:
        attend(*args[:3]).backward(noise("cuda", length, 2, 4, 64, dtype=torch.bfloat16).permute(1, 2, 0, 3))
    compiled, wide = fusecut.compile(fn), [each.float() for each in args]
    tangents = [torch.randn_like(each).bfloat16() for each in fn(*wide)]
    expected = torch.autograd.grad(fn(*wide), wide[:3], [each.float() for each in tangents])
    for _ in steps():
        found = torch.autograd.grad(compiled(*args), args[:3], tangents)
        assert all((ours - exact).norm() < 2e-2 * exact.norm() for ours, exact in zip(found, expected))
