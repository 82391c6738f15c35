"""Convolutions that run as matmuls."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import fusecut
from fusecut.dialects import facts
from sweeps.forcing import every_rewrite
from tests.support import check, noise, observing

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
