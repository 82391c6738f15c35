"""Linear + cross-entropy in chunks: when it fires, and that the loss and its gradients are eager's."""

from collections.abc import Callable, Sequence
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._dynamo.backends.debugging import aot_eager

from fusecut.dialects.target import for_gpu, tuned
from fusecut.frontend.rewrites import chunk_loss
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.rewrites.pipeline import rewritten
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = 37


def is_chunked(function: Callable[..., Tensor], labels: Tensor | None = None, chunk_bytes: int = 1500) -> bool:
    torch._dynamo.reset()
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(2, 13, 8), (CLASSES, 8), (CLASSES,)]]
    if labels is None:
        labels = torch.randint(CLASSES, (2, 13), device=DEVICE)
        labels[0, 3:6] = 5
    changed = []

    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        with tuned(row_chunk_bytes=chunk_bytes):
            gm = rewritten(gm, context := Context(Options(without=("chunk-rows",)), inputs, for_gpu(None)), Dump(None))
        changed.append(any(node.target is chunk_loss.linear_cross_entropy for node in gm.graph.nodes))
        assert changed[-1] or context.refusals or chunk_bytes > 1500
        return aot_eager(gm, inputs)

    def whole(x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        return function(F.linear(x, weight, bias), labels) * 3

    losses = [forward(*leaves, labels) for forward in (torch.compile(whole, backend=backend, fullgraph=True), whole)]
    actual, expected = ([loss, *torch.autograd.grad(loss.sum(), leaves)] for loss in losses)
    tolerance = 3e-2 if torch.is_autocast_enabled(DEVICE) else 1e-4
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    return changed == [True]


def loss(logits: Tensor, labels: Tensor, **settings: Any) -> Tensor:
    return F.cross_entropy(logits.float().reshape(-1, logits.shape[-1]), labels.flatten(), **settings)


CASES = {
    "plain": (loss, True),
    "ignored and smoothed": (lambda y, labels: loss(y, labels, ignore_index=5, label_smoothing=0.1), True),
    "shifted sum": (lambda y, labels: loss(y[..., :-1, :].contiguous(), labels[:, 1:], reduction="sum"), True),
    "logits used": (lambda y, labels: loss(y, labels) + y.mean(), False),
    "classes sliced": (lambda y, labels: loss(y[..., 1:], labels // 2), False),
    "rounded": (lambda y, labels: loss(y.to(torch.bfloat16), labels), False),
    "not reduced": (lambda y, labels: loss(y, labels, reduction="none"), False),
    "weighted": (lambda y, labels: loss(y, labels, weight=torch.linspace(1, 2, CLASSES, device=DEVICE)), False),
}


@pytest.mark.parametrize("name", CASES)
def test_cases(name: str) -> None:
    function, fires = CASES[name]
    assert is_chunked(function) == fires


def test_small_logits_stay_whole() -> None:
    assert not is_chunked(loss, chunk_bytes=1 << 20)


def over_their_count(logits: Tensor, labels: Tensor) -> Tensor:
    return loss(logits, labels, reduction="sum", label_smoothing=0.1) / (labels != -100).sum()


@pytest.mark.parametrize("function", [loss, over_their_count])
def test_every_label_ignored(function: Callable[..., Tensor]) -> None:
    assert is_chunked(function, torch.full((2, 13), -100, device=DEVICE))


def test_autocast() -> None:
    with torch.autocast(DEVICE, torch.bfloat16):
        assert is_chunked(loss)
