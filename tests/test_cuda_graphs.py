"""A replayed graph must be indistinguishable from running the program."""

import copy
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusecut
from fusecut.dialects.target import tuned
from fusecut.runtime.graphs import redirects, timing
from fusecut.runtime.graphs.replayable import Replayable
from sweeps.forcing import skipping_dead_rows
from tests.support import noise
from tests.test_double_backward import residual
from tests.test_live_rows import batch, llama, padding

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STEPS = 8


@pytest.fixture
def replays(monkeypatch):
    """Makes every graph worth capturing, and lists the replays."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(timing, "favour_a_graph", lambda *args: True)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: (seen.append(self), replay(self)))
    return seen


@pytest.fixture
def lent(monkeypatch):
    """For each replay, whether it lends its results."""
    seen, replay = [], Replayable.replay

    def noting(self, args, lends={}):  # noqa: B006
        seen.append(bool(lends))
        return replay(self, args, lends)

    monkeypatch.setattr(Replayable, "replay", noting)
    return seen


def models(**options):
    eager = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 4)).cuda()
    return fusecut.compile(copy.deepcopy(eager), **options), eager


def assert_same_training(use, **options):
    """`use(model, x)` does one step, and returns tensors. All of them are kept, and compared at the end."""
    inputs = [noise("cuda", 8, 16) for _ in range(STEPS)]
    found = []
    for model in models(**options):
        results = []
        for x in inputs:
            results.append(use(model, x))
            torch.cuda.synchronize()
        found.append((results, [p.grad for p in model.parameters()], list(model.buffers())))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def accumulate(model, x):
    out = model(x)
    out.square().sum().backward()
    return out


def test_results_outlive_later_replays_and_gradients_accumulate(replays):
    assert_same_training(accumulate)
    assert len(set(replays)) == 2


def test_large_results_are_made_outside_the_graph(replays, tune):
    tune(bytes_per_queued_op=16)
    assert_same_training(accumulate)
    assert len(set(replays)) == 2


@pytest.mark.parametrize("use", ["added", "hooked", "hooked on its node", "asked for"])
def test_gradients_are_copied_unless_they_are_only_added(replays, lent, use):
    def step(model, x):
        seen, weights = [], list(model.parameters())
        accumulate(model, x)
        lent.clear()
        nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in weights]
        registers = {"hooked": [each.register_hook for each in weights]}
        registers["hooked on its node"] = [node.register_prehook for node in nodes]
        handles = [register(seen.append) for register in registers.get(use, ())]
        loss = model(x).sum() * 2
        seen += torch.autograd.grad(loss, weights) if use == "asked for" else [loss.backward()]
        counts.append(sum(lent))
        norms = [each[0] if isinstance(each, tuple) else each for each in seen if each is not None]
        return sorted(each.norm().item() for each in norms), [handle.remove() for handle in handles]

    counts = []
    assert_same_training(step)
    assert replays and any(counts) == (use == "added")


@pytest.mark.parametrize("then", ["dropped", "kept", "accumulated", "a view kept", "a storage kept", "freed"])
def test_gradients_are_not_copied_while_each_step_drops_them(replays, lent, then):
    def step(model, x):
        weight, is_late = next(model.parameters()), steps.count(model) > 5
        steps.append(model)
        kept = None
        if is_late and then == "freed":
            weight.grad.untyped_storage().resize_(0)
        elif is_late and then == "a storage kept":
            storages.append((weight.grad.untyped_storage(), weight.grad.clone()))
        elif is_late:
            kept = {"kept": weight.grad, "a view kept": weight.grad.detach()[1:]}.get(then)
        if not is_late or then != "accumulated":
            model.zero_grad()
        return accumulate(model, x), kept, weight.grad.clone()

    steps, storages = [], []
    assert_same_training(step)
    assert lent[:6] == [False, True] * 3 and len(set(replays)) == (2 if then in ("dropped", "freed") else 4)
    assert all(torch.equal(copy.new_empty(0).set_(storage), copy.flatten()) for storage, copy in storages)


@pytest.mark.parametrize(("budget", "count"), [("1 MiB", 2), (None, 0)])
def test_under_a_budget_that_has_room_for_them(replays, budget, count):
    with pytest.raises(fusecut.BudgetError) as error:
        accumulate(models(memory_budget=16)[0], noise("cuda", 8, 16))
    assert_same_training(accumulate, memory_budget=budget or error.value.smallest)
    assert len(set(replays)) == count


def test_the_option_turns_them_off(replays):
    assert_same_training(accumulate, cuda_graphs=False)
    assert not replays


def test_two_forwards_before_their_backwards(replays):
    def use(model, x):
        first, second = model(x), model(x * 2 + 1)
        first.sin().sum().backward()
        second.cos().sum().backward()
        return first, second, accumulate(model, x)

    assert_same_training(use)
    assert replays


@pytest.mark.parametrize("kind", ["layers", "shared", "checkpointed", "two sizes"])
def test_every_call_of_a_step_replays(replays, kind):
    def block():
        return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)).cuda()

    eager = [block()] * 3 if kind == "shared" else [block() for _ in range(3)]
    copies = copy.deepcopy(eager)
    compiled = [fusecut.compile(layer, dynamic=kind == "two sizes") for layer in copies]
    for step in range(2 * STEPS):
        x, found = noise("cuda", 8 - 3 * (step % 2 and kind == "two sizes"), 16, grad=True), []
        replays.clear()
        for layers, owners in ((compiled, copies), (eager, eager)):
            hidden = x
            for layer in layers:
                hidden = checkpoint(layer, hidden, use_reentrant=False) if kind == "checkpointed" else layer(hidden)
            found.append([hidden, *torch.autograd.grad(hidden.sin().sum(), [x, *nn.ModuleList(owners).parameters()])])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert len(replays) == (9 if kind == "checkpointed" else 6)


class Residual(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.norm, self.linear = kind, nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        total = x + self.linear(x if self.kind == "read by a matmul" else self.norm(x)).sin()
        return total.tanh() if self.kind == "saves its result" else total


@pytest.mark.parametrize("kind", ["plain", "saves its result", "read by a matmul", "misaligned", "checkpointed"])
def test_kernels_are_pointed_at_the_callers_tensors(replays, monkeypatch, tune, kind):
    tune(min_redirected_bytes=512, min_redirected_argument_bytes=512)
    moves, point_at = [], redirects.Redirect.point_at
    monkeypatch.setattr(redirects.Redirect, "point_at", lambda *args: (moves.append(1), point_at(*args)))
    eager = [Residual(kind).cuda() for _ in range(2)]
    compiled, found = [fusecut.compile(layer, fuse_single_ops=True) for layer in eager], ([], [])
    for step in range(2 * STEPS):
        skew = int(kind == "misaligned" and step % 3 == 2)
        x = noise("cuda", 128 + skew)[skew:].view(8, 16).requires_grad_()
        tangent = noise("cuda", 16, 8).t() if step % 4 == 2 and step > STEPS else noise("cuda", 8, 16)
        moves.clear()
        for layers, results in zip((compiled, eager), found):
            hidden = x
            for layer in layers:
                hidden = checkpoint(layer, hidden, use_reentrant=False) if kind == "checkpointed" else layer(hidden)
            results += [hidden, *torch.autograd.grad(hidden, [x, *(each.linear.weight for each in eager)], tangent)]
        torch.cuda.synchronize()
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    # Of each layer: its input, its result, and the gradients of both.
    assert replays and len(moves) == {"read by a matmul": 6, "checkpointed": 12}.get(kind, 8)


def test_derivatives_replay_inside_backward(replays):
    eager = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).cuda()
    compiled = fusecut.compile(copy.deepcopy(eager), double_backward=True)
    for _ in range(STEPS):
        x = noise("cuda", 8, 2, grad=True)
        replays.clear()
        found = [torch.autograd.grad(residual(model, x), [x, *model.parameters()]) for model in (compiled, eager)]
        torch.cuda.synchronize()
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert len(replays) == 6


def test_a_reentrant_checkpoint(replays):
    def use(model, x):
        out = checkpoint(model, x.detach().requires_grad_(), use_reentrant=True)
        out.square().sum().backward()
        return out

    assert_same_training(use)
    assert len(set(replays)) == 3


def test_retained_graphs_and_saved_tensor_hooks(replays):
    def use(model, x):
        out = model(x)
        out.sum().backward(retain_graph=True)
        out.sin().sum().backward()
        with torch.autograd.graph.save_on_cpu():
            return out, accumulate(model, x)

    assert_same_training(use)
    assert replays


def test_parameters_that_move(replays):
    compiled, eager = models()
    for step in range(2 * STEPS):
        if step == STEPS:
            for model in (compiled, eager):
                for parameter in model.parameters():
                    parameter.data = parameter.data * 0.5
        x = noise("cuda", 8, 16)
        torch.testing.assert_close(accumulate(compiled, x), accumulate(eager, x), rtol=1e-3, atol=1e-3)
        torch.cuda.synchronize()
    assert len(set(replays)) == 4


def test_each_size_gets_graphs_of_its_own(replays):
    compiled, eager = models()
    for step in range(4 * STEPS):
        x = noise("cuda", (8, 5, 11)[step % 3], 16)
        replays.clear()
        torch.testing.assert_close(accumulate(compiled, x), accumulate(eager, x), rtol=1e-3, atol=1e-3)
        torch.cuda.synchronize()
        assert len(replays) == 2 or step < 3 * STEPS
    gradients = ([parameter.grad for parameter in model.parameters()] for model in (compiled, eager))
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)


def test_inference_writes_its_input_and_returns_views(replays):
    def fn(cache, x):
        cache.add_(x)
        doubled = cache * 2
        return doubled, doubled[1:], x[2]

    compiled, caches = fusecut.compile(fn), [torch.zeros(4, 8, device="cuda") for _ in range(2)]
    inputs = [noise("cuda", 4, 8) for _ in range(STEPS)]
    with torch.inference_mode():
        results = [(compiled(caches[0], x), fn(caches[1], x), torch.cuda.synchronize()) for x in inputs]
    torch.testing.assert_close(*caches)
    for (actual, expected, _), x in zip(results, inputs):
        torch.testing.assert_close(actual, expected)
        assert (actual[1].data_ptr(), actual[2].data_ptr()) == (actual[0][1:].data_ptr(), x[2].data_ptr())
    assert replays


def test_each_replay_draws_what_the_plain_program_draws(replays):
    def masks(**options):
        compiled = fusecut.compile(lambda x: F.dropout(x.exp(), 0.5), **options)
        x, found = torch.zeros(64, 64, device="cuda", requires_grad=True), []
        torch.manual_seed(1)
        for _ in range(STEPS):
            out = compiled(x)
            assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
            found.append(out.detach())
        return torch.stack(found)

    drawn = masks()
    assert replays and len(drawn.unique(dim=0)) == STEPS
    assert torch.equal(drawn, masks(cuda_graphs=False))


def test_inside_the_users_own_capture(replays):
    compiled, x = fusecut.compile(lambda x: F.dropout(x.exp(), 0.5)), torch.zeros(256, device="cuda")
    for _ in range(STEPS):
        compiled(x).tolist()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = compiled(x)
    drawn = [(graph.replay(), out.tolist())[1] for _ in range(2)]
    assert drawn[0] != drawn[1] and set(drawn[0]) == {0, 2}


@pytest.mark.parametrize("returns", ["loss", "logits", "two calls"])
def test_rounded_lengths_replay_from_their_first_call(returns, replays):
    model, lengths = llama("cuda"), (16, 40, 24, 32, 96, 56, 128, 16, 96, 72, 40, 56)
    compiled, counts = fusecut.compile(model, loss_only=returns != "logits"), []
    with skipping_dead_rows() if returns == "loss" else nullcontext(), tuned(host_seconds_per_op=1.0):
        for length in lengths:
            sizes = (length, length + 8) if returns == "two calls" else (length,)
            given = [batch("cuda", padding("cuda", (3, size, size // 4, 9), size)) for size in sizes]
            for tensor in (tensor for each in given for tensor in each.values()):
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
            losses = (sum(fn(**each).loss for each in given) for fn in (compiled, model))
            found = [(loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses]
            torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
            counts.append(len(replays))
    assert [after - before for before, after in pairwise(counts[3:])] == [2 * len(given)] * 8


def test_an_expanded_mask_that_moves_is_copied(replays):
    def fn(x, weight, mask):
        return (x @ weight).masked_fill(mask, 0).sin()

    compiled, weight, kept = fusecut.compile(fn), nn.Parameter(noise("cuda", 16, 16)), []
    for _ in range(3 * STEPS):
        x, mask = noise("cuda", 8, 4, 16), (noise("cuda", 1, 4, 1) > 0).expand(8, 4, 16)
        kept += x, mask
        results = (each(x, weight, mask) for each in (compiled, fn))
        torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), weight)) for each in results))
    assert len(replays) >= 4 * STEPS
