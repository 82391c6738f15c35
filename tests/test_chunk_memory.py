"""Chunks of logits reuse memory: `accumulate-gradients`, and kernels that `reinplace` lets overwrite a matmul."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from benchmarks import workloads
from sweeps.forcing import every_rewrite
from tests.support import check, noise, observing


def in_place(observed, name):
    return sum(node.name == name and "writes" in node.attrs for node in observed.nodes())


@pytest.mark.parametrize(
    ("use", "overwrites"),
    [
        (lambda y: y.softmax(1) * 2, True),
        (lambda y: y.sin() * 2, True),
        (lambda y: y.sin() + y.flip(1), False),
        (lambda y: y.sin() + y[:, :1], False),
        (lambda y: (y.sin() * 2) @ y, False),
    ],
    ids=["rows", "pointwise", "read elsewhere", "read by other threads", "read later"],
)
def test_a_kernel_overwrites_only_a_matmul_that_is_done_with(use, overwrites, device):
    with every_rewrite():
        observed = check(lambda x: use(x @ x), lambda: [noise(device, 64, 64) / 8], tolerance=1e-3)
    assert in_place(observed, "fusecut.group") == overwrites


def test_not_a_matmul_that_is_returned_or_saved(device):
    with every_rewrite():
        returned = check(lambda x: ((y := x @ x).sin() * 2, y), lambda: [noise(device, 64, 64) / 8])
        saved = check(lambda x: (x @ x).sin() * 2, lambda: [noise(device, 64, 64, grad=True)], tolerance=1e-3)
    assert not in_place(returned, "fusecut.group") and not in_place(saved, "fusecut.group")


@pytest.mark.parametrize("label", [-1, 256])
def test_a_label_out_of_range_raises_in_a_chunk(label):
    compiled = fusecut.compile(lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels))
    with every_rewrite(), pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(noise("cpu", 32, 8), noise("cpu", 256, 8, grad=True), torch.full((32,), label))


@pytest.mark.slow
def test_a_whole_model_with_a_chunked_loss_is_eagers(device):
    job = workloads.build("tuned", small=True, device=device)
    tokens = torch.randint(500, (4, 64), device=device)
    with every_rewrite(chunk_bytes=1 << 16), torch.autocast(device, torch.bfloat16), observing() as observed:
        fusecut.compile(job.model)(tokens).backward()
        report = fusecut.verify(job.model, tokens)
    assert report.ok, report
    assert in_place(observed, "aten.addmm.dtype") >= 3 and in_place(observed, "fusecut.group") >= 4
