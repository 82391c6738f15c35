"""The benchmark's jobs, at their small sizes, in the configuration in which they are timed."""

import pytest
import torch

import fusecut
from benchmarks import workloads
from benchmarks.training import autocast


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.JOBS)
def test_each_job_passes_verify(name, device):
    pytest.importorskip({"convnext": "timm", "unet": "diffusers", "flux": "diffusers"}.get(name, "transformers"))
    job = workloads.build(name, True, device)

    def step():
        with autocast(device):
            return job.loss_of(job.model, 0)

    report = fusecut.verify(step)
    assert report.ok, report


@pytest.mark.parametrize("name", ["llama", "blocks"])
def test_a_contender_without_a_mask_gives_eagers_loss_and_leaves_the_model_alone(name):
    job = workloads.build(name, True, "cpu")
    maskless = job.compiled(lambda each: each, "maskless")
    torch.testing.assert_close(job.loss_of(maskless, 0), job.loss_of(job.model, 0))
    assert (maskless.config._attn_implementation, job.model.config._attn_implementation) == ("maskless", "sdpa")
