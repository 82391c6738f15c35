"""What the default cut saves, with the gradients checked against eager."""

import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusecut
from fusecut.dialects.ir import signature
from tests.support import check, noise, observing

ROWS, WIDTH = 32, 64
FULL, STATISTIC = ((ROWS, WIDTH), torch.float32), ((ROWS, 1), torch.float32)
recompute = partial(checkpoint, use_reentrant=False)


def saved(observed):
    """The positions of the saved inputs, and the sorted sizes and dtypes of the other saved tensors."""
    forward = observed.record.graphs[-1].module.functions["forward"]
    values = signature.results(forward).saved_tensors
    values = [value for value in values if value.kind == "tensor"]
    inputs = [forward.args.index(value) for value in values if value.node is None]
    return inputs, sorted(((value.layout.sizes, value.layout.dtype) for value in values if value.node), key=str)


def recomputed(observed, name):
    ops = observed.inner_ops("backward")
    return sum(name in op.name for op in ops if op.attrs.get("recomputed"))


def arguments(device, *shapes):
    return lambda: [noise(device, *shape, grad=True) for shape in shapes]


def with_weights(device, count):
    return lambda: (
        [noise(device, ROWS, WIDTH, grad=True)]
        + [(noise(device, WIDTH, WIDTH) / 8).requires_grad_() for _ in range(count)]
    )


def test_pointwise_chain_saves_only_its_input(device):
    assert saved(check(lambda x: x.sin().cos().tanh().sin(), arguments(device, (ROWS, WIDTH)))) == ([0], [])


def test_bias_gelu_saves_only_its_inputs(device):
    observed = check(lambda x, b: F.gelu(x + b), arguments(device, (ROWS, WIDTH), (WIDTH,)), tolerance=1e-4)
    assert saved(observed) == ([0, 1], [])


def test_softmax_saves_its_result(device):
    assert saved(check(lambda x: (x * 0.5).softmax(-1), arguments(device, (ROWS, WIDTH)))) == ([], [FULL])


def test_swiglu_saves_the_two_matmuls_and_not_the_activation(device):
    observed = check(lambda x, a, b, c: (F.silu(x @ a) * (x @ b)) @ c, with_weights(device, 3), tolerance=1e-4)
    assert saved(observed) == ([0, 1, 2, 3], [FULL, FULL])
    assert observed.ops("backward")["fusecut.group"] == 1


def test_dropout_residual_layer_norm_saves_one_tensor_bits_and_a_statistic(device):
    def block(x, residual, weight, mask=None):
        dropped = F.dropout(x, 0.5) if mask is None else x * mask * 2
        return F.layer_norm(residual + dropped, (WIDTH,), weight)

    args = arguments(device, (ROWS, WIDTH), (ROWS, WIDTH), (WIDTH,))()
    tangent = noise(device, ROWS, WIDTH)
    with observing() as observed:
        result = fusecut.compile(block)(*args)
    gradients = torch.autograd.grad(result, args, tangent)
    expected = block(*args, mask=gradients[0] != 0)
    torch.testing.assert_close((result, gradients), (expected, torch.autograd.grad(expected, args, tangent)))
    assert saved(observed) == ([2], [((ROWS * WIDTH // 8,), torch.uint8), STATISTIC, FULL])


def test_log_softmax_of_half_logits_is_not_saved(device):
    def loss(x, weight, target):
        return ((x @ weight).float().log_softmax(-1) * target).sum()

    def make():
        halves = [noise(device, *shape, grad=True, dtype=torch.bfloat16) for shape in [(ROWS, 8), (8, WIDTH)]]
        return [*halves, noise(device, WIDTH)]

    assert saved(check(loss, make, tolerance=0.05))[1] == [STATISTIC, STATISTIC, ((ROWS, WIDTH), torch.bfloat16)]


def test_residual_stream_is_not_recomputed_from_earlier_layers(device):
    def model(x, *weights):
        for weight in weights:
            x = x + (x.sin().bfloat16() @ weight.bfloat16())
        return x

    observed = check(model, with_weights(device, 5), tolerance=0.1)
    assert saved(observed)[1].count(FULL) == 4 and not recomputed(observed, "add")


def test_overwritten_input_is_saved_as_a_copy(device):
    def step(x, state):
        result = x * state.sin()
        state.add_(1)
        return result

    observed = check(step, lambda: [noise(device, ROWS, WIDTH, grad=True), noise(device, ROWS, WIDTH)], kernels=False)
    assert saved(observed) == ([], [FULL])


def test_overwritten_input_that_needs_a_gradient(device):
    def step(x):
        result = x.clone().sin()
        x.mul_(2)
        return result

    leaf = noise(device, ROWS, WIDTH, grad=True)
    fusecut.compile(step)(leaf * 1).sum().backward()
    torch.testing.assert_close(leaf.grad, leaf.detach().cos())


def test_frozen_parameter_costs_no_matmul(device):
    def make():
        return [noise(device, ROWS, WIDTH, grad=True), noise(device, WIDTH, WIDTH)]

    observed = check(lambda x, w: x.sin().cos() @ w, make, tolerance=1e-4)
    assert observed.ops("backward")["aten.mm.default"] == 1


def two_layers(x, first, second):
    return ((x @ first).tanh() @ second).sigmoid()


def test_checkpoint_saves_only_its_inputs(device):
    observed = check(lambda *args: recompute(two_layers, *args).sum(0), with_weights(device, 2), tolerance=1e-4)
    assert saved(observed) == ([0, 1, 2], []) and recomputed(observed, "mm") == 2


def test_consecutive_checkpoints_save_what_passes_between_them(device):
    def model(x, a, b):
        for _ in range(3):
            x = recompute(two_layers, x, a, b) * 2
        return x

    assert saved(check(model, with_weights(device, 2), tolerance=1e-4)) == ([0, 1, 2], [FULL, FULL])


def test_nested_checkpoints(device):
    def outer(x, a, b):
        return (recompute(two_layers, (x @ a).sin(), a, b) @ b).sin()

    observed = check(lambda *args: recompute(outer, *args), with_weights(device, 2), tolerance=1e-4)
    assert saved(observed) == ([0, 1, 2], [])


def test_selective_checkpoint(device):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op == torch.ops.aten.tanh.default else CheckpointPolicy.MUST_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    observed = check(
        lambda *args: recompute(two_layers, *args, context_fn=contexts), with_weights(device, 2), tolerance=1e-4
    )
    assert saved(observed) == ([0, 1, 2], [FULL])
    assert (recomputed(observed, "mm"), recomputed(observed, "tanh")) == (1, 0)


@pytest.mark.parametrize("eager_random", [False, True])
def test_checkpointed_dropout_keeps_its_mask(device, eager_random):
    compiled = fusecut.compile(lambda x: recompute(lambda y: F.dropout(y.exp(), 0.5), x), eager_random=eager_random)
    x = noise(device, ROWS, WIDTH, grad=True)
    with observing() as observed:
        result = compiled(x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], result)
    assert saved(observed) == ([0], [])


def test_checkpointed_attention_with_dropout_keeps_its_numbers(device):
    def attend(q, v):
        return F.scaled_dot_product_attention(q.sin(), q, v * 2, dropout_p=0.5)

    q, v = (noise(device, 2, 2, 16, 16, grad=True) for _ in range(2))
    result = fusecut.compile(lambda q, v: recompute(attend, q, v))(q, v).sum()
    # The result is linear in the values, whatever the mask, but only under the same mask.
    torch.testing.assert_close((torch.autograd.grad(result, v)[0] * v).sum(), result, rtol=1e-3, atol=1e-3)


@pytest.fixture
def layers(device):
    args = with_weights(device, 2)()
    expected = torch.autograd.grad(two_layers(*args).sum(), args)
    return fusecut.compile(two_layers), args, partial(torch.testing.assert_close, expected, rtol=1e-4, atol=1e-4)


def test_retain_graph(layers):
    compiled, args, assert_gradients = layers
    loss = compiled(*args).sum()
    for retain in (True, True, False):
        assert_gradients(torch.autograd.grad(loss, args, retain_graph=retain))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_saved_tensor_hooks_see_each_saved_tensor_and_backward_frees_it(layers):
    compiled, args, assert_gradients = layers
    copies = []

    def pack(tensor):
        copies.append(weakref.ref(copy := tensor.detach().clone()))
        return copy

    with observing() as observed, torch.autograd.graph.saved_tensors_hooks(pack, lambda copy: copy):
        loss = compiled(*args).sum()
    assert sum(copy() is not None for copy in copies) == sum(map(len, saved(observed)))
    assert_gradients(torch.autograd.grad(loss, args))
    assert not any(copy() is not None for copy in copies)


def test_save_on_cpu(layers, device):
    compiled, args, assert_gradients = layers
    with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
        loss = compiled(*args).sum()
    assert_gradients(torch.autograd.grad(loss, args))


@pytest.mark.parametrize(("policy", "binds"), [(None, False), (CheckpointPolicy.MUST_RECOMPUTE, True)])
def test_under_a_budget_a_plain_checkpoint_is_a_hint(policy, binds, device):
    def fn(x, w):
        contexts = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
        for _ in range(4):
            settings = {"context_fn": contexts} if policy else {}
            x = checkpoint(lambda x: ((x @ w).tanh() @ w).tanh(), x, use_reentrant=False, **settings)
        return x.sum()

    def recomputed(**options):
        torch.compiler.reset()
        observed = check(
            fn,
            lambda: [noise(device, 256, 16, grad=True), noise(device, 16, 16, grad=True) / 4],
            tolerance=1e-3,
            **options,
        )
        return sum("recomputed" in node.attrs for node in observed.nodes("backward") if "mm" in node.name)

    assert recomputed() == 5 and recomputed(memory_budget="1 GiB") == 5 * binds


def test_a_checkpoint_with_a_float_that_varies_saves_only_its_inputs(device):
    def fn(x, weight, scale):
        return checkpoint(lambda x: (((x @ weight) * scale).sin() @ weight.t()).cos(), x, use_reentrant=False)

    args = noise(device, 64, 8, grad=True), noise(device, 8, 256, grad=True), 0.3
    result = fusecut.compile(fn, dynamic=True)(*args)
    assert max(each.numel() for each in result.grad_fn.saved_tensors) == 8 * 256
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), args[:2]) for x in (result, fn(*args))), atol=1e-3, rtol=1e-3
    )
