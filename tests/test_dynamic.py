"""Symbolic sizes, sizes that depend on values, and Python scalars."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from tests.support import assert_same_call, check, noise, observing

PROGRAMS = {
    "softmax": lambda x: (x * 2).softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x.cos(), x.shape[-1:]) + 1,
    "variance": lambda x: x.sin().var(0),
    "slices": lambda x: torch.cat([x[1:] * 2, x[:-1].exp()]).sum(1)[::2],
    "reshape": lambda x: x.T.reshape(-1).cos() * x.shape[0],
    "float_of_a_size": lambda x: (x * x.shape[1] ** -0.5).tanh(),
    "returns_a_size": lambda x: (x.sin() + 1, x.shape[0] * 2),
    "upsample": lambda x: F.interpolate(x[None].sin(), scale_factor=1.5) * 2 + 1,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_all_sizes(name, device):
    compiled = fusecut.compile(PROGRAMS[name], dynamic=True, fullgraph=True)
    with observing() as observed:
        for shape in ((12, 40), (9, 23)):
            assert_same_call(compiled, PROGRAMS[name], lambda shape=shape: [noise(device, *shape, grad=True)])
    assert len(observed.record.graphs) == 1 and observed.launches


def test_backward_that_only_passes_its_tangent_on(device):
    check(lambda x, y: x + y.sin(), lambda: [noise(device, 6, 9, grad=True), noise(device, 6, 9)], dynamic=True)


def test_python_scalars_do_not_go_stale(device):
    def fn(x, scale, shift):
        return (x * scale + shift).sin()

    compiled = fusecut.compile(fn, dynamic=True)
    for scalars in ((0.5, 3), (-1.25, -7), (2.5, 4)):
        assert_same_call(compiled, fn, lambda scalars=scalars: [noise(device, 8, grad=True), *scalars])


def test_empty_and_single_rows(device):
    fn = PROGRAMS["softmax"]
    compiled = fusecut.compile(fn, dynamic=True)
    for rows in (0, 1):
        assert_same_call(compiled, fn, lambda rows=rows: [noise(device, rows, 16, grad=True)])


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_values(device):
    def fn(x):
        chosen = x[x.sin() > 0].exp()
        return (chosen[:, None] * 2).sum() * x.cos() + chosen.shape[0], chosen, x * (x > 0).sum().item()

    check(fn, lambda: [noise(device, 8, 8, grad=True)])
