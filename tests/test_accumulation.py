"""With gradient accumulation, a matmul adds to `.grad` itself, unless anything could tell."""

import copy

import pytest
import torch
from torch import nn

import fusecut
from benchmarks import workloads
from fusecut.runtime.accumulation import Accumulation
from sweeps.forcing import every_rewrite
from tests.support import noise


@pytest.fixture
def added(monkeypatch):
    """For each matmul that was added, the number of its gradients."""
    seen, add = [], Accumulation.add

    def noting(self, positions, *args):
        if is_added := add(self, positions, *args):
            seen.append(len(positions))
        return is_added

    monkeypatch.setattr(Accumulation, "add", noting)
    return seen


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        x = x.sin()
        return self.down(self.gate(x).sigmoid() * self.up(x)).float().square().sum()


def assert_accumulates_alike(device, between, backward=lambda loss, model: loss.backward(), autocast=False, **options):
    """`between` may edit the model after the first of three batches. It and `backward` give what is to be compared."""
    eager, runs = Gated().to(device), []
    batches = [noise(device, 256, 64) for _ in range(3)]
    for wrap in (fusecut.compile(cuda_graphs=False, **options), lambda model: model):
        forward, seen = wrap(model := copy.deepcopy(eager)), []
        for number, x in enumerate(batches):
            with every_rewrite(chunk_bytes=1 << 30), torch.autocast(device, torch.bfloat16, autocast):
                loss = forward(x)
            seen += [backward(loss, model)] if number else [loss.backward(), between(model)]
        runs.append((seen, [each.grad for each in model.parameters()]))
    torch.testing.assert_close(*runs, rtol=3e-2 if autocast else 1e-4, atol=0.3 if autocast else 1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("autocast", "matmuls"), [(False, [1, 1, 1]), (True, [1, 2])])
def test_matmuls_add_to_the_gradients_that_are_there(autocast, matmuls, dynamic, added, device):
    assert_accumulates_alike(device, lambda model: None, autocast=autocast, dynamic=dynamic)
    assert sorted(added) == sorted(matmuls * 2)


def test_not_a_merged_matmul_whose_gradients_lie_apart(added, device):
    def move(model):
        model.up.weight.grad = model.up.weight.grad.clone()

    assert_accumulates_alike(device, move, autocast=True)
    assert added == [1, 1]


def hook(model):
    seen = []
    model.down.weight.register_hook(lambda gradient: (seen.append(gradient.clone()), gradient * 2)[1])
    return seen


def hook_after(model):
    seen = []
    model.down.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    return seen


def on_the_accumulator(kind):
    def between(model):
        seen, model.node = [], torch.autograd.graph.get_gradient_edge(model.down.weight).node
        getattr(model.node, kind)(lambda *given: seen.append(given[-1][0].clone()))
        return seen

    return between


def transpose(model):
    model.down.weight.grad = model.down.weight.grad.t().contiguous().t()


@pytest.mark.parametrize(
    "between", [hook, hook_after, transpose, *map(on_the_accumulator, ["register_prehook", "register_hook"])]
)
def test_not_a_gradient_with_a_hook_or_another_layout(between, added, device):
    assert_accumulates_alike(device, between)
    assert len(added) == 4


@pytest.mark.parametrize(
    "backward",
    [
        lambda loss, model: torch.autograd.grad(loss, [*model.parameters()]),
        lambda loss, model: loss.backward(inputs=[model.up.weight]),
        lambda loss, model: loss.backward(retain_graph=True),
    ],
    ids=["grad", "inputs", "retained"],
)
def test_not_in_other_kinds_of_backward(backward, added, device):
    assert_accumulates_alike(device, lambda model: None, backward)
    assert not added


def test_not_a_weight_that_is_frozen_before_backward(added, device):
    def backward(loss, model):
        model.down.requires_grad_(False)
        loss.backward()
        model.down.requires_grad_(True)

    assert_accumulates_alike(device, lambda model: None, backward)
    assert len(added) == 4


def test_not_a_weight_that_is_computed(added, device):
    weight, x = noise(device, 8, 8, grad=True), noise(device, 4, 8)
    with every_rewrite():
        for fn in [fusecut.compile(lambda x, weight: (x @ weight).sum() * 2)] * 2:
            fn(x, weight * 3).backward()
    torch.testing.assert_close(weight.grad, 12 * x.sum(0)[:, None].expand(8, 8))
    assert not added


@pytest.mark.slow
def test_a_whole_model_accumulates_as_in_eager(added, device):
    job, runs = workloads.build("llama", small=True, device=device), []
    batches = torch.randint(500, (3, 4, 64), device=device)
    for forward in (fusecut.compile(job.model), job.model):
        job.model.zero_grad()
        for tokens in batches:
            with every_rewrite(chunk_bytes=1 << 30), torch.autocast(device, torch.bfloat16):
                loss = forward(input_ids=tokens, labels=tokens).loss
            loss.backward()
        runs.append([each.grad for each in job.model.parameters()])
    assert all((ours - theirs).norm() < 3e-2 * theirs.norm() for ours, theirs in zip(*runs))
    assert sum(added) >= 2 * 2 * 7
