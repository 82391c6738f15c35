"""Regions, branches and loops: compiled as functions, with the right random numbers in backward."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import utils as higher_order_utils
from torch.utils.checkpoint import checkpoint

import fusecut
from fusecut.dialects.ir import graph
from fusecut.frontend.errors import Uncompilable
from fusecut.frontend.rewrites import hazards
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.budget import BudgetError
from tests.support import check, noise, observing

region = torch.compiler.nested_compile_region


def recompute(fn, *args):
    return checkpoint(fn, *args, use_reentrant=False)


def drop(x):
    """Linear in `x`, and not zero where it keeps an element: the gradient of its sum is `drop(x) / x`."""
    return F.dropout(x * 3, 0.25) * 0.5


def repeat(times, step, x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda i, x: i < times, lambda i, x: (i + 1, step(x)), (start, x))[1]


def either(left, right, x):
    return torch.cond(x.sum() > 0, left, right, (x,))


@region
def dropping(x):
    return drop(x)


@region
def checkpoint_inside(x):
    return drop(recompute(drop, x))


@region
def nested(x):
    return dropping(drop(dropping(x)))


@region
def branching(x):
    return drop(either(drop, torch.neg, x))


def after_a_dead_draw(x):
    torch.rand_like(x)
    return drop(x)


def both(x):
    return recompute(dropping, checkpoint_inside(x))


# Each with the number of masks that it applies.
NESTINGS = {
    "regions": (lambda x: dropping(dropping(dropping(x))), 3),
    "checkpoint in region": (lambda x: checkpoint_inside(checkpoint_inside(x)), 4),
    "region in checkpoint": (lambda x: recompute(dropping, recompute(lambda y: drop(dropping(y)), x)), 3),
    "region in region": (lambda x: nested(nested(x)), 6),
    "both under cond": (lambda x: either(both, lambda y: drop(both(y)), x), 3),
    "the other branch": (lambda x: -either(lambda y: y * 2, lambda y: drop(both(y)), -x), 4),
    "cond in checkpoint": (lambda x: recompute(lambda y: drop(either(after_a_dead_draw, torch.neg, drop(y))), x), 3),
    "loop in checkpoint": (lambda x: recompute(lambda y: drop(repeat(2, drop, y)), x), 3),
    "cond in region": (lambda x: branching(branching(x)), 4),
    "loop": (lambda x: repeat(3, drop, x), 3),
    "transposed loop": (lambda x: repeat(2, drop, x.T.clone()).flatten().view(x.T.shape).T, 2),
    "region in loop": (lambda x: repeat(2, both, x), 6),
    "cond in loop": (lambda x: repeat(2, lambda y: either(drop, torch.neg, y), x), 2),
    "loop in loop": (lambda x: repeat(2, lambda y: repeat(2, drop, y), x), 4),
}


def positive(device):
    return (torch.rand(64, 128, device=device) + 1).requires_grad_()


def assert_replays(compiled, x, masks):
    """Backward uses forward's masks, and those are independent."""
    y = compiled(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
    assert (y != 0).float().mean().item() == pytest.approx(0.75**masks, abs=0.02)
    return y.detach()


def smallest_budget(fn, *args):
    with pytest.raises(BudgetError) as refusal:
        fusecut.compile(fn, fullgraph=True, memory_budget=0)(*args)
    torch.compiler.reset()
    return refusal.value.smallest


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.slow
def test_backward_replays_each_mask(name, device):
    (fn, masks), x = NESTINGS[name], positive(device)
    compiled = fusecut.compile(fn, fullgraph=True)
    with observing() as observed:
        first = assert_replays(compiled, x, masks)
    assert not torch.equal(assert_replays(compiled, x, masks), first)
    assert observed.launches and len(observed.record.graphs) == 1
    assert not [op for op in observed.ops() if "rand" in op or "dropout" in op or op == graph.CALL]


@pytest.mark.parametrize("name", ["checkpoint in region", "region in checkpoint", "both under cond"])
@pytest.mark.slow
def test_smallest_budget_draws_the_same_numbers(name, device):
    (fn, masks), x = NESTINGS[name], positive(device)
    results = []
    for budget in (smallest_budget(fn, x), None):
        torch.compiler.reset()
        torch.manual_seed(1)
        results.append(assert_replays(fusecut.compile(fn, fullgraph=True, memory_budget=budget), x, masks))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["region in checkpoint", "both under cond", "region in loop"])
def test_eager_random_follows_eager_forward_and_replays_backward(name, device):
    (fn, masks), x = NESTINGS[name], positive(device)
    torch.manual_seed(1)
    actual = assert_replays(fusecut.compile(fn, fullgraph=True, eager_random=True), x, masks)
    following = torch.rand(4, device=device)
    torch.manual_seed(1)
    expected = x.detach()
    for _ in range(masks):
        expected = drop(expected)
    torch.testing.assert_close((actual, following), (expected, torch.rand(4, device=device)))


@region
def block(x, up, down):
    return x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ up) @ down


def blocks(x, *weights):
    for up, down in zip(weights[::2], weights[1::2]):
        x = block(x, up, down)
    return x


def block_arguments(device, count, rows=64):
    shapes = [(32, 128), (128, 32)] * count
    return [noise(device, 2, rows, 32, grad=True), *((noise(device, *s) / 8).requires_grad_() for s in shapes)]


def test_a_repeated_region_is_one_function_and_recomputes_no_matmul(device):
    observed = check(blocks, lambda: block_arguments(device, 4), tolerance=1e-3)
    assert len(observed.record.graphs[0].module.called()) == 2
    assert observed.ops("forward")[graph.INVOKE] == observed.ops("backward")[graph.INVOKE] == 4
    assert observed.ops()["aten.mm.default"] == 6


def test_regions_with_dynamic_sizes(device):
    compiled = fusecut.compile(blocks, fullgraph=True, dynamic=True)
    with observing() as observed:
        for rows in (24, 40):
            args = block_arguments(device, 2, rows)
            gradients = (torch.autograd.grad(fn(*args).square().mean(), args) for fn in (compiled, blocks))
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert len(observed.record.graphs) == 1 and observed.launches


def test_a_budget_recomputes_regions(device):
    def peak(observed):
        return peak_memory.footprint(observed.record.graphs[0].module).peak

    unbounded = peak(check(blocks, lambda: block_arguments(device, 6), tolerance=1e-3))
    torch.compiler.reset()
    bounded = check(blocks, lambda: block_arguments(device, 6), tolerance=1e-3, memory_budget=int(unbounded * 0.7))
    assert peak(bounded) <= unbounded * 0.7 and bounded.ops("backward")[graph.INVOKE] > 6


def test_results_of_a_region_may_be_updated_and_unused(device):
    @region
    def pair(x):
        return (x * 2).exp().T, x.sin() + 1

    def fn(x):
        first, _ = pair(x)
        _, second = pair(x * 0.5)
        return first.clone().index_fill_(0, torch.tensor([1], device=x.device), 0), second, pair(x.detach())[0]

    check(fn, lambda: [noise(device, 8, 16, grad=True)])


@pytest.mark.parametrize("times", [0, 3])
def test_inference_fuses_each_body(times, device):
    def fn(x):
        return repeat(times, lambda y: either(lambda z: z.sin() - 1, lambda z: z.cos() + 2, y), x)

    observed = check(fn, lambda: [noise(device, 8, 16)], kernels=bool(times))
    assert observed.ops()[graph.WHILE] == observed.ops()[graph.COND] == 1
    assert not observed.in_pytorch() & {"aten.sin.default", "aten.cos.default"}


def test_a_region_is_traced_as_often_however_many_calls_it_has(monkeypatch):
    counts, trace = [], higher_order_utils.materialize_as_graph

    def counting(*args, **kwargs):
        counts[-1] += 1
        return trace(*args, **kwargs)

    monkeypatch.setattr(higher_order_utils, "materialize_as_graph", counting)
    for depth in (2, 4):
        counts.append(0)
        torch.compiler.reset()
        fusecut.compile(blocks, fullgraph=True)(*block_arguments("cpu", depth))
    assert counts[0] == counts[1] > 0


def test_a_region_under_autocast_saves_what_attention_needs(device):
    @region
    def layer(x, weight):
        q = (x @ weight).unflatten(-1, (2, -1)).transpose(1, 2)
        return x + F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).flatten(2).relu()

    def fn(x, weight):
        with torch.autocast(device, torch.bfloat16):
            return layer(layer(x, weight), weight).mean(1)

    check(
        fn, lambda: [noise(device, 2, 32, 64, grad=True), (noise(device, 64, 64) / 16).requires_grad_()], tolerance=0.1
    )


def test_a_region_that_writes_its_argument_is_inlined(device):
    @region
    def accumulate(total, x):
        total.add_(x.sin())
        return x * 2

    def fn(total, x):
        return accumulate(total, accumulate(total, x)).cos() + 1

    observed = check(fn, lambda: [noise(device, 8), noise(device, 8)])
    assert not observed.ops()[graph.INVOKE] and not observed.in_pytorch()


def test_a_region_that_writes_a_buffer_is_inlined_in_training(device):
    @region
    def normalize(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True).sin()

    def fn(x, *buffers):
        return normalize(normalize(x, *buffers), *buffers)

    def arguments():
        return [noise(device, 8, 16, grad=True), noise(device, 16), noise(device, 16).exp()]

    assert not check(fn, arguments, tolerance=1e-3).ops()[graph.INVOKE]


def test_a_branch_and_a_loop_with_dynamic_sizes(device):
    compiled = fusecut.compile(lambda x: repeat(2, drop, either(drop, torch.neg, x)), fullgraph=True)
    with observing() as observed:
        for x in (positive(device), positive(device).repeat(2, 1)):
            torch._dynamo.mark_dynamic(x, 0)
            assert_replays(compiled, x, 3)
    assert len(observed.record.graphs) == 1


def test_gradients_through_a_loop_and_a_branch_that_read_weights(device):
    def fn(x, weight):
        y = either(lambda z: z @ weight, lambda z: (z * weight[0]).sin(), x)
        return repeat(3, lambda z: (z @ weight).tanh(), y)

    check(fn, lambda: [noise(device, 8, 16, grad=True), (noise(device, 16, 16) / 4).requires_grad_()], tolerance=1e-4)


def test_an_uncompiled_graph_keeps_the_masks_of_its_regions(device, monkeypatch):
    def refuse(function):
        raise Uncompilable("refused")

    monkeypatch.setattr(hazards, "check_windows", refuse)
    fn, masks = NESTINGS["region in region"]
    with observing() as observed:
        assert_replays(fusecut.compile(fn, fullgraph=True), positive(device), masks)
    assert observed.record.reasons == ["refused"]


def test_eager_random_keeps_a_region_in_its_place_among_other_draws(device):
    def fn(x):
        return after_a_dead_draw(x), dropping(x), torch.rand_like(x), dropping(x)

    assert check(fn, lambda: [positive(device)], eager_random=True).ops("forward")[graph.INVOKE] == 2


def test_a_tight_budget_recomputes_inside_a_region(device):
    @region
    def deep(x, weight):
        for _ in range(12):
            x = (x @ weight).sin()
        return x

    def fn(x, weight):
        return deep(deep(x, weight), weight)

    def arguments():
        return [noise(device, 256, 16, grad=True), (noise(device, 16, 16) / 4).requires_grad_()]

    observed = check(fn, arguments, tolerance=1e-3, memory_budget=smallest_budget(fn, *arguments()))
    inside = [node for function in observed.record.graphs[0].module.called().values() for node in function.nodes]
    assert any(node.name == "aten.mm.default" and node.attrs.get("recomputed") for node in inside)
