"""A dump holds the whole program: resuming from it, with no flag and in any mode, gives the IR that ran."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import fusecut
from benchmarks.zoo import ZOO
from fusecut.frontend.rewrites.pipeline import REWRITES
from fusecut.pipelines import opt
from fusecut.pipelines.pipeline import AFTER_THE_CUT, PIPELINE
from sweeps.forcing import every_rewrite
from tests.support import noise


def model(name, device, **options):
    """It returns a loss and logits, and gets a gradient for the loss and then for both."""
    module, batch = ZOO[name].build(small=True, device=device)
    if name != "resnet":
        layers = module.model.layers if name == "llama" else module.bert.encoder.layer
        del layers[1:]
    with every_rewrite():
        with torch.autocast(device, torch.bfloat16):
            output = fusecut.compile(module, **options)(**batch)
        torch.autograd.backward([output.loss, output.logits.sum()])
    return 2


def random_ops(device):
    def block(x, weight):
        return (x @ weight).relu().softmax(-1) * x.new_empty(16).uniform_()

    fusecut.compile(block, dynamic=True)(noise(device, 24, 8, grad=True), noise(device, 8, 16, grad=True))
    return 1


def regions_within_a_budget(device):
    region = torch.compiler.nested_compile_region(lambda x, weight: F.gelu(x @ weight) @ weight)
    compiled = fusecut.compile(lambda x, w: region(region(x, w), w).sin() @ w, memory_budget=131_000)
    compiled(noise(device, 256, 16, grad=True), noise(device, 16, 16, grad=True))
    return 1


def deterministic_scatter(device):
    with contextlib.ExitStack() as undo:
        undo.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        fusecut.compile(lambda x, i: x.index_add(0, i, x.sin()))(noise(device, 8, 8), torch.arange(8, device=device))
    return 1


def export(device):
    fusecut.export(lambda *xs: sum(xs), [noise("cpu", 8) for _ in range(20)], "sum.vmfb", target="cuda")
    return 1


MODELS = ("llama", "bert", "resnet")
PROGRAMS = {
    "llama": lambda device: model("llama", device),
    "bert": lambda device: model("bert", device, eager_random=True, fuse_single_ops=True),
    "resnet": lambda device: model("resnet", device),
    **{run.__name__: run for run in (random_ops, regions_within_a_budget, deterministic_scatter, export)},
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in MODELS)) for name in PROGRAMS])
@pytest.mark.slow_after(4)
def test_every_dump_resumes_to_the_ir_that_ran(name, device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSECUT_DUMP", str(tmp_path))
    count = PROGRAMS[name](device)
    folders = [sorted(folder.glob("*.mlir")) for folder in sorted(tmp_path.glob("*-graph*"))]
    # A backward that counts its live rows adds a folder.
    assert [len(dumps) - 1 for dumps in folders][:count] == [len(PIPELINE), len(AFTER_THE_CUT)][:count]
    for dumps in folders:
        for dump in dumps:
            assert opt.main([str(dump), "--resume", "--print-locations"]) == 0
            assert capsys.readouterr().out.split() == dumps[-1].read_text().split(), dump.name
    assert ("fusecut.deterministic" in folders[0][0].read_text()) == (name == "deterministic_scatter")
    assert len(list(tmp_path.glob("*/rewrites/*.py"))) == 1 + len(REWRITES)
