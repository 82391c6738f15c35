"""Whole programs that once differed from eager, and others of the same kinds."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fusecut
from fusecut.frontend.backend import backend
from fusecut.frontend.rewrites import keep_strides, tracing_limits
from sweeps import custom_ops, opinfo
from sweeps.forcing import every_rewrite
from tests import difference_cases as cases
from tests.difference_cases import LOOSE, agree
from tests.support import check, noise, observing

sdpa = F.scaled_dot_product_attention


@pytest.mark.parametrize("name", [*cases.CASES, *cases.CHECKS])
def test_case(name, device):
    with torch.device(device) if device != "cpu" else contextlib.nullcontext(), observing() as observed:
        cases.run(name, fusecut.compile)
    assert observed.record.graphs


def test_an_eager_checkpoint_finds_the_same_variant_when_it_recomputes(device):
    def block(q, k, v, is_text):
        return sdpa(q, k, v, is_text[:, None, None, :]).sin()

    compiled, seen = fusecut.compile(block), []
    inputs = [noise(device, 1, 2, 8, 16, grad=True) for _ in range(3)]
    for length in [5] * 6 + [8] * 4 + [5, 8]:  # padded batches make the masks go unread for a while
        mask = torch.arange(8, device=device)[None] < length
        outputs = checkpoint(compiled, *inputs, mask, use_reentrant=False), block(*inputs, mask)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), inputs) for out in outputs), **LOOSE)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: seen.append(tensor) or tensor, lambda tensor: tensor):
        fusecut.compile(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)(*inputs)
    assert seen and not any(isinstance(tensor, FakeTensor) for tensor in seen)


@pytest.mark.parametrize("use", [torch.clone, lambda x: x * 1, lambda x: torch.cat([x]), lambda x: (x + 1).tanh()])
def test_backward_does_not_look_at_data_that_eagers_leaves_alone(use):
    def scenario(wrap):
        (x,), buffer = cases.leaves((4, 6)), np.ones((4, 6), dtype=np.float32)
        out = wrap(lambda x, data: (x * use(data)).sin())(x, torch.from_numpy(buffer))
        buffer[:] = 7
        return torch.autograd.grad(out.sum(), x)

    agree(scenario, fusecut.compile, **LOOSE)


def test_recomputation_does_not_see_batch_norms_later_statistics(device):
    def scenario(wrap):
        torch.manual_seed(0)
        norm, x = nn.BatchNorm1d(8).to(device), noise(device, 64, 8, grad=True)
        out = wrap(lambda x: (x - norm.running_mean).sin())(x)
        norm(x.detach() + 5)
        return torch.autograd.grad(out.sum(), x)

    agree(scenario, fusecut.compile, **LOOSE)


@pytest.mark.parametrize("of", ["a weight", "a result"])
def test_a_clone_shields_backward(of, device):
    def fn(x, weight):
        hidden = x @ weight.clone()
        return hidden, hidden.clone().sin()

    def scenario(wrap):
        torch.manual_seed(0)
        x, weight = noise(device, 8, 8, grad=True), noise(device, 8, 8, grad=True)
        hidden, out = wrap(fn)(x, weight)
        (weight if of == "a weight" else hidden).detach().zero_()
        return torch.autograd.grad(out.sum(), (x, weight))

    agree(scenario, fusecut.compile, **LOOSE)


def test_a_write_to_a_reshaped_result_that_is_saved_raises(device):
    def fn(x, weight):
        logits = F.linear(x, weight)
        return logits, logits.sin()

    for run in (fn, fusecut.compile(fn)):
        logits, out = run(noise(device, 2, 4, 8, grad=True), noise(device, 8, 8))
        logits.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


UNUSED = {
    "merged matmuls": lambda x, a, b: ((x @ a).sin(), (x @ b).sin()),
    "NaN in the other": lambda x, a, b: ((x @ a).sin(), (x @ (b * torch.nan)).sin()),
    "views": lambda x, a, b: ((x * a).t(), (x * b)[1:]),
    "zero slope": lambda x, a, b: ((x * a).sign(), (b - b).sqrt().floor() + (b - b).sqrt() ** 0),
    "one of a split": lambda x, a, b: (torch.cat([x * a, b]).chunk(2)[0] * 2, b * 3),
    "custom function": lambda x, a, b: [each.sin() for each in custom_ops.Crossed.apply(x * a, b.cos())],
    "injected gradient": lambda x, a, b: (custom_ops.Injected.apply(x * a, b.cos())[0] + 1, b * 3),
    "injected gradient that forward could mask": lambda x, a, b: (
        custom_ops.Injected.apply(b * 2, (x @ a).relu())[0] + 1,
        (x @ b).sin(),
    ),
    "graph break": lambda x, a, b: ((x * a, b.abs().sqrt(), torch._dynamo.graph_break())[0] + 1, b * 3),
}


@pytest.mark.parametrize("name", UNUSED)
def test_unused_results_give_eagers_gradients(name, device):
    compiled, args = fusecut.compile(UNUSED[name]), [noise(device, 16, 16, grad=True) for _ in range(3)]
    for used in (0, 1):
        with every_rewrite(), torch.autocast(device, torch.bfloat16):
            results = compiled(*args)[used], UNUSED[name](*args)[used]
        ours, eager = (torch.autograd.grad(result.sum(), args, allow_unused=True) for result in results)
        assert [gradient is None for gradient in ours] == [gradient is None for gradient in eager]
        torch.testing.assert_close(ours, eager, rtol=5e-2, atol=2e-1, equal_nan=True)


def test_an_earlier_graph_gets_no_gradient_from_a_later_one_that_has_none(device):
    x, weight = (noise(device, 8, grad=True) for _ in range(2))
    hidden = fusecut.compile(lambda weight: (weight - weight).sqrt())(weight)
    fusecut.compile(lambda x, hidden: (x.sin().sum(), hidden * 2))(x, hidden)[0].backward()
    assert weight.grad is None and x.grad is not None


def test_every_pointwise_op_that_is_traced_in_another_order_is_known():
    def operands(count):
        orders = torch.rand(5, 3, 4).permute(1, 2, 0), torch.rand(3, 4, 5), torch.rand(4, 1)
        return [orders[:1]] if count == 1 else [orders[:2], orders[1::-1], orders[::-2]]

    for op in opinfo.database().values():
        count = {"UnaryUfuncInfo": 1, "BinaryUfuncInfo": 2}.get(type(op).__name__)
        is_known = op.name.rpartition(".")[2] in (
            *keep_strides.MISORDERED,
            "div",
            "rrelu",
            "frexp",
        ) or op.name.startswith("jiterator")
        for args in operands(count) if count and not is_known and op.supports_dtype(torch.float32, "cpu") else ():
            with (
                contextlib.suppress(TypeError),
                FakeTensorMode() as mode,
                torch._dispatch.python.enable_python_dispatcher(),
            ):
                traced = op.op(*map(mode.from_tensor, args))
                with torch.utils._python_dispatch._disable_current_modes():
                    assert traced.stride() == op.op(*args).stride(), op.name


def test_misordered_ops_keep_eagers_strides(device):
    def fn(a, b, column):
        binary = a.xlogy(b), torch.logical_and(column, a), torch.ldexp(column, a), a.copysign(b) // b
        return *binary, F.logsigmoid(a), checkpoint(torch.copysign, a, b, use_reentrant=False)

    check(fn, lambda: [noise(device, 5, 3, 4).permute(1, 2, 0), noise(device, 3, 4, 5).abs(), noise(device, 4, 1)])


@pytest.mark.parametrize("value", [0.1, 1000.1, 1e12])
def test_norms_of_constant_data(value, device):
    def fn(x):
        rows = F.layer_norm(x, x.shape[1:]), F.instance_norm(x), x.var(-1), x.std((0, 2))
        return *rows, F.batch_norm(x, None, None, training=True)

    results = fusecut.compile(fn, fuse_single_ops=True)(torch.full((7, 3, 771), value, device=device))
    assert all(not result.any() for result in results)


@pytest.mark.parametrize("dropout", [F.dropout, F.dropout2d, F.alpha_dropout])
def test_a_write_through_idle_dropout_reaches_its_input(dropout, device):
    def inner(x):
        dropout(x, 0.5, False).add_(1)
        return x * 2

    check(lambda x: inner(x) + checkpoint(inner, x.sin(), use_reentrant=False), lambda: [noise(device, 2, 3, 4, 4)])


@pytest.mark.parametrize("wrap", [fusecut.compile, lambda model: torch.compile(model, backend=backend)])
def test_hooks_that_come_and_go(wrap):
    def scenario(wrap):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh())), torch.ones(4)
        compiled = wrap(model)
        seen = [compiled(x)]
        for register in (model[1][0].register_forward_pre_hook, model[0].register_forward_pre_hook):
            with register(lambda module, args: args[0] * 3):
                seen.append(compiled(x))
            seen.append(compiled(x))
        return seen

    agree(scenario, wrap)


def test_a_hook_in_another_module_that_shares_the_compiled_code():
    plain, hooked = (nn.Sequential(nn.ModuleDict({"it's \n": nn.Tanh()})) for _ in range(2))
    hooked[0]["it's \n"].register_forward_hook(lambda module, args, out: out * 0.5)
    compiled, x = fusecut.compile(lambda model, x: model[0]["it's \n"](x) + 1), torch.ones(4)
    torch.testing.assert_close([compiled(plain, x), compiled(hooked, x)], [x.tanh() + 1, x.tanh() / 2 + 1])


def test_a_float16_gradient_overflows_as_in_eager(device):
    layer, x = nn.Linear(64, 64, bias=False).to(device), noise(device, 256, 64).abs()
    for run in (layer, fusecut.compile(layer)):
        with every_rewrite(), torch.autocast(device, torch.float16):
            out = run(x)
        assert torch.autograd.grad(out, layer.weight, torch.full_like(out, 2048))[0].isinf().all()


@pytest.fixture
def unwarned():
    tracing_limits.warn_once.cache_clear()


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(lambda grad: None)])
def test_a_hook_that_misses_uses_inside_the_graph_warns_once(watch, unwarned):
    def fn(x):
        hidden = x.sin()
        return hidden.cos().sum(), hidden, x.exp()

    compiled = fusecut.compile(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for watched, count in ((2, 0), (1, 1), (1, 1)):
            results = compiled(noise("cpu", 8, grad=True))
            watch(results[watched])
            results[0].backward()
            assert sum("also used inside" in str(each.message) for each in caught) == count


@pytest.mark.parametrize("training", [False, True])
def test_a_write_inside_a_checkpoint_warns(training, unwarned):
    norm = nn.BatchNorm1d(8).train(training)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fusecut.compile(lambda x: checkpoint(norm, x, use_reentrant=False))(noise("cpu", 4, 8, grad=True))
    assert sum("inside a checkpoint" in str(each.message) for each in caught) == training
