"""`lower-matvecs`: the matmul of one row, as in decoding, is a kernel of ours."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from benchmarks import workloads
from sweeps.forcing import every_rewrite
from tests.support import check, noise, observing


def run(fn, device, rows=1, dtype=torch.bfloat16, grad=False):
    def make_args():
        return [(noise(device, *shape) / 4).to(dtype).requires_grad_(grad) for shape in ((rows, 72), (40, 72), (40,))]

    with every_rewrite():
        observed = check(lambda x, *rest: fn(x.sin() * 2, *rest).tanh(), make_args, tolerance=3e-2)
    return [name for name in observed.ops() if "mm" in name]


FORMS = {
    "plain": lambda x, w, b: F.linear(x, w),
    "with a bias": F.linear,
    "gated": lambda x, w, b: F.silu(F.linear(x, w[:20])) * F.linear(x, w[20:], b[20:]),
    "some columns": lambda x, w, b: F.linear(x[:, 3:40], w[:, 5:42]),
    "one weight twice": lambda x, w, b: F.linear(F.pad(F.linear(x, w), (0, 32)), w),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FORMS)
def test_one_row_calls_no_library(name, dtype, device):
    assert not run(FORMS[name], device, dtype=dtype)


def test_near_misses_stay_with_the_library(device):
    assert run(F.linear, device, rows=2)
    assert run(F.linear, device, grad=True)
    assert run(F.linear, device, dtype=torch.float32)
    assert run(lambda x, w, b: x[:, :40] @ w, device)
    assert run(lambda x, w, b: torch.addmm(b, x, w.t(), beta=0.5), device)


@pytest.mark.slow
def test_a_whole_model_decodes_as_in_eager(device):
    model, token = workloads.build("billion", small=True, device=device).model.eval(), torch.full((1, 1), 7).to(device)
    with every_rewrite(chunk_bytes=1 << 30), torch.no_grad(), observing() as observed:
        logits = fusecut.compile(model)(input_ids=token).logits
        torch.testing.assert_close(logits, model(input_ids=token).logits, rtol=3e-2, atol=3e-2)
    assert observed.launches and "aten.mm.default" not in observed.ops()
