"""Rows without a label skip the output layer."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from benchmarks import workloads
from tests.support import assert_same_call, noise, observing

CLASSES, WIDTH = 50, 8


@pytest.fixture(autouse=True)
def small_limits(tune):
    tune(row_chunk_bytes=6000, labelled_row_multiple=4)


def arguments(device, share=0.25, length=32):
    def make_args():
        labels = torch.randint(CLASSES, (3, length), device=device)
        labels[:, int(share * length) :] = -100
        return noise(device, 3, length, WIDTH, grad=True), noise(device, CLASSES, WIDTH, grad=True), labels

    return make_args


def loss(logits, labels, **settings):
    return F.cross_entropy(logits.float().reshape(-1, CLASSES), labels.flatten(), **settings)


def plain(x, w, labels):
    return loss(F.linear(x.sin(), w), labels)


def rows_in_matmuls(fn, *args):
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(*args)
    shapes = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
    return sum(left[0] for left, right, *_ in shapes if right == [WIDTH, CLASSES])


def in_autocast(x, w, labels):
    with torch.autocast(x.device.type, torch.bfloat16):
        result = loss(F.linear(x.sin(), w), labels)
    return result.float()


def with_other_results(x, w, labels):
    hidden = x.sin()
    total = loss(F.linear(hidden, w), labels, reduction="sum") / (labels > 0).sum() + hidden.square().mean()
    return hidden, total, total.detach(), labels + 1


SKIPPING = {
    "plain": plain,
    "of an input": lambda x, w, labels: loss(F.linear(x, w), labels),
    "tied": lambda x, w, labels: loss(F.linear(x + w[labels.clamp(min=0)], w), labels),
    "shifted": lambda x, w, labels: loss(F.linear(x.sin(), w)[:, :-1].contiguous(), labels[:, 1:]),
    "padded labels": lambda x, w, labels: loss(F.linear(x.sin(), w), F.pad(labels, (0, 1), value=-100)[:, 1:]),
    "soft cap": lambda x, w, labels: loss(torch.tanh(F.linear(x.sin(), w * 2) / 3) * 3, labels),
    "weights": lambda x, w, labels: loss(
        F.linear(x.sin(), w), labels, weight=w[:, 0].detach().abs(), label_smoothing=0.1
    ),
    "autocast": in_autocast,
    "other results": with_other_results,
}


@pytest.mark.parametrize("name", SKIPPING)
def test_only_labelled_rows_are_multiplied(name, device):
    compiled, tolerance = fusecut.compile(SKIPPING[name], fullgraph=True), 2e-2 if name == "autocast" else 1e-4
    with observing() as observed:
        assert_same_call(compiled, SKIPPING[name], arguments(device), rtol=tolerance, atol=tolerance)
    assert observed.launches and rows_in_matmuls(compiled, *arguments(device)()) == 24


@pytest.mark.slow
def test_other_batches_compile_little_and_match_eager(device):
    compiled = fusecut.compile(plain, dynamic=True)
    with observing() as observed:
        for share, length in (0.25, 32), (0.1, 40), (0.3, 33), (0, 32), (0.2, 48):
            assert_same_call(compiled, plain, arguments(device, share, length))
        assert len(observed.record.graphs) == 2
        assert_same_call(compiled, plain, arguments(device, 1, 64))


def test_a_bias_for_each_sample_needs_all_rows(device):
    def fn(x, w, labels):
        return loss(F.linear(x.sin(), w, w[:, :3].t()[:, None]), labels)

    with observing() as observed:
        assert_same_call(fusecut.compile(fn), fn, arguments(device), rtol=1e-4, atol=1e-4)
    assert observed.launches and "the same for all rows" in observed.record.refusals[0].reason


def writes_the_weight(x, w, labels):
    weight = w * 1
    result = loss(F.linear(x.detach(), weight), labels)
    weight.mul_(2)
    return result


def writes_the_labels(x, w, labels):
    labels[:, 20] = 1
    return plain(x, w, labels)


def hidden_without_gradients(x, w, labels):
    with torch.no_grad():
        hidden = x[:, :]
    return loss(F.linear(hidden, w), labels)


def returns_logits(x, w, labels):
    return loss(logits := F.linear(x.sin(), w), labels), logits


def adds_the_hidden_states(x, w, labels):
    return loss(F.linear(hidden := x.sin(), w), labels) + hidden


NEAR_MISSES = {
    "not reduced": lambda x, w, labels: loss(F.linear(x.sin(), w), labels, reduction="none"),
    "another label is ignored": lambda x, w, y: loss(F.linear(x.sin(), w), y.abs() % CLASSES, ignore_index=7),
    "rows mix": lambda x, w, labels: loss(F.linear(x.sin(), w).cumsum(1), labels),
    "more follows": lambda x, w, labels: plain(x, w, labels).exp(),
    **{fn.__name__: fn for fn in (writes_the_weight, writes_the_labels, returns_logits, adds_the_hidden_states)},
    "hidden without gradients": hidden_without_gradients,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.slow
def test_near_misses_stay_one_graph(name, device):
    with observing() as observed:
        assert_same_call(fusecut.compile(NEAR_MISSES[name]), NEAR_MISSES[name], arguments(device), rtol=1e-4, atol=1e-3)
    assert len(observed.record.graphs) == 1


def test_not_with_few_rows_to_skip_or_a_budget(device):
    for options, share in ({}, 0.9), ({"memory_budget": "1 GiB"}, 0.25):
        torch.compiler.reset()
        compiled = fusecut.compile(plain, **options)
        assert rows_in_matmuls(compiled, *arguments(device, share)()) >= 96
        assert_same_call(compiled, plain, arguments(device, share))


def test_explain_tells_why_not(device):
    report = fusecut.explain(returns_logits, *arguments(device)())
    assert "skip-rows" in {each.rewrite for each in report.refusals}


@pytest.mark.slow
def test_instruction_tuning_is_eagers(device, tune):
    tune(row_chunk_bytes=1 << 18)
    job = workloads.build("padded", small=True, device=device)
    compiled, parameters = fusecut.compile(job.model, loss_only=True), list(job.model.parameters())
    with observing() as observed:
        for step in range(3):
            losses = [job.loss_of(forward, step) for forward in (compiled, job.model)]
            torch.testing.assert_close(*((each, *torch.autograd.grad(each, parameters)) for each in losses))
    assert not observed.record.reasons
    assert len(observed.record.graphs) == 4  # Dynamo compiles again at the second length, and each has its head


def test_verify_follows_the_split(device):
    assert fusecut.verify(with_other_results, *arguments(device)()).ok
