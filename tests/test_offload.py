"""Saved values in host memory. On the CPU, a target with a link makes the same plans, and plain copies run them."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusecut
from benchmarks.budget_model import allocated_peak
from fusecut.dialects.ir import graph
from fusecut.dialects.target import CPU, H100, Target, assuming
from fusecut.pipelines.analysis import peak_memory
from fusecut.runtime import offload
from tests.support import assert_same_call, check, noise, observing

ROWS, WIDTH = 512, 64


def linked(bytes_per_second):
    return assuming(Target(*(replace(each, link_bytes_per_second=bytes_per_second) for each in (H100, CPU))))


@pytest.fixture(autouse=True)
def small_values_move(tune):
    tune(min_offloaded_bytes=1024)


def layers(x, *weights):
    for weight in weights:
        x = x + (x @ weight).tanh() @ weight.t()
    return x.square().mean()


def arguments(device, rows=ROWS):
    return lambda: [
        noise(device, rows, WIDTH),
        *((noise(device, WIDTH, WIDTH) / 16).requires_grad_() for _ in range(8)),
    ]


def peak(observed):
    return peak_memory.footprint(observed.record.graphs[0].module).peak


@pytest.mark.parametrize("dynamic", [False, True])
def test_values_leave_early_and_come_back_ahead_of_their_use(dynamic, device):
    with linked(2e10):
        usual = check(layers, arguments(device), dynamic=dynamic)
        observed = check(layers, arguments(device), dynamic=dynamic, offload=True)
    # The count is what the link carries while forward computes, and a GPU leaves it less time than the CPU.
    least = 8 if device == "cpu" else 7
    assert observed.ops("forward")[graph.OFFLOAD] == observed.ops("backward")[graph.FETCH] >= least
    assert peak(observed) < 0.7 * peak(usual) and graph.OFFLOAD not in usual.ops()
    for nodes in map(observed.nodes, ("forward", "backward")):
        for end, node in enumerate(nodes):
            if node.target == graph.ARRIVED and (start := nodes.index(node.args[0].node)):
                assert any(each.target not in (graph.OFFLOAD, graph.FETCH, graph.ARRIVED) for each in nodes[start:end])


@pytest.mark.parametrize("link", [0.0, 1e3])
def test_nothing_moves_over_a_link_that_would_hold_the_device_up(link, device):
    with linked(link):
        assert graph.OFFLOAD not in check(layers, arguments(device), offload=True).ops()


def smallest(device, **options):
    with pytest.raises(fusecut.BudgetError) as raised:
        fusecut.compile(layers, memory_budget=64, **options)(*arguments(device)())
    return raised.value.smallest


def test_a_budget_takes_only_the_copies_that_it_needs_and_recomputes_no_matmul(device):
    with linked(2e10):
        usual = check(layers, arguments(device))
        assert graph.OFFLOAD not in check(layers, arguments(device), memory_budget=2 * peak(usual), offload=True).ops()
        observed = check(layers, arguments(device), memory_budget=int(0.85 * peak(usual)), offload=True)
    assert 0 < observed.ops()[graph.OFFLOAD] < 8 and peak(observed) <= 0.85 * peak(usual)
    assert observed.ops()["aten.mm.default"] == usual.ops()["aten.mm.default"]


def test_the_smallest_budget_is_smaller_and_is_kept(device):
    with linked(1e8):
        budget = smallest(device, offload=True)
        assert budget < smallest(device)
        assert peak(check(layers, arguments(device), memory_budget=budget, offload=True)) <= budget
        if device == "cuda":
            compiled, args = fusecut.compile(layers, memory_budget=budget, offload=True), arguments(device)()
            used = allocated_peak(lambda: torch.autograd.grad(compiled(*args), args[1:]), device)
            assert used <= 1.05 * (budget + sum(each.nbytes for each in args[1:]))


@pytest.mark.parametrize("name", ["MUST_CPU_OFFLOAD", "PREFER_CPU_OFFLOAD"])
def test_a_checkpoints_policy_offloads_without_the_option(name, device):
    if not hasattr(CheckpointPolicy, name):
        pytest.skip("this torch has no such policy")

    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy[name] if op == torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    def block(x, w):
        return (x @ w).sin()

    def fn(x, w):
        return checkpoint(
            block, x, w, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, policy)
        )

    with linked(2e10), observing() as observed:
        assert_same_call(fusecut.compile(fn, fullgraph=True), block, lambda: arguments(device)()[:2])
    assert observed.ops()[graph.OFFLOAD] == 1 and observed.ops("backward")["aten.mm.default"] == 1


def test_other_tangents_a_second_backward_and_hooks(device):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(6))).to(device)
    x = noise(device, 4, 128, WIDTH).transpose(0, 1)

    def fn(x):
        return model(x).sum(), model[:3](x.cos())

    def gradients(forward):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            loss, other = forward(x)
        roots = loss, other.sum(), loss + other.sum()
        return [torch.autograd.grad(root, model[0][0].weight, retain_graph=True) for root in roots]

    with linked(2e10), observing() as observed:
        torch.testing.assert_close(gradients(fusecut.compile(fn, offload=True)), gradients(fn), rtol=1e-3, atol=1e-3)
    assert observed.ops()[graph.OFFLOAD]


def test_explain_tells_what_is_in_host_memory(device):
    with linked(2e10):
        report = fusecut.explain(fusecut.compile(layers, offload=True), *arguments(device)())
    assert "kept in host memory" in str(report)


def test_running_out_of_host_memory_is_a_clear_error():
    with pytest.raises(MemoryError, match="pinned host memory"):
        offload.to_host(torch.empty(1 << 60, dtype=torch.uint8, device="meta"))
