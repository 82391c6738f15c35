"""The memory model against the allocator, and budgets."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusecut
from benchmarks.budget_model import MODELS, Loss, allocated_peak, predicted_and_measured, step_peak
from benchmarks.zoo import ZOO
from fusecut.dialects.ir.graph import Module
from fusecut.dialects.mlir.context import compiling
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.min_cut import min_cut
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import finished_peak, run_pass
from tests.support import noise, observing


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_peak_is_as_predicted_and_below_eager(name, device):
    model, batch = ZOO[name].build(small=True, device=device)
    # Enough rows that activations, and not the libraries' own buffers, make the peak.
    batch = {key: torch.cat([value] * 8) for key, value in batch.items()}
    footprint, measured = predicted_and_measured(model, batch, device)
    assert footprint.peak_with_gradients == pytest.approx(measured, rel=0.05)
    assert measured <= step_peak(Loss(model), model, batch, device)


class Blocks(nn.Module):
    def __init__(self, depth, dropout=0.0):
        super().__init__()
        self.dropout = dropout
        self.blocks = nn.ModuleList(
            nn.ModuleList([nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 128), nn.Linear(128, 32)])
            for _ in range(depth)
        )

    def forward(self, x):
        for norm, project, up, down in self.blocks:
            heads = project(norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
            x = x + F.dropout(down(F.gelu(up(x))), self.dropout)
        return x.square().mean()


def smallest_budget(fn, *args):
    with pytest.raises(Exception, match="smallest possible") as caught:
        fusecut.compile(fn, memory_budget=1000)(*args)
    error = getattr(caught.value, "inner_exception", caught.value)
    assert isinstance(error, fusecut.BudgetError) and f"{error.smallest} bytes" in str(error)
    assert pickle.loads(pickle.dumps(error)).smallest == error.smallest
    torch.compiler.reset()
    return error.smallest


@pytest.mark.slow
def test_smallest_budget_is_met_with_the_same_gradients(device):
    model, x = Blocks(6, dropout=0.1).to(device), noise(device, 32, 64, 32)
    parameters = list(model.parameters())

    def run(budget):
        compiled = fusecut.compile(model, memory_budget=budget)
        torch.manual_seed(1)
        gradients = torch.autograd.grad(compiled(x), parameters)
        peak = allocated_peak(lambda: torch.autograd.grad(compiled(x), parameters), device)
        torch.compiler.reset()
        return gradients, peak - sum(parameter.nbytes for parameter in parameters)

    smallest = smallest_budget(model, x)
    (expected, free), (actual, tight) = run(None), run(smallest)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert tight <= smallest * 1.05 and tight < free / 2


class Captured(BaseException):
    pass


def joint_of(monkeypatch, fn, *args):
    """The input of min-cut, so that many budgets can be tried on one trace."""

    def capture(module, *settings):
        raise Captured(module.functions["joint"])

    with monkeypatch.context() as patch, pytest.raises(Captured) as caught:
        patch.setattr(min_cut, "run", capture)
        fusecut.compile(fn, fullgraph=True)(*args)
    torch.compiler.reset()
    return caught.value.args[0]


def planned(joint, budget):
    module = Module({"joint": joint.copy()})
    with compiling():
        run_pass("min-cut", module, Options(memory_budget=budget))
        peak = finished_peak(module, Options())
    calls = [node.name for node in module.functions["backward"].nodes if node.attrs.get("recomputed")]
    return peak, calls


def smallest_of(joint):
    with pytest.raises(fusecut.BudgetError) as caught:
        planned(joint, 0)
    return caught.value.smallest


def test_a_smaller_budget_never_gives_a_higher_peak(device, monkeypatch):
    joint = joint_of(monkeypatch, Blocks(4).to(device), noise(device, 32, 64, 32))
    smallest, (free, calls) = smallest_of(joint), planned(joint, None)
    assert planned(joint, free) == (free, calls) and not any("mm" in name for name in calls)
    budgets = [smallest + (free - smallest) * step // 10 for step in range(11)]
    peaks, calls = zip(*(planned(joint, budget) for budget in budgets))
    assert list(peaks) == sorted(peaks) and len(set(peaks)) > 5
    assert all(peak <= budget for peak, budget in zip(peaks, budgets))
    assert any("attention" in name for name in calls[0]) and any("mm" in name for name in calls[0])
    with pytest.raises(fusecut.BudgetError):
        planned(joint, smallest - 1)


def test_smallest_budget_grows_as_the_root_of_the_depth(device, monkeypatch):
    def activations(depth):
        layers = nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(16, 16, bias=False), nn.Tanh())))
        x = noise(device, 4096, 16)
        return smallest_of(joint_of(monkeypatch, layers.to(device), x)) / x.nbytes

    for depth in (16, 64):
        assert activations(depth) <= 2.5 * depth**0.5 + 3


def test_budget_applies_to_inference(device):
    def matmul(x):
        return (x @ x).sin().cos() @ x

    x = noise(device, 64, 64)
    assert smallest_budget(matmul, x) == 2 * x.nbytes
    with observing() as observed:
        result = fusecut.compile(matmul, memory_budget="32 KiB")(x)
    torch.testing.assert_close(result, matmul(x), rtol=1e-4, atol=1e-4)
    assert peak_memory.footprint(observed.record.graphs[0].module).peak == 2 * x.nbytes


@pytest.mark.slow
def test_a_budget_holds_as_sizes_grow(device):
    def step(length):
        x = noise(device, 4, length, 32)
        torch._dynamo.mark_dynamic(x, 1)
        return torch.autograd.grad(compiled(x), parameters), torch.autograd.grad(model(x), parameters), x

    model = Blocks(4).to(device)
    parameters, budget = list(model.parameters()), fusecut.explain(model, noise(device, 4, 72, 32)).graphs[0].peak_bytes
    compiled, gradients = fusecut.compile(model, memory_budget=budget), sum(each.nbytes for each in model.parameters())
    plans = []
    with observing() as observed:
        for length in (64, 32, 100, 110, 66):
            ours, eager, x = step(length)
            torch.testing.assert_close(ours, eager)
            peak = allocated_peak(lambda x=x: torch.autograd.grad(compiled(x), parameters), device)
            assert peak <= (budget + gradients) * 1.05
            plans.append(len(observed.record.graphs))
    assert plans == [1, 1, 2, 2, 2]
    with pytest.raises(fusecut.BudgetError):
        step(4000)
    torch.testing.assert_close(*step(50)[:2])


def test_a_plan_after_a_refused_call_is_guarded_against_overlap(device):
    def fn(a, b):
        a.mul_(2)
        return ((a + b) @ b.t()).sum()

    compiled = fusecut.compile(fn, dynamic=True, memory_budget=4096)
    with pytest.raises(fusecut.BudgetError):
        compiled(noise(device, 200, 3), noise(device, 200, 3))
    with observing() as observed:
        for cut in (lambda x: (x[:8], x[:8].clone()), lambda x: (x[:8], x[1:].data)):
            x = noise(device, 9, 3)
            torch.testing.assert_close(compiled(*cut(x.clone())), fn(*cut(x.clone())))
    assert len(observed.record.graphs) == 1


def test_a_plan_after_a_refused_call_is_differentiated_twice(device):
    def fn(x):
        return F.dropout(x @ x.t()).sin().sum()

    def penalty(forward, rows):
        torch.manual_seed(0)
        x = noise(device, rows, 3, grad=True)
        return torch.autograd.grad(torch.autograd.grad(forward(x), x, create_graph=True)[0].square().sum(), x)

    compiled = fusecut.compile(fn, dynamic=True, memory_budget=20000, double_backward=True, eager_random=True)
    with pytest.raises(fusecut.BudgetError):
        penalty(compiled, 400)
    torch.testing.assert_close(penalty(compiled, 8), penalty(fn, 8), rtol=1e-4, atol=1e-3)


class Layer(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 32))

    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(("budget", "plans"), [(9 << 20, 2), (1 << 30, 1)], ids=["tight", "ample"])
def test_layers_that_are_compiled_one_by_one_share_a_budget(budget, plans, device):
    plain, x = nn.Sequential(*(Layer() for _ in range(12))).to(device), noise(device, 512, 32, grad=True)
    model = nn.Sequential(*(fusecut.compile(layer, memory_budget=budget, cuda_graphs=False) for layer in plain))

    def gradient(fn):
        return torch.autograd.grad(fn(x).square().mean(), x)

    with observing() as observed:
        found = [gradient(model) for _ in range(2)]
    torch.testing.assert_close(found, [gradient(plain)] * 2)
    assert len(observed.record.graphs) == plans
    peak = allocated_peak(lambda: gradient(model), device)
    assert 0.75 * budget < peak < 1.05 * budget if plans == 2 else peak > 12 << 20


def test_a_budget_makes_chunks_smaller(device, tune):
    def loss(x, w, labels):
        return F.cross_entropy(x @ w, labels)

    args = noise(device, 512, 8, grad=True), noise(device, 8, 2048), torch.randint(2048, (512,), device=device)
    tune(row_chunk_bytes=8 << 20, chunk_shrink=8)
    budget = smallest_budget(loss, *args)
    assert budget < 2 << 20  # the logits have 4 MiB
    runs = (torch.autograd.grad(fn(*args), args[0]) for fn in (fusecut.compile(loss, memory_budget=budget), loss))
    torch.testing.assert_close(*runs)
