"""Generated attention: on the emulator, and on a GPU with each matrix instruction that it has."""

import math
import shutil
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusecut
from fusecut.codegen.backends.attention import schedule
from fusecut.codegen.backends.attention.formulas import Formulas
from fusecut.codegen.iree import compiler
from fusecut.codegen.kernel.kernel import Kernel
from fusecut.dialects.attention import ops
from fusecut.dialects.ir import graph
from fusecut.dialects.target import H100, Target, assuming, for_gpu
from fusecut.dialects.tuning import Tuning
from fusecut.frontend.backend import compile_graph
from fusecut.pipelines.options import Options
from fusecut.runtime.cuda import ptx_and_shared_bytes
from sweeps import attention as sweep
from tests.simt_attention import emulated_tensor_cores
from tests.support import assert_same_call, check, noise, observing

pytestmark = pytest.mark.filterwarnings("error::fusecut.codegen.kernel.kernel.KernelWarning")
FORWARD = "fusecut_attention_forward"
HALF = torch.bfloat16


@pytest.fixture
def cores(device, monkeypatch):
    """The device, with tensor cores."""
    if device == "cuda":
        yield device
        return
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *args: None)  # it allows no gradients on the CPU
    with emulated_tensor_cores():
        yield device


def matrices(device, length=70, size=16, heads=1, grad=True):
    return [noise(device, 1, heads, length, size, grad=grad, dtype=HALF) for _ in range(3)]


def window(q, width=20):
    n = torch.arange(q.shape[-2], device=q.device)
    return (n[:, None] >= n) & (n[:, None] - n < width)


def windowed(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, window(q))


def stores_no_scores(observed):
    return FORWARD in observed.launches and not {str(step) for step in ops.STEPS} & observed.ops().keys()


@pytest.mark.parametrize("seed", [0, 2, 5, 9, 11, 14])
@pytest.mark.slow_after(2)
def test_random_attention_matches_float64(cores, seed):
    sweep.check(sweep.random_case(seed, is_small=cores == "cpu"), cores)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("seed", range(20, 26))
def test_the_portable_schedule_on_any_gpu(seed):
    gpu = replace(for_gpu(torch.device("cuda")).gpu, matrix_instruction="mma")
    with assuming(Target(gpu)):
        sweep.check(sweep.random_case(seed, is_small=False), "cuda")


@pytest.mark.parametrize("fill", ["replace finite", "add finite"])
@pytest.mark.slow_after(1)
def test_a_row_whose_keys_all_have_a_finite_fill_attends_to_all_of_them(cores, fill):
    sweep.check(sweep.Case("written out", "left padding", fill=fill, heads=(1, 1), seed=3), cores)


def test_a_row_without_keys_is_nan_where_it_is_written_out(cores):
    def fn(q, k, v):
        return (q @ k.mT).tanh().masked_fill(~window(q).tril(-1), -math.inf).softmax(-1) @ v

    assert stores_no_scores(check(fn, lambda: matrices(cores, grad=False), tolerance=3e-2))


@pytest.mark.parametrize("sizes", [(1e2, 1e2), (1e3, 1e3), (1e5, 1e5), (1, 1e9)], ids=str)
def test_very_large_scores_in_full_tiles(cores, sizes):
    """Against float64, since PyTorch's own fused kernels may overflow here. Some rows stay small."""

    def fn(q, k, v):
        mask = torch.where(window(q, 150), 0, -math.inf).to(q.dtype)  # for cuDNN, eager makes a boolean one finite
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)

    q, k, v = matrices(cores, 192)
    q.data[..., 100:170, :] *= sizes[0]
    k.data *= sizes[1] if sizes[0] > 1 else torch.where(torch.arange(192, device=cores) == 70, sizes[1], 1)[:, None]
    tangent, found = noise(cores, *v.shape, dtype=HALF), []
    with observing() as observed:
        for run, dtype in ((fusecut.compile(fn), HALF), (fn, torch.float64)):
            out = run(*(args := [each.to(dtype) for each in (q, k, v)]))
            of_query, _, of_value = torch.autograd.grad(out, args, tangent.to(dtype))
            found.append([out.double(), of_value.double()])
            assert of_query.isfinite().all()
    assert stores_no_scores(observed)
    assert all((ours - exact).norm() < 1e-2 * exact.norm() for ours, exact in zip(*found))


def test_empty_tiles_are_not_read(cores):
    q, k, v = matrices(cores, 192, grad=False)
    expected = windowed(q, k, v)
    v[:, :, :64] = math.nan
    torch.testing.assert_close(fusecut.compile(windowed)(q, k, v)[:, :, 128:], expected[:, :, 128:], atol=2e-2, rtol=0)


def test_more_tiles_than_one_look_at_the_marks_covers(cores):
    def fn(q, k, v, kept):
        return F.scaled_dot_product_attention(q, k, v, kept[None])

    def args():
        n = torch.arange(70 * 64, device=cores)
        q, k, v = (noise(cores, 1, 1, length, 16, dtype=HALF) for length in (64, len(n), len(n)))
        return q, k, v, (n < 3) | (n > 68 * 64 + 5)

    assert stores_no_scores(check(fn, args, tolerance=2e-2))


def bloom(q, k, v, slopes):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = slopes.baddbmm(q, k.transpose(1, 2), beta=1.0, alpha=0.25).view(1, 2, 70, 70)
    weights = (scores + torch.where(window(q), 0, -1e9).to(HALF)).softmax(-1, dtype=torch.float32).to(HALF)
    return torch.bmm(weights.view(2, 70, 70), v)


def by_einsum(q, k, v, slopes):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.transpose(1, 2), k.transpose(1, 2)) / 4 + slopes
    return torch.einsum("bhqk,bhkd->bqhd", scores.masked_fill_(~window(q), -math.inf).softmax(-1), v)


def checkpointed(q, k, v, slopes):
    mask = window(q)
    return checkpoint(lambda *x: F.scaled_dot_product_attention(*x, mask).sin(), q, k, v, use_reentrant=False)


@pytest.mark.parametrize("fn", [bloom, by_einsum, checkpointed])
@pytest.mark.slow
def test_other_spellings(cores, fn):
    observed = check(fn, lambda: [*matrices(cores, heads=2), noise(cores, 2, 1, 70, dtype=HALF)], tolerance=6e-2)
    assert stores_no_scores(observed)


def test_a_new_length_compiles_nothing_and_gradients_repeat(cores):
    compiled = fusecut.compile(windowed, dynamic=True)
    with observing() as observed:
        for length in (70, 131):
            args = matrices(cores, length)
            first, second = (torch.autograd.grad(compiled(*args).square().sum(), args) for _ in range(2))
            assert all(map(torch.equal, first, second))
    (graph,) = observed.record.graphs
    kernels = [kernel for program in graph.programs.values() for kernel in program.kernels.values()]
    assert [len(kernel.variants.made[()]) for kernel in kernels if kernel.name == FORWARD] == [1]


def test_a_short_first_batch_gets_the_kernels_too(cores):
    compiled = fusecut.compile(dropping, dynamic=True)
    with observing() as observed:
        compiled(*matrices(cores, 9)).sum().backward()
    assert stores_no_scores(observed)
    assert stores_no_scores(check(windowed, lambda: matrices(cores, 9), tolerance=3e-2, dynamic=True))


def test_heads_that_fill_part_of_an_instruction(cores):
    sweep.check(sweep.Case(sizes=(40, 24), heads=(1, 1), lengths=(70, 70)), cores)


def dropping(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, window(q), dropout_p=0.25)


def test_dropout_draws_the_same_mask_in_each_kernel_as_on_whole_matrices(cores):
    args, results = matrices(cores, 100, heads=2), []
    for without in ((), ("form-attention",)):
        torch.compiler.reset()
        torch.manual_seed(1)
        with observing() as observed:
            output = torch.compile(dropping, backend=partial(compile_graph, options=Options(without=without)))(*args)
            results.append([output, *torch.autograd.grad(output, args, args[0].detach())])
        assert stores_no_scores(observed) == (not without)
    torch.testing.assert_close(*results, atol=6e-2, rtol=2e-2)


def test_dropout_keeps_each_weight_independently(cores):
    q = torch.zeros(2, 2, 64, 64, dtype=HALF, device=cores)
    v = torch.eye(64, dtype=HALF, device=cores).expand_as(q).contiguous()
    compiled = fusecut.compile(lambda q, v: F.dropout((q @ q.mT).tanh().softmax(-1), 0.25) @ v * 64)
    with observing() as observed:
        weights = torch.stack([compiled(q, v) for _ in range(3)]).float()
    assert stores_no_scores(observed)
    torch.testing.assert_close(weights.unique().tolist(), [0.0, 4 / 3], atol=1e-2, rtol=0)
    dropped = weights == 0
    assert abs(dropped.float().mean() - 1 / 4) < 0.01
    for dim, shift in [(0, 1), (1, 1), (2, 1), *((dim, shift) for dim in (3, 4) for shift in (1, 2, 8, 16))]:
        assert abs((dropped & dropped.roll(shift, dim)).float().mean() - 1 / 16) < 0.01


def test_eager_random_keeps_eagers_dropout(cores):
    args = matrices(cores)
    outputs = []
    for fn in (dropping, fusecut.compile(dropping, eager_random=True)):
        torch.manual_seed(1)
        outputs.append(fn(*args))
    torch.testing.assert_close(*outputs, atol=3e-2, rtol=2e-2)


def capped(q, k):
    return (q @ k.mT).tanh()


def under_a_chosen_kernel(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return windowed(q, k, v)


def cut_off(q, k, v):
    scores = capped(q, k)
    with torch.no_grad():
        weights = scores.softmax(-1)
    return weights @ v


NEAR_MISSES = {
    "weights are returned": lambda q, k, v: ((p := capped(q, k).softmax(-1)) @ v, p),
    "scores are returned": lambda q, k, v: ((s := capped(q, k)).softmax(-1) @ v, s),
    "softmax over queries": lambda q, k, v: capped(q, k).softmax(-2) @ v,
    "scores are transposed": lambda q, k, v: capped(q, k).transpose(2, 3).softmax(-1) @ v,
    "two matmuls": lambda q, k, v: (capped(q, k) + k @ v.mT).softmax(-1) @ v,
    "float32": lambda q, k, v: windowed(q.float(), k.float(), v.float()),
    "few queries": lambda q, k, v: capped(q[:, :, :8], k).softmax(-1) @ v,
    "odd heads": lambda q, k, v: capped(q[..., :12], k[..., :12]).softmax(-1) @ v,
    "no mask and no gradient": lambda *args: F.scaled_dot_product_attention(*(each.detach() for each in args)),
    "a chosen kernel": under_a_chosen_kernel,
    "no_grad between": cut_off,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay_as_they_are(cores, name):
    observed = check(lambda *args: NEAR_MISSES[name](*args), lambda: matrices(cores), kernels=False, tolerance=6e-2)
    assert not any("attention" in launch for launch in observed.launches)


def test_steps_that_no_kernel_can_join_run_on_whole_matrices(cores):
    def fn(q, k, v):
        return flex_attention.flex_attention(q, k, v, lambda s, b, h, i, j: torch.special.i0e(s))

    def reference(q, k, v):
        return (torch.special.i0e(q.float() @ k.float().mT / 4).softmax(-1) @ v.float()).to(HALF)

    args = matrices(cores)
    with observing() as observed:
        ours, theirs = (torch.autograd.grad(f(*args).square().sum(), args) for f in (fusecut.compile(fn), reference))
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=2e-2)
    assert str(ops.SCORES) in observed.ops()


@pytest.mark.parametrize(
    ("shape", "look_up", "is_summed"),
    [
        ((2, 70, 70), lambda table, h, i, j: table[h, i, j], True),
        ((70, 2, 70), lambda table, h, i, j: table[j, h, i], True),
        ((2, 80, 80), lambda table, h, i, j: table[h, i, j], False),
        ((70, 70, 70), lambda table, h, i, j: table[i, i, j], False),
        ((2, 70, 70), lambda table, h, i, j: table[h, i, j].mul_(2), False),
    ],
    ids=["in order", "permuted", "larger", "diagonal", "written"],
)
@pytest.mark.slow
def test_the_gradient_of_a_bias_for_each_score_needs_no_scatter(cores, shape, look_up, is_summed):
    def fn(q, k, v, table):
        return flex_attention.flex_attention(q, k, v, lambda s, b, h, i, j: s + look_up(table, h, i, j))

    def reference(q, k, v, table):
        h, n = torch.arange(2, device=cores), torch.arange(70, device=cores)
        bias = look_up(table, h[:, None, None], n[:, None], n)
        return ((q.float() @ k.float().mT / 4 + bias).softmax(-1) @ v.float()).to(HALF)

    args = [*(noise(cores, 2, 2, 70, 16, grad=True, dtype=HALF) for _ in range(3)), noise(cores, *shape, grad=True)]
    with observing() as observed:
        ours, theirs = (torch.autograd.grad(f(*args).square().sum(), args) for f in (fusecut.compile(fn), reference))
    torch.testing.assert_close(ours, theirs, atol=6e-2, rtol=2e-2)
    ops = observed.inner_ops()
    assert stores_no_scores(observed) and any(op.target == graph.UPDATE for op in ops) != is_summed


@pytest.mark.parametrize("length", [128, 136])
def test_the_gradient_of_a_bias_is_zero_in_empty_tiles(cores, length):
    def fn(q, k, v, bias):
        return (q @ k.mT / 4 + bias).masked_fill(~window(q), -torch.inf).softmax(-1) @ v

    args = [*matrices(cores, length), noise(cores, length, length, grad=True, dtype=HALF)]
    with observing() as observed:
        results = fusecut.compile(fn)(*args), fn(*(each.double() for each in args))
        torch.full_like(args[3], torch.nan)  # the allocator may hand this memory out again
        ours, exact = (torch.autograd.grad(result.float().square().sum(), args) for result in results)
    # Eager rounds each score to bfloat16 and the kernels do not, so the reference is float64, and the error a norm.
    assert all((found - wanted).float().norm() < 2e-2 * wanted.float().norm() for found, wanted in zip(ours, exact))
    assert stores_no_scores(observed) and not ours[-1][~window(args[0])].any()


def test_hopper_leaves_to_the_library_the_inference_that_is_known_to_be_causal(cores, monkeypatch):
    for each in schedule.CORES.values():
        monkeypatch.setattr(each, "rivals_the_library", True)

    def generates(fn, grad=False, **options):
        args = [*matrices(cores, grad=grad), window(torch.empty(70, 1, device=cores), 70)]
        with observing() as observed:
            torch.testing.assert_close(fusecut.compile(fn, **options)(*args), fn(*args), atol=2e-2, rtol=2e-2)
        return FORWARD in observed.launches

    assert not generates(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True))
    assert not generates(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, window(q, 70)))
    assert generates(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask))
    assert generates(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True), dynamic=True)
    assert generates(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True), grad=True)


SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False, "initializer_range": 0.2}


@pytest.mark.parametrize("kind", ["packed", "padded", "capped", "sinks"])
@pytest.mark.slow
def test_whole_models_match_eager_and_mark_their_tiles_once_for_each_mask(cores, kind):
    config = transformers.LlamaConfig(**SMALL)
    if kind == "capped":
        config = transformers.Gemma2Config(**SMALL, sliding_window=30, attn_implementation="eager")
    if kind == "sinks":
        experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
        config = transformers.GptOssConfig(**SMALL, **experts, sliding_window=30)
    model = transformers.AutoModelForCausalLM.from_config(config).to(cores).train()
    ids, n = torch.randint(64, (1, 80), device=cores), torch.arange(80, device=cores)[None]
    inputs = {"position_ids": n % 33} if kind == "packed" else {"attention_mask": (n < 70).long()}

    def step(fn):
        with torch.autocast(cores, HALF):
            loss = fn(input_ids=ids, labels=ids, **inputs).loss
        return loss, torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    with observing() as observed:
        (loss, gradient), (eager_loss, eager_gradient) = step(fusecut.compile(model)), step(model)
    assert abs(loss - eager_loss) < 2e-2 and (gradient - eager_gradient).norm() < 4e-2 * eager_gradient.norm()
    assert stores_no_scores(observed)
    assert observed.launches.count("fusecut_attention_marks") == 1 + (kind in ("capped", "sinks"))
    assert not any(
        value.layout.sizes[-2:] == (80, 80) for node in observed.nodes() for value in node.results if value.layout
    )


@pytest.mark.parametrize(
    ("instruction", "size", "fn"), [("wgmma", 80, dropping), ("wgmma", 128, windowed), ("mma", 64, dropping)]
)
def test_the_kernels_assemble(instruction, size, fn, monkeypatch):
    monkeypatch.setattr(Kernel, "prepare", lambda self: None)
    monkeypatch.setattr(Kernel, "__call__", lambda self, *args: None)
    with emulated_tensor_cores(), observing() as observed:
        fusecut.compile(fn)(*matrices("cpu", size=size)).sum().backward()
    kernels = [kernel for program in observed.record.graphs[0].programs.values() for kernel in program.kernels.values()]
    problems = [
        kernel.variants.problem for kernel in kernels if "attention_" in kernel.name and "marks" not in kernel.name
    ]
    assert len(problems) == 3
    for problem in problems:
        formulas = Formulas(
            problem, Target(cpu=replace(H100, matrix_instruction=instruction), tuning=Tuning(min_pipelined_length=64))
        )
        for dispatch in schedule.make_variant("attention", problem, formulas, {}).dispatches:
            ptx, _ = ptx_and_shared_bytes(compiler.wait(dispatch.source, Target().architecture))
            assert (b"wgmma.mma_async" if instruction == "wgmma" else b"mma.sync") in ptx or "maps" in dispatch.name
            assert (b"tensormap" in ptx) == (size == 128 and "key_gradient" not in problem.named)
            if shutil.which("ptxas"):
                command = ["ptxas", "-arch=sm_90a", "-o", "/dev/null", "-"]
                subprocess.run(command, input=ptx, check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("seed", range(30, 54))
def test_any_heads_and_lengths_through_tma(seed, tune):
    tune(min_pipelined_length=1, max_narrow_head=0)
    sweep.check(sweep.random_case(seed, is_small=False), "cuda")


@pytest.mark.slow
def test_the_gradient_of_a_table_in_flex_attention_is_a_kernel(cores):
    def fn(q, k, v, table):
        return flex_attention.flex_attention(q, k, v, lambda score, b, h, i, j: score + table[h, i - j + 72])

    def plain(q, k, v, table):
        n = torch.arange(72, device=cores)
        return (q @ k.mT / 4 + table[:, n[:, None] - n + 72]).softmax(-1) @ v

    args, tangent = [*matrices(cores, 72, heads=2), noise(cores, 2, 144, grad=True, dtype=HALF)], noise(cores, 72, 16)
    with observing() as observed:
        runs = [torch.autograd.grad((each(*args) * tangent).sum(), args) for each in (fusecut.compile(fn), plain)]
    torch.testing.assert_close(*runs, rtol=5e-2, atol=5e-2)
    assert stores_no_scores(observed) and not any("scatter" in op or "index_put" in op for op in observed.ops())


def test_a_bias_gathered_from_a_table_for_each_query_is_made_once(cores):
    def fn(q, k, v):
        n = torch.arange(q.shape[-2], device=q.device)
        bias = (q @ k[..., :9, :].mT).gather(-1, (n[:, None] - n).clamp(-4, 4).add(4).expand(1, 1, -1, -1))
        return ((q @ k.mT + bias) / 4).softmax(-1) @ v

    observed = check(fn, lambda: matrices(cores), tolerance=5e-2)
    inside = (op for node in observed.nodes() if node.target == "fusecut.attention" for op in node.body.nodes)
    assert stores_no_scores(observed) and all(op.target != torch.ops.aten.gather.default for op in inside)


@pytest.mark.parametrize(
    "form", [lambda mask: mask, lambda mask: mask[None].mT.contiguous().mT], ids=["3-d", "strided"]
)
def test_a_row_of_large_negative_numbers_keeps_eagers_gradient(form, device):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    def make():
        mask = torch.zeros(2, 8, 8, device=device)
        mask[1, -1] = -1e9
        return [*(noise(device, 3, 2, 8, 16, grad=True) for _ in range(3)), form(mask)]

    assert_same_call(fusecut.compile(fn), fn, make, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("samples", "is_deterministic"), [(2, False), (2, True), (1, False)])
@pytest.mark.slow_after(1)
def test_a_table_that_samples_share_gets_its_gradient_without_the_scores(samples, is_deterministic, cores, tune):
    def fn(q, k, v, table):
        n = torch.arange(q.shape[-2], device=q.device)
        bias = table[(n[:, None] - n).clamp(-4, 4) + 4].permute(2, 0, 1)
        return ((q @ k.mT / 4 + bias).masked_fill(n > n[:, None], -math.inf)).softmax(-1) @ v

    def make():
        return [noise(cores, *shape, grad=True, dtype=HALF) for shape in [(samples, 2, 70, 16)] * 3 + [(9, 2)]]

    tune(min_summed_score_bytes=0)
    torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
    try:
        observed = check(fn, make, tolerance=0.15)  # each entry sums up to 4,000 gradients that eager has rounded
    finally:
        torch.use_deterministic_algorithms(False)
    largest = max(value.layout.numel for node in observed.nodes() for value in node.results if value.layout)
    assert stores_no_scores(observed) and largest == (2 if is_deterministic else 1) * 2 * 70 * 70
