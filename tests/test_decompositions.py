"""Each decomposition gives eager's result, forward and backward, and leaves nothing for PyTorch to run."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusecut
from fusecut.dialects.ir.graph import overload_named
from fusecut.frontend import decompositions
from fusecut.frontend.importer import builder
from tests.support import check, noise, observing


def classes(x):
    return torch.arange(x.shape[0], device=x.device) % 5


def rms_norm(x, w):
    return F.rms_norm(x, (24,), w)


PROGRAMS = {
    "layer_norm": lambda x, w: F.layer_norm(x + 100, (24,), w, w * 2),
    "rms_norm": rms_norm,
    "group_norm": lambda x, w: F.group_norm(x.view(2, 24, 6), 4, w),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    "batch_norm_in_evaluation": lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w),
    "softmax": lambda x, w: (x.softmax(0), x.T.log_softmax(0)),
    "logsumexp": lambda x, w: x.logsumexp(1),
    "cross_entropy": lambda x, w: F.cross_entropy(x, classes(x), ignore_index=3),
    "weighted_loss": lambda x, w: F.nll_loss(x, classes(x), w.detach().exp(), reduction="none"),
    "loss_of_images": lambda x, w: F.cross_entropy(x.view(2, 24, 2, 3), classes(x).view(2, 2, 3), reduction="sum"),
    "variance": lambda x, w: (x.var(1), *torch.std_mean(x, 0, correction=0, keepdim=True)),
    "extremes": lambda x, w: (*x.max(1), x.argmin(), x.round().argmax(0, keepdim=True)),
    "slices": lambda x, w: x[2:-3, -1] * x[:7, 2] + x[1, ::4].sum(),
    "embedding": lambda x, w: F.embedding(classes(x), x, padding_idx=1),
    "stack_and_unbind": lambda x, w: torch.stack(x.view(3, 4, 24).unbind()[::-1], 1),
    "long_tail": lambda x, w: (F.softplus(x) + F.elu(x) + F.hardswish(x).tril(), F.mse_loss(x, w.expand_as(x))),
    "roll": lambda x, w: (x.roll((-3, 100), (0, -1)), x.T.roll(5)),
    "norm": lambda x, w: F.normalize(x) * w.repeat(12, 1).roll(1, 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_is_fused(name, device):
    def make_args():
        return noise(device, 12, 24, grad=True), noise(device, 24, grad=True)

    observed = check(PROGRAMS[name], make_args, tolerance=1e-4, fuse_single_ops=True)
    assert not observed.in_pytorch()


# Core ATen's ops of other kinds than pointwise, reduction, view, gather and scatter.
NOT_FUSED = """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d avg_pool2d avg_pool2d_backward avg_pool3d
    max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices addmm bmm mm convolution
    convolution_backward col2im _cdist_forward _pdist_forward _embedding_bag _fft_c2r _fft_r2c _fft_c2c grid_sampler_2d
    cumsum nonzero randperm sort topk _local_scalar_dense
"""


def test_core_aten_has_kernels_or_decompositions():
    names = [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    every = [overload_named(name if name.count(".") == 2 else f"{name}.default") for name in names]
    # Tracing removes the ops that are composite or write in place.
    core = [op for op in every if torch.Tag.core in op.tags and not op._can_decompose() and not op._schema.is_mutable]
    left = [op for op in core if not (builder.is_native(op) or decompositions.rule_for(op))]
    assert len(core) > 150
    assert not {op.overloadpacket.__name__ for op in left if "sym_" not in str(op)} - set(NOT_FUSED.split())


MASKS = {
    "each_element": lambda x: x > 0,
    "rows": lambda x: x[:, :, :1] > 0,
    "expanded_rows": lambda x: (x[:, :, 0] > 0).unsqueeze(-1).expand_as(x),
    "columns": lambda x: x[0, 0] > 0,
    "everything": lambda x: x.sum() < 1000,
    "transposed": lambda x: x.mT > 0,
}


@pytest.mark.parametrize("name", MASKS)
def test_masked_scatter_leaves_only_its_count_to_pytorch(name, device):
    def fn(x, source):
        return x.masked_scatter(MASKS[name](x), source.T * 2)

    observed = check(
        fn, lambda: [noise(device, 3, 8, 8, grad=True), noise(device, 9, 24, grad=True)], fuse_single_ops=True
    )
    assert observed.in_pytorch() <= {"aten.cumsum.default"}


def test_masked_scatter_refuses_a_short_source():
    compiled = fusecut.compile(lambda x, source: x.masked_scatter(x > 0, source * 2) + 1)
    with observing() as observed, pytest.raises(RuntimeError, match="out of"):
        compiled(torch.ones(4, 8), torch.ones(31))
    assert "aten.masked_scatter.default" not in observed.in_pytorch()


def test_a_number_is_written_through_a_mask_in_a_kernel(device):
    def fn(x):
        y = x.sin()
        y[x > 0] = 2
        y[:, x[0, :, 0] < 0] = -1
        return y.index_put((x[:, 0, 0] > 0,), x.new_full((), 0.5), accumulate=True)

    assert not check(fn, lambda: [noise(device, 5, 6, 7, grad=True)], fuse_single_ops=True).in_pytorch()


def test_assignment_to_a_slice_is_fused(device):
    def fn(x):
        y = x.sin()
        y[:, 1:] = x[:, :-1] * 2
        y[::2, :3] = x[0, :3].half()
        return y

    assert not check(fn, lambda: [noise(device, 6, 8, grad=True)], fuse_single_ops=True).in_pytorch()


def test_scatter_with_a_reduce_argument_is_fused(device):
    def fn(x):
        index = classes(x).view(3, 4)
        return x.scatter(0, index, x.sin(), reduce="add"), x.scatter(1, index, 1.5, reduce="multiply")

    assert not check(fn, lambda: [noise(device, 12, 24)], fuse_single_ops=True).in_pytorch()


def test_half_precision_rounds_once(device):
    def fn(x, w):
        return F.layer_norm(x, (24,), w), x.softmax(1), x.logsumexp(1)

    args = noise(device, 12, 24, dtype=torch.bfloat16), noise(device, 24, dtype=torch.bfloat16)
    for ours, exact in zip(fusecut.compile(fn)(*args), fn(*(arg.double() for arg in args))):
        assert ours.dtype == torch.bfloat16
        torch.testing.assert_close(ours.double(), exact, rtol=2**-8 + 1e-5, atol=1e-6)


def test_logsumexp_of_infinities(device):
    rows = [[-math.inf] * 16, [math.inf, *[0.0] * 15], [math.nan, *[1.0] * 15], [-math.inf, *[2.0] * 15]]
    check(lambda x: x.logsumexp(1), lambda: [torch.tensor(rows, device=device)])


def test_channels_last_keeps_its_strides(device):
    def fn(x, w):
        return F.batch_norm(x, None, None, w, training=True).relu()

    def make_args():
        images = noise(device, 2, 8, 5, 3).contiguous(memory_format=torch.channels_last)
        return images.requires_grad_(), noise(device, 8, grad=True)

    check(fn, make_args, tolerance=1e-4)


def test_a_lone_op_stays_one_call(device):
    observed = check(
        lambda x, w: (x @ w).softmax(1) @ w, lambda: [noise(device, 8, 8), noise(device, 8, 8)], kernels=False
    )
    assert observed.ops() == {"aten.mm.default": 2, "aten._softmax.default": 1}


DRAWS = {
    "dropout": (lambda x: F.dropout(x, 0.25), 1, 3**-0.5),
    "bernoulli": (lambda x: x.clone().bernoulli_(0.2), 0.2, 0.4),
    "rand_like": (lambda x: torch.rand_like(x.T), 0.5, 12**-0.5),
    "uniform": (lambda x: x.clone().uniform_(-1, 3), 1, 4 * 12**-0.5),
    "normal": (lambda x: x.clone().normal_(2, 0.5), 2, 0.5),
    "randint_like": (lambda x: torch.randint_like(x, 1, 3, dtype=torch.int64).float(), 1.5, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draw_is_fused_and_follows_the_seed(name, device):
    fn, mean, deviation = DRAWS[name]
    compiled, x = fusecut.compile(fn, fullgraph=True, fuse_single_ops=True), torch.ones(128, 256, device=device)
    with observing() as observed:
        torch.manual_seed(3)
        first, second = compiled(x), compiled(x)
    torch.manual_seed(3)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)
    assert first.stride() == fn(x).stride() and not observed.in_pytorch()
    assert (first.mean().item(), first.std().item()) == pytest.approx((mean, deviation), abs=0.03)


def test_eager_random_draws_what_eager_draws(device):
    def fn(x):
        return F.dropout(x.sin() * 2, 0.5) + torch.rand_like(x)

    check(fn, lambda: [noise(device, 16, 16, grad=True)], eager_random=True)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_embedding_gets_no_float32_table_to_scatter_into(dtype, is_tied, device):
    def fn(table, rows):
        found = F.embedding(rows, table, padding_idx=2).tanh()
        return (found @ table.t()).tanh() if is_tied else found

    def make_args():
        rows = torch.tensor([[199, 2, 7, 7, 0], [7, 31, 2, 199, 5]], dtype=torch.int32, device=device)
        return (noise(device, 200, 16, dtype=dtype) / 4).requires_grad_(), rows

    observed = check(fn, make_args, tolerance=1e-4 if dtype == torch.float32 else 5e-2)
    updates = observed.inner_ops("backward")
    assert {op.result.layout.sizes for op in updates if op.target == "fusecut.update"} == {(200,), (10, 16)}


@pytest.mark.parametrize("index", [slice(None, None, 2), slice(1, None, 2), slice(2, -3, 3), slice(-4, None, 5)])
def test_the_gradient_of_every_nth_element_needs_no_scatter(index, device):
    observed = check(lambda x: x[:, index].sin() * 2, lambda: [noise(device, 4, 11, grad=True)])
    assert [node.target for node in observed.nodes("backward") if not node.is_view] == ["fusecut.group"]
