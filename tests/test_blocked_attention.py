"""Attention without tensor-core kernels, which runs in blocks of queries."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

from fusecut.frontend.backend import compile_graph
from fusecut.pipelines.options import Options
from sweeps import attention as sweep
from tests.support import check, noise, observing

pytestmark = pytest.mark.filterwarnings("error::fusecut.codegen.kernel.kernel.KernelWarning")
FORWARD = "fusecut_attention_forward_block"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tune):
    tune(min_blocked_scores=70 * 70, block_scores=(1, 1))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *args: None)  # it allows no gradients on the CPU


@pytest.mark.parametrize(
    "case",
    [
        sweep.Case("flex", "left padding", "learned", batch=2, heads=(4, 2), lengths=(150, 65), sizes=(12, 20)),
        sweep.Case("flex", "documents", "alibi", is_dynamic=True, layout="misaligned"),
        sweep.Case("written out", "left padding", "soft cap", "replace finite", lengths=(129, 129)),
    ],
    ids=lambda case: case.score,
)
def test_blocks_match_float64(device, case):
    sweep.check(replace(case, dtype=torch.float32), device)


def capped(q, k, v, dropout=0.0):
    return F.dropout((q @ k.mT).tanh().softmax(-1), dropout) @ v


def test_dropout_draws_the_same_mask_in_blocks_as_on_whole_matrices(device):
    args, results = [noise(device, 2, 2, 100, 8, grad=True) for _ in range(3)], []
    for without in ((), ("form-attention",)):
        torch.compiler.reset()
        torch.manual_seed(1)
        with observing() as observed:
            output = torch.compile(capped, backend=partial(compile_graph, options=Options(without=without)))(
                *args, 0.25
            )
            results.append([output, *torch.autograd.grad(output, args, args[0].detach())])
        assert (FORWARD in observed.launches) == (not without)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_library_keeps_only_the_calls_that_store_no_scores():
    def args(learned):
        return [*(noise("cpu", 1, 2, 70, 8, grad=True) for _ in range(3)), noise("cpu", 1, 2, 70, 70, grad=learned)]

    for learned in (False, True):
        observed = check(lambda *x: F.scaled_dot_product_attention(*x), partial(args, learned), kernels=False)
        assert (FORWARD in observed.launches) == learned


@pytest.mark.parametrize(("length", "dtype"), [(69, torch.float32), (70, torch.float64)])
def test_few_scores_and_float64_stay_whole(device, length, dtype):
    observed = check(capped, lambda: [noise(device, 1, 1, length, 8, dtype=dtype) for _ in range(3)])
    assert FORWARD not in observed.launches


def scores(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])


def future(q, offset=0):
    n = torch.arange(q.shape[-2], device=q.device)
    return n > n[:, None] + offset


def in_place(q, k, v):
    weights = q @ k.transpose(-1, -2)
    weights *= 0.3
    weights.masked_fill_(future(q), -1e9)
    return F.dropout(F.softmax(weights, -1), 0.5, training=False) @ v


def sunk(q, k, v, first=False, kept=None, mask=0.0):
    weights, sink = scores(q, k) + mask, v.mean((2, 3), keepdim=True).expand(-1, -1, q.shape[2], 1) * 9
    joined = torch.cat([sink, weights] if first else [weights, sink], dim=-1)
    joined = joined - joined.max(dim=-1, keepdim=True).values
    return joined.softmax(-1)[..., kept or (slice(1, None) if first else slice(None, -1))] @ v


LOWEST = torch.finfo(torch.float32).min
WRITTEN_OUT = {
    "viewed": (lambda q, k, v: (scores(q, k).softmax(-1) @ v).view(2, -1), True),
    "three dimensions": (lambda q, k, v: torch.bmm(scores(q[0], k[0]).softmax(2), v[0]), True),
    "in place": (in_place, True),
    "uniform row": (lambda q, k, v: (scores(q, k) + future(q, -1) * LOWEST).softmax(-1) @ v, True),
    "filled with zero": (lambda q, k, v: scores(q, k).masked_fill(future(q), 0.0).softmax(-1) @ v, True),
    "less its maximum": (lambda q, k, v: ((s := scores(q, k)) - s.amax(-1, True).detach()).softmax(-1) @ v, True),
    "a sink": (sunk, True),
    "a sink in front": (partial(sunk, first=True), True),
    "only the sink in a row": (lambda q, k, v: sunk(q, k, v, mask=torch.where(future(q, -1), -math.inf, 0)), True),
    "another column dropped": (partial(sunk, kept=slice(1, None)), False),
    "less a maximum over queries": (lambda q, k, v: ((s := scores(q, k)) - s.amax(-2, True)).softmax(-1) @ v, False),
    "other dimension": (lambda q, k, v: scores(q, k).softmax(-2) @ v, False),
    "probabilities used": (lambda q, k, v: (p := scores(q, k).softmax(-1)) @ v + p.amax(), False),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
@pytest.mark.slow_after(5)
def test_written_out(name, device):
    fn, is_generated = WRITTEN_OUT[name]
    observed = check(fn, lambda: [noise(device, 1, 2, 70, 8, grad=True) for _ in range(3)], tolerance=1e-4)
    assert (FORWARD in observed.launches) == is_generated


def test_written_out_dropout_stays_for_eager_random(device):
    observed = check(
        partial(capped, dropout=0.1), lambda: [noise(device, 1, 2, 70, 8) for _ in range(3)], eager_random=True
    )
    assert FORWARD not in observed.launches
