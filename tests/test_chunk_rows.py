"""Chains that treat each row alone run in chunks, and others do not."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from fusecut.dialects.ir import expr
from sweeps.forcing import every_rewrite
from tests.support import assert_same_call, check, noise, observing

CLASSES = 70


@pytest.fixture(autouse=True)
def small_chunks(tune):
    tune(row_chunk_bytes=3000)


def arguments(device, dtype=torch.float32, length=13):
    def make():
        labels = torch.randint(CLASSES, (2, length), device=device)
        shapes = [(2, length, 8), (CLASSES, 8), (CLASSES, 8)]
        return [*(noise(device, *shape, grad=True, dtype=dtype) for shape in shapes), labels]

    return make


def loss(logits, labels, **settings):
    return F.cross_entropy(logits.float().reshape(-1, CLASSES), labels.flatten(), **settings)


def distilled(x, w, teacher, labels, reduction="batchmean"):
    with torch.no_grad():
        wanted = (F.linear(x, teacher) / 2).softmax(-1)
    logits = F.linear(x, w)
    return F.kl_div((logits / 2).log_softmax(-1), wanted, reduction=reduction) + loss(logits, labels)


def written_out(x, w, _, labels):
    logits = F.linear(x, w)[:, :-1]
    shifted = logits - logits.amax(-1, keepdim=True).detach()
    return shifted.gather(2, labels[:, 1:, None]).squeeze(-1) - shifted.exp().sum(2).log()


def viewed_without_gradients(logits, labels):
    with torch.no_grad():
        rows = logits.view(-1, CLASSES)
    return F.cross_entropy(rows, labels.flatten(), reduction="none").detach()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


def of_logits(fn):
    return lambda x, w, _, labels: fn(F.linear(x, w), labels)


def weights(like):
    return torch.linspace(1, 2, CLASSES, device=like.device)


CHUNKED = {
    "soft cap": of_logits(lambda y, labels: loss((y / 3).tanh() * 3, labels)),
    "class weights": of_logits(
        lambda y, labels: loss(y, labels, weight=weights(y), ignore_index=5, label_smoothing=0.1)
    ),
    "plain": of_logits(loss),
    "only a temperature is trained": lambda x, w, t, labels: loss(F.linear(x.detach(), w.detach()) * t[0, 0], labels),
    "shifted sum": of_logits(lambda y, labels: loss(y[..., :-1, :].contiguous(), labels[:, 1:], reduction="sum")),
    "all ignored": of_logits(lambda y, labels: loss(y, labels * 0 - 100, weight=weights(y))),
    "each token's loss": of_logits(lambda y, labels: loss(y[..., :-1, :], labels[:, 1:], reduction="none")),
    "log-probabilities": of_logits(lambda y, labels: y.log_softmax(-1).gather(-1, labels[..., None])),
    "z-loss and accuracy": of_logits(lambda y, t: (loss(y, t) + y.logsumexp(-1).square().mean(), y.argmax(-1))),
    "entropy": of_logits(lambda y, _: (y.softmax(2) * F.log_softmax(y, dim=-1)).mean()),
    "soft labels": lambda x, w, other, _: F.cross_entropy(
        *(F.linear(x, m).flatten(0, 1).sigmoid() for m in (w, other))
    ),
    "distillation": distilled,
    "written out": written_out,
    "logaddexp": of_logits(lambda y, _: torch.logaddexp(y, y.square()).amax(-1)),
    "broadcast over rows": of_logits(lambda y, labels: (y * (labels[:1, :, None] / CLASSES)).tanh().sum(-1)),
    "sliced after a reshape": of_logits(lambda y, _: y.flatten(0, 1)[1:].tanh().sum(-1)),
    "soft cap before a slice": of_logits(lambda y, labels: loss((y.tanh() * 3)[:, 1:], labels[:, :-1])),
    "rows reshaped": of_logits(lambda y, _: y.view(13, 2, CLASSES).tanh().sum(-1)),
    "classes sliced": of_logits(lambda y, labels: F.cross_entropy(y[..., 1:].flatten(0, 1), labels.flatten() // 2)),
    "a root of the loss": of_logits(lambda y, labels: loss(y, labels).sqrt() + y.square().mean()),
    "a clipped gradient": of_logits(lambda y, labels: loss(Clipped.apply(y), labels)),
    "viewed without gradients": of_logits(viewed_without_gradients),
    "written": of_logits(lambda y, _: y.tanh().clone().mul_(2).sum(-1)),
    "operand written": lambda x, w, *_: (y := F.linear(h := x * 2, w.detach()), h.zero_(), y.tanh().sum(-1))[1:],
}
LEFT_ALONE = {
    "returned": of_logits(lambda y, labels: (loss(y.tanh(), labels), y)),
    "across rows": of_logits(lambda y, _: y.softmax(1).amax(-1)),
    "sum over a part of the rows": of_logits(lambda y, _: y.tanh().sum(0).sum()),
    "rows less their mean": of_logits(lambda y, _: (y - y.mean()).square().sum(-1)),
    "two slices": of_logits(lambda y, _: (y[:, 1:] - y[:, :-1]).square().sum(-1)),
    "a slice and all rows": of_logits(lambda y, _: (y[:, 1:].exp().sum(-1), y.amax(-1))),
    "rows transposed": of_logits(lambda y, _: (y + y.view(13, 2, CLASSES).transpose(0, 1)).amax(-1)),
    "by position": of_logits(lambda y, _: y.flip(1).mul(y).sum(-1)),
}


def is_chunked(observed, rows=24):
    layouts = (value.layout for node in observed.nodes() for value in node.results if value.layout)
    return all(expr.example(each.numel) < rows * (CLASSES - 1) for each in layouts)


@pytest.mark.parametrize("name", CHUNKED | LEFT_ALONE)
@pytest.mark.slow_after(16)
def test_cases(name, device):
    observed = check((CHUNKED | LEFT_ALONE)[name], arguments(device), tolerance=1e-4)
    assert is_chunked(observed) == (name in CHUNKED)
    assert not observed.record.refusals or name not in CHUNKED


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast(dtype, device):
    fn = torch.autocast(device, dtype)(CHUNKED["soft cap"])
    assert is_chunked(check(fn, arguments(device), tolerance=1e-2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_chunks_are_not_merged_again(dtype):
    with every_rewrite(chunk_bytes=3000):
        assert is_chunked(check(torch.autocast("cpu", dtype)(CHUNKED["soft cap"]), arguments("cpu"), tolerance=1e-2))


@pytest.mark.parametrize("before", [lambda y: y, torch.tanh])
def test_no_label_and_a_division_by_their_count(before, device):
    fn = of_logits(lambda y, labels: loss(before(y), labels * 0 - 100, reduction="sum") / (labels < 0).sum())
    assert is_chunked(check(fn, arguments(device)))


@pytest.mark.parametrize("shape", [(), (1,), (13, CLASSES), (2, 1, CLASSES), (2, 13, 1)])
def test_a_bias_of_any_shape(shape, device):
    def fn(x, w, bias, labels):
        return loss(F.linear(x, w, bias), labels)

    def make():
        x, w, _, labels = arguments(device)()
        return x, w, noise(device, *shape, grad=True) if shape else torch.ones((), device=device), labels

    assert is_chunked(check(fn, make, tolerance=1e-4)) == (CLASSES not in shape[1:])


def test_a_matrix_times_its_transpose(device):
    check(lambda x: F.linear(x, x).logsumexp(-1), lambda: [noise(device, 70, 8, grad=True)], tolerance=1e-4)


@pytest.mark.parametrize("before", [lambda y: y, torch.tanh])
def test_a_scheduled_label_smoothing(before, device):
    def fn(x, w, _, labels, smoothing):
        return loss(before(F.linear(x, w)), labels, label_smoothing=smoothing)

    compiled, args = fusecut.compile(fn), arguments(device)()
    with observing() as observed:
        for smoothing in (0.1, 0.2, 0.3):
            torch.testing.assert_close(compiled(*args, smoothing), fn(*args, smoothing))
    assert len(observed.record.graphs) == 3 and not observed.record.reasons and is_chunked(observed)


@pytest.mark.parametrize("name", ["distillation", "written out", "soft cap before a slice"])
@pytest.mark.slow_after(1)
def test_other_lengths_compile_nothing(name, device, tune):
    """The shortest leaves chunks without a row."""
    tune(row_chunk_bytes=700, min_rows_per_column=0)
    fn = CHUNKED[name]
    compiled = fusecut.compile(fn, dynamic=True)
    with observing() as observed:
        compiled(*arguments(device)())
    assert is_chunked(observed) and not any("softmax" in op for op in observed.in_pytorch())
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (17, 3):
            assert_same_call(compiled, fn, arguments(device, length=length), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "matmuls"),
    [("soft cap", 3), ("z-loss and accuracy", 3), ("each token's loss", 4), ("a clipped gradient", 4)],
)
def test_a_scalar_loss_repeats_no_matmul(name, matmuls, device):
    observed = check(CHUNKED[name], arguments(device), tolerance=1e-4)
    assert observed.ops("backward")["aten.mm.default"] == (
        0 if matmuls == 3 else 3 * observed.ops("forward")["aten.mm.default"]
    )


def test_the_reason_for_whole_logits(device):
    (refusal,) = check(LEFT_ALONE["returned"], arguments(device), tolerance=1e-4).record.refusals
    assert refusal.rewrite == "tile" and "returned" in refusal.reason and refusal.source.file == __file__


@pytest.mark.parametrize("name", ["plain", "log-probabilities", "distillation"])
@pytest.mark.slow
def test_the_logits_are_never_whole(name, tune):
    """With the GPU's passes, which like to merge matmuls and kernels, and with every limit scaled down."""
    whole = 2 * 1024 * CLASSES * 4
    tune(max_bytes_delayed=whole // 32, max_bundle_bytes=whole // 64)
    with every_rewrite(whole // 16):
        report = fusecut.explain(CHUNKED[name], *arguments("cpu", length=1024)())
    assert report.graphs[0].peak_bytes < whole * 0.8


def test_few_rows_are_chunked_only_if_the_weight_is_frozen(tune):
    tune(min_rows_per_column=4)
    fn, make = CHUNKED["soft cap"], arguments("cpu")
    assert not is_chunked(check(fn, make))
    assert is_chunked(check(lambda x, w, *rest: fn(x, w.detach(), *rest), make))


def test_more_positions_than_classes(device):
    assert is_chunked(check(CHUNKED["written out"], arguments(device, length=200), tolerance=1e-4), rows=398)


def test_small_logits_stay_whole(device, tune):
    tune(row_chunk_bytes=1 << 20)
    assert not is_chunked(check(of_logits(loss), arguments(device), tolerance=1e-4))


def test_only_the_rows_that_a_slice_keeps_are_computed(device):
    observed = check(of_logits(lambda y, _: y[:, -2:].logsumexp(-1)), arguments(device), tolerance=1e-4)
    assert [node.result.layout.sizes for node in observed.nodes("forward") if "mm" in node.name] == [(4, CLASSES)]
