"""Each schedule, at awkward sizes, strides and offsets: on the CPU, on an emulated GPU and on a real one."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusecut
from tests.simt import emulated_gpu
from tests.support import assert_same_call, check, noise, observing

HALF = 2e-2


@pytest.fixture(params=["native", "emulated"])
def where(request, device):
    if request.param == "native":
        yield device
    elif device == "cpu":
        with emulated_gpu():
            yield device
    else:
        pytest.skip("a real GPU needs no emulation")


def fused(fn, make_args, tolerance=2e-4, kernels=None, **options):
    observed = check(fn, make_args, tolerance=tolerance, fuse_single_ops=True, **options)
    assert not observed.in_pytorch()
    assert kernels in (None, len(observed.launches))


@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 1031), (5, 3, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_pointwise_with_a_broadcast_operand(where, shape, dtype):
    def make_args():
        return noise(where, *shape, dtype=dtype), noise(where, *shape[-1:], dtype=dtype)

    fused(lambda x, bias: F.gelu(x + bias) * 2, make_args, HALF if dtype.itemsize == 2 else 1e-5, kernels=1)


@pytest.mark.parametrize("shape", [(3, 100_003), (1500, 197)])
def test_large_unaligned_rows(where, shape):
    fused(lambda x, y: F.pad(x * y, (0, 3)), lambda: (noise(where, *shape), noise(where, shape[0], 1)), kernels=1)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_max_pooling_after_a_norm(where, order):
    def make_args():
        return [noise(where, 3, 16, 9, 14).contiguous(memory_format=order).requires_grad_()]

    fused(lambda x: F.max_pool2d(F.batch_norm(x, None, None, training=True).relu(), 3, 2, 1), make_args)


@pytest.mark.parametrize("length", [1000, 16_900, 300_000])
def test_the_error_of_a_sum_does_not_grow_with_its_length(device, length):
    x = torch.full((8, length), 0.1, device=device)
    with observing() as observed:
        actual = fusecut.compile(lambda x: (x * 2).sum(1))(x)
    assert observed.launches
    torch.testing.assert_close(actual.double(), x.double().sum(1) * 2, rtol=1e-6, atol=0)


def test_views_at_every_offset_of_one_compiled_function(where):
    def fn(x, y):
        y.add_(x)
        return (x * y).sum(-1), x.relu() - 1

    compiled = fusecut.compile(fn)
    with observing() as observed:
        for first, second in [(0, 0), (1, 0), (3, 2), (0, 5), (8, 8)]:

            def make_args(first=first, second=second):
                return [noise(where, 400)[start : start + 384].view(6, 64) for start in (first, second)]

            assert_same_call(compiled, fn, make_args, rtol=1e-4, atol=1e-4)
    assert observed.launches


def test_strided_flipped_and_expanded_operands(where):
    def fn(x, y):
        return x[:, ::2] + x.flip(1)[:, :40] * y.expand(9, 40) - x[:, 3:43]

    fused(fn, lambda: (noise(where, 9, 80), noise(where, 9, 1)), kernels=1)


@pytest.mark.parametrize("shape", [(64, 48), (67, 45), (2, 40, 136), (5, 3, 33), (36, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transposes(where, shape, dtype):
    def make_args():
        return noise(where, *shape, dtype=dtype), noise(where, *shape[:-2], shape[-1], shape[-2], dtype=dtype)

    fused(lambda x, y: (x + y.mT, (x * 2).mT.contiguous()), make_args, HALF)


@pytest.mark.parametrize("columns", [9, 64, 197, 768, 4100, 50257])
def test_softmax_and_logsumexp_of_rows(where, columns):
    def make_args():
        x = noise(where, 3, columns) * 4
        x[0, : columns // 2] = -math.inf
        x[1] -= 500
        return (x,)

    fused(lambda x: (x.softmax(-1), x.logsumexp(-1)), make_args, 1e-5)


@pytest.mark.slow_after(1)
def test_a_long_misaligned_row_is_stored_while_it_is_reduced(where):
    fused(lambda x: (x + 1, (x + 1).logsumexp(-1)), lambda: (noise(where, 300, 8203),), kernels=1)


@pytest.mark.parametrize("columns", [40, 30000])
def test_rows_of_infinities_and_nan(where, columns):
    def make_args():
        x = noise(where, 4, columns)
        x[0], x[1, 7], x[2, -1] = -math.inf, math.inf, math.nan
        return (x,)

    fused(lambda x: (x.log_softmax(-1), x.logsumexp(-1), x.amax(-1), x.argmin(-1)), make_args, 1e-5)


@pytest.mark.parametrize(("shape", "dims"), [((3000, 100), 0), ((50, 7), 0), ((6, 5, 49), (0, 2)), ((4, 30, 24), 1)])
def test_column_and_mixed_reductions(where, shape, dims):
    fused(lambda x: ((x * x).mean(dims), x.amax(dims), (x > 3).any(dims)), lambda: (noise(where, *shape),))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.uint8])
@pytest.mark.slow
def test_full_reductions(where, dtype):
    def make_args():
        return (torch.randint(200, (300_007,), device=where).to(dtype),)

    fused(lambda x: ((x + 1).sum(), (x + 2).max(), (x < 199).all()), make_args)


def test_a_long_float32_sum_keeps_counting(device):
    x = torch.ones((), device=device).expand(1 << 25)
    with observing() as observed:
        assert fusecut.compile(lambda x: (x + x).sum())(x) == 1 << 26
    assert observed.launches


@pytest.mark.parametrize(("rows", "columns"), [(37, 768), (70, 24), (9, 100)])
def test_layer_norm_and_its_gradients(where, rows, columns):
    def make_args():
        return [noise(where, *shape, grad=True) for shape in ((rows, columns), (columns,), (columns,))]

    fused(lambda x, weight, bias: F.layer_norm(x, (columns,), weight, bias), make_args)


def test_norm_backward_is_one_kernel_on_a_gpu(device):
    def make_args():
        return [noise(device, *shape, grad=True) for shape in ((300, 64), (64,), (64,))]

    with emulated_gpu() if device == "cpu" else observing():
        fused(lambda x, weight, bias: F.layer_norm(x, (64,), weight, bias), make_args, kernels=2)


@pytest.mark.parametrize(
    ("shape", "dynamic", "kernels"),
    [((3, 100, 64), False, 2), ((2, 3, 37, 36), False, 2), ((5, 70, 64), True, 2), ((9, 20, 64), False, 4)],
)
def test_sums_over_each_samples_rows_join_a_norms_backward(device, shape, dynamic, kernels):
    def fn(x, weight, bias, scale, shift):
        return F.layer_norm(x, shape[-1:], weight, bias) * (1 + scale) + shift

    def make_args():
        each = (*shape[:-2], 1, shape[-1])
        args = [noise(device, *sizes, grad=True) for sizes in (shape, shape[-1:], shape[-1:], each, each)]
        for dim in (0, 1) if dynamic else ():
            torch._dynamo.maybe_mark_dynamic(args[0], dim)
        return args

    with emulated_gpu() if device == "cpu" else observing():
        fused(fn, make_args, kernels=kernels)


@pytest.mark.parametrize("sizes", [(32, 32), (5, 27, 8)])
def test_cat_and_pad(where, sizes):
    def fn(*pieces):
        joined = torch.cat([piece * 2 for piece in pieces], -1)
        return joined.sin(), F.pad(joined, (3, 5, 1, 0), value=7.0)

    fused(fn, lambda: [noise(where, 6, size, grad=True) for size in sizes])


def test_gathers_and_their_scatters(where):
    def fn(table, rows, columns):
        return F.embedding(rows, table).gather(2, columns) * 2, table[-rows] + 1

    def make_args():
        rows, columns = torch.randint(20, (3, 9), device=where), torch.randint(48, (3, 9, 5), device=where)
        return noise(where, 20, 48, grad=True), rows, columns

    fused(fn, make_args)


@pytest.mark.parametrize("reduce", ["amax", "prod", "sum"])
def test_scatter_reductions(where, reduce):
    def make_args():
        return noise(where, 5, 16), torch.randint(5, (12, 16), device=where), noise(where, 12, 16)

    fused(lambda x, index, source: x.scatter_reduce(0, index, source + 1, reduce), make_args)


@pytest.mark.slow
def test_sizes_are_arguments(where):
    def fn(x, weight):
        return F.rms_norm(x, weight.shape, weight).softmax(-1), x.sum(0), x.t() * 2 + 1

    compiled = fusecut.compile(fn, dynamic=True, fuse_single_ops=True)
    with observing() as observed:
        for rows, columns in [(5, 64), (33, 72), (2, 61), (70, 9), (3, 9001)]:

            def make_args(rows=rows, columns=columns):
                return noise(where, rows, columns, grad=True), noise(where, columns, grad=True)

            assert_same_call(compiled, fn, make_args, rtol=2e-4, atol=2e-4)
    assert len(observed.record.graphs) == 1 and observed.launches


def test_ragged_parts_of_aligned_rows_may_be_empty(where):
    def fn(x, like):
        part = x[..., : len(like)] * 2
        return part.sum((0, 2)), part.softmax(-1)

    compiled = fusecut.compile(fn, fuse_single_ops=True)
    with observing() as observed:
        for length in (21, 32, 3):

            def make_args(length=length):
                torch._dynamo.mark_dynamic(like := noise(where, length), 0)
                return noise(where, 3, 5, 64), like

            assert_same_call(compiled, fn, make_args, rtol=1e-4, atol=1e-4)
    assert len(observed.record.graphs) == 1 and observed.launches


def test_many_small_updates_share_a_launch(where):
    def fn(*tensors):
        for tensor in tensors:
            tensor.mul_(0.5).add_(1)

    fused(fn, lambda: [noise(where, size) for size in (3, 64, 1000, 17, 2048)], kernels=1)


@pytest.mark.parametrize("columns", [64, 61])
def test_dropout_does_not_depend_on_the_schedule(where, columns):
    def draws(fn):
        torch.manual_seed(0)
        with observing() as observed:
            result = fusecut.compile(fn)(torch.ones(32, columns, device=where))
        assert observed.launches
        return result

    plain = draws(lambda x: F.dropout(x, 0.25) + 0)
    assert 0.2 < (plain == 0).float().mean() < 0.3
    assert torch.equal(draws(lambda x: F.dropout(x, 0.25).t().contiguous()), plain.t())
    torch.testing.assert_close(draws(lambda x: F.dropout(x, 0.25).sum(0)), plain.sum(0))


@pytest.mark.parametrize("name", ["sin", "cos", "exp", "tanh", "erf", "log", "log1p", "expm1", "sqrt", "rsqrt", "tan"])
def test_functions_at_the_edges(device, name):
    edges = [0.0, -0.0, 1e-30, -1e-6, 0.5, 1.0, -3.0, 80.0, 1e4, 131071.0, 3e9, 1e30, math.inf, -math.inf, math.nan]
    x = torch.tensor(edges + [0.1 * k * k for k in range(33)], device=device)
    with observing() as observed:
        actual = fusecut.compile(lambda x: getattr(x, name)(), fuse_single_ops=True)(x)
    assert observed.launches
    torch.testing.assert_close(actual, getattr(x.double(), name)().float(), rtol=1e-6, atol=1e-36, equal_nan=True)


@pytest.mark.parametrize("fn", [torch.tanh, torch.sigmoid, F.gelu])
def test_faster_functions_for_a_half_precision_result_on_every_float16(device, fn):
    x = torch.arange(-(1 << 15), 1 << 15, device=device).short().view(torch.float16)
    x = x[x.isfinite()] if fn is F.gelu else x
    with observing() as observed:
        actual = fusecut.compile(lambda x: fn(x.float()).half())(x)
    assert observed.launches
    # One unit in the last place. Eager's GELU is no closer than the second bound where `1 + erf` cancels.
    torch.testing.assert_close(actual, fn(x.double()).half(), rtol=2**-10, atol=1e-6, equal_nan=True)


def test_equal_parts_of_one_launch_keep_their_own_operands(device):
    def fn(xs, factors):
        return [x.sin() * factor + xs[number - 1] for number, (x, factor) in enumerate(zip(xs, factors))]

    observed = check(fn, lambda: [[noise(device, 5, 8) for _ in range(4)], [noise("cpu") for _ in range(4)]])
    assert len(observed.launches) == 1
