"""torch.func, forward-mode AD and jagged tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad

import fusecut
from fusecut.frontend.dispatch.forward_mode import HAS_TANGENT
from tests.support import check, noise, observing


def writes(x):
    y = x.sin().mul_(2)
    y[0] += 1
    return (y * y).sum()


TRANSFORMED = {
    "grad": func.grad(writes),
    "vmap": func.vmap(func.grad(writes)),
    "hessian": func.hessian(writes),
    "jvp": lambda x: func.jvp(writes, (x,), (x + 1,)),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_writes_under_a_transform(name, device):
    x = noise(device, 3, 4)
    with observing() as observed:
        torch.testing.assert_close(fusecut.compile(TRANSFORMED[name], fullgraph=True)(x), TRANSFORMED[name](x))
    assert observed.launches and not observed.record.reasons


@pytest.mark.parametrize("grad", [False, True])
def test_a_forward_mode_tangent_is_kept(grad, device):
    compiled, x = fusecut.compile(writes), noise(device, 4, grad=grad)
    compiled(x)
    with forward_ad.dual_level(), observing() as observed:
        compiled(x)
        assert observed.launches and not observed.record.reasons
        dual = forward_ad.make_dual(x, noise(device, 4))
        torch.testing.assert_close(*(tuple(forward_ad.unpack_dual(run(dual))) for run in (compiled, writes)))
    assert observed.record.reasons == [HAS_TANGENT]


def test_a_dual_level_inside_the_graph(device):
    def fn(x):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(forward_ad.make_dual(x, x + 1).sin() * 2))

    check(fn, lambda: [noise(device, 4)])


def test_jagged_tensors(device):
    linear = torch.nn.Linear(4, 4).to(device)

    def fn(x):
        return F.layer_norm(F.gelu(linear(x)) * 2 + x, (4,))

    compiled = fusecut.compile(fn, fullgraph=True)
    with observing() as observed:
        for offsets in ([0, 2, 7], [0, 3, 4, 9]):
            values = noise(device, offsets[-1], 4, grad=True)
            x = torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets, device=device))
            results = [run(x).values() for run in (compiled, fn)]
            gradients = [
                torch.autograd.grad(y.sin().sum(), [values, linear.weight], retain_graph=True) for y in results
            ]
            torch.testing.assert_close(*zip(results, gradients))
    assert observed.launches and not observed.record.reasons
