"""The numbers that compiled programs draw, and what becomes of PyTorch's generators."""

import copy
import math
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusecut
from benchmarks.zoo import ZOO
from fusecut.codegen.backends.loops import backend
from fusecut.codegen.kernel import philox
from fusecut.dialects.ir import graph
from fusecut.dialects.memo import Memo
from fusecut.dialects.scalar import random_ops
from fusecut.frontend.backend import compile_graph
from fusecut.frontend.importer import eager_dropout
from fusecut.pipelines.options import Options
from fusecut.runtime import random_ops_in_pytorch, rng
from fusecut.runtime.graphs.capture import Capture
from tests import simt
from tests.support import noise, observing
from tests.test_regions import NESTINGS, assert_replays, drop, positive, recompute, region, smallest_budget

WORD = 0xFFFFFFFF
# Counter, key and result, from the known-answer tests of Random123.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([WORD] * 4, [WORD] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def reference_philox(counter, key):
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second & WORD, first >> 32 ^ d ^ high, first & WORD
        low, high = low + 0x9E3779B9 & WORD, high + 0xBB67AE85 & WORD
    return [a, b, c, d]


def as_state(words, device):
    return torch.tensor(words, dtype=torch.uint32, device=device).view(torch.int64)


def generator_state(device):
    return rng.generator_of(torch.device(device)).get_state()


def needs_cuda(device):
    if device != "cuda":
        pytest.skip("only CUDA has graphs and a Philox generator")


def drawn_words(count, state, monkeypatch):
    """Modulo 2**32, `randint` gives the words of its second stream unchanged."""
    monkeypatch.setattr(rng, "next_state", lambda device: state)
    with observing() as observed:
        words = fusecut.compile(lambda: torch.randint(1 << 32, (count,), device=state.device), fullgraph=True)()
    assert observed.launches
    return words.tolist()


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_kernel_gives_the_known_answers(counter, key, expected, device, monkeypatch):
    def starting_at_the_counter(b, number, base, stream, original=philox.stream_counter):
        words = original(b, number, base, 0)
        return [b.arith("xori", words[0], counter[0]), b.arith("xori", words[1], counter[1]), *words[2:]]

    assert reference_philox(counter, key) == expected
    monkeypatch.setattr(philox, "stream_counter", starting_at_the_counter)
    monkeypatch.setattr(backend, "shared_variants", Memo(16))  # no other test may get this kernel
    assert drawn_words(4, as_state([*key, *counter[2:]], device), monkeypatch) == expected


@pytest.mark.parametrize("count", [64, 61])
def test_element_i_is_word_i_of_the_stream(count, device, monkeypatch):
    counter, key, _ = KNOWN_ANSWERS[2]
    expected = [word for block in range(16) for word in reference_philox([block, 1 << 24, *counter[2:]], key)]
    assert drawn_words(count, as_state([*key, *counter[2:]], device), monkeypatch) == expected[:count]


def test_distributions_and_independence(device):
    count = 1 << 16

    @region
    def uniform(x):
        return torch.rand_like(x)

    def fn(x):
        normal = torch.randn_like(x, dtype=torch.float64), torch.randn_like(x)
        integers = torch.randint_like(x, 10, dtype=torch.int64)
        return [torch.rand_like(x), torch.rand_like(x), uniform(x), uniform(x)], normal, integers

    compiled, x = fusecut.compile(fn, fullgraph=True), torch.empty(count, device=device)
    with observing() as observed:
        (first, normal, integers), (second, _, _) = compiled(x), compiled(x)
    assert observed.launches and not observed.in_pytorch()
    samples = torch.stack([each.double() for each in (*first, *second, *map(torch.special.ndtr, normal))]).cpu()
    # Each bound is one that a true sample exceeds less than once in 10,000 times.
    kolmogorov_smirnov = (samples.sort().values - (torch.arange(count) + 0.5) / count).abs().max()
    assert kolmogorov_smirnov * math.sqrt(count) < 2.5
    assert ((integers.bincount() - count / 10) ** 2).sum() / (count / 10) < 34  # chi-squared
    shifted = torch.cat([samples.roll(lag, 1) for lag in (0, 1, 2, 3, 4)])
    assert (shifted.corrcoef() - torch.eye(len(shifted))).abs().max() * math.sqrt(count) < 5.4


def test_bernoulli_with_a_probability_for_each_element(device):
    compiled = fusecut.compile(lambda p: (torch.bernoulli(p), torch.empty_like(p).bernoulli_(p[0])), fullgraph=True)
    p = torch.tensor([0, 0.2, 0.9, 1], device=device).repeat(1 << 14, 1)
    with observing() as observed:
        for drawn in compiled(p):
            torch.testing.assert_close(drawn.mean(0), p[0], rtol=0, atol=0.015)
    assert observed.launches and not observed.in_pytorch()
    if device == "cpu":  # on CUDA it is a device-side assertion, as in eager
        with pytest.raises((RuntimeError, IndexError)):
            compiled(p + 1)


def test_numbers_do_not_depend_on_fusion_budget_or_schedule(device):
    def fn(x):
        lone = torch.rand_like(x.detach() @ x.detach().T)
        return drop(drop(x).exp()).sum(0), drop(x.T).contiguous(), lone

    def run(**options):
        torch.compiler.reset()
        torch.manual_seed(1)
        results = fusecut.compile(fn, fullgraph=True, **options)(x)
        return results, torch.autograd.grad(results[0].sum() + results[1].sum(), x)

    x = positive(device)
    expected = run()
    torch.compiler.reset()
    torch.testing.assert_close(run(memory_budget=smallest_budget(fn, x)), expected)
    torch.testing.assert_close(run(fuse_single_ops=True), expected)
    if device == "cpu":
        with simt.emulated_gpu():
            torch.testing.assert_close(run(), expected)


@contextmanager
def no_sync(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("eager_random", [False, True])
def test_the_generator_governs_forward_and_not_backward(eager_random, device):
    compiled = fusecut.compile(
        lambda x: recompute(drop, drop(x)), fullgraph=True, eager_random=eager_random, cuda_graphs=False
    )
    x, generator = positive(device), rng.generator_of(torch.device(device))
    assert_replays(compiled, x, 2)
    start = generator.get_state()
    with torch.random.fork_rng([0] if device == "cuda" else []):
        forked = compiled(x)
    with no_sync(device):
        results = [compiled(x) for _ in range(3)]
    end = generator.get_state()
    assert torch.equal(forked, results[0]) and not torch.equal(results[0], results[1])
    for number in (1, 0, 2, 0):
        with no_sync(device):
            (gradient,) = torch.autograd.grad(results[number].sum(), x, retain_graph=True)
        torch.testing.assert_close(gradient, results[number] / x)
    assert torch.equal(generator.get_state(), end)
    generator.set_state(start)
    assert torch.equal(compiled(x), results[0])


def test_generators_and_states_inside_the_function(device):
    def fn(x, generator):
        noisy = x.sin() * 2 + torch.rand(x.shape, generator=generator, device=x.device)
        with torch.random.fork_rng([0] if device == "cuda" else []):
            forked = drop(x)
        return noisy, forked, drop(x)

    x, ours, eager = positive(device), *(torch.Generator(device).manual_seed(5) for _ in range(2))
    compiled = fusecut.compile(fn)
    for _ in range(2):
        noisy, forked, again = compiled(x, ours)
        torch.testing.assert_close(noisy, fn(x, eager)[0])
        assert torch.equal(forked, again)
    assert torch.equal(ours.get_state(), eager.get_state())


def attend(q, v):
    return F.scaled_dot_product_attention(q, q, v * 2, dropout_p=0.5) ** 2 / 2


def attention_arguments(device):
    """Heads this wide stay with the library."""
    dtype = torch.float16 if device == "cuda" else torch.float32
    return [noise(device, 2, 2, 64, 128, grad=True, dtype=dtype) for _ in range(2)]


def step(compiled, *args):
    result = compiled(*args)
    return result.detach(), *torch.autograd.grad(result.sum(), args)


def recomputed_draws(observed):
    return [node for node in observed.nodes("backward") if node.attrs.get("journaled")]


def test_checkpoint_recomputes_attention_with_dropout(device):
    args, results = attention_arguments(device), []
    for fn in (attend, lambda q, v: recompute(attend, q, v)):
        compiled = fusecut.compile(fn, fullgraph=True, cuda_graphs=False)
        with observing() as observed:
            step(compiled, *args)
        torch.manual_seed(1)
        with no_sync(device):
            results.append((step(compiled, *args), generator_state(device)))
        # On the CPU, attention with dropout is written out, and its mask fuses.
        assert len(recomputed_draws(observed)) == (device == "cuda" and fn is not attend)
        assert not recomputed_draws(observed) or observed.record.graphs[0].programs["backward"].gpu is None
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def jitter(x):
    return x * (torch.poisson(x.detach()) + 1) * 3


def test_library_draws_replay_only_where_needed(device):
    x = positive(device)
    torch.manual_seed(1)
    expected = step(lambda x: jitter(jitter(x).sqrt()), x), generator_state(device)
    for wrap, repeated in ((lambda fn, x: fn(x), 0), (recompute, 2)):
        torch.manual_seed(1)
        with observing() as observed:
            actual = step(fusecut.compile(lambda x, wrap=wrap: wrap(jitter, wrap(jitter, x).sqrt()), fullgraph=True), x)
        torch.testing.assert_close((actual, generator_state(device)), expected)
        assert len(recomputed_draws(observed)) == repeated
        assert any(node.attrs.get("journaled") for node in observed.nodes("forward")) == bool(repeated)


def test_a_budget_recomputes_library_draws(device):
    def fn(x):
        for _ in range(4):
            x = ((x[:, :, None] * torch.poisson(x.detach()[:, :, None].expand(-1, -1, 16) + 4)).mean(2) @ weight).sin()
        return x

    x, weight, results = positive(device), torch.eye(128, device=device) / 8, []
    for budget in (None, smallest_budget(fn, x)):
        torch.compiler.reset()
        torch.manual_seed(1)
        with observing() as observed:
            results.append(step(fusecut.compile(fn, fullgraph=True, memory_budget=budget), x))
        assert bool(recomputed_draws(observed)) == (budget is not None)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def captured(run):
    stream, recorded = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(recorded, stream=stream):
        results = run()
    return recorded, results


@pytest.mark.parametrize("eager_random", [False, True])
@pytest.mark.parametrize("name", ["checkpoint in region", "region in checkpoint"])
def test_each_replay_of_a_users_graph_draws_fresh_numbers(name, eager_random, device):
    needs_cuda(device)
    x, compiled = positive(device), fusecut.compile(NESTINGS[name][0], fullgraph=True, eager_random=eager_random)
    recorded, (y, gradient) = captured(lambda: step(compiled, x))
    torch.manual_seed(1)
    replays = []
    for _ in range(2):
        recorded.replay()
        torch.testing.assert_close(gradient, y / x.detach())
        replays.append(y.clone())
    torch.manual_seed(1)
    torch.testing.assert_close([compiled(x).detach() for _ in range(2)], replays)
    assert not torch.equal(*replays)


def test_a_users_graph_recomputes_attention_with_dropout(device):
    needs_cuda(device)
    args, compiled = attention_arguments(device), fusecut.compile(lambda q, v: recompute(attend, q, v), fullgraph=True)
    recorded, results = captured(lambda: step(compiled, *args))
    for seed in (1, 2):
        torch.manual_seed(seed)
        recorded.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(results, step(compiled, *args), rtol=1e-2, atol=1e-2)


def test_a_draw_is_not_replayed_in_another_capture(monkeypatch):
    x = positive("cpu")
    result = fusecut.compile(lambda x: recompute(jitter, x), fullgraph=True)(x)
    monkeypatch.setattr(rng, "_capture_on", lambda device: 7)
    with pytest.raises(RuntimeError, match="one CUDA graph must capture both"):
        result.sum().backward()


@pytest.mark.parametrize("smallest", [False, True])
@pytest.mark.parametrize("name", ["checkpoint in region", "region in checkpoint", "both under cond"])
def test_our_graphs_draw_what_plain_calls_draw(name, smallest, device, monkeypatch):
    needs_cuda(device)
    (fn, masks), x, runs, replays = NESTINGS[name], positive(device), [], []
    monkeypatch.setattr("fusecut.runtime.graphs.timing.favour_a_graph", lambda *args: True)
    # Not every CUDA graph counts: a process replays one of its own when it first checks how dropout draws.
    replay = Capture.run_forward
    monkeypatch.setattr(Capture, "run_forward", lambda self, args: replays.append(self) or replay(self, args))
    budget = smallest_budget(fn, x) if smallest else None
    for cuda_graphs in (False, True):
        torch.compiler.reset()
        compiled = fusecut.compile(fn, fullgraph=True, cuda_graphs=cuda_graphs, memory_budget=budget)
        torch.manual_seed(1)
        runs.append([assert_replays(compiled, x, masks) for _ in range(8)])
    torch.testing.assert_close(*runs)
    # A branch waits for its test, and a graph's pool would not keep to a budget.
    assert bool(replays) == ("cond" not in name and not smallest)


def modelled_dropout(x, p, seed, offset, most_threads, width):
    """PyTorch's vectorized CUDA dropout, thread by thread, in blocks of 32."""
    kept, threads = np.zeros(x.numel(), dtype=bool), min(-(-x.numel() // 32) * 32, most_threads)
    for thread in range(threads):
        block = offset // 4
        for start in range(thread * width, x.numel(), threads * width):
            for first in range(start, start + width, 4):
                words = reference_philox([block & WORD, block >> 32, thread, 0], [seed & WORD, seed >> 32])
                uniform = np.array(words).astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
                kept[first : first + 4], block = uniform < np.float32(1 - p), block + 1
    mask = torch.from_numpy(kept).as_strided(x.shape, x.stride())
    return (x.float() * mask * float(1 / np.float32(1 - p))).to(x.dtype), (x.numel() - 1) // (threads * 4) * 4 + 4


@pytest.mark.parametrize("schedule", [nullcontext, simt.emulated_gpu])
@pytest.mark.parametrize(
    ("dtype", "shape", "width"), [(torch.float32, (40, 24), 4), (torch.bfloat16, (72, 24), 8), (torch.half, (3, 12), 4)]
)
def test_eager_mapping_matches_a_model_of_the_cuda_kernel(dtype, shape, width, schedule, monkeypatch):
    seed, start, threads = 0x1234567890ABCDEF, (1 << 34) - 8, 96
    offsets = [start]

    def reserve(device, advance):
        offsets.append(offsets[-1] + advance)
        return torch.tensor([seed, offsets[-2]])

    monkeypatch.setattr(rng, "reserve", reserve)
    mapping = eager_dropout.Mapping(threads, 16 // dtype.itemsize, 4)
    monkeypatch.setattr(eager_dropout, "checked_mapping", lambda device, dtype: mapping)
    x = noise("cpu", *shape, dtype=dtype, grad=True)
    with schedule(), observing() as observed:
        actual = fusecut.compile(lambda x: [F.dropout(x, 0.1), F.dropout(x.T, 0.7)], eager_random=True)(x)
        (gradient,) = torch.autograd.grad(actual[0].sum(), x)
    assert observed.launches and not observed.in_pytorch()
    first, advance = modelled_dropout(x, 0.1, seed, start, threads, width)
    second, _ = modelled_dropout(x.T, 0.7, seed, start + advance, threads, width)
    assert torch.equal(actual[0], first) and torch.equal(actual[1], second) and torch.equal(gradient != 0, first != 0)
    assert offsets == [start, start + 2 * advance]

    mask, state = torch.empty(shape, dtype=torch.bool), torch.tensor([seed, start - 12])
    settings = threads, width, random_ops.eager_threshold(0.1), 3, 4
    random_ops_in_pytorch.draw(mask, state, *settings, distribution="eager_mask")
    assert torch.equal(mask, first != 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropouts_share_a_reservation_until_another_op_draws(dynamic, device, monkeypatch):
    def fn(x):
        a, b, noisy = F.dropout(x, 0.5), F.dropout(x * 2, 0.5), torch.poisson(x.detach().abs())
        c = recompute(lambda y: F.dropout(y.sin(), 0.25), x)
        return a + b + c, noisy, F.dropout(x[:, :8] * 3, 0.5)

    def reserve(device, advance):
        offsets.append(offsets[-1] + advance)
        return torch.tensor([7, offsets[-2]])

    if device == "cpu":
        monkeypatch.setattr(rng, "reserve", reserve)
        monkeypatch.setattr(eager_dropout, "checked_mapping", lambda device, dtype: eager_dropout.Mapping(96, 4, 4))
    x, runs, counts = noise(device, 50, 16, grad=True), [], []
    torch._dynamo.maybe_mark_dynamic(x, 0) if dynamic else None
    for without in ((), ("merge-reserves",)):
        torch.compiler.reset()
        torch.manual_seed(1)
        offsets = [0]
        with observing() as observed:
            results = torch.compile(fn, backend=partial(compile_graph, options=Options(without=without)))(x)
            runs.append((results, torch.autograd.grad(results[0].sum(), x), generator_state(device), offsets[-1]))
        counts.append(observed.ops()[graph.RESERVE])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert counts == [2 + dynamic, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "fuses"), [((4099, 1024), True), ((7, 12), True), ((7, 9), False)])
def test_eager_random_dropout_is_exact_and_fused_on_cuda(shape, fuses, dtype, device):
    needs_cuda(device)

    def fn(x):
        first = F.dropout(x * 2, 0.1)
        F.dropout(x, 0.5)
        return first, torch.rand_like(x), F.dropout(x.T * 2, 0.3)

    x, runs = noise(device, *shape, dtype=dtype), []
    with observing() as observed:
        for each in (fusecut.compile(fn, fullgraph=True, eager_random=True), fn):
            torch.manual_seed(1)
            runs.append((each(x), generator_state(device)))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert observed.ops()[graph.RESERVE] == 2 * fuses and ("aten.native_dropout.default" in observed.ops()) != fuses


@pytest.mark.slow
def test_gpt2_with_dropout_follows_eager_for_50_steps(device):
    pytest.importorskip("transformers")
    model, batch = ZOO["gpt2"].build(small=True, device=device, dropout=True)

    def losses(model, run):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.05), []
        torch.manual_seed(1)
        for _ in range(50):
            (loss := run(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.detach())
        return torch.stack(found)

    twin = copy.deepcopy(model)
    with observing() as observed:
        actual = losses(model, fusecut.compile(model, eager_random=True))
    torch.testing.assert_close(actual, losses(twin, twin), rtol=1e-4, atol=1e-4)
    assert observed.launches and (device == "cpu" or observed.ops()[graph.RESERVE])
