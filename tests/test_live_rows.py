"""Backward runs on the rows that can change a gradient, and gives eager's gradients."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusecut
from fusecut.codegen.host import replay
from fusecut.codegen.host.program import Program
from fusecut.codegen.kernel.kernel import Kernel
from fusecut.dialects.attention import ops
from fusecut.dialects.target import tuned
from fusecut.pipelines.tiling.live.sets import NAME as LIVE_ROWS
from fusecut.runtime import torch_api, trace
from fusecut.runtime.graphs.capture import Capture
from sweeps.forcing import skipping_dead_rows
from tests.simt_attention import emulated_tensor_cores
from tests.support import observing

pytestmark = pytest.mark.filterwarnings("error::fusecut.codegen.kernel.kernel.KernelWarning")
BATCH, LENGTH, WIDTH, VOCABULARY = 4, 24, 32, 96
LENGTHS = (5, 24, 9, 2)
SMALL = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "use_cache": False}
BART = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}


@pytest.fixture(autouse=True)
def always_and_in_backward_alone():
    with skipping_dead_rows(), tuned(min_dropped_ratio=1 << 30):
        yield


def padding(device, lengths=LENGTHS, length=LENGTH):
    return torch.arange(length, device=device) < torch.tensor(lengths, device=device)[:, None]


def batch(device, mask, prompt=0):
    ids = torch.randint(1, VOCABULARY, mask.shape, device=device)
    labels = ids.masked_fill(~mask | (mask.cumsum(1) <= prompt), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def backward(loss, inputs, **settings):
    """The gradients, the operations of the library's matmuls outside attention, and whether rows were skipped."""
    with observing() as observed, FlopCounterMode(display=False) as counter:
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True, **settings)
    counts = counter.get_flop_counts().get("Global", {})  # a replay has none
    work = sum(count for op, count in counts.items() if str(op) in ("aten.mm", "aten.addmm"))
    return gradients, work, LIVE_ROWS in observed.launches


def share_of_work(module, loss_of, compiled=None, inputs=(), tolerance=1e-4, **options):
    """Compares one step with eager's. It gives the share of that one's backward matmuls that ran, or None for all."""
    wanted = [*(each for each in module.parameters() if each.requires_grad), *inputs]
    runs = []
    for each in (compiled or fusecut.compile(module, fullgraph=True, **options), module):
        torch.manual_seed(1)
        runs.append((loss := loss_of(each), *backward(loss, wanted)))
    (*ours, work, skipped), (*eager, all_work, _) = runs
    torch.testing.assert_close(ours, eager, rtol=tolerance, atol=tolerance)
    return work / all_work if skipped else None


def llama(device, checkpoints=False, attention="sdpa", kind="Llama", **settings):
    config = getattr(T, f"{kind}Config")(**DECODER, **settings, attn_implementation=attention)
    model = getattr(T, f"{kind}ForCausalLM")(config).to(device)
    if checkpoints:
        model.gradient_checkpointing_enable()
    return model


MASKS = {
    "right": lambda device: padding(device),
    "left": lambda device: padding(device).flip(1),
    "holes": lambda device: padding(device) & (torch.arange(LENGTH, device=device) % 5 != 3),
}


@pytest.mark.parametrize(("attention", "checkpoints"), [("sdpa", False), ("sdpa", True), ("eager", True)])
@pytest.mark.slow_after(1)
def test_a_decoder_with_any_padding(attention, checkpoints, device):
    model = llama(device, checkpoints, attention)
    compiled = fusecut.compile(model)
    for name, make in MASKS.items():
        given = batch(device, make(device), prompt=1)
        assert share_of_work(model, lambda fn, given=given: fn(**given).loss, compiled) < 0.7, name


@pytest.mark.slow
def test_generated_attention_with_checkpoints(device):
    model, given = llama(device, True).bfloat16(), batch(device, padding(device, (70, 3, 20), 70), prompt=1)
    with emulated_tensor_cores() if device == "cpu" else nullcontext():
        assert share_of_work(model, lambda fn: fn(**given).loss, tolerance=1e-2) < 0.6


class Attending(nn.Module):
    def __init__(self, device, has_bias):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.randn(2, 150, 150)) if has_bias else None
        self.to(device, torch.bfloat16)

    def forward(self, x, mask):
        query, key, value = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / 4 if self.bias is None else query @ key.mT / 4 + self.bias
        weights = scores.masked_fill(~mask[:, None, None], -torch.inf).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.slow_after(1)
def test_backward_skips_the_tiles_in_which_no_query_is_live(has_bias, device, monkeypatch):
    def noting(kernel, *args, launch=Kernel.__call__):
        if "attention_backward" in kernel.name:
            marks = next(each for each in args if getattr(each, "dtype", None) == torch.uint8)
            taken.append((marks != ops.EMPTY).any(-1)[:, 0].tolist())
        launch(kernel, *args)

    taken, x = [], torch.randn(3, 150, WIDTH, device=device, dtype=torch.bfloat16)
    mask, counted = padding(device, (150, 64, 20), 150), torch.zeros(3, 150, 1, device=device)
    counted[0, 149] = counted[1, 63:65] = counted[2, :3] = 1  # one is a query in the padding
    monkeypatch.setattr(Kernel, "__call__", noting)
    with emulated_tensor_cores() if device == "cpu" else nullcontext():
        assert share_of_work(
            Attending(device, has_bias), lambda fn: (fn(x, mask) * counted).mean(2).sum(), tolerance=1e-2
        )
    assert taken == [[[False, False, True], [True, True, False], [True, False, False]]] * 2


def test_rows_after_the_last_label_need_no_mask(device):
    model, given = llama(device), batch(device, padding(device))
    del given["attention_mask"]
    assert share_of_work(model, lambda fn: fn(**given).loss) < 0.6


def test_a_window_whose_keys_see_further_ones(device):
    model, given = llama(device, True, kind="Mistral", sliding_window=3), batch(device, padding(device), prompt=8)
    assert share_of_work(model, lambda fn: fn(**given).loss) < 0.6


@pytest.mark.slow
def test_other_counts_and_lengths_compile_nothing(device):
    model = llama(device, checkpoints=True)
    compiled = fusecut.compile(model, dynamic=True)

    def share(lengths, length, labels=None):
        given = batch(device, padding(device, lengths, length))
        given["labels"] = given["labels"] if labels is None else labels(given)
        return share_of_work(model, lambda fn: fn(**given, num_items_in_batch=torch.tensor(7.0)).loss, compiled)

    assert share((9, 9, 9), 10) > 0.8
    with torch.compiler.set_stance("fail_on_recompile"):
        assert share((2, 1, 1), 17) < 0.15
        assert share((3, 5, 2), 13, labels=lambda given: given["input_ids"].clone()) > 0.8
        assert share((3, 5, 2), 13, labels=lambda given: given["labels"] * 0 - 100) is None


@pytest.mark.slow
def test_an_encoder_whose_hidden_states_are_pooled_outside(device):
    config = T.BertConfig(**SMALL, vocab_size=VOCABULARY, attention_probs_dropout_prob=0, hidden_dropout_prob=0)
    model, mask = T.BertModel(config, add_pooling_layer=False).to(device), padding(device)
    ids = torch.randint(VOCABULARY, mask.shape, device=device)

    def pooled(fn):
        return (fn(input_ids=ids, attention_mask=mask).last_hidden_state * mask[..., None]).sum(1).sin().sum()

    assert share_of_work(model, pooled) < 0.5
    assert share_of_work(model, lambda fn: fn(ids, mask).last_hidden_state.sin().sum()) == 1


def test_a_classifier(device):
    config = T.BertConfig(**SMALL, vocab_size=VOCABULARY)
    model, given = T.BertForSequenceClassification(config).to(device).eval(), batch(device, padding(device))
    given["labels"] = torch.tensor([0, 1, 1, 0], device=device)
    assert share_of_work(model, lambda fn: fn(**given).loss) < 0.4


def test_cross_attention(device):
    sizes = {"d_model": WIDTH, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 2}
    config = T.T5Config(**sizes, vocab_size=VOCABULARY, decoder_start_token_id=0, use_cache=False)
    model, given = (
        T.T5ForConditionalGeneration(config).to(device).eval(),
        batch(device, padding(device, (3, 6, 2, 6), 6)),
    )
    given["labels"] = batch(device, padding(device))["labels"]
    # The library's attention is another op on a GPU, where the share is 0.75.
    assert share_of_work(model, lambda fn: fn(**given).loss) < (0.5 if device == "cpu" else 0.8)


def test_layers_that_are_compiled_one_by_one(device):
    model, given = llama(device), batch(device, padding(device))
    twin = copy.copy(model)
    twin._modules = model._modules | {"model": (inner := copy.copy(model.model))}
    inner._modules = inner._modules | {"layers": nn.ModuleList(map(fusecut.compile, inner.layers))}
    assert share_of_work(model, lambda fn: fn(**given).loss, twin) < 0.65


class Net(nn.Module):
    def __init__(self, between, device):
        super().__init__()
        self.first, self.second = (nn.Linear(WIDTH, WIDTH, device=device) for _ in range(2))
        self.between = between

    def forward(self, x, mask):
        hidden = self.between(self.first(x).tanh(), mask)
        return (self.second(hidden).square() * mask[..., None]).sum() / 100


def centred(x, mask):
    return x - (x * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]


ALONE = {
    "norm": lambda x, mask: F.layer_norm(x, [WIDTH]),
    "halves swapped": lambda x, mask: torch.cat(x.chunk(2, -1)[::-1], -1) * x,
    "positions": lambda x, mask: x * torch.arange(LENGTH, device=x.device)[:, None].cos(),
    "samples": lambda x, mask: x * mask.sum(1)[:, None, None].sin(),
    "length first": lambda x, mask: x.transpose(0, 1).contiguous().sin().transpose(0, 1).contiguous(),
    "checkpoint": lambda x, mask: checkpoint(lambda x: (x @ x.new_ones(WIDTH, WIDTH)).sin(), x, use_reentrant=False),
}
MIXING = {
    "convolution": lambda x, mask: F.conv1d(x.mT, x.new_ones(WIDTH, 1, 3), padding=1, groups=WIDTH).mT.contiguous(),
    "scan": lambda x, mask: x.flip(1).cumsum(1).flip(1),
    "shift": lambda x, mask: x + x.roll(-1, 1),
    "batch norm": lambda x, mask: F.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x),
    "mean": lambda x, mask: x - x.mean(1, keepdim=True),
    "masked mean": centred,
    "balance": lambda x, mask: x * x.softmax(-1).mean((0, 1)).square().sum(),
    "attention without a mask": lambda x, mask: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
}


@pytest.mark.parametrize("name", ALONE | MIXING)
def test_only_ops_that_treat_rows_alone_skip_them(name, device):
    net, mask = Net((ALONE | MIXING)[name], device), padding(device)
    x = torch.randn(BATCH, LENGTH, WIDTH, device=device, requires_grad=True)
    share = share_of_work(net, lambda fn: fn(x, mask), inputs=[x])
    assert share < 0.45 if name in ALONE else 0.7 < share < 0.8


def test_dead_rows_of_an_input_get_zeros_whatever_they_hold(device):
    net, mask = Net(ALONE["norm"], device), padding(device)
    clean = torch.randn(BATCH, LENGTH, WIDTH, device=device, requires_grad=True)
    spoiled = clean.detach().masked_fill(~mask[..., None], torch.nan).requires_grad_()

    def layers(x):
        return net.second(net.first(x).tanh())

    found = []
    for fn, x in ((fusecut.compile(layers), spoiled), (layers, clean)):
        found.append(torch.autograd.grad(fn(x), [x, *net.parameters()], mask[..., None].expand_as(x).float()))
    torch.testing.assert_close(*found)


def test_dropout_draws_what_it_would_with_all_rows(device, tune):
    model, given = llama(device, True, attention_dropout=0.25), batch(device, padding(device))
    model.model.layers[0].mlp.act_fn = nn.Dropout(0.5)
    found = []
    for seconds in (-1.0, 1e9):
        tune(min_skipped_seconds=seconds)
        torch.compiler.reset()
        torch.manual_seed(0)
        found.append(backward(fusecut.compile(model)(**given).loss, list(model.parameters())))
    assert [skipped for _, _, skipped in found] == [True, False]
    torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-5)


def test_a_second_backward_with_other_tangents(device):
    model, given = llama(device), batch(device, padding(device))
    found = []
    for fn in (fusecut.compile(model), model):
        out = fn(**given, output_hidden_states=True)
        squares = out.hidden_states[1].square().mean(-1)
        losses = out.loss, out.logits[:, 0].sum(), out.loss + (squares * given["attention_mask"]).sum(), squares.mean()
        found.append([backward(loss, list(model.parameters()), retain_graph=True) for loss in losses])
    for (ours, work, skipped), (eager, all_work, _), most in zip(*found, (0.6, 0.1, 0.6, 1.0)):
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
        assert skipped and work <= most * all_work


def test_batches_without_padding_are_counted_ever_more_rarely(device, tune):
    tune(min_skipped_share=0.05, max_calls_uncounted=2)
    net, x = Net(ALONE["norm"], device), torch.randn(BATCH, LENGTH, WIDTH, device=device)
    compiled, masks = fusecut.compile(net), [padding(device, [LENGTH] * BATCH)] * 4 + [padding(device)] * 4
    skipped = [backward(compiled(x, mask), list(net.parameters()))[2] for mask in masks]
    assert skipped == [False] * 6 + [True] * 2


def test_a_budget_holds(device):
    model, given = llama(device), batch(device, padding(device))
    assert share_of_work(model, lambda fn: fn(**given).loss, memory_budget="1 MiB") < 0.6


def test_explain_names_the_op_that_keeps_all_rows(device):
    x, mask = torch.randn(BATCH, LENGTH, WIDTH, device=device), padding(device)
    alone, mixed = (fusecut.explain(Net(each, device), x, mask) for each in (ALONE["norm"], MIXING["shift"]))
    assert alone.graphs[0].dead_rows == "backward can skip them in 100% of its matmuls' work"
    assert (
        "67%" in mixed.text() and "From `aten.index_select.default` on, it needs all rows" in mixed.graphs[0].dead_rows
    )


@pytest.fixture
def replays(device, monkeypatch, tune):
    """Gives the number of replays so far. On the CPU, each call that a CUDA graph could serve counts as one."""
    tune(min_host_share=-1.0, min_skipped_share=0.06, bytes_per_queued_op=1024, live_row_multiple=4)

    class Standing:
        def __init__(self, functions):
            self.functions, self.expected = functions, None

        def forward(self, args):
            self.expected, trace.replays = self.functions.tangents(args), trace.replays + 1
            return self.functions.forward(args)

        def backward(self, args):
            given = [getattr(each, "shape", each) for each in args[len(self.functions.saved) :]]
            trace.replays += given == [getattr(each, "sizes", each) for each in self.expected or ()]
            return self.functions.backward(args)

        def declines(self):
            return self.functions.tuning.max_recordings == 0

        def release(self):
            pass

    if device == "cpu":
        monkeypatch.setattr(Program, "gpu", 0)
        monkeypatch.setattr(Program, "uses_a_gpu", True)
        monkeypatch.setattr(torch_api, "is_capturing", lambda: False)
        monkeypatch.setattr(replay, "Replayer", Standing)
        monkeypatch.setattr(replay, "Lanes", Standing)
    run = Capture.run_backward
    monkeypatch.setattr(
        Capture, "run_backward", lambda *args: setattr(trace, "replays", trace.replays + 1) or run(*args)
    )
    return lambda: trace.replays


@pytest.mark.parametrize("lengths", [(24,), (24, 16, 32, 40)], ids=["fixed", "varying"])
@pytest.mark.slow_after(1)
def test_a_backward_that_counts_its_rows_replays_whatever_their_number(lengths, device, replays):
    model = llama(device)
    compiled, served = fusecut.compile(model), []
    for step, share in enumerate([0.4, 0.3, 0.35] * 5 + [0.7] + [0.5] * 8 + [1] * 30):
        length = lengths[step % len(lengths)]
        given, before = batch(device, padding(device, [int(share * length)] * BATCH, length)), replays()
        model.zero_grad()
        has_skipped = share_of_work(model, lambda fn, given=given: fn(**given).loss, compiled) is not None
        served.append((has_skipped, replays() - before))
    assert served[11:15] == served[20:24] == [(True, 2)] * 4 and served[-3:] == [(False, 2)] * 3


def test_rows_are_filled_up_only_for_a_cuda_graph(device, replays, tune):
    tune(max_recordings=0)
    x, model = torch.randn(BATCH, LENGTH, WIDTH, device=device), Net(ALONE["norm"], device)
    compiled = fusecut.compile(model)
    masks = [padding(device, [length] * BATCH) for length in (12, 12, 12, 3)]
    shares = [share_of_work(model, lambda fn, mask=mask: fn(x, mask), compiled) for mask in masks]
    assert shares == pytest.approx([0.5, 0.5, 0.5, 0.125])


@pytest.mark.slow
def test_an_encoder_skips_the_rows_that_its_decoder_cannot_see(device):
    sizes = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in BART.items()}
    model = T.BartForConditionalGeneration(T.BartConfig(d_model=WIDTH, vocab_size=VOCABULARY, use_cache=False, **sizes))
    given = batch(device, padding(device, (8, 80, 20, 4), 80)) | {"labels": torch.ones(4, 6, device=device).long()}
    assert share_of_work(model.to(device).eval(), lambda fn: fn(**given).loss) < 0.5
