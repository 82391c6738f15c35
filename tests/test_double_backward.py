"""Gradients of gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusecut
from tests.support import noise, observing


def gradient(result, x):
    return torch.autograd.grad(result.sum(), x, create_graph=True)[0]


def penalty(model, x):
    scores = model(x)
    return scores.mean() + (gradient(scores, x).flatten(1).norm(dim=1) - 1).square().mean()


def residual(model, x):
    """Burgers' equation, whose second derivative makes backward one of third order."""
    u = model(x)
    first = gradient(u, x)
    return (first[:, 0] + u[:, 0] * first[:, 1] - 0.01 * gradient(first[:, 1], x)[:, 1]).square().mean()


def assert_trains_alike(make_model, loss_of, shapes, device, **tolerances):
    runs = []
    with observing() as observed:
        for wrap in (fusecut.compile(double_backward=True, fullgraph=True), lambda model: model):
            torch.manual_seed(0)
            wrapped = wrap(model := make_model().to(device))
            losses = [loss_of(wrapped, noise(device, *shape, grad=True)) for shape in shapes]
            sum(losses).backward()
            runs.append((losses, [each.grad for each in model.parameters()], model.state_dict(), noise(device, 3)))
    torch.testing.assert_close(*runs, **tolerances)
    assert len(observed.record.graphs) > 1 and observed.launches and not observed.record.reasons


def mlp(*middle):
    return nn.Sequential(nn.Linear(2, 16), nn.SiLU(), *middle, nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))


@pytest.mark.slow
def test_a_gradient_penalty_with_changing_batches(device):
    assert_trains_alike(lambda: mlp(nn.LayerNorm(16)), penalty, [(8, 2), (9, 2), (11, 2)], device)


def test_a_physics_informed_loss(device):
    assert_trains_alike(mlp, residual, [(8, 2)], device)


def test_backward_uses_forwards_random_numbers(device):
    assert_trains_alike(lambda: mlp(nn.Dropout(0.5)), residual, [(8, 2)] * 2, device)


def test_buffers_are_written_once(device):
    def critic():
        convolution = nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 4, 3))
        return nn.Sequential(convolution, nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True), nn.Flatten(), nn.Linear(16, 1))

    assert_trains_alike(critic, penalty, [(3, 2, 4, 4)], device, rtol=1e-4, atol=1e-4)


def test_forwards_autocast_and_attention_backend_hold_in_backward(device):
    class Attention(nn.Linear):
        def forward(self, x):
            return F.scaled_dot_product_attention(super().forward(x), x, x).tanh() * 2

    def loss_of(model, x):
        with torch.autocast(device, torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            result = model(x)
        return gradient(result, x).square().mean()

    assert_trains_alike(lambda: Attention(8, 8), loss_of, [(1, 2, 4, 8)], device, rtol=0.05, atol=0.01)


def test_gradgradcheck(device):
    def fn(x, y, unused):
        return (x @ y).sin() * y.sum(), (x.square() + 1).log(), x.argmax()

    args = [noise(device, 3, 3, grad=True, dtype=torch.float64) for _ in range(3)]
    compiled = fusecut.compile(fn, double_backward=True)
    assert torch.autograd.gradcheck(compiled, args) and torch.autograd.gradgradcheck(compiled, args)


def test_an_input_that_is_made_from_another(device):
    def second_derivative(fn):
        return gradient(gradient(fn(x, x.exp()), x), x)

    x, fn = noise(device, 5, grad=True), lambda x, y: (x * y).sin()
    torch.testing.assert_close(second_derivative(fusecut.compile(fn, double_backward=True)), second_derivative(fn))


def test_a_second_backward_is_still_an_error():
    loss = fusecut.compile(lambda x: x.sin().cos().sum(), double_backward=True)(noise("cpu", 4, grad=True))
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_results_that_share_memory_run_uncompiled():
    x, fn = noise("cpu", 4, grad=True), lambda x: (y := x.sin() * x, y[1:])
    with observing() as observed:
        runs = [gradient(gradient(run(x)[1], x), x) for run in (fusecut.compile(fn, double_backward=True), fn)]
    torch.testing.assert_close(*runs)
    assert "shares memory" in observed.record.reasons[0]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, tangent):
        return 2 * tangent * ctx.saved_tensors[0]


def test_a_custom_function_is_refused():
    x = noise("cpu", 4, grad=True)
    with pytest.raises(RuntimeError, match=r"custom `autograd\.Function`"):
        gradient(fusecut.compile(lambda x: Square.apply(x.sin()), double_backward=True)(x), x)


@pytest.mark.parametrize("fn", [lambda x: x.sin() * 2, lambda x: (x @ x.new_ones(4, 4).tril()).sin() * 2])
def test_without_the_option_the_error_names_it(fn):
    x = noise("cpu", 4, grad=True)
    first = gradient(fusecut.compile(fn)(x), x)
    torch.testing.assert_close(first, gradient(fn(x), x))
    with pytest.raises(RuntimeError, match="double_backward=True"):
        (x.sum() + first.sum()).backward()


def test_a_compiled_step_that_differentiates_twice(device):
    def step(model, x):
        return torch.autograd.grad(penalty(model, x), list(model.parameters()))

    model, x = mlp().to(device), noise(device, 8, 2, grad=True)
    torch.testing.assert_close(fusecut.compile(step, double_backward=True)(model, x), step(model, x))


@pytest.fixture
def traced_calls():
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        yield


class WrittenOut(nn.Linear):
    def forward(self, x):
        return x + (super().forward(x) @ x.mT).softmax(-1) @ x.tanh()


@pytest.mark.parametrize(
    ("make_model", "loss_of", "shape"),
    [(mlp, residual, (8, 2)), (lambda: nn.Sequential(*(WrittenOut(4, 4) for _ in range(3))), penalty, (1, 2, 4, 4))],
    ids=["physics", "repeated attention"],
)
def test_a_loss_that_calls_grad_is_one_graph(make_model, loss_of, shape, device, traced_calls):
    model, x = make_model().to(device), noise(device, *shape, grad=True)
    with observing() as observed:
        losses = [each(model, x) for each in (fusecut.compile(loss_of, fullgraph=True), loss_of)]
        gradients = [torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True) for loss in losses]
    torch.testing.assert_close(*zip(losses, gradients), rtol=1e-3, atol=1e-3)
    assert len(observed.record.graphs) == 1 and observed.launches and not observed.record.reasons


def test_a_traced_call_of_grad_follows_its_inputs_histories_and_hooks(traced_calls):
    def slope(x, y):
        return gradient((x * y).sin(), x.contiguous())

    compiled, x, y = fusecut.compile(slope, fullgraph=True), noise("cpu", 4, grad=True), noise("cpu", 4, grad=True)
    hooked = noise("cpu", 4, grad=True)
    hooked.register_hook(lambda tangent: tangent * 3)
    for args, is_compiled in (((x, y), True), ((y.exp(), y), True), ((x, x.exp()), False), ((hooked, y), False)):
        with observing() as observed:
            torch.testing.assert_close(compiled(*args), slope(*args))
        assert bool(observed.launches) == is_compiled != bool(observed.record.reasons)


def test_a_traced_call_of_grad_refuses_a_custom_function(traced_calls):
    with pytest.raises(RuntimeError, match=r"custom `autograd\.Function`"):
        fusecut.compile(lambda x: gradient(Square.apply(x.sin()), x) * x, fullgraph=True)(noise("cpu", 4, grad=True))


@pytest.mark.parametrize("double_backward", [False, True])
def test_a_vectorized_jacobian(device, double_backward):
    def fn(x, weight):
        hidden = torch.nn.functional.dropout((x @ weight).tanh(), 0.25)
        return hidden * x, hidden.sum()

    args, jacobians = (noise(device, 3, 4), noise(device, 4, 4)), []
    for run in (fn, fusecut.compile(fn, eager_random=True, double_backward=double_backward)):
        torch.manual_seed(0)
        with observing() as observed:
            jacobians.append(torch.autograd.functional.jacobian(run, args, vectorize=True))
    torch.testing.assert_close(*jacobians)
    assert len(observed.launches) > 13


def test_the_gradient_of_a_vectorized_jacobian(device):
    def fn(x):
        return x.sin().exp() * x.sum()

    def gradient(run):
        jacobian = torch.autograd.functional.jacobian(run, x, vectorize=True, create_graph=True)
        return torch.autograd.grad(jacobian.square().sum() + x.sum(), x)

    x = noise(device, 4, grad=True)
    torch.testing.assert_close(gradient(fusecut.compile(fn, double_backward=True)), gradient(fn))
    with pytest.raises(RuntimeError, match="double_backward=True"):
        gradient(fusecut.compile(fn))


def test_batched_gradients_do_not_repeat_a_write():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.save_for_backward(count)
            return x.sin()

        @staticmethod
        def backward(ctx, tangent):
            ctx.saved_tensors[0].add_(1)
            return tangent * 2, None

    x, count = torch.ones(3, requires_grad=True), torch.zeros(2)
    y = fusecut.compile(lambda x: Counted.apply(x, count) * x, fullgraph=True)(x)
    with pytest.raises(RuntimeError, match="would repeat a write"):
        torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)


@pytest.mark.parametrize("change", [lambda buffer: buffer.data.add_(1), lambda buffer: buffer.add_(1)])
def test_a_buffer_is_read_as_it_was_in_forward(change, device):
    def slope(wrap):
        shift, x = torch.ones(4, device=device), torch.linspace(-1, 1, 4, device=device, requires_grad=True)
        y = wrap(lambda x: (x + shift).tanh())(x)
        change(shift)
        return gradient(y, x)

    torch.testing.assert_close(slope(fusecut.compile(double_backward=True)), slope(lambda fn: fn))


@pytest.mark.parametrize("before", [lambda x: x, torch.exp])
@pytest.mark.parametrize("tool", ["hessian", "hvp", "vhp", "jvp", "unused"])
def test_without_the_option_no_second_derivative_is_zero(tool, before):
    compiled, x = fusecut.compile(lambda x: (x.sin() * x).softmax(-1).square().sum()), noise("cpu", 3, grad=True)
    with pytest.raises(RuntimeError, match="double_backward=True"):
        if tool == "unused":
            torch.autograd.grad(gradient(compiled(hidden := before(x)), hidden).sum(), hidden, allow_unused=True)
        else:
            vectors = [x.detach()] * (tool != "hessian")
            getattr(torch.autograd.functional, tool)(lambda x: compiled(before(x)), x, *vectors)
