"""`fusecut.verify` passes what matches eager, names what does not and why, and leaves no trace."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusecut
from fusecut.frontend.rewrites.attention import library_calls
from fusecut.pipelines.passes import select_early
from tests.support import noise, observing


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 40)
        )
        self.spare = nn.Linear(16, 2)

    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits, "spare": self.spare(x)}


def batch(device):
    return noise(device, 24, 16), torch.arange(24, device=device)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_model_that_matches(training, autocast, device):
    with torch.autocast(device, torch.bfloat16, autocast), observing() as observed:
        report = fusecut.verify(Classifier().to(device).train(training), *batch(device))
    assert report.ok and report and report.cause is None and observed.launches, report
    assert report.compared == {"output": 3, "gradient": 6, "write": 4 * training}
    assert report.used_float64 and report.calls == (6 if device == "cuda" else 2)
    assert str(report).startswith("Classifier: matches eager") and max(map(len, str(report).splitlines())) <= 100


def test_it_leaves_no_trace(device):
    model, args = Classifier().to(device), batch(device)
    optimizer = torch.optim.AdamW(model.parameters())
    compiled = fusecut.compile(model)
    pending = compiled(*args)["loss"]

    def step(x, labels):
        model(x.mul_(2), labels)["loss"].backward()
        optimizer.step()

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        return model.state_dict(), args, gradients, len(optimizer.state), torch.get_rng_state(), random.getstate()[1]

    before = copy.deepcopy(state())
    assert fusecut.verify(compiled, *args).ok and fusecut.verify(step, *args).ok
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    pending.backward()
    with observing() as observed:
        compiled(*args)
    assert not observed.record.graphs


def test_it_takes_the_options_of_compiled_code():
    report = fusecut.verify(fusecut.compile(lambda x: (x @ x).sin() @ x, memory_budget=16), noise("cpu", 8, 8))
    assert not report.ok and "BudgetError" in report.differences[0].detail


def test_it_names_the_tensor_and_the_pass(device, monkeypatch):
    def faulty(module, options):
        for node in module.functions["joint"].nodes:
            if node.target == torch.ops.aten.cos.default:
                node.target = torch.ops.aten.sin.default

    monkeypatch.setattr(select_early, "run", faulty)
    weight, other = noise(device, 8, grad=True), noise(device, 8, grad=True)
    report = fusecut.verify(lambda x: (x * weight).sin() + other * 2, noise(device, 8))
    assert [(each.kind, each.tensor) for each in report.differences] == [("gradient", "weight")]
    assert not report and report.cause == "select-early"
    assert "the gradient of weight" in str(report) and "without `select-early`" in str(report)


def test_it_names_a_rewrite(monkeypatch):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(8, 8, dtype=torch.bool).tril(), scale=-0.5)

    monkeypatch.setattr(library_calls, "_is_safe_scale", lambda scale: True)
    report = fusecut.verify(attend, *(noise("cpu", 1, 2, 8, 16) for _ in range(3)))
    assert report.cause == "attention" and "NaN" in report.differences[0].detail


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (lambda x, count: x.bfloat16().float(), "output", "off by"),
        (lambda x, count: x.t().contiguous().t(), "output", "strides"),
        (lambda x, count: x.detach(), "output", "requires_grad"),
        (lambda x, count: x + (x - x.detach()) / 100, "gradient", "off by"),
        (lambda x, count: (count.add_(1), x)[1], "write", "1 of 1 elements"),
    ],
)
def test_a_difference_that_no_pass_makes(fault, kind, words):
    def fn(x, count):
        return fault(x.sin(), count) if torch.compiler.is_compiling() else x.sin()

    report = fusecut.verify(fn, noise("cpu", 32, 32, grad=True), count=torch.zeros(1, dtype=torch.int64))
    assert report.differences[0].kind == kind and words in report.differences[0].detail and report.cause is None


def test_an_argument_with_a_history_keeps_it():
    leaf = noise("cpu", 8, grad=True)
    hidden = leaf.exp()
    assert fusecut.verify(lambda x: x.mul_(2).sin(), hidden).compared["gradient"] == 1
    torch.testing.assert_close(torch.autograd.grad(hidden.sum(), leaf)[0], hidden)


def test_bad_calls():
    with pytest.raises(TypeError, match="function or a module"):
        fusecut.verify(3)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fusecut.verify(nn.Linear(4, 4), torch.ones(2, 3))
    report = fusecut.verify(lambda x: x.shape, torch.ones(2))
    assert not report.ok and not report.differences and "Nothing was compiled" in str(report)
    batches = (torch.full((2,), 2.0**number) for number in range(99))
    with pytest.raises(ValueError, match="two eager runs differ in the outputs"):
        fusecut.verify(lambda: torch.compiler.disable(next)(batches).sin())


def test_a_clipped_step_is_no_alarm(device):
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 4, bias=False)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def step(x):
        (loss := model(x).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    report = fusecut.verify(step, noise(device, 8, 8))
    assert report.ok and report.compared["write"] >= 6, report


def planted(x):
    return x.detach().mean(0) * (5 if torch.compiler.is_compiling() else 1)


def test_rebound_and_new_tensors_are_compared_under_the_users_names():
    model, box = nn.Sequential(nn.Linear(8, 8)), SimpleNamespace(sums={"a": torch.zeros(8)})
    model[0].register_buffer("mean", torch.zeros(8))

    def fn(x, *, count):
        y = model(x)
        model[0].mean = model[0].mean + planted(y)
        box.sums["a"] += planted(y)
        box.new = planted(y)
        count.add_(planted(y))
        return y.tanh()

    report = fusecut.verify(fn, noise("cpu", 4, 8), count=torch.zeros(8))
    assert {each.tensor for each in report.differences} == {"model.0.mean", "box.sums['a']", "box.new", "count"}
