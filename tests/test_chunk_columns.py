"""The gradient of logits that the caller gets, in chunks of columns."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import fusecut
from benchmarks.workloads import SMALL
from fusecut.dialects.ir import expr
from sweeps.forcing import every_rewrite
from tests.support import check, noise, observing

ROWS, WIDTH = 96, 32


def with_loss(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten()), logits.detach()


def widest(observed):
    """The most columns of any matrix of rows that backward makes."""
    layouts = (value.layout for node in observed.nodes("backward") for value in node.results if value.layout)
    return max(each.sizes[-1] for each in layouts if each.rank > 1 and expr.example(each.sizes[0]) in (ROWS, 2))


HEADS = {
    "plain": lambda x, w, b: F.linear(x, w),
    "with a bias": F.linear,
    "frozen": lambda x, w, b: F.linear(x, w.detach()),
    "soft-capped": lambda x, w, b: (F.linear(x, w) / 3).tanh() * 3,
    "transposed weight": lambda x, w, b: x @ w.t().contiguous(),
    "cast weight": lambda x, w, b: F.linear(x, w.float().sin().to(x.dtype)),
}


def arguments(device, words, dtype=torch.bfloat16):
    shapes = (2, ROWS // 2, WIDTH), (words, WIDTH), (words,)
    return lambda: [
        *((noise(device, *shape, dtype=dtype) / 2).requires_grad_() for shape in shapes),
        torch.randint(words, (2, ROWS // 2), device=device),
    ]


@pytest.mark.parametrize(("head", "words"), [*((name, 2048) for name in HEADS), ("plain", 2051), ("with a bias", 2051)])
def test_the_gradient_is_never_whole(device, head, words):
    with every_rewrite():
        observed = check(lambda *a: with_loss(HEADS[head](*a[:3]), a[3]), arguments(device, words), tolerance=2e-2)
    assert widest(observed) < 1200 and not observed.copies


def test_float32_weights_under_autocast_and_a_varying_number_of_rows(device):
    def fn(x, w, b, labels):
        with torch.autocast(device, torch.bfloat16):
            return with_loss(F.linear(x.sin(), w), labels)

    def make_args():
        args = arguments(device, 2048, torch.float32)()
        for each in (args[0], args[3]):
            torch._dynamo.mark_dynamic(each, 1)
        return args

    with every_rewrite():
        assert widest(check(fn, make_args, tolerance=2e-2)) < 1200


@pytest.mark.parametrize("case", ["few words", "another reader", "its gradient is returned"])
def test_near_misses(device, case):
    def fn(x, w, b, labels, offsets):
        logits = F.linear(x, w)
        logits = logits * offsets[..., :1] if case == "another reader" else logits
        return with_loss(logits + offsets if case == "its gradient is returned" else logits, labels)

    words = 256 if case == "few words" else 2048
    offsets = noise(device, 2, ROWS // 2, words, dtype=torch.bfloat16, grad=True)
    with every_rewrite():
        observed = check(fn, lambda: [*arguments(device, words)(), offsets], tolerance=4e-2)
    assert observed.ops("backward")["aten.mm.default"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "words"), [("LlamaForCausalLM", 4096), ("BertForMaskedLM", 4099), ("Gemma2ForCausalLM", 4096)]
)
def test_whole_models(device, model_class, words):
    model_class = getattr(transformers, model_class)
    settings = SMALL | {"vocab_size": words, "use_cache": False, "num_hidden_layers": 1}
    model = model_class(model_class.config_class(**settings)).to(device).eval()
    tokens = torch.randint(words, (2, ROWS // 2), device=device)

    def step(tokens):
        with torch.autocast(device, torch.bfloat16):
            output = model(input_ids=tokens, labels=tokens)
        return output.loss, output.logits.detach()

    with every_rewrite(), observing() as observed:
        assert (report := fusecut.verify(step, tokens)).ok, report
    assert widest(observed) < words // 2 + 256
