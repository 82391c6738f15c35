"""Writes to inputs, aliasing, custom ops and optimizers."""

import copy

import pytest
import torch
from torch import Tensor, nn

import fusecut
from tests.support import assert_same_call, check, noise, observing


@torch.library.custom_op("test_mutation::sin_cos", mutates_args=("sines", "cosines"))
def sin_cos(x: Tensor, sines: Tensor, cosines: Tensor) -> None:
    sines.copy_(x.sin())
    cosines.copy_(x.cos())


@torch.library.custom_op("test_mutation::add_to_each", mutates_args=("targets", "extra"))
def add_to_each(targets: list[Tensor], extra: Tensor | None, amount: Tensor) -> Tensor:
    for target in (*targets, *([] if extra is None else [extra])):
        target.add_(amount)
    return amount * 2


add_to_each.register_fake(lambda targets, extra, amount: torch.empty_like(amount))


def both(x):
    sines, cosines = torch.empty_like(x), torch.empty_like(x)
    sin_cos(x, sines, cosines)
    return sines, cosines


@pytest.fixture(params=[True, False], ids=["v2", "v1"])
def either_wrapper(request):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=request.param):
        yield


def test_custom_op_writes_two_allocations(device, either_wrapper):
    observed = check(both, lambda: [noise(device, 4, 8)], kernels=False)
    assert observed.ops() == {"aten.empty_strided.default": 2, "test_mutation.sin_cos.default": 1}


def test_custom_op_writes_two_allocations_in_backward(device):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin() * x.cos()

        @staticmethod
        def backward(ctx, grad):
            sines, cosines = both(*ctx.saved_tensors)
            return grad * (cosines * cosines - sines * sines)

    observed = check(lambda x: Product.apply(x), lambda: [noise(device, 4, 8, grad=True)])
    assert not observed.copies and observed.ops("backward")["aten.empty_strided.default"] == 2


def test_custom_op_writes_a_list_of_views(device, either_wrapper):
    def fn(table, other, amount):
        return add_to_each([table[0], other], None, amount) + table.sum(0)

    check(fn, lambda: [noise(device, 5, 8)[1:], noise(device, 8), noise(device, 8)])


def test_custom_op_reads_its_own_writes_through_another_argument(device):
    def fn(table, other):
        return add_to_each([table[1], other], None, table[1]) + 1

    observed = check(fn, lambda: [noise(device, 5, 8), noise(device, 8)], kernels=False, dynamic=True)
    assert not observed.copies


def test_what_a_custom_op_overwrites_in_backward_is_made_there(device):
    class Shifted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.sin()
            ctx.save_for_backward(x, y)
            return y * 2

        @staticmethod
        def backward(ctx, grad):
            scratch = ctx.saved_tensors[1].clone()
            add_to_each([scratch], None, grad)
            return scratch

    observed = check(lambda x: Shifted.apply(x), lambda: [noise(device, 4, 8, grad=True)], kernels=False)
    forward = observed.record.graphs[0].module.functions["forward"]
    assert not observed.copies and forward.outputs[1:] == forward.args


def by_index(cache, rows, new):
    cache[:, rows] = new * 2


def by_index_copy(cache, rows, new):
    cache.index_copy_(1, rows, new.sin())


def by_slice(cache, rows, new):
    cache[:, 3:5] = new.sin()


def by_adding_to_a_slice(cache, rows, new):
    cache[1, 3:5] += new[0]


def by_index_in_a_view(cache, rows, new):
    cache[1].index_add_(0, rows, new[0])


def by_custom_op(cache, rows, new):
    sin_cos(new, cache[:, 3:5], cache[:, 8:10])


def by_custom_op_that_reads_it(cache, rows, new):
    sin_cos(cache[:, :2], cache[:, 3:5], cache[:, 8:10])


def everywhere(cache, rows, new):
    cache.mul_(0.5).add_(new[:, :1])


@pytest.mark.parametrize("reads_it", [False, True])
@pytest.mark.parametrize(
    "update",
    [
        by_index,
        by_index_copy,
        by_slice,
        by_adding_to_a_slice,
        by_index_in_a_view,
        by_custom_op,
        by_custom_op_that_reads_it,
        everywhere,
    ],
)
def test_cache_is_updated_in_place(update, reads_it, device):
    def fn(cache, rows, new):
        update(cache, rows, new)
        return cache @ new.mT if reads_it else new + 1

    def make_args():
        return noise(device, 2, 64, 8), torch.tensor([7, 2], device=device), noise(device, 2, 2, 8)

    observed = check(fn, make_args, kernels=False)
    assert not observed.copies
    made = [
        result
        for node in observed.nodes()
        for result, written in zip(node.results, node.attrs.get("writes", [-1] * len(node.results)))
        if written < 0
    ]
    assert all(result.nbytes < 2 * 64 * 8 * 4 for result in made)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return x + y


def shift(x, y):
    x[1:] = x[:-1] * 2
    return y * x


def transpose_into_itself(x, y):
    x.copy_(x.T + y)
    return x


def views_of_a_written_input(x, y):
    x.add_(y.sin())
    return x[1], x.T, y.view(-1)


def views_of_a_result(x, y):
    z = x * y + 1
    return z, z[2:], z.T, z.clone(), x * y + 1, x.clone()


def idle_dropout_is_no_copy(x, y):
    nn.functional.dropout(x, 0.5, training=False).mul_(y)
    return nn.functional.dropout(y, 0.0)


def old_value_is_returned(x, y):
    old = x * 1
    x.diagonal().zero_()
    return old, x.view(torch.int32) + 1


@pytest.mark.parametrize(
    "fn",
    [
        swap,
        shift,
        transpose_into_itself,
        views_of_a_written_input,
        views_of_a_result,
        idle_dropout_is_no_copy,
        old_value_is_returned,
    ],
)
def test_writes_and_aliases(fn, device):
    check(fn, lambda: [noise(device, 9, 8)[1:], noise(device, 8, 8)], fuse_single_ops=True)


def test_each_copy_that_stays_has_a_reason(device):
    observed = check(transpose_into_itself, lambda: [noise(device, 8, 8), noise(device, 8, 8)], fuse_single_ops=True)
    kept = [node for node in observed.nodes() if node.name in ("fusecut.clone", "fusecut.write_back")]
    assert kept and all(node.attrs["reason"] for node in kept)


def test_gradient_through_a_written_input(device):
    def fn(x, y):
        out = (x.exp() * y).sin()
        x.mul_(2)
        return out

    leaf, y = noise(device, 8, grad=True), noise(device, 8, grad=True)
    x = leaf * 1
    (gradient,) = torch.autograd.grad(fusecut.compile(fn)(x, y).sum(), y)
    torch.testing.assert_close((x, gradient), (leaf * 2, (leaf.exp() * y).cos() * leaf.exp()))


def test_inputs_that_overlap_differently_on_each_call(device):
    def fn(table, row):
        row.mul_(3)
        return table * 2 + 1

    compiled = fusecut.compile(fn)
    for position in (1, 2):
        assert_same_call(compiled, fn, lambda position=position: [table := noise(device, 4, 8), table[position]])


def test_only_the_overlapping_call_is_uncompiled(device):
    def fn(written, read):
        written.add_(1)
        return read * written

    compiled = fusecut.compile(fn, dynamic=True)
    for start, is_compiled in ((8, True), (4, False), (8, True)):
        with observing() as observed:
            assert_same_call(compiled, fn, lambda start=start: [(pool := noise(device, 16))[:8], pool[start:][:8]])
        assert bool(observed.launches) == is_compiled != bool(observed.record.reasons)


@pytest.mark.parametrize("starts", [(0, 2), (2, 0)])
def test_custom_op_writes_a_slice_of_an_input_with_an_offset(starts, device):
    def fn(table, x):
        sin_cos(x * 2 + 1, table[:3], table[3:])

    compiled = fusecut.compile(fn)
    with observing() as observed:
        for start in starts:
            assert_same_call(compiled, fn, lambda start=start: [noise(device, 9, 8)[start:][:6], noise(device, 3, 8)])
    assert bool(observed.record.reasons) == (starts[0] != 0)


def test_absolute_offset_into_an_input_that_moves(device):
    def fn(x):
        return x.as_strided((4,), (2,), 1).sin() * 2

    compiled = fusecut.compile(fn)
    for start in (0, 4):
        assert_same_call(compiled, fn, lambda start=start: [noise(device, 16)[start : start + 8]])


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {})], ids=["sgd", "adamw"]
)
def test_optimizer_step(kind, settings, foreach, device):
    eager = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))).to(device)
    ours = copy.deepcopy(eager)
    optimizers = [
        kind(model.parameters(), lr=0.1, weight_decay=0.01, foreach=foreach, **settings) for model in (ours, eager)
    ]
    step = fusecut.compile(optimizers[0].step)
    with observing() as observed:
        for _ in range(3):
            for weight, twin in zip(ours.parameters(), eager.parameters()):
                weight.grad = torch.randn_like(weight)
                twin.grad = weight.grad.clone()
            observed.launches.clear()
            step()
            optimizers[1].step()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert 1 <= len(observed.launches) <= 3
    assert not observed.copies


@pytest.mark.parametrize("writes", [False, True])
def test_part_of_a_flat_buffer_counts_as_written_only_if_it_is(device, writes):
    def fn(x):
        return (x.add_(1) if writes else x).slice_scatter(x[:2] * 2, 0, 1, 3)

    with observing() as observed:
        assert_same_call(fusecut.compile(fn), fn, lambda: [noise(device, 16)[1::2].detach()])
    assert (bool(observed.launches), bool(observed.record.reasons)) == (not writes, writes)
