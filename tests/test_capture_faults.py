"""Programs that Dynamo or AOTAutograd would hand over wrongly, to any backend."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import fusecut
from tests.difference_cases import LOOSE, agree, leaves
from tests.support import check, noise, observing

region = torch.compiler.nested_compile_region
SCALE = None


class Box:
    value = None


def gradients(result, inputs):
    return torch.autograd.grad(result.square().sum(), inputs, allow_unused=True)


def one_input(device):
    return lambda: [noise(device, 4, 6, grad=True)]


def test_a_region_inside_a_region_reads_a_flag(device):
    inner = region(lambda layer, x: x.cos() if layer.is_odd else x.sin())
    outer = region(lambda layer, x: inner(layer, x) + x)
    layers = [nn.Module(), nn.Module()]
    layers[0].is_odd, layers[1].is_odd = False, True
    check(lambda x: outer(layers[1], outer(layers[0], x)), one_input(device))


def test_a_region_reads_what_the_graph_assigns(device):
    box = Box()
    step = region(lambda x: x * box.value + SCALE.sin())

    def fn(x):
        global SCALE
        for _ in range(3):
            box.value, SCALE = x.cos(), x * 2
            x = step(x)
        return x

    check(fn, one_input(device), tolerance=1e-4)


def test_regions_that_differ_only_in_their_arguments(device):
    step = region(lambda x, dims, bound: (x - x.mean(dims, keepdim=True)).clamp(**{bound: 0.1}))
    check(lambda x: step(x, (0,), "min") + step(x, (0, 1), "min") + step(x, (0,), "max"), one_input(device))


def test_an_unused_result_of_a_region_gives_no_gradient(device):
    both = region(lambda x, a, b: ((x * a).sin(), (x * b).cos()))
    args = [noise(device, 4, grad=True) for _ in range(3)]
    for fn in (lambda *args: both(*args)[:1], lambda *args: both(*args)):
        with observing() as observed:
            agree(lambda wrap, fn=fn: gradients(wrap(fn)(*args)[0], args), fusecut.compile)
        assert observed.launches


class Rounded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


@pytest.mark.parametrize("transform", [torch.func.jacrev, lambda fn: torch.func.vmap(torch.func.grad(fn))])
def test_a_custom_backward_under_a_transform(transform):
    derivative = transform(lambda x: (Rounded.apply(x) * x).sum())
    x = noise("cpu", 3, 5)
    with observing() as observed:
        torch.testing.assert_close(fusecut.compile(lambda x: derivative(x) + 1)(x), derivative(x) + 1)
    assert "under a `torch.func` transform" in observed.record.reasons[0]


@pytest.mark.parametrize("batched", [lambda fn: fn, torch.vmap])
def test_a_pullback_from_eager_code(batched):
    _, pullback = torch.func.vjp(lambda x: x.sin() * x, noise("cpu", 3))
    tangent = torch.eye(3) if batched is torch.vmap else torch.ones(3)
    found = fusecut.compile(lambda tangent: batched(pullback)(tangent)[0] + 1)(tangent)
    torch.testing.assert_close(found, batched(pullback)(tangent)[0] + 1)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_assignment_to_data(fullgraph):
    def fn(x, weight):
        early = (x + weight).sin()
        weight.data = weight.detach() * 3
        return early * weight

    def scenario(wrap):
        inputs = leaves((4, 6), (6,))
        run = wrap(fn)
        return [(result := run(*inputs), *gradients(result, inputs), inputs[1].clone()) for _ in range(2)]

    with observing() as observed:
        agree(scenario, fusecut.compile(fullgraph=fullgraph))
    assert observed.record.reasons == ["it assigns to a tensor's `.data`"]


def test_a_view_that_is_made_without_gradients():
    def fn(weight, x):
        with torch.no_grad():
            view = weight.t()
        return view, x.sin() * weight

    def scenario(wrap):
        inputs = leaves((3, 3), (3, 3))
        view, other = wrap(fn)(*inputs)
        return view.requires_grad, view.is_leaf, gradients(view + other, inputs)

    agree(scenario, fusecut.compile)


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.mark.parametrize("used", [0, 1, 2])
def test_unused_sharded_results(used, mesh):
    def fn(x, y, plain):
        return x.sin() * 2, (x * y).cos(), plain.exp() + 1

    def scenario(wrap):
        local = leaves((2, 6), (4, 6), (3,))
        x = DTensor.from_local(local[0], mesh, [Shard(0)])
        y = DTensor.from_local(local[1], mesh, [Replicate()]).redistribute(mesh, [Shard(0)])
        result = wrap(fn)(x, y, local[2])[used]
        found = gradients(result.to_local() if used < 2 else result, local)
        return found[0], found[1] is None, found[2]  # the group's collectives give no numbers

    with observing() as observed:
        agree(scenario, fusecut.compile)
    assert observed.launches


@pytest.mark.parametrize("lengths", [(16, 11), (16, 11, 16, 9)])
def test_another_length_before_an_eager_checkpoint_recomputes(lengths, device):
    def block(x, weight):
        return (x @ x.T).where(x @ weight @ x.T > 0, 0) @ x

    def scenario(wrap):
        torch.manual_seed(0)
        weight, *batches = inputs = [noise(device, rows, 8, grad=True) / 3 for rows in (8, *lengths)]
        run = wrap(block)
        return gradients(torch.cat([checkpoint(run, x, weight, use_reentrant=False) for x in batches]), inputs)

    agree(scenario, fusecut.compile, **LOOSE)


def test_the_gradient_of_a_norm_with_wider_weights():
    def arguments():
        return noise("cpu", 6, 8, grad=True, dtype=torch.bfloat16), *(noise("cpu", 8, grad=True) for _ in range(2))

    check(lambda x, *affine: torch.layer_norm(x, (8,), *affine) * 2, arguments, tolerance=5e-2)
