"""A frozen layer with an adapter: `scale-matmuls`, `accumulate-matmuls`, and the casts that `simplify` folds."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from benchmarks import workloads
from fusecut.dialects.target import tuned
from sweeps.forcing import every_rewrite, skipping_dead_rows
from tests.support import check, noise, observing
from tests.test_live_rows import padding

ROWS, WIDTH, RANK = 96, 128, 8


def adapter(x, a, b, scale=2.0):
    return F.linear(F.linear(x.float().bfloat16(), a), b) * scale


def run(fn, device, dtype=torch.bfloat16, **options):
    def make_args():
        shapes = (2, ROWS // 2, WIDTH), (WIDTH, WIDTH), (RANK, WIDTH), (WIDTH, RANK)
        return [(noise(device, *shape) / 8).to(dtype).requires_grad_(n != 1) for n, shape in enumerate(shapes)]

    with every_rewrite():
        return check(lambda x, *rest: fn(x.sin(), *rest), make_args, tolerance=8e-2, **options)


def in_place(observed):
    return sum(node.name == "aten.addmm.default" and "writes" in node.attrs for node in observed.nodes())


def large_scalings(observed):
    ops = observed.inner_ops()
    scalings = [op for op in ops if op.name.startswith("aten.mul") and isinstance(op.args[1], float)]
    return sum(op.result.layout.sizes[-2:] == (ROWS // 2, WIDTH) for op in scalings)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("scale", [2.0, -0.3])
def test_a_layer_adds_to_its_adapter_in_both_halves(scale, dynamic, device):
    def fn(x, w, a, b):
        return (F.linear(x, w) + adapter(x, a, b, scale)).tanh()

    with torch._dynamo.config.patch(specialize_float=True):
        observed = run(fn, device, dynamic=dynamic)
    assert in_place(observed) == 2 and not large_scalings(observed)


@pytest.mark.parametrize(("biased", "added"), [((True, False), 1), ((False, True), 1), ((True, True), 0)])
def test_the_adapter_takes_over_one_bias(biased, added, device):
    def fn(x, w, a, b):
        first, second = (w[n].sin() if has_one else None for n, has_one in enumerate(biased))
        return (F.linear(x, w, first) + F.linear(F.linear(x, a), b, second)).tanh()

    assert in_place(run(fn, device)) == 1 + added


def both_are_read(x, w, a, b):
    base = F.linear(x, w)
    return (base + adapter(x, a, b)).tanh() * base


NEAR_MISSES = {
    "a summand has another reader": both_are_read,
    "a difference": lambda x, w, a, b: (F.linear(x, w) - adapter(x, a, b)).tanh(),
    "a summand is transposed": lambda x, w, a, b: ((w @ w) + (b @ a).t()).tanh() * x[0, :1],
    "a summand is broadcast": lambda x, w, a, b: (F.linear(x, w) + adapter(x[:, :1], a, b)).tanh(),
    "a summand is a slice": lambda x, w, a, b: (F.linear(x, w)[:1] + adapter(x, a, b)[1:]).tanh(),
    "one needs the other": lambda x, w, a, b: (lambda y: y + adapter(y.sin(), a, b))(F.linear(x, w)).tanh(),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_forwards_sum(name, device):
    assert "aten.addmm.default" not in run(NEAR_MISSES[name], device).ops("forward")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, a, b: adapter(x, a, b, 0.0).exp(),
        lambda x, w, a, b: adapter(x, a, b, 2.0**-20).tanh(),
        lambda x, w, a, b: (F.linear(x, w) * 2.0).tanh(),
    ],
    ids=["zero", "tiny", "no small matrix"],
)
def test_a_factor_stays(fn, device):
    assert large_scalings(run(fn, device))


def test_a_factor_stays_in_float16(device):
    assert large_scalings(run(lambda x, w, a, b: (F.linear(F.linear(x, a), b) * 2.0).tanh(), device, torch.float16))


def test_addmm_writes_no_matrix_that_is_needed(device):
    def fn(x, w):
        kept, shared = x @ w, w @ x
        return torch.addmm(x, x, w), torch.addmm(kept, w, w), kept, torch.addmm(shared, shared, w)

    assert not in_place(check(fn, lambda: [noise(device, 8, 8), noise(device, 8, 8)], kernels=False))


def test_a_cast_there_and_back_keeps_what_the_caller_changes(device):
    def fn(x, w):
        return (x.float().bfloat16() @ w).sum()

    gradients = []
    for forward in (fusecut.compile(fn), fn):
        torch.manual_seed(0)
        x, w = noise(device, 8, 8, dtype=torch.bfloat16), noise(device, 8, 8, grad=True, dtype=torch.bfloat16)
        loss = forward(x, w)
        x.zero_()
        gradients += torch.autograd.grad(loss, w)
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_a_whole_model_with_lora_is_eagers(device):
    job = workloads.build("lora", small=True, device=device)
    tokens = torch.randint(500, (4, 64), device=device)
    with every_rewrite(chunk_bytes=1 << 30), torch.autocast(device, torch.bfloat16), observing() as observed:
        fusecut.compile(job.model)(input_ids=tokens, labels=tokens).loss.backward()
        report = fusecut.verify(job.model, input_ids=tokens, labels=tokens)
    assert report.ok, report
    assert in_place(observed) >= 8


@pytest.mark.slow
def test_gradients_as_blocks_of_one_matmul_with_checkpoints_and_padding(device):
    model = workloads.build("lora", small=True, device=device).model
    model.gradient_checkpointing_enable()
    tokens, mask = torch.randint(500, (4, 64), device=device), padding(device, (64, 9, 30, 17), 64)
    given = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    with (
        every_rewrite(chunk_bytes=1 << 30),
        skipping_dead_rows(),
        tuned(thin_matmul_ratio=4),
        torch.autocast(device, torch.bfloat16),
        observing() as observed,
    ):
        fusecut.compile(model)(**given).loss.backward()
        report = fusecut.verify(model, **given)
    assert report.ok and "live-rows" in observed.launches, report
    assert (128 + 64 + 64, 3 * 16) in {op.result.layout.sizes for op in observed.inner_ops("backward")}
