"""Backward without some of its tangents, against eager autograd on the results that are left."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from fusecut.codegen.host import build_programs
from fusecut.dialects.context import compiling
from fusecut.dialects.graph import Module
from fusecut.pipelines import min_cut
from fusecut.pipelines.absent_tangents import without_tangents
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import PIPELINE, run_passes, to_mlir
from tests.support import noise


def two_heads(x, shared, first, second):
    hidden = F.layer_norm(x @ shared, (16,)).tanh()
    return (hidden @ first).softmax(-1), F.gelu(hidden[:, :8] @ second[:8]).relu()


@pytest.mark.parametrize("absent", [{0}, {1}, {0, 1}])
def test_gradients_are_eagers_and_unreached_ones_are_none(device, absent, monkeypatch):
    cut, halves = min_cut.run, {}

    def spy(module, options):
        cut(module, options)
        halves.update({name: function.copy() for name, function in module.functions.items()})

    monkeypatch.setattr(min_cut, "run", spy)
    args = [noise(device, 16, 16, grad=True) for _ in range(4)]
    fusecut.compile(two_heads, fullgraph=True)(*args)
    halves["backward"] = without_tangents(halves["backward"], absent)
    with compiling():
        module = run_passes(to_mlir(Module(halves)), PIPELINE[PIPELINE.index("min-cut") + 1 :], Options())
        programs = build_programs(module, [])

    tangents = [None if number in absent else noise(device, 16, 16) for number in range(2)]
    with torch.no_grad():
        saved = programs["forward"].run(list(args))[2:]
        actual = programs["backward"].run([*saved, *tangents])
    present = [(result, tangent) for result, tangent in zip(two_heads(*args), tangents) if tangent is not None]
    expected = [None] * 4
    for result, tangent in present:
        expected = torch.autograd.grad(result, args, tangent, allow_unused=True)
    torch.testing.assert_close(list(actual), list(expected), rtol=1e-3, atol=1e-4)
    products = sum(node.name == "aten.mm.default" for node in module.functions["backward"].nodes)
    assert products == 4 * len(present)
