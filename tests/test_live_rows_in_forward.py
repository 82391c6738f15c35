"""Where no dead row is returned, the rows are counted before forward, and the whole step runs on the live ones."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch import nn
from torch._dynamo import compiled_autograd
from torch.utils.checkpoint import checkpoint

import fusecut
from fusecut.dialects.tuning import Tuning
from fusecut.frontend.autograd.counting import Capacities, Counting
from sweeps.forcing import skipping_dead_rows
from tests.simt_attention import emulated_tensor_cores
from tests.support import assert_same_call, noise, observing
from tests.test_live_rows import MASKS, SMALL, VOCABULARY, batch, llama, padding

pytestmark = pytest.mark.filterwarnings("error::fusecut.codegen.kernel.kernel.KernelWarning")
CLASSES, WIDTH = 100, 8


@pytest.fixture(autouse=True)
def always(tune):
    tune(row_chunk_bytes=6000, min_rows_per_column=0)
    with skipping_dead_rows():
        yield


def forward_work(fn):
    """The result, and the operations of the library's matmuls outside attention."""
    with torch.profiler.profile(with_flops=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = fn()
    return result, sum(event.flops for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))


def share_of_forward(module, loss_of, compiled, tolerance=1e-4):
    """Compares one step with eager's, and gives the share of that one's forward matmuls that ran."""
    runs = []
    for each in (compiled, module):
        loss_of(each)  # tracing would count too
        loss, work = forward_work(lambda each=each: loss_of(each))
        runs.append((loss, torch.autograd.grad(loss, list(module.parameters()), allow_unused=True), work))
    (*ours, work), (*eager, all_work) = runs
    torch.testing.assert_close(ours, eager, rtol=tolerance, atol=tolerance)
    return work / all_work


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


def rows_in_the_output_layer(fn, *args):
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(*args)
    shapes = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
    return sum(left[0] for left, right, *_ in shapes if right[0] == WIDTH and right[1] >= CLASSES)


def in_autocast(x, w, labels):
    with torch.autocast(x.device.type, torch.bfloat16):
        result = loss(F.linear(x.sin(), w), labels)
    return result.float()


def with_other_results(x, w, labels):
    hidden = x.sin()
    total = loss(F.linear(hidden, w), labels, reduction="sum") / (labels > 0).sum() + hidden.square().mean()
    return hidden, total, total.detach(), labels + 1


def log_probabilities(x, w, labels):
    wanted = labels[:, 1:]
    picked = F.linear(x.sin(), w)[:, :-1].log_softmax(-1).gather(-1, wanted.clamp(min=0)[..., None]).squeeze(-1)
    return (picked * (wanted >= 0)).sum(1)


def writes_the_labels(x, w, labels):
    labels[:, 20] = -100
    return plain(x, w, labels)


SKIPPING = {
    "plain": plain,
    "tied": lambda x, w, labels: loss(F.linear(x + w[labels.clamp(min=0)], w), labels),
    "shifted": lambda x, w, labels: loss(F.linear(x.sin(), w)[:, :-1].contiguous(), labels[:, 1:]),
    "padded labels": lambda x, w, labels: loss(F.linear(x.sin(), w), F.pad(labels, (0, 1), value=-100)[:, 1:]),
    "soft cap": lambda x, w, labels: loss(torch.tanh(F.linear(x.sin(), w * 2) / 3) * 3, labels),
    "weights": lambda x, w, y: loss(F.linear(x.sin(), w), y, weight=w[:, 0].detach().abs(), label_smoothing=0.1),
    "not reduced": lambda x, w, labels: loss(F.linear(x.sin(), w), labels, reduction="none"),
    "a bias for each sample": lambda x, w, labels: loss(F.linear(x.sin(), w) + w[:, :3].t()[:, None], labels),
    **{fn.__name__: fn for fn in (in_autocast, with_other_results, log_probabilities, writes_the_labels)},
}


@pytest.mark.parametrize("name", SKIPPING)
@pytest.mark.slow_after(4)
def test_only_labelled_rows_are_multiplied(name, device):
    compiled, tolerance = fusecut.compile(SKIPPING[name], fullgraph=True), 2e-2 if name == "in_autocast" else 1e-4
    with observing() as observed:
        assert_same_call(compiled, SKIPPING[name], arguments(device), rtol=tolerance, atol=tolerance)
    assert observed.launches and rows_in_the_output_layer(compiled, *arguments(device)()) == 24


def test_a_slice_of_rows_whose_number_varies(device):
    compiled = fusecut.compile(log_probabilities, dynamic=True)
    assert_same_call(compiled, log_probabilities, arguments(device), rtol=1e-4, atol=1e-4)
    assert rows_in_the_output_layer(compiled, *arguments(device)()) == 24


def weighted(x, w, labels, finish):
    return (finish(F.linear(x.sin(), w).square().sum(-1)) * (labels >= 0)).sum()


NEAR_MISSES = {
    "rows mix": lambda x, w, labels: loss(F.linear(x.sin(), w).cumsum(1), labels),
    "logits are returned": lambda x, w, labels: (loss(logits := F.linear(x.sin(), w), labels), logits),
    "a mean ignores the mask": lambda x, w, y: loss(logits := F.linear(x.sin(), w), y) + logits.logsumexp(-1).mean(),
    "the mask is made from the result": lambda x, w, y: ((z := F.linear(x, w).amax(-1)) * (z > y / 50)).sum(),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_all_rows(name, device):
    compiled = fusecut.compile(NEAR_MISSES[name], fullgraph=True)
    assert_same_call(compiled, NEAR_MISSES[name], arguments(device), rtol=1e-4, atol=1e-3)
    assert rows_in_the_output_layer(compiled, *arguments(device)()) == 96


@pytest.mark.parametrize("finish", [torch.log, torch.reciprocal, torch.sqrt, lambda x: x / x.mean(-1, keepdim=True)])
def test_zeros_in_dead_rows_make_no_nan(finish, device):
    def fn(x, w, labels):
        return weighted(x, w, labels, finish)

    assert_same_call(fusecut.compile(fn, fullgraph=True), fn, arguments(device), rtol=1e-4, atol=1e-4)


def test_other_batches_compile_nothing(device):
    compiled = fusecut.compile(plain, dynamic=True)
    with observing() as observed:
        for share, length in (1, 32), (0.25, 32), (0.1, 40), (0, 32), (0.04, 33), (1, 64):
            assert_same_call(compiled, plain, arguments(device, share, length))
    assert len(observed.record.graphs) == 1 and "live-rows" in observed.launches


@pytest.mark.parametrize(("attention", "checkpoints"), [("sdpa", False), ("eager", True)])
@pytest.mark.slow_after(1)
def test_a_decoder_with_loss_only(attention, checkpoints, device):
    model = llama(device, checkpoints, attention)
    compiled = fusecut.compile(model, loss_only=True, cuda_graphs=False)  # a recording would count as work
    for name, make in MASKS.items():
        given = batch(device, make(device), prompt=1)
        assert share_of_forward(model, lambda fn, given=given: fn(**given).loss, compiled) < 0.7, name


@pytest.mark.slow
def test_generated_attention_with_dropout(device, tune):
    model = llama(device, attention_dropout=0.1).bfloat16()
    given, losses = batch(device, padding(device, (70, 3, 20), 70), prompt=1), []
    with emulated_tensor_cores() if device == "cpu" else nullcontext():
        for seconds in (-1.0, 1e9):
            tune(min_skipped_seconds=seconds)
            torch.compiler.reset()
            (compiled := fusecut.compile(model, loss_only=True))(**given)
            torch.manual_seed(0)
            value, work = forward_work(lambda compiled=compiled: compiled(**given).loss)
            losses.append((value, torch.autograd.grad(value, list(model.parameters())), work))
    torch.testing.assert_close(losses[0][:2], losses[1][:2], rtol=1e-2, atol=1e-2)
    assert losses[0][2] < 0.6 * losses[1][2]


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        settings = SMALL | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        self.encoder, self.pool = T.BertModel(T.BertConfig(**settings, vocab_size=VOCABULARY), False), pool

    def forward(self, input_ids, attention_mask, **_):
        return self.pool(self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask)


POOLS = {
    "mean": lambda hidden, mask: (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "first": lambda hidden, mask: hidden[:, 0].tanh(),
    "last": lambda hidden, mask: hidden[torch.arange(len(mask), device=mask.device), mask.sum(1) - 1],
}


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.slow_after(1)
def test_a_pooled_encoder(name, device):
    model, given = Pooled(POOLS[name]).to(device), batch(device, padding(device))
    compiled = fusecut.compile(model, fullgraph=True)
    assert share_of_forward(model, lambda fn: fn(**given).sin().sum(), compiled) < 0.6
    if name == "mean":
        with torch.no_grad():
            compiled(**given)
            (ours, work), (eager, all_work) = (forward_work(lambda fn=fn: fn(**given)) for fn in (compiled, model))
        torch.testing.assert_close(ours, eager)
        assert work < 0.6 * all_work


@pytest.mark.slow
def test_a_decoder_that_attends_to_an_encoder(device):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
    model = T.T5ForConditionalGeneration(T.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)).to(device)
    given = batch(device, padding(device)) | {"labels": batch(device, padding(device, (3, 9, 16, 2), 16))["labels"]}
    compiled = fusecut.compile(lambda **given: model(**given, use_cache=False).loss)
    # On a GPU this attention is the library's. Its stored mask has a plane for each head, and so hides fewer rows.
    most = 0.9 if device == "cpu" else 0.96
    assert share_of_forward(model, lambda fn: getattr(x := fn(**given), "loss", x), compiled) < most


def two_layers(x, w, labels):
    return loss(F.linear((x @ w[:WIDTH]).sin(), w), labels)


def test_backward_may_run_twice_and_then_frees_what_was_saved(device):
    (x, w, labels), compiled = arguments(device)(), fusecut.compile(two_layers)
    ours, eager = compiled(x, w, labels), two_layers(x, w, labels)
    saved = [weakref.ref(each) for each in ours.grad_fn.saved_tensors[0].ticket.saved if torch.is_tensor(each)]
    for scale, retains in (2, True), (3, False):
        found = (torch.autograd.grad(each * scale, (x, w), retain_graph=retains) for each in (ours, eager))
        torch.testing.assert_close(*found)
    gc.collect()
    assert saved and not any(each() is not None for each in saved)


def test_a_saved_input_that_changes_raises(device):
    x, w, labels = arguments(device)()
    value = fusecut.compile(two_layers)(x, w, labels)
    w.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_hooks_checkpoints_and_compiled_autograd(device):
    compiled = fusecut.compile(two_layers)

    def offloaded(*args):
        with torch.autograd.graph.save_on_cpu():
            return compiled(*args)

    for fn in (compiled, offloaded, lambda *args: checkpoint(compiled, *args, use_reentrant=False)):
        assert_same_call(fn, two_layers, arguments(device))
    x, w, labels = arguments(device)()
    value = compiled(x, w, labels)
    with compiled_autograd._enable(torch.compile(backend="eager")):
        value.backward()
    torch.testing.assert_close(w.grad, torch.autograd.grad(two_layers(x, w, labels), w)[0])


def test_with_a_budget(device):
    compiled = fusecut.compile(plain, memory_budget="1 GiB")
    assert_same_call(compiled, plain, arguments(device))
    assert rows_in_the_output_layer(compiled, *arguments(device)()) == 24


def test_explain_and_verify(device):
    assert "the step can skip them in 100%" in fusecut.explain(plain, *arguments(device)()).graphs[0].dead_rows
    assert fusecut.verify(with_other_results, *arguments(device)()).ok


def test_a_step_that_waits_for_the_host_skips_only_at_sizes_that_will_replay(device, tune, monkeypatch):
    def as_on_a_slow_host(self, *args, made=Counting.__init__):
        made(self, *args)
        self.replays, self.host_seconds = self.dense.name == "forward", 1.0

    def skips(length):
        with observing() as observed:
            assert_same_call(compiled, plain, arguments(device, 0.25, length))
        return "live-rows" in observed.launches

    monkeypatch.setattr(Counting, "__init__", as_on_a_slow_host)
    tune(min_skipped_seconds=0.0, min_skipped_share=0.0)
    compiled = fusecut.compile(plain, dynamic=True)
    assert [skips(length) for length in (32, 40, 48, 56, 33, 35, 33)] == [True] * 4 + [False, False, True]


def test_capacities_grow_at_once_and_shrink_late():
    capacities = Capacities(Tuning(live_row_capacities=4, calls_to_shrink=4))
    assert [capacities([units], [15])[0] for units in (5, 2, 15, 1, 1, 2, 1, 3, 5)] == [8, 8, 15, 15, 15, 15, 15, 4, 8]
