"""Convolutions that run as matmuls."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

import fusecut
from fusecut.dialects import depthwise, facts
from sweeps.forcing import every_rewrite
from tests.support import assert_same_call, check, noise, observing

CONVOLVE = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
# The shapes of the image and the weight, and the settings.
LOWERED = {
    "patches": ((2, 3, 12, 8), (16, 3, 4, 4), {"stride": 4}),
    "patches with a margin": ((2, 3, 14, 9), (16, 3, 4, 2), {"stride": (4, 2)}),
    "tubes of a video": ((2, 3, 4, 8, 8), (8, 3, 2, 4, 4), {"stride": (2, 4, 4)}),
    "one sample": ((1, 1, 24), (8, 1, 8), {"stride": 8}),
    "wide groups": ((2, 32, 30), (48, 16, 64), {"groups": 2, "padding": 32}),
    "wide groups in a plane": ((2, 32, 9, 10), (32, 16, 8, 8), {"groups": 2, "padding": (1, 0)}),
}
LEFT_ALONE = {
    "overlapping": ((2, 3, 12, 8), (16, 3, 4, 4), {"stride": 2}),
    "padded": ((2, 3, 12, 8), (16, 3, 4, 4), {"stride": 4, "padding": 1}),
    "dilated": ((2, 3, 12, 8), (16, 3, 2, 2), {"stride": 2, "dilation": 2}),
    "aligned channels": ((2, 8, 12, 8), (16, 8, 4, 4), {"stride": 4}),
    "narrow groups": ((2, 32, 30), (32, 16, 7), {"groups": 2}),
    "strided groups": ((2, 32, 80), (32, 16, 64), {"groups": 2, "stride": 2}),
    "depthwise": ((2, 4, 80), (4, 1, 64), {"groups": 4}),
}


def has_convolutions(observed):
    return any(node.target in facts.CONVOLUTIONS for node in observed.nodes())


def run(case, device, layout=torch.contiguous_format, **options):
    image, weight, settings = case

    def arguments():
        shapes = image, weight, weight[:1]
        x, *rest = ((noise(device, *shape) / 8).half() for shape in shapes)
        return [each.requires_grad_() for each in (x.to(memory_format=layout), *rest)]

    with every_rewrite():
        # Sums of up to 1,024 products are rounded to float16 once here, and in parts by the library.
        return check(lambda *x: CONVOLVE[len(image)](*x, **settings).sin(), arguments, tolerance=1e-2, **options)


@pytest.mark.parametrize("name", LOWERED | LEFT_ALONE)
def test_cases(name, device):
    assert has_convolutions(run((LOWERED | LEFT_ALONE)[name], device)) == (name in LEFT_ALONE)


def test_channels_last_results_keep_their_strides(device):
    assert not has_convolutions(run(LOWERED["patches"], device, torch.channels_last))


def test_three_dimensions_run_channels_last(device):
    observed = run(((2, 8, 4, 6, 6), (8, 8, 3, 3, 3), {"padding": 1}), device)
    orders = {node.arg("input").layout.order for node in observed.nodes() if node.target in facts.CONVOLUTIONS}
    assert orders == {(0, 2, 3, 4, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "wav2vec2"])
def test_whole_models_with_varying_sizes(kind, device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"image_size": 16, "patch_size": 8, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
    stem = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10]}
    model = (
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes, **stem)).to(device).eval()
    )
    x = noise(device, 3, 3, 16, 16) if kind == "vit" else noise(device, 2, 200)
    torch._dynamo.mark_dynamic(x, 0 if kind == "vit" else 1)
    with every_rewrite(), torch.autocast(device, torch.bfloat16), observing() as observed:
        assert (report := fusecut.verify(model, x)).ok, report
    assert not [
        n for n in observed.nodes() if n.target in facts.CONVOLUTIONS and (kind == "vit" or n.arg("groups") > 1)
    ]


DEPTHWISE = {
    "7 x 7": ((2, 8, 9, 14), (7, 7), {"padding": 3}),
    "uneven": ((3, 12, 5, 11), (2, 5), {"padding": (0, 5)}),
    "one dimension": ((2, 8, 19), (4,), {"padding": 3}),
    "strided": ((2, 8, 9, 9), (3, 3), {"stride": 2}),
    "strided and padded": ((2, 8, 10, 21), (5, 4), {"stride": 2, "padding": (2, 1)}),
    "strided along one": ((2, 8, 7, 8), (3, 3), {"stride": (1, 2), "padding": 1}),
    "a stride of 3": ((2, 8, 9, 9), (3, 3), {"stride": 3}),
    "dilated": ((2, 8, 9, 9), (3, 3), {"dilation": 2}),
    "six channels": ((2, 6, 9, 9), (3, 3), {}),
}


@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise_convolutions(name, thread_blocks):
    shape, window, settings = DEPTHWISE[name]

    def fn(x, weight, bias):
        return (F.conv1d if len(window) == 1 else F.conv2d)(x * 2, weight, bias, groups=shape[1], **settings)

    def make():
        shapes = shape, (shape[1], 1, *window), shape[1:2]
        return [(noise(thread_blocks, *each).half() / 4).requires_grad_() for each in shapes]

    launches = [each for each in check(fn, make, tolerance=2e-2).launches if "depthwise" in each]
    is_ours = name in list(DEPTHWISE)[:6]
    assert len(launches) == 3 * is_ours and launches.count("fusecut_depthwise_gradient") == is_ours


NEIGHBOURS = {
    "activation and residual": lambda y, x: F.silu(y) + x,
    "kept, and widened": lambda y, x: (y, y.float() * 2),
    "norm": lambda y, x: y / y.float().square().mean(1, keepdim=True).sqrt(),
    "shifted": lambda y, x: y[:, :, 1:] - y[:, :, :-1],
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_depthwise_convolutions_take_the_pointwise_ops_after_them(name, thread_blocks):
    def fn(x, weight):
        return NEIGHBOURS[name](F.conv2d(x, weight, groups=8, padding=1), x)

    def make():
        x, weight = (noise(thread_blocks, *shape).half() for shape in [(2, 9, 11, 8), (8, 1, 3, 3)])
        return x.permute(0, 3, 1, 2), weight

    observed = check(fn, make, tolerance=2e-2)
    assert any(node.root for node in observed.nodes()) == (name in list(NEIGHBOURS)[:2])


def test_depthwise_convolutions_of_other_sizes_compile_nothing(thread_blocks):
    def fn(x, weight):
        return F.conv2d(x * 2, weight, groups=4, padding=1)

    def make(*sizes):
        x, weight = ((noise(thread_blocks, *each).half() / 4).requires_grad_() for each in (sizes, (4, 1, 3, 3)))
        for dim in (0, 2, 3):
            torch._dynamo.maybe_mark_dynamic(x, dim)
        return x, weight

    compiled = fusecut.compile(fn)
    compiled(*make(2, 4, 5, 6))
    with torch.compiler.set_stance("fail_on_recompile"), observing() as observed:
        assert_same_call(compiled, fn, partial(make, 3, 4, 7, 19), rtol=2e-2, atol=2e-2)
    assert "fusecut_depthwise_gradient" in observed.launches


@pytest.mark.parametrize("stride", [[1, 1], [2, 2]])
def test_the_depthwise_ops_as_defined(stride):
    x, weight = torch.randn(2, 5, 6, 4, requires_grad=True), torch.randn(3, 2, 4, requires_grad=True)
    y = F.conv2d(x.permute(0, 3, 1, 2), weight.permute(2, 0, 1)[:, None], None, stride, (1, 1), groups=4)
    gradient = torch.randn_like(y := y.permute(0, 2, 3, 1))
    expected = y, *torch.autograd.grad(y, (x, weight), gradient)
    with torch.no_grad():
        found = (
            depthwise.CONVOLVE(x, weight, [1, 1], stride, [1, 1], y.shape[1:3]),
            depthwise.CONVOLVE(gradient, weight.flip(0, 1), [1, 0], [1, 1], stride, [5, 6]),
            depthwise.CORRELATE(x, gradient, [1, 1], stride, [3, 3, 2, 4]).sum(0),
        )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 3, 5, 7), {"size": (20, 16), "mode": "bilinear"}),
        ((2, 3, 5, 7), {"size": (9, 3), "mode": "bilinear", "align_corners": True}),
        ((2, 3, 4, 4), {"scale_factor": 3, "mode": "nearest"}),
        ((1, 2, 3, 4, 5), {"scale_factor": 2, "mode": "trilinear"}),
    ],
)
@pytest.mark.slow_after(1)
def test_the_gradient_of_interpolate_scatters_nothing(shape, settings, device):
    observed = check(
        lambda x: F.interpolate(x.sin(), **settings) * 2, lambda: [noise(device, *shape, grad=True)], tolerance=1e-4
    )
    ops = observed.inner_ops("backward")
    assert not any(op.target == "fusecut.update" or "upsample" in op.name for op in ops)


@pytest.mark.parametrize(
    "positions", [lambda n: 11 - n, lambda n: n - 3, lambda n: (n * 20).clamp(max=11), lambda n: n % 5]
)
def test_other_constant_positions_keep_their_scatter(positions, device):
    def fn(x):
        return x[:, positions(torch.arange(12, device=device))].sin()

    observed = check(fn, lambda: [noise(device, 3, 12, grad=True)])
    ops = observed.inner_ops("backward")
    assert any(op.target == "fusecut.update" for op in ops)
