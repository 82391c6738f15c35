"""The parts of a function that run inside and outside a CUDA graph must add up to the whole."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fusecut
from fusecut.codegen.host import graph_split, replay
from fusecut.codegen.host.program import Program
from tests.support import noise


@pytest.fixture
def captured(monkeypatch, tune):
    """Stands in for CUDA graphs on the CPU, and lists the bytes that each call would copy out of the pool."""
    copied = []

    def replayer(functions):
        def forward(args):
            results = functions.forward(args)
            copied.append(sum(result.nbytes for result in results[: functions.outputs]))
            return results

        return SimpleNamespace(
            forward=forward, backward=functions.backward, release=lambda: None, declines=lambda: False
        )

    monkeypatch.setattr(Program, "gpu", 0)
    for name in ("Replayer", "Lanes"):
        monkeypatch.setattr(replay, name, replayer)
    tune(bytes_per_queued_op=1024)
    return copied


def language_model(tokens, table, weight):
    hidden = F.layer_norm(F.gelu(F.embedding(tokens, table) @ weight) @ weight, (8,))
    logits = hidden @ table.t()
    return F.cross_entropy(logits, tokens), logits


def test_nothing_is_captured_without_the_caching_allocator(captured, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    x = noise("cpu", 8)
    torch.testing.assert_close(fusecut.compile(lambda x: x.sin() + 1)(x), x.sin() + 1)
    assert not captured


def test_a_large_gradient_at_the_end_of_backward_is_not_copied(captured, monkeypatch):
    splits, split = [], graph_split.split
    monkeypatch.setattr(graph_split, "split", lambda *halves: splits.append(split(*halves)) or splits[-1])
    args = torch.randint(500, (32,)), noise("cpu", 500, 8, grad=True), noise("cpu", 8, 8, grad=True)
    runs = (torch.autograd.grad(fn(*args)[0], args[1:]) for fn in (fusecut.compile(language_model), language_model))
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-3)
    assert args[1].nbytes in [value.nbytes for value in splits[0].backward[2].gives]


def test_the_split_follows_the_tangents_of_the_first_backward(captured, monkeypatch):
    def logits_and_hidden(tokens, table, weight):
        hidden = F.layer_norm(F.gelu(F.embedding(tokens, table) @ weight) @ weight, (8,))
        return hidden @ table.t(), hidden.sin()

    made, stitched = [], replay._Stitched
    monkeypatch.setattr(replay, "_Stitched", lambda *args: made.append(stitched(*args)) or made[-1])
    args = torch.randint(500, (32,)), noise("cpu", 500, 8, grad=True), noise("cpu", 8, 8, grad=True)
    compiled = fusecut.compile(logits_and_hidden)
    for used in (1, 1, 2):
        results = ([each.sin().sum() for each in fn(*args)[:used]] for fn in (compiled, logits_and_hidden))
        torch.testing.assert_close(*(torch.autograd.grad(each, args[1:]) for each in results), rtol=1e-3, atol=1e-3)
    assert [each.absent[-2:] for each in made] == [[False, False], [False, True]]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("words", "copies_logits"), [(500, False), (4, True)])
@pytest.mark.slow
def test_large_logits_are_not_copied(captured, words, copies_logits, dynamic):
    args = torch.randint(words, (32,)), noise("cpu", words, 8, grad=True), noise("cpu", 8, 8, grad=True)
    if dynamic:
        torch._dynamo.mark_dynamic(args[0], 0)
    compiled = fusecut.compile(language_model)
    for count in (1, 2):
        actual, expected = (
            (results, torch.autograd.grad([result.sum() for result in results[:count]], args[1:]))
            for results in (compiled(*args), language_model(*args))
        )
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*args), language_model(*args))
    assert [size >= 32 * words * 4 for size in captured] == [copies_logits] * 3
