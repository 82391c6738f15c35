"""The passes hand some of PyTorch's ops another layout, dtype or overload. Each must still give eager's result."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import fusecut
from fusecut.dialects import facts
from fusecut.dialects.ir import graph
from sweeps.forcing import every_rewrite
from tests.support import noise, observing

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def combinations(**choices):
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


WINDOWS = {
    "kernel_size": [2, 3, (3, 2), 6],
    "stride": [1, 2, (2, 1)],
    "padding": [0, 1, (1, 0)],
    "ceil_mode": [False, True],
}
STEPS = {"stride": [1, 2, (2, 1)], "padding": [0, 1, (2, 0)], "dilation": [1, 2]}
SETTINGS = {
    "avg_pool2d": combinations(**WINDOWS, count_include_pad=[True, False], divisor_override=[None, 3]),
    "max_pool2d": combinations(**WINDOWS, dilation=[1, 2], return_indices=[False, True]),
    "adaptive_avg_pool2d": combinations(output_size=[1, 3, (5, 2)]),
    "conv2d": combinations(**STEPS, groups=[1, 2]),
    "conv_transpose2d": [
        each
        for each in combinations(**STEPS, output_padding=[0, 1])
        if not each["output_padding"] or each["stride"] == 2
    ],
}
# The GPU's kernels are the ones in question, so it gets every setting, in as many tests as this.
PARTS = 6


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.slow
def test_ops_between_convolutions(name, part, device):
    if part and device == "cpu":
        pytest.skip("a sample is enough on the CPU")
    chosen = SETTINGS[name][part::PARTS] if device == "cuda" else random.Random(0).sample(SETTINGS[name], 3)
    if not chosen:
        pytest.skip("the other parts have all its settings")
    op, channels = getattr(F, name), 1 if part == 1 and "conv" not in name else 8

    def fn(images, first, weight, bias):
        results = []
        for image, settings in zip(images, chosen):
            hidden = F.conv2d(image, first)
            operands = (weight[:, : 8 // settings.get("groups", 1)], bias) if "conv" in name else ()
            result = op(hidden, *operands, **settings)
            results.append(result if settings.get("return_indices") else result * 2)
        return results

    # Small whole numbers, whose sums are exact in every order, so that no maximum is a matter of rounding.
    def whole(*shape):
        return torch.randint(-2, 3, shape, device=device).to(torch.bfloat16).requires_grad_()

    args = [whole(2, 8, 13, 14) for _ in chosen], whole(channels, 8, 1, 1), whole(8, 8, 3, 3), whole(8)
    with every_rewrite(), observing() as observed:
        report = fusecut.verify(fusecut.compile(fn, cuda_graphs=False), *args)
    assert report.ok, report
    convolutions = [node for node in observed.nodes() if node.target in facts.CONVOLUTIONS]
    assert any(node.arg("input").layout.order == (0, 2, 3, 1) for node in convolutions)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(24, 16, 32), (13, 19, 27), (1, 64, 37), (40, 8, 1)])
def test_matmuls_that_are_merged_padded_and_widened(rows, terms, columns, dtype, device):
    def fn(x, a, b, transposed, bias):
        return (F.linear(x, a, bias).sin() * F.linear(x, b, bias) + (x @ transposed).tanh()).float()

    shapes = (rows, terms), (columns, terms), (columns, terms), (terms, columns), (columns,)
    with every_rewrite(), torch.autocast(device, dtype), observing() as observed:
        report = fusecut.verify(fn, *((noise(device, *shape) / 2).requires_grad_() for shape in shapes))
    assert report.ok, report
    assert bool(observed.ops()["aten.mm.dtype"]) <= (dtype == torch.bfloat16)


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["plain", "causal", "bias", "dropout"])
def test_written_out_attention_repeats_bit_for_bit(form, dtype):
    def fn(q, k, v, bias):
        scores, positions = q @ k.mT / 8, torch.arange(501, device="cuda")
        scores = scores.masked_fill(positions > positions[:, None], -math.inf) if form == "causal" else scores
        weights = (scores + bias if form == "bias" else scores).softmax(-1)
        return F.dropout(weights, 0.2, form == "dropout") @ v

    args = [noise("cuda", 4, 8, 501, 64, grad=True, dtype=dtype) for _ in range(3)]
    bias, compiled, runs = noise("cuda", 501, 501, dtype=dtype), fusecut.compile(fn), []
    with observing() as observed:
        for _ in range(8):
            torch.manual_seed(0)
            runs.append(torch.autograd.grad(result := compiled(*args, bias), args, args[0]))
            torch.cuda.synchronize()
    assert all(all(map(torch.equal, runs[0], run)) for run in runs)
    assert bool(observed.ops()[graph.ATTENTION]) == (dtype == torch.bfloat16)
    if form == "dropout":  # the result is linear in the values, so this holds only with forward's mask
        torch.testing.assert_close(
            (runs[0][2].float() * args[2]).sum(), (result.float() * args[0]).sum(), rtol=0.05, atol=5
        )
    else:
        assert (report := fusecut.verify(fn, *args, bias)).ok, report
