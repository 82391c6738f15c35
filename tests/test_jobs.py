"""The benchmark's jobs, at their small sizes, in the configuration in which they are timed."""

import pytest

import fusecut
from benchmarks import workloads
from benchmarks.training import autocast


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.JOBS)
def test_each_job_passes_verify(name, device):
    if name == "convnext":
        pytest.importorskip("timm")
    job = workloads.build(name, True, device)

    def step():
        with autocast(device):
            return job.loss_of(job.model, 0)

    report = fusecut.verify(step)
    assert report.ok, report
