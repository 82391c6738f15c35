"""One compiled function, called with inputs that break each fact that its first call established."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from fusecut.codegen.backends.loops import variants
from tests.simt import emulated_gpu
from tests.support import assert_same_call, noise, observing


def centered(x, y):
    z = x * y + 1
    return z - z.mean(-1, keepdim=True)


def test_dtype_strides_offset_and_gradients(device):
    changes = [
        lambda x: x,
        lambda x: x.double(),
        lambda x: x.T.contiguous().T,
        lambda x: x[:1].expand(6, 32),
        lambda x: F.pad(x.flatten(), (1, 0))[1:].view(6, 32),
        lambda x: F.pad(x, (0, 1))[:, :32],
        lambda x: x.requires_grad_(),
        lambda x: x.cpu(),
    ]
    compiled = fusecut.compile(centered, fullgraph=True)
    for change in changes:
        with observing() as observed:

            def make_args(change=change):
                return (x := change(noise(device, 6, 32))), noise(x.device, 32)

            assert_same_call(compiled, centered, make_args, rtol=1e-5, atol=1e-5)
        assert observed.launches


def test_lazy_negation_and_the_default_dtype(device):
    def fn(x, count):
        return x * 2 + count / 3, count.sqrt() + 1

    compiled, count = fusecut.compile(fn), torch.arange(8, device=device)
    assert_same_call(compiled, fn, lambda: [noise(device, 8), count])
    negated = torch._neg_view(noise(device, 8))
    torch.testing.assert_close(compiled(negated, count), fn(negated, count))
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_call(compiled, fn, lambda: [noise(device, 8), count])
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_takes_any_tangent(dynamic, device):
    x, y = noise(device, 6, 32, grad=True), noise(device, 32)
    ours, eager = fusecut.compile(centered, dynamic=dynamic)(x, y), centered(x, y)
    odd = noise(device, 200)[3:195].view(6, 32)
    lazy = torch._neg_view(odd), torch._efficientzerotensor((6, 32), device=device)
    for tangent in (noise(device, 32, 6).T, noise(device, 32).expand(6, 32), odd, *lazy):
        gradients = (torch.autograd.grad(out, x, tangent, retain_graph=True)[0].clone() for out in (ours, eager))
        torch.testing.assert_close(*gradients)


def test_a_failed_assumption_gets_one_variant_of_its_own(device, monkeypatch):
    made = []
    monkeypatch.setattr(
        "fusecut.codegen.backends.loops.backend.make_variant",
        lambda *args: made.append(args[-1]) or variants.make_variant(*args),
    )

    def fn(x):
        return (x * 3 - 7).abs()

    with emulated_gpu() if device == "cpu" else observing():
        compiled, counts = fusecut.compile(fn, dynamic=True), []
        for start, size in [(0, 64), (0, 61), (1, 61), (0, 59), (2, 57), (3, 61), (0, 64)]:
            assert_same_call(compiled, fn, lambda start=start, size=size: [noise(device, 80)[start:][:size].detach()])
            counts.append(len(made))
    assert counts[0] == 1 and counts[2] > counts[1] and counts[-1] == counts[2]


def test_deterministic_algorithms_give_identical_bits(device):
    def fn(table, rows, weight):
        hidden = F.layer_norm(F.embedding(rows, table), (64,), weight)
        return torch.zeros_like(table).index_add(0, rows, hidden).square().sum()

    compiled = fusecut.compile(fn, fullgraph=True)
    table, weight = noise(device, 4, 64, grad=True), noise(device, 64, grad=True)
    rows, threads, runs = torch.randint(4, (4096,), device=device), torch.get_num_threads(), []
    torch.use_deterministic_algorithms(True)
    try:
        with observing() as observed:
            for count in (1, 2, 3, 2):
                torch.set_num_threads(count)
                runs.append((loss := compiled(table, rows, weight), *torch.autograd.grad(loss, [table, weight])))
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)
    assert observed.launches and all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0]))


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.plain, self.table = torch.nn.Linear(4, 4), torch.randn(4), {"entry": torch.randn(4)}
        self.register_buffer("buffer", torch.randn(4))

    def forward(self, x):
        return (self.inner(x) * self.plain + self.buffer).tanh() * self.table["entry"]


@pytest.mark.parametrize("change", ["thawed", "strides", "shape"])
def test_tensors_that_change_inside_an_unchanged_module(change, device):
    with torch.device(device):
        model, x = Holder().requires_grad_(False), noise(device, 4, 4, grad=True)
    compiled = fusecut.compile(model)
    for tensor in (model.inner.bias, model.plain, model.buffer, model.table["entry"]):
        for _ in range(3):
            compiled(x)
        if change == "thawed":
            tensor.requires_grad_()
        else:
            tensor.data = noise(device, 8)[::2] if change == "strides" else noise(device, 1)
        wanted = [x, tensor] if change == "thawed" else [x]
        torch.testing.assert_close(
            *((out := run(x), torch.autograd.grad(out.sum(), wanted)) for run in (compiled, model))
        )
