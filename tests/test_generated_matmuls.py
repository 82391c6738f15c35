"""Matmuls with their epilogues in one kernel: on a Hopper GPU, or else on the emulator."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers

import fusecut
from fusecut.codegen.backends.matmul.schedule import Schedule
from fusecut.codegen.host import stopwatch
from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.target import for_gpu
from tests.simt_matmul import emulated_matmuls
from tests.support import assert_same_call, check, observing

ROWS, DEPTH, COLUMNS = 300, 72, 208
TOLERANCE = 2e-2


@pytest.fixture
def generating(device, tune):
    """Whatever the backend can run, it gets."""
    tune(min_root_gain=-1.0, min_lone_gain=1e9, max_sum_shares=1)
    if device == "cpu":
        with emulated_matmuls():
            yield
    elif for_gpu(torch.device(device)).gpu.matmul_pipeline:
        yield
    else:
        pytest.skip("this GPU leaves its matmuls to the library")


pytestmark = pytest.mark.usefixtures("generating")


def arguments(device, *shapes, dtype=torch.bfloat16, grad=False):
    """The factors are small integers over 8, so that their product is exact in any order."""

    def make():
        return [(torch.randint(-3, 4, shape) / 8).to(device, dtype).requires_grad_(grad) for shape in shapes]

    return make


def generated(observed):
    return [name for name in observed.launches if name.startswith("fusecut_matmul")]


def in_the_library(observed):
    return [node for node in observed.nodes() if node.target in graph.MATMULS]


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def rotated(y, angles, size):
    first, second = (y := y.unflatten(-1, (-1, size))).chunk(2, -1)
    angles = angles[:, None, :size]
    return y * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


# Of the product, a matrix of its size, and a row.
EPILOGUES = {
    "activation": lambda y, m, r: F.gelu(y),
    "kept": lambda y, m, r: (y, F.gelu(y)),
    "residual in float32": lambda y, m, r: (y * r).float() + m,
    "swiglu": lambda y, m, r: swiglu(y),
    "swiglu, kept": lambda y, m, r: (y, swiglu(y)),
    "two results side by side": lambda y, m, r: torch.cat([y * m, y.sigmoid()], -1),
    "column sums": lambda y, m, r: (z := y * m.sigmoid(), z.float().sum(0)),
    "row sums": lambda y, m, r: (y * m).float().sum(-1),
    "logsumexp": lambda y, m, r: (y, y.float().logsumexp(-1)),
    "logsumexp with masked tiles": lambda y, m, r: (
        y.float().masked_fill(torch.arange(COLUMNS, device=y.device) < 200, -torch.inf).logsumexp(-1)
    ),
    "heads outside": lambda y, m, r: (y + 1).view(3, -1, 13, 16).transpose(1, 2).contiguous(),
}
REFUSED = {
    "norm": lambda y, m, r: F.layer_norm(y, [COLUMNS]) + m,
    "transposed": lambda y, m, r: (y + 1).T.contiguous(),
    "interleaved": lambda y, m, r: y[:, ::2] * y[:, 1::2] + 1,
    "some rows": lambda y, m, r: y[1:].exp() + 1,
    "some columns": lambda y, m, r: y[:, :64].exp() + 1,
    "flipped": lambda y, m, r: y.flip(0) + m,
    "as an index": lambda y, m, r: r[y.abs().long() + 1] + m,
}


@pytest.mark.parametrize("name", EPILOGUES | REFUSED)
@pytest.mark.slow_after(10)
def test_epilogues(name, device):
    def fn(x, w, m, r):
        return (EPILOGUES | REFUSED)[name](x @ w.T, m, r)

    shapes = (ROWS, DEPTH), (COLUMNS, DEPTH), (ROWS, COLUMNS), (COLUMNS,)
    observed = check(fn, arguments(device, *shapes), tolerance=TOLERANCE)
    assert len(generated(observed)) == (name in EPILOGUES) != len(in_the_library(observed))


@pytest.mark.parametrize("columns", [128, 192, 256])
@pytest.mark.parametrize("order", ["NT", "NN", "TT", "TN"])
def test_orders_and_tiles(order, columns, device, tune):
    if device == "cpu" and order != "TN":
        pytest.skip("the emulator has no main loop")
    tune(tile_columns=(columns,))

    def fn(x, w, bias):
        return torch.addmm(bias, x.T if order[0] == "T" else x, w.T if order[1] == "T" else w).relu() * 2

    shapes = [shape[:: -1 if letter == "T" else 1] for shape, letter in zip([(520, 200), (200, 408)], order)]
    assert generated(check(fn, arguments(device, *shapes, (408,), dtype=torch.float16)))


@pytest.mark.parametrize(("size", "columns"), [(64, 192), (128, 128), (128, 256), (16, 128)])
def test_rotary_embeddings(size, columns, device, tune):
    tune(tile_columns=(columns,))
    make = arguments(device, (100, DEPTH), (384, DEPTH), (100, 128))
    assert generated(check(lambda x, w, angles: rotated(x @ w.T, angles, size), make, tolerance=TOLERANCE))


def merged(y, angles, size, ends=(256, 384)):
    """Queries, keys and values."""
    query, key, value = y.tensor_split(ends, -1)
    return rotated(query, angles, size), rotated(key, angles, size), value * 2


@pytest.mark.parametrize(
    ("size", "columns", "ends"), [(64, 128, (256, 384)), (32, 192, (192, 384)), (128, 256, (256, 512))]
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.slow_after(2)
def test_each_stretch_of_columns_has_its_own_epilogue(size, columns, ends, transposed, device, tune):
    def fn(x, w, bias, angles):
        return merged(torch.addmm(bias, x, w.T if transposed else w), angles, size, ends)

    tune(tile_columns=(columns,))
    weight = (DEPTH, width := ends[-1] + 72)[:: -1 if transposed else 1]
    observed = check(fn, arguments(device, (100, DEPTH), weight, (width,), (100, 128)), tolerance=TOLERANCE)
    assert len(generated(observed)) == 1 and not in_the_library(observed)
    assert [len(node.results) for node in observed.nodes() if node.root] == [3]


NO_STRETCHES = {
    "inside a tile": lambda y, angles: merged(y, angles, 64, (320, 384)),
    "overlapping": lambda y, angles: (y[:, :384] + 1, y[:, 256:] * 2),
    "a gap": lambda y, angles: (y[:, :128] + 1, y[:, 256:] * 2),
    "other rows": lambda y, angles: (y[1:, :128] + 1, y[:, 128:] * 2),
    "a reduction": lambda y, angles: (y[:, :128].float().sum(-1), y[:, 128:] * 2),
    "also returned": lambda y, angles: (y, *merged(y, angles, 64)),
}


@pytest.mark.parametrize("name", NO_STRETCHES)
def test_near_misses_of_stretches(name, device):
    make = arguments(device, (100, DEPTH), (512, DEPTH), (100, 128))
    observed = check(lambda x, w, r: NO_STRETCHES[name](x @ w.T, r), make, tolerance=TOLERANCE, fuse_single_ops=True)
    assert len(observed.launches) > len(generated(observed))


@pytest.mark.slow
def test_a_llama_rotates_in_its_merged_matmul(device, tune):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)
    tokens = torch.randint(64, (2, 40), device=device)
    tune(min_copied_out_bytes=0)
    with emulated_matmuls(has_tensor_cores=True) if device == "cpu" else nullcontext(), observing() as observed:
        assert (report := fusecut.verify(model, input_ids=tokens, labels=tokens)).ok, report
    *_, last = (node for node in observed.nodes("forward") if node.root and node.root.result.layout.sizes == (80, 512))
    assert sorted(each.layout.numel for each in last.results) == [80 * 128, 80 * 128, 80 * 256]


def test_batches(device):
    def fn(x, w, shared):
        return (x @ w).tanh() * 2, torch.bmm(x, shared.expand(3, -1, -1)).float().sum((0, 1))

    observed = check(fn, arguments(device, (3, 70, 24), (3, 24, 64), (24, 64)), tolerance=TOLERANCE)
    assert len(generated(observed)) == 2


def test_a_thin_matmul_joins_the_sum(device):
    def fn(x, w, down, up):
        return torch.addmm((x @ down.T) @ up.T, x, w.T)

    make = arguments(device, (ROWS, DEPTH), (COLUMNS, DEPTH), (16, DEPTH), (COLUMNS, 16))
    observed = check(fn, make, tolerance=TOLERANCE)
    assert len(generated(observed)) == len(in_the_library(observed)) == 1


@pytest.mark.parametrize(("limit", "kernels"), [(1 << 30, 1), (ROWS * DEPTH, 0)])
def test_large_factors_do_not_wait_for_the_next_matmul_of_a_sum(limit, kernels, device, tune):
    def fn(x, y, first, second, w):
        return torch.addmm((x @ first) @ w, y @ second, w)

    tune(max_bytes_delayed=limit)
    make = arguments(device, (ROWS, 8), (ROWS, 8), (8, DEPTH), (8, DEPTH), (DEPTH, COLUMNS))
    assert len(generated(check(fn, make, tolerance=TOLERANCE, kernels=False))) == kernels


def test_a_matrix_as_the_summand(device):
    make = arguments(device, (ROWS, COLUMNS), (ROWS, DEPTH), (DEPTH, COLUMNS))
    assert generated(check(lambda m, x, w: torch.addmm(m, x, w).abs() + 1, make))


def test_an_mlp_with_dropout_trains_as_without_epilogues(device, tune):
    def fn(x, w, bias, v):
        return F.dropout(F.gelu(F.linear(x, w, bias)), 0.25) @ v

    make = arguments(device, (ROWS, DEPTH), (COLUMNS, DEPTH), (COLUMNS,), (COLUMNS, 64), grad=True)
    runs = []
    for gain in (-1.0, 1e9):
        tune(min_root_gain=gain)
        torch.compiler.reset()
        torch.manual_seed(0)
        with observing() as observed:
            result = fusecut.compile(fn)(*(args := make()))
            runs.append((result, torch.autograd.grad(result.square().sum(), args)))
        assert len(generated(observed)) == (2 if gain < 0 else 0)
    torch.testing.assert_close(*runs, rtol=TOLERANCE, atol=TOLERANCE)


def test_other_numbers_of_rows_compile_nothing(device):
    def fn(x, w):
        return (y := (x @ w.T).sigmoid()), y.float().sum((0, 1))

    compiled = fusecut.compile(fn)
    x, w = arguments(device, (2, 40, DEPTH), (COLUMNS, DEPTH))()
    torch._dynamo.mark_dynamic(x, 1)
    compiled(x, w)
    with torch.compiler.set_stance("fail_on_recompile"), observing() as observed:
        for length in (3, 301):
            make = arguments(device, (2, length, DEPTH), (COLUMNS, DEPTH))
            assert_same_call(compiled, fn, make, rtol=TOLERANCE, atol=TOLERANCE)
    assert len(generated(observed)) == 2


def test_a_misaligned_operand(device):
    def fn(x, w):
        return (x @ w).abs() + 1

    compiled, (x, w) = fusecut.compile(fn), arguments(device, (ROWS * DEPTH + 1,), (DEPTH, COLUMNS))()
    with observing() as observed:
        for start in (0, 1):
            given = x[start : start + ROWS * DEPTH].view(ROWS, DEPTH)
            assert torch.equal(compiled(given, w), fn(given, w))
    assert len(generated(observed)) == 2


def test_explain_shows_the_kernel_or_why_there_is_none(device):
    x, w = arguments(device, (ROWS, DEPTH + 4), (DEPTH, COLUMNS))()
    aligned, odd = (fusecut.explain(lambda x: (x @ w).abs() + 1, each) for each in (x[:, 4:].clone(), x[:, 4:]))
    assert [each.name for each in aligned.kernels] == ["fusecut_matmul_abs_add"] and not aligned.refusals
    assert "its matmul stays in the library, as the rows of a factor do not start on 16 bytes" in " ".join(
        odd.text().split()
    )


@pytest.mark.parametrize(
    "end", [lambda y: y, lambda y: y.float() * 2, lambda y: (y.relu(), y.float().sum(0))], ids=["none", "cast", "sums"]
)
@pytest.mark.parametrize("batch", [(), (2,)], ids=["one", "batch"])
@pytest.mark.slow_after(3)
def test_a_sum_of_many_terms_is_split(end, batch, device, tune, monkeypatch):
    tune(min_lone_gain=-1.0, max_sum_shares=3, min_share_terms=64)
    monkeypatch.setattr(Schedule, "seconds", lambda self: 1e-9 / self.shares)
    observed = check(lambda x, w: end(x.mT @ w), arguments(device, (*batch, 264, 72), (*batch, 264, 136)))
    kernels = observed.record.graphs[0].programs["forward"].kernels.values()
    assert [each.variants.schedule.shares for each in kernels if "matmul" in each.name] == [3]


@pytest.mark.parametrize("shares", [1, 2])
def test_a_gradient_in_float32(shares, device, tune, monkeypatch):
    tune(min_lone_gain=-1.0, max_sum_shares=shares, min_share_terms=64)
    monkeypatch.setattr(Schedule, "seconds", lambda self: 1e-9 / self.shares)
    x, w = arguments(device, (ROWS, DEPTH), (COLUMNS, DEPTH))()
    tangent, w = arguments(device, (ROWS, COLUMNS))()[0], w.float().requires_grad_()
    with emulated_matmuls(has_tensor_cores=True) if device == "cpu" else nullcontext(), observing() as observed:
        fusecut.compile(lambda x, w: F.linear(x, w.bfloat16()))(x, w).backward(tangent)
    assert torch.equal(w.grad, tangent.float().T @ x.float())
    assert [bool(node.root) for node in observed.nodes("backward")] == [True]


ENDS = {"uneven": [10, 280, 290, 600], "empty groups": [0, 0, 600, 600], "rows left over": [256, 257, 300, 512]}


@pytest.mark.parametrize("ends", ENDS)
def test_experts_gather_their_tokens_and_fuse_their_activation(ends, device):
    def fn(x, w, order, ends):
        y = F.grouped_mm(x[order // 2], w.mT, offs=ends)
        return swiglu(y).masked_fill((torch.arange(len(y), device=y.device) >= ends[-1])[:, None], 0)

    def make():
        ends_ = torch.tensor(ENDS[ends], dtype=torch.int32, device=device)
        return *arguments(device, (ROWS, DEPTH), (4, 256, DEPTH))(), torch.randperm(2 * ROWS).to(device), ends_

    observed = check(fn, make, tolerance=TOLERANCE)
    assert len(observed.launches) == len(generated(observed)) == len(observed.nodes()) == 1


def test_experts_train(device):
    def fn(x, up, down):
        ends = torch.tensor(ENDS["uneven"], dtype=torch.int32, device=device)
        return F.grouped_mm(swiglu(F.grouped_mm(x, up.mT, offs=ends)), down.mT, offs=ends) * 2

    observed = check(fn, arguments(device, (600, DEPTH), (4, 128, DEPTH), (4, 72, 64), grad=True), tolerance=5e-2)
    assert len(generated(observed)) == 3


LEFT_FACTORS = {
    "rows": lambda x, order: x[order],
    "rows of a batch": lambda x, order: x.view(3, -1, DEPTH)[:, order[:50] % 100].flatten(0, 1),
    "rows under a mask": lambda x, order: x[order].masked_fill(order[:, None] > 99, 0),
    "masked elements": lambda x, order: x[order].masked_fill(order[:DEPTH] > 99, 0),
    "scaled rows": lambda x, order: x[order] * 2,
    "columns": lambda x, order: x[:, order[:DEPTH] % DEPTH],
    "misaligned rows": lambda x, order: x.flatten()[4:-68].view(-1, DEPTH)[order % 299],
}


@pytest.mark.parametrize("name", LEFT_FACTORS)
def test_only_whole_aligned_rows_are_gathered_while_they_load(name, device):
    def make():
        return *arguments(device, (ROWS, DEPTH), (DEPTH, COLUMNS))(), torch.randperm(ROWS).to(device)

    observed = check(lambda x, w, order: (LEFT_FACTORS[name](x, order) @ w).abs() + 1, make)
    assert len(observed.nodes()) == 1 + (not name.startswith("rows"))


@pytest.mark.parametrize("library_seconds", [1, 9])
def test_max_autotune_takes_what_is_timed_fastest_and_keeps_it(library_seconds, device, tune, monkeypatch):
    tune(max_timed_loss=1e9, timed_launches=1, tile_columns=(128, 192))
    timed, measure = [], stopwatch.seconds

    def seconds(group, target, as_one_kernel):
        timed.append(measure(group, target, as_one_kernel))
        return {(128, 1): 8, (192, 1): 7}.get(group.attrs.get(attr.SCHEDULE), 1 if as_one_kernel else library_seconds)

    monkeypatch.setattr(stopwatch, "seconds", seconds)
    for is_cached in (False, True):
        torch.compiler.reset()
        timed.clear()
        make = arguments(device, (40, DEPTH), (DEPTH, COLUMNS))
        observed = check(lambda x, w: (x @ w).abs() + 1, make, mode="max-autotune")
        assert [x.attrs[attr.SCHEDULE] for x in observed.nodes() if x.root] == [(192, 1)] * (library_seconds == 9)
        assert all(timed) and bool(timed) != is_cached
