"""MLPs in chunks of rows, where a budget cannot be met otherwise."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from benchmarks import workloads
from benchmarks.budget_model import allocated_peak
from sweeps.forcing import every_rewrite
from tests.support import check, noise, observing

WIDTH, WIDE = 16, 160


@pytest.fixture(autouse=True)
def small_values_count(tune):
    tune(min_chunked_activation_bytes=1 << 16)
    # As at real sizes, the kernels of different chunks stay apart.
    tune(max_bytes_delayed=1 << 16, max_bundle_bytes=1 << 12)


def arguments(device, dtype=torch.float32):
    shapes = (2, 509, WIDTH), *[(WIDE, WIDTH), (WIDE, WIDTH), (WIDE,), (WIDTH, WIDE)] * 2
    return lambda: [(noise(device, *shape) / 4).to(dtype).requires_grad_() for shape in shapes]


def twice(middle):
    def fn(x, *weights):
        for gate, up, bias, down in weights[:4], weights[4:]:
            x = x + F.linear(middle(F.linear(x, gate, bias), F.linear(x, up)), down)
        return x.float().square().mean()

    return fn


def smallest(fn, *args, **options):
    torch.compiler.reset()
    with pytest.raises(fusecut.BudgetError) as raised:
        fusecut.compile(fn, memory_budget=64, **options)(*args)
    return raised.value.smallest


def matmul_rows(observed):
    return {node.result.layout.sizes[0] for node in observed.nodes() if "mm" in node.name}


def test_a_step_keeps_to_less_than_two_wide_activations(device):
    fn, args = twice(lambda a, b: F.silu(a) * b), arguments(device)()
    budget = smallest(fn, *args)
    assert budget < 2 * 1018 * WIDE * 4
    assert 1018 not in matmul_rows(check(fn, arguments(device), memory_budget=budget))
    compiled = fusecut.compile(fn, memory_budget=budget)
    peak = allocated_peak(lambda: torch.autograd.grad(compiled(*args), args), device)
    assert peak <= 1.05 * (budget + sum(each.nbytes for each in args))


def test_merged_matmuls_in_half_precision(device):
    fn, make_args = twice(lambda a, b: F.gelu(a) * b), arguments(device, torch.bfloat16)
    with every_rewrite(chunk_bytes=1 << 30):
        assert 128 in matmul_rows(check(fn, make_args, memory_budget=smallest(fn, *make_args()), tolerance=2e-2))


def test_a_larger_budget_leaves_it_whole(device):
    assert 128 not in matmul_rows(check(twice(torch.mul), arguments(device), memory_budget="1 GiB"))


@pytest.mark.parametrize(
    "middle",
    [
        lambda a, b: a.roll(1, 1) * b,
        lambda a, b: (a - a.mean(1, keepdim=True)) * b,
        lambda a, b: a * b[:1],
        lambda a, b: a.transpose(0, 1).reshape(b.shape) * b,
        lambda a, b: F.dropout(a * b),
    ],
    ids=["shifted", "centered", "broadcast", "transposed", "random"],
)
@pytest.mark.slow
def test_near_misses(middle, device):
    fn = twice(middle)
    budget = smallest(fn, *arguments(device)(), eager_random=True)
    assert 1018 in matmul_rows(check(fn, arguments(device), memory_budget=budget, eager_random=True))


@pytest.mark.slow
def test_a_whole_model_with_lora(device, monkeypatch):
    monkeypatch.setitem(workloads.SMALL, "intermediate_size", 1024)
    monkeypatch.setitem(workloads.SMALL, "num_hidden_layers", 1)
    model, tokens = (
        workloads.build("lora", small=True, device=device).model,
        torch.randint(500, (1, 200), device=device),
    )

    def loss(tokens):
        return model(input_ids=tokens, labels=tokens).loss

    with every_rewrite(chunk_bytes=1 << 30), torch.autocast(device, torch.bfloat16):
        compiled = fusecut.compile(loss, memory_budget=smallest(loss, tokens))
        with observing() as observed:
            report = fusecut.verify(compiled, tokens)
    assert report.ok, report
    assert 25 in matmul_rows(observed)
