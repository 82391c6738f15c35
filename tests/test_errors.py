"""What eager refuses, a compiled program refuses too, and touches no memory outside its tensors."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fusecut
from fusecut.frontend import backend
from tests.support import noise, observing

INDEXING = {
    "index": lambda x, index: x[index] * 2,
    "embedding": lambda x, index: F.embedding(index, x) * 2,
    "index_select": lambda x, index: x.index_select(0, index) * 2,
    "gather": lambda x, index: x.gather(0, index[:, None].expand(3, 8)) * 2,
    "index_put": lambda x, index: x.index_put_((index,), index[:, None] * 2.0),
    "index_add": lambda x, index: x.index_add_(0, index, index[:, None].expand(3, 8) * 2.0),
    "scatter": lambda x, index: x.scatter_(0, index[:, None].expand(3, 8), index[:, None].expand(3, 8) * 2.0),
    "cross_entropy": lambda x, index: F.cross_entropy(x.T[:3] * 2, index),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_on_the_cpu(name):
    fn, compiled = INDEXING[name], fusecut.compile(INDEXING[name], fullgraph=True)
    whole = noise("cpu", 12, 8)
    x, before = whole[4:8], whole.clone()
    for bad in (4, -5, 1 << 32, -(1 << 62)):
        with pytest.raises((IndexError, RuntimeError)):
            fn(x.clone(), torch.tensor([0, bad, 1]))
        with pytest.raises((IndexError, RuntimeError), match=r"out of .* in the kernel for .*\.py:\d+"):
            compiled(x, torch.tensor([0, bad, 1]))
    assert torch.equal(whole[:4], before[:4]) and torch.equal(whole[8:], before[8:])
    index = torch.tensor([0, 3, 1])
    torch.testing.assert_close(compiled(before.clone()[4:8], index), fn(before[4:8], index))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_index_out_of_range_asserts_on_cuda():
    code = """
import torch, fusecut
x, index = torch.ones(4, 8, device="cuda"), torch.tensor([0, 4], device="cuda")
fusecut.compile(lambda x, index: x[index] * 2)(x, index)
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "device-side assert" in result.stderr


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises_on_the_cpu(divide):
    compiled, x = fusecut.compile(lambda x, y: divide(x, y - 1) + 1), torch.arange(40)
    with observing() as observed:
        assert torch.equal(compiled(x, x + 2), divide(x, x + 1) + 1)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, x)
    assert observed.launches


def test_the_smallest_integer_over_minus_one_wraps(device):
    x = torch.full((20,), -(1 << 63), device=device)
    assert torch.equal(fusecut.compile(lambda x, y: x // y + x % y)(x, torch.full_like(x, -1)), x)


REFUSED = {
    "fill_beyond_half": lambda x: x.half().masked_fill(x > 0, -1e9) * 2,
    "full_beyond_uint8": lambda x: torch.full_like(x, 300, dtype=torch.uint8) * x,
    "negative_power": lambda x: x.long() ** -1 + 1,
    "write_to_a_broadcast": lambda x: x[:1].expand(8).add_(x.sin()),
    "write_to_what_is_read": lambda x: x[1:].add_(x[:-1]),
    "out_of_another_dtype": lambda x: torch.aminmax(x, out=(x.new_empty(()).double(), x.new_empty(()))),
    "too_few_values": lambda x: x.index_put((x.argsort(),), x[:3] * 2),
    "too_few_rows": lambda x: x.index_add(0, x.argsort(), x[:3] * 2),
    "values_of_another_dtype": lambda x: x.index_put((x.argsort(),), x.double() * 2),
}


@pytest.mark.filterwarnings("ignore:fusecut runs a graph uncompiled")
@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses(name, device):
    for fn in (REFUSED[name], fusecut.compile(REFUSED[name])):
        with pytest.raises((RuntimeError, IndexError)):
            fn(noise(device, 8))


def test_a_graph_that_cannot_be_differentiated_runs_uncompiled_and_warns(device):
    def fn(x):
        return torch.igamma(x.exp(), x * x) + 1

    x = noise(device, 8, grad=True)
    with observing() as observed, pytest.warns(UserWarning, match="uncompiled, because AOTAutograd .*igamma"):
        torch.testing.assert_close(fusecut.compile(fn)(x), fn(x))
    assert observed.record.reasons


def test_a_graph_past_the_size_limit_is_refused_before_it_is_traced_again():
    graph = torch.fx.Graph()
    value = graph.placeholder("x")
    for _ in range(backend.MAX_GRAPH_OPS):
        value = graph.call_method("sin", (value,))
    graph.output((value,))
    with torch.fx._lazy_graph_module._use_lazy_graph_module(True):
        gm = torch.fx._lazy_graph_module._make_graph_module({}, graph)
    with pytest.raises(ValueError, match=r"100,002 ops, and fusecut compiles at most 100,000.*body of a long loop"):
        backend.backend(gm, [torch.ones(2)])
