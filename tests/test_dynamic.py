"""Symbolic sizes, sizes that depend on values, and Python scalars."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from tests.support import assert_same_call, check, noise, observing

PROGRAMS = {
    "softmax": lambda x: (x * 2).softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x.cos(), x.shape[-1:]) + 1,
    "variance": lambda x: x.sin().var(0),
    "slices": lambda x: torch.cat([x[1:] * 2, x[:-1].exp()]).sum(1)[::2],
    "reshape": lambda x: x.T.reshape(-1).cos() * x.shape[0],
    "float_of_a_size": lambda x: (x * x.shape[1] ** -0.5).tanh(),
    "returns_a_size": lambda x: (x.sin() + 1, x.shape[0] * 2),
    "upsample": lambda x: F.interpolate(x[None].sin(), scale_factor=1.5) * 2 + 1,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_all_sizes(name, device):
    compiled = fusecut.compile(PROGRAMS[name], dynamic=True, fullgraph=True)
    with observing() as observed:
        for shape in ((12, 40), (9, 23)):
            assert_same_call(compiled, PROGRAMS[name], lambda shape=shape: [noise(device, *shape, grad=True)])
    assert len(observed.record.graphs) == 1 and observed.launches


def test_backward_that_only_passes_its_tangent_on(device):
    check(lambda x, y: x + y.sin(), lambda: [noise(device, 6, 9, grad=True), noise(device, 6, 9)], dynamic=True)


def test_python_scalars_do_not_go_stale(device):
    def fn(x, scale, shift):
        return (x * scale + shift).sin()

    compiled = fusecut.compile(fn, dynamic=True)
    for scalars in ((0.5, 3), (-1.25, -7), (2.5, 4)):
        assert_same_call(compiled, fn, lambda scalars=scalars: [noise(device, 8, grad=True), *scalars])


def test_empty_and_single_rows(device):
    fn = PROGRAMS["softmax"]
    compiled = fusecut.compile(fn, dynamic=True)
    for rows in (0, 1):
        assert_same_call(compiled, fn, lambda rows=rows: [noise(device, rows, 16, grad=True)])


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_values(device):
    def fn(x):
        chosen = x[x.sin() > 0].exp()
        return (chosen[:, None] * 2).sum() * x.cos() + chosen.shape[0], chosen, x * (x > 0).sum().item()

    check(fn, lambda: [noise(device, 8, 8, grad=True)])


def test_sizes_become_dynamic_after_one_recompilation(device):
    fn = PROGRAMS["softmax"]
    compiled = fusecut.compile(fn)
    with observing() as observed:
        for rows in range(5, 25):
            assert_same_call(compiled, fn, lambda rows=rows: [noise(device, rows, 16, grad=True)])
    assert len(observed.record.graphs) == 2 and len(observed.launches) == 40


def test_marked_sizes_that_are_equal_only_at_first(device):
    def fn(x, y):
        return (x[:, None] * y).sum(0).cos()

    def make_args(rows, columns):
        args = noise(device, rows, grad=True), noise(device, columns, grad=True)
        for arg in args:
            torch._dynamo.mark_dynamic(arg, 0)
        return args

    compiled = fusecut.compile(fn)
    with observing() as observed:
        for sizes in ((16, 16), (3, 40), (35, 2)):
            assert_same_call(compiled, fn, lambda sizes=sizes: make_args(*sizes), rtol=1e-4, atol=1e-4)
    assert len(observed.record.graphs) == 1 and observed.launches


@pytest.mark.parametrize("captured", [False, True])
def test_masks_and_items_that_change_between_calls(captured, device):
    def fn(x, limit):
        rows = (x.sum(1) > limit).nonzero()[:, 0]
        x = x * 2 + 1
        x[x > 2] = 0
        return x[rows].exp().sum(0) + limit.item(), x * (x > 0).sum().item()

    compiled = fusecut.compile(fn, fullgraph=captured)
    with observing() as observed:
        for limit in (0.0, 99.0, -99.0, 1.5):
            assert_same_call(
                compiled, fn, lambda limit=limit: [noise(device, 8, 8, grad=True), torch.tensor(limit, device=device)]
            )
    assert observed.launches


@pytest.mark.parametrize("dynamic", [None, True])
def test_scalars_in_every_role_do_not_go_stale(dynamic, device):
    def fn(x, rate, count, flag):
        y = torch.add(x, x.sin(), alpha=rate).clamp(max=rate) ** count + torch.full_like(x, count)
        return (F.leaky_relu(y, rate) / (1 - rate**count)).roll(count)[:count] * flag

    compiled = fusecut.compile(fn, dynamic=dynamic)
    for scalars in ((0.5, 2, True), (0.25, 3, True), (0.75, 4, False)):
        assert_same_call(compiled, fn, lambda scalars=scalars: [noise(device, 8, grad=True), *scalars])


def test_a_float64_scalar_tensor_is_not_taken_for_a_python_float(device):
    def fn(total, x):
        total.add_(x[0].cpu())
        return x.sin() * 2

    compiled = fusecut.compile(fn)
    with observing() as observed:
        for start in (1.0, 2.0):
            assert_same_call(
                compiled, fn, lambda start=start: [torch.tensor(start, dtype=torch.float64), noise(device, 8)]
            )
    assert observed.launches


def test_labels_share_the_sizes_of_their_logits_for_as_long_as_they_agree(device):
    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits.tanh().flatten(0, 1), labels.flatten())

    compiled = fusecut.compile(loss)
    with observing() as observed:
        for rows, of_labels in (((2, 3), (2, 3)), ((4, 5), (4, 5)), ((3, 7), (3, 7)), ((4, 6), (6, 4))):
            args = noise(device, *rows, 9, grad=True), torch.randint(9, of_labels, device=device)
            assert_same_call(compiled, loss, lambda args=args: args)
            if rows == (3, 7):
                assert len(observed.record.graphs) == 2 and not any("loss" in op for op in observed.in_pytorch())


@pytest.mark.parametrize("shape", [(2, 8), (2, 8, 9), (3, 8, 5, 6)])
def test_group_norms_gradient_fuses(shape, device):
    norm = torch.nn.GroupNorm(2, 8, device=device)
    torch.nn.init.normal_(norm.weight)

    def arguments():
        torch._dynamo.mark_dynamic(x := noise(device, *shape, grad=True), [0, *range(2, len(shape))])
        return x, norm.weight, norm.bias

    observed = check(lambda x, *weights: F.group_norm(x.sin(), 2, *weights).tanh(), arguments, tolerance=1e-4)
    assert not any("norm" in op for op in observed.in_pytorch())
