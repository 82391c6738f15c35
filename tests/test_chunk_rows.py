"""Chains that treat each row alone run in chunks, and others do not."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from sweeps.forcing import every_rewrite
from tests.support import check, noise, observing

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


def of_logits(fn):
    return lambda x, w, _, labels: fn(F.linear(x, w), labels)


def weights(like):
    return torch.linspace(1, 2, CLASSES, device=like.device)


CHUNKED = {
    "soft cap": of_logits(lambda y, labels: loss((y / 3).tanh() * 3, labels)),
    "class weights": of_logits(
        lambda y, labels: loss(y, labels, weight=weights(y), ignore_index=5, label_smoothing=0.1)
    ),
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
}
LEFT_ALONE = {
    "returned": of_logits(lambda y, labels: (loss(y.tanh(), labels), y)),
    "viewed without gradients": of_logits(viewed_without_gradients),
    "across rows": of_logits(lambda y, _: y.softmax(1).amax(-1)),
    "sum over rows": of_logits(lambda y, _: y.tanh().sum(0).sum()),
    "broadcast over rows": of_logits(lambda y, labels: (y * labels[:1, :, None]).sum(-1)),
    "rows less their mean": of_logits(lambda y, _: (y - y.mean()).square().sum(-1)),
    "two slices": of_logits(lambda y, _: (y[:, 1:] - y[:, :-1]).square().sum(-1)),
    "sliced after a reshape": of_logits(lambda y, _: y.flatten(0, 1)[1:].tanh().sum(-1)),
    "rows reshaped": of_logits(lambda y, _: y.view(13, 2, CLASSES).tanh().sum(-1)),
    "written": of_logits(lambda y, _: y.tanh().clone().mul_(2).sum(-1)),
    "operand written": lambda x, w, *_: (y := F.linear(h := x * 2, w.detach()), h.zero_(), y.tanh().sum(-1))[1:],
}


def is_chunked(observed, rows=26):
    return all(node.result.layout.sizes[0] not in (rows, 24) for node in observed.nodes("forward") if "mm" in node.name)


@pytest.mark.parametrize("name", CHUNKED | LEFT_ALONE)
@pytest.mark.slow
def test_cases(name, device):
    observed = check((CHUNKED | LEFT_ALONE)[name], arguments(device), tolerance=1e-4)
    assert is_chunked(observed) == (name in CHUNKED)
    assert not observed.record.refusals or name not in CHUNKED


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast(dtype, device):
    fn = torch.autocast(device, dtype)(CHUNKED["soft cap"])
    assert is_chunked(check(fn, arguments(device), tolerance=1e-2))


@pytest.mark.parametrize("before", [lambda y: y, torch.tanh])
def test_no_label_and_a_division_by_their_count(before, device):
    fn = of_logits(lambda y, labels: loss(before(y), labels * 0 - 100, reduction="sum") / (labels < 0).sum())
    assert is_chunked(check(fn, arguments(device)))


@pytest.mark.parametrize("shape", [(), (1,), (13, CLASSES), (2, 1, CLASSES), (2, 13, 1)])
def test_a_bias_is_chunked_only_if_all_rows_share_it(shape, device):
    def fn(x, w, bias, labels):
        return loss(F.linear(x, w, bias), labels)

    def make():
        x, w, _, labels = arguments(device)()
        return x, w, noise(device, *shape, grad=True) if shape else torch.ones((), device=device), labels

    observed = check(fn, make, tolerance=1e-4)
    assert is_chunked(observed) == (len(shape) < 2)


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


def test_another_length_compiles_nothing(device):
    compiled = fusecut.compile(distilled, dynamic=True)
    compiled(*arguments(device)())
    with torch.compiler.set_stance("fail_on_recompile"):
        args = arguments(device, length=17)()
        ours, eager = ((result := run(*args), *torch.autograd.grad(result, args[:2])) for run in (compiled, distilled))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "log-probabilities", "distillation"])
@pytest.mark.slow
def test_the_logits_are_never_whole(name, tune):
    """With the GPU's passes, which like to merge matmuls and kernels, and with every limit scaled down."""
    whole = 2 * 1024 * CLASSES * 4
    tune(max_bytes_delayed=whole // 32, max_bundle_bytes=whole // 64, max_merged_bytes=whole // 16)
    with every_rewrite(whole // 16):
        report = fusecut.explain(CHUNKED.get(name, of_logits(loss)), *arguments("cpu", length=1024)())
    assert report.graphs[0].peak_bytes < whole * 0.8


def test_few_rows_are_chunked_only_if_the_weight_is_frozen(tune):
    tune(min_rows_per_column=4)
    fn, make = CHUNKED["soft cap"], arguments("cpu")
    assert not is_chunked(check(fn, make))
    assert is_chunked(check(lambda x, w, *rest: fn(x, w.detach(), *rest), make))
