"""What routes tokens to experts: sorts of short rows, and gathers by a permutation."""

import math

import pytest
import torch
import transformers

import fusecut
from benchmarks.workloads import transformer
from fusecut.dialects.ir import graph
from tests.simt import emulated_gpu
from tests.support import check, noise, observing


@pytest.fixture
def gpu(device):
    with emulated_gpu() if device == "cpu" else observing():
        yield device


def awkward(device, *shape):
    x = (noise(device, *shape) * 2).round()
    x[0, 1], x[0, 3], x[1, 0], x[1, 2] = math.nan, math.nan, math.inf, -math.inf
    return x


SHORT = {
    "largest": lambda x: x.sin().topk(3),
    "smallest of columns": lambda x: x.sin().topk(2, 0, largest=False),
    "sorted": lambda x: x.sin().sort(descending=True),
    "summed": lambda x: x.sin().cumsum(1) * 2,
    "counted": lambda x: (x > 0).cumsum(0) + 1,
}


@pytest.mark.parametrize("name", SHORT)
def test_short_rows_run_in_kernels(gpu, name):
    observed = check(SHORT[name], lambda: [noise(gpu, 6, 20, grad=True)], tolerance=1e-5, fuse_single_ops=True)
    assert not observed.in_pytorch() - {"aten.empty_strided.default"}


@pytest.mark.parametrize("descending", [False, True])
def test_ties_and_nan_are_sorted_as_in_eager(gpu, descending):
    observed = check(lambda x: (x + 1).sort(stable=True, descending=descending), lambda: [awkward(gpu, 5, 17)])
    assert not observed.in_pytorch()


def test_long_rows_and_unsorted_results_stay_with_pytorch(gpu):
    observed = check(
        lambda x: (x.sin().cos().sort(), (x[:, :9] * 2).topk(3, sorted=False)), lambda: [noise(gpu, 3, 70)]
    )
    assert observed.in_pytorch() >= {"aten.sort.default", "aten.topk.default"}


def scatters(observed):
    ops = observed.inner_ops("backward")
    return sum(op.target == graph.UPDATE and op.arg("accumulate", True) for op in ops)


def inverse(order):
    result = torch.empty_like(order)
    result[order] = torch.arange(len(order), device=order.device)
    return result


INDICES = {
    "a sort's order": (lambda order: order, 72, 0),
    "its inverse": (inverse, 72, 0),
    "its quotient": (lambda order: order // 4, 18, 0),
    "another sort of it": (lambda order: order.argsort().div(12, rounding_mode="floor"), 6, 0),
    "a quotient that leaves rows out": (lambda order: order // 4, 19, 1),
    "an uneven quotient": (lambda order: order // 5, 15, 1),
    "a remainder": (lambda order: order % 6, 6, 1),
    "a part": (lambda order: order[1:], 72, 1),
    "no inverse": (lambda order: torch.zeros_like(order).index_put([order], order.flip(0) // 2), 72, 1),
}


@pytest.mark.parametrize("name", INDICES)
def test_a_gather_by_a_permutation_has_a_gather_as_its_gradient(device, name):
    index, rows, count = INDICES[name]

    def fn(x, keys):
        return x.sin()[index(keys.sort().indices)].cos()

    assert scatters(check(fn, lambda: (noise(device, rows, 8, grad=True), noise(device, 72)), tolerance=1e-5)) == count


@pytest.mark.parametrize("name", ["a sort's order", "its inverse", "a part"])
@pytest.mark.parametrize(
    "write", [lambda x, at, rows: x.index_copy(0, at, rows), lambda x, at, rows: x.index_put([at], rows)]
)
def test_rows_written_by_a_permutation_are_gathered(device, name, write):
    index, _, count = INDICES[name]

    def fn(x, rows, keys):
        return write(x.cos(), at := index(keys.sort().indices), rows[: len(at)].sin()).exp()

    observed = check(fn, lambda: (*(noise(device, 72, 8, grad=True) for _ in "xy"), noise(device, 72)), tolerance=1e-5)
    ops = observed.inner_ops("forward")
    assert sum(op.target == graph.UPDATE and op.result.layout.rank == 2 for op in ops) == count


@pytest.mark.parametrize(("experts", "dtype"), [(16, torch.uint8), (300, torch.int16), (None, torch.int64)])
def test_a_sort_of_experts_gets_narrow_keys(device, tune, experts, dtype):
    def fn(scores):
        chosen = scores.topk(2).indices if experts else (scores * 1000).long()
        return [each + 1 for each in chosen.flatten().sort(stable=True)]

    tune(max_wide_keys=0)
    observed = check(fn, lambda: [noise(device, 50, experts or 4)], kernels=False)
    assert [node.args[0].layout.dtype for node in observed.nodes() if node.name == "aten.sort.stable"] == [dtype]


@pytest.mark.slow
def test_a_model_with_experts(device):
    settings = {"moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2}
    model = transformer(transformers.Qwen3MoeForCausalLM, True, **settings).to(device, torch.bfloat16)
    tokens = torch.randint(100, (2, 64), device=device)
    with observing() as observed:
        assert (report := fusecut.verify(model, input_ids=tokens, labels=tokens)).ok, report
    assert scatters(observed) <= 1 + model.config.num_hidden_layers
