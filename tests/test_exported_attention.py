"""Attention in exported modules, which runs in blocks of queries."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention

import fusecut
from tests.support import noise
from tests.test_export import Exported, check


@pytest.fixture(autouse=True)
def one_tile_in_a_block(tune):
    tune(block_scores=(1, 1))


def runs_in_blocks(path):
    return b"fusecut_attention_block" in path.read_bytes()


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def operands(device, length):
    return tuple(noise(device, 2, heads, length, 8, grad=True) for heads in (4, 2, 2))


def test_any_length_runs_and_no_scores_are_saved(device, tmp_path):
    shapes = ({2: Dim("length")},) * 3
    exported = check(causal, operands(device, 20), tmp_path, device, dynamic_shapes=shapes)
    exported.assert_matches(causal, operands(device, 300))
    assert runs_in_blocks(exported.path)
    assert max(exported[file.stem].numel() for file in exported.data.glob("saved*")) < 300 * 300


def test_written_out_with_a_learned_bias(device, tmp_path):
    def fn(q, k, v, bias):
        return (30 * torch.tanh(q @ k.mT / 30) + bias).softmax(-1) @ v

    args = [noise(device, 2, 2, length, 8, grad=True) for length in (128, 70, 70)]
    assert runs_in_blocks(check(fn, (*args, noise(device, 2, 128, 70, grad=True)), tmp_path, device).path)


def test_flex_attention(device, tmp_path):
    def fn(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score - (i - j).abs() / 16, enable_gqa=True)

    exported = check(fn, tuple(each.detach() for each in operands(device, 100)), tmp_path, device)
    assert runs_in_blocks(exported.path)


def test_backward_drops_what_forward_dropped(device, tmp_path):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25)

    q, k = (noise(device, 1, 2, 130, 130, grad=True) for _ in range(2))
    v = torch.eye(130, device=device).repeat(1, 2, 1, 1).requires_grad_()
    tangent = noise(device, 1, 2, 130, 130)
    exported = Exported(fn, (q, k, v), tmp_path, device, training=True).run(tangent0=tangent)
    is_kept = exported["output0"].to(device) != 0
    assert runs_in_blocks(exported.path) and abs(is_kept.float().mean() - 0.75) < 0.01
    assert not is_kept[0, 0].equal(is_kept[0, 1]) and not is_kept[..., :64, :].equal(is_kept[..., 64:128, :])
    output = ((q @ k.mT / 130**0.5).softmax(-1) * is_kept / 0.75) @ v
    gradients = torch.autograd.grad(output, (q, k, v), tangent)
    exported.assert_has({"output0": output} | {f"grad.input{n}": each for n, each in enumerate(gradients)})


def test_blocks_compile_for_cuda(tmp_path):
    fusecut.export(causal, operands("cpu", 200), tmp_path / "m.vmfb", training=True)
    assert runs_in_blocks(tmp_path / "m.vmfb")


def test_scores_are_stored_with_a_warning_where_a_block_needs_too_many_buffers(device, tmp_path):
    def fn(q, k, v, *biases):
        return sum(biases, q @ k.mT).softmax(-1) @ v

    args = [noise(device, 1, 2, 80, 8) for _ in range(3)] + [noise(device, 80, 80) for _ in range(16)]
    with pytest.warns(UserWarning, match="stores its scores"):
        assert not runs_in_blocks(check(fn, tuple(args), tmp_path, device).path)
