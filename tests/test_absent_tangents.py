"""Backward without some of its tangents, against eager autograd on the results that are left."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from tests.support import noise, observing


def two_heads(x, shared, first, second):
    hidden = F.layer_norm(x @ shared, (16,)).tanh()
    return (hidden @ first).softmax(-1), F.gelu(hidden[:, :8] @ second[:8]).relu()


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_set_of_tangents_gets_a_backward_that_does_no_other_work(device, dynamic):
    compiled = fusecut.compile(two_heads, fullgraph=True, dynamic=dynamic)
    args = [noise(device, rows, 16, grad=True) for rows in (5, 16, 16, 16)]
    with observing() as observed:
        for used in ([0], [1], [0, 1], [0]):
            tangents = [noise(device, 5, 16) for _ in used]
            actual, expected = (
                torch.autograd.grad([results[number] for number in used], args, tangents, allow_unused=True)
                for results in (compiled(*args), two_heads(*args))
            )
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
            if used == [1]:
                assert observed.ops("backward")["aten.mm.default"] == 4
    assert len(observed.record.graphs) == 1


def test_a_loss_is_expected_to_be_the_only_result_with_a_gradient(device):
    def fn(x, weight):
        logits = x @ weight
        return logits.square().mean(), logits

    args = noise(device, 8, 16, grad=True), noise(device, 16, 4, grad=True)
    with observing() as observed:
        loss, logits = fusecut.compile(fn)(*args)
    assert observed.record.graphs[0].programs["backward"].graph.args[-1].layout is None
    expected = torch.autograd.grad(sum(result.sum() for result in fn(*args)), args)
    torch.testing.assert_close(torch.autograd.grad(loss + logits.sum(), args), expected)
