"""The graph cache: what is loaded behaves as what was stored, and whatever could change a graph is in its key."""

import dataclasses
import os
import stat
import subprocess
import sys
import textwrap
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import fusecut
from fusecut.dialects.target import assuming, for_gpu, tuned
from fusecut.frontend.autograd.session import Session
from fusecut.frontend.cache import key
from fusecut.pipelines import pipeline
from fusecut.runtime import cache
from tests.support import assert_same_call, noise, observing


def status_of(fn, make_args, **options):
    """Compiles as a new process would, and compares with eager."""
    torch.compiler.reset()
    with observing() as observed:
        assert_same_call(fusecut.compile(fn, fullgraph=True, **options), fn, make_args)
    assert observed.launches
    return observed.record.graphs[0].notes["cache"]


@contextmanager
def reloaded(fn, *args, **options):
    """`fn` compiled a second time, which must not trace."""
    fusecut.compile(fn, **options)(*args)
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Session, "trace")
        yield fusecut.compile(fn, **options)


def gated(x, y):
    return (x * y).sin() + y * 2


def pair(device, *shape, **kwargs):
    return lambda: [noise(device, *(shape or (4, 6)), **{"grad": True} | kwargs) for _ in range(2)]


def writes_and_returns_views(x, y):
    doubled = (x.mul_(2).add_(1) * y).sin()
    return doubled, doubled.t(), x[0], y


def test_writes_and_views_are_put_back(device):
    def make():
        return [noise(device, 4, 6), noise(device, 4, 6, grad=True)]

    assert [status_of(writes_and_returns_views, make) for _ in range(2)] == ["stored", "loaded"]


INPUTS = {
    "shape": lambda device: pair(device, 4, 7)(),
    "dtype": lambda device: pair(device, dtype=torch.float64)(),
    "strides": lambda device: [each.t().detach().requires_grad_() for each in pair(device, 6, 4)()],
    "offset": lambda device: [each[1:].detach().requires_grad_() for each in pair(device, 5, 6)()],
    "requires_grad": lambda device: [noise(device, 4, 6), noise(device, 4, 6, grad=True)],
    "one tensor twice": lambda device: [noise(device, 4, 6, grad=True)] * 2,
    "parameter": lambda device: list(map(torch.nn.Parameter, pair(device)())),
}


@pytest.mark.parametrize("change", INPUTS)
def test_other_inputs_miss(change, device):
    assert status_of(gated, pair(device)) == "stored"
    assert status_of(gated, lambda: INPUTS[change](device)) == "stored"
    assert status_of(gated, pair(device)) == "loaded"


@pytest.mark.parametrize(
    "options",
    [{"memory_budget": "1 GB"}, {"eager_random": True}, {"fuse_single_ops": True}, {"dynamic": True}],
    ids=str,
)
def test_other_options_miss(options, device):
    statuses = [status_of(gated, pair(device), **each) for each in ({}, options, options)]
    assert statuses == ["stored", "stored", "loaded"]


@contextmanager
def switched(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


@contextmanager
def patched(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


MATMUL = torch.backends.cuda.matmul
SETTINGS = {
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "default dtype": lambda: switched(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "deterministic": lambda: switched(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "TF32": lambda: switched(lambda: MATMUL.fp32_precision, partial(setattr, MATMUL, "fp32_precision"), "tf32"),
    "attention's backends": lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    "AOTAutograd's settings": lambda: torch._functorch.config.patch(view_replay_for_aliased_outputs=False),
    "target": lambda: assuming(dataclasses.replace(for_gpu(None), has_generator=not for_gpu(None).has_generator)),
    "tuning": lambda: tuned(max_group_ops=64),
    "torch's version": lambda: patched(torch.version, "git_version", "another"),
    "fusecut's code": lambda: patched(key, "code_version", lambda: os.urandom(8).hex()),
}


@pytest.mark.parametrize("change", SETTINGS)
def test_other_settings_miss(change):
    statuses = []
    for setting in (nullcontext, SETTINGS[change], nullcontext):
        with setting():
            statuses.append(status_of(gated, pair("cpu")))
    assert statuses == ["stored", "stored", "loaded"]


def test_another_constant_misses(device):
    statuses = [status_of(lambda x, y, n=n: (x * y).sin() * n, pair(device)) for n in (2, 3, 2)]
    assert statuses == ["stored", "stored", "loaded"]


@torch.library.custom_op("graph_cache::triple", mutates_args=())
def triple(x: Tensor) -> Tensor:
    return x * 3


def test_a_custom_ops_fake_and_backward_are_in_the_key(device):
    def fn(x, y):
        return gated(triple(x), y)

    triple.register_fake(lambda x: torch.empty_like(x))
    triple.register_autograd(lambda ctx, gradient: gradient * 3)
    assert [status_of(fn, pair(device)) for _ in range(2)] == ["stored", "loaded"]
    triple.register_autograd(lambda ctx, gradient: gradient * 4)
    assert status_of(fn, pair(device)) == "stored"
    triple.register_fake(lambda x: x.new_empty(x.shape))  # which gives the same trace
    assert status_of(fn, pair(device)) == "loaded"


SCALE = 2


def helper(x):
    return x * SCALE


@torch.compiler.allow_in_graph
def unseen_by_dynamo(x):
    return helper(x)


def test_a_global_that_only_tracing_reads_is_in_the_key(device, monkeypatch):
    def fn(x, y):
        return gated(unseen_by_dynamo(x), y)

    assert [status_of(fn, pair(device)) for _ in range(2)] == ["stored", "loaded"]
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert status_of(fn, pair(device)) == "stored"


@torch.compiler.allow_in_graph
def reads_the_environment(x):
    return x * int(os.environ.get("GRAPH_CACHE_SCALE", "2"))


def test_a_graph_with_unseen_code_is_traced_again_and_explain_says_why(monkeypatch):
    def fn(x, y):
        return gated(reads_the_environment(x), y)

    assert status_of(fn, pair("cpu")) == "stored"
    with patched(pipeline.PassRunner, "__init__", None):
        assert status_of(fn, pair("cpu")) == "loaded"
    monkeypatch.setenv("GRAPH_CACHE_SCALE", "3")
    assert status_of(fn, pair("cpu")) == "stored"
    text = " ".join(str(fusecut.explain(fn, *pair("cpu")())).split())
    assert "traces it first, because it runs `reads_the_environment`" in text


@contextmanager
def mock_ranks(rank, count):
    """A process group that opens no connection."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "derivative",
    [
        lambda ctx, gradient: gradient * (torch.arange(4) == dist.get_rank())[:, None],
        lambda ctx, gradient: gradient / dist.get_world_size(),
    ],
    ids=["rank", "world size"],
)
def test_ranks_and_restarted_jobs_get_their_own_code(derivative):
    triple.register_fake(lambda x: torch.empty_like(x))
    triple.register_autograd(derivative)
    statuses = []
    for rank, count in [(0, 2), (1, 4), (0, 2)]:
        with mock_ranks(rank, count):
            statuses.append(status_of(lambda x, y: gated(triple(x), y), pair("cpu")))
    assert statuses == ["stored", "stored", "loaded"]


def test_a_loaded_trace_takes_the_constants_of_this_process():
    table = {}
    lookup = torch.compiler.allow_in_graph(lambda x: x * torch.tensor(table["row"]))
    for expected, table["row"] in [("stored", [1.0] * 6), ("loaded", [2.0] * 6)]:
        assert status_of(lambda x, y: gated(lookup(x), y), pair("cpu")) == expected


@pytest.mark.parametrize("how", ["function", "kernel"])
def test_a_replacement_of_what_pytorch_calls_is_traced(how, monkeypatch):
    def fn(x, y):
        return gated(F.softmin(x, -1), y)

    assert status_of(fn, pair("cpu")) == "stored"
    with torch.library._scoped_library("aten", "IMPL") as library:
        if how == "function":
            monkeypatch.setattr(Tensor, "softmax", lambda x, dim: x.sigmoid())
        else:
            library.impl("softmax.int", lambda x, dim, dtype=None: x.sigmoid(), "AutogradCPU")
        with observing() as observed:
            torch.compiler.reset()
            fusecut.compile(fn)(*pair("cpu")())
    assert "not PyTorch's own" in observed.record.graphs[0].notes["why_traced"]


def by_length(x):
    return x.sin() if x.size(0) > 5 else x.cos()


def test_a_loaded_graph_keeps_its_guards(device):
    def fn(x):
        return by_length(x * 2).reshape(-1)[::2] + 1

    with reloaded(fn, noise(device, 8, 4, grad=True), dynamic=True) as compiled:
        for rows in (8, 9, 20):
            assert_same_call(compiled, fn, lambda rows=rows: [noise(device, rows, 4, grad=True)])
    assert_same_call(compiled, fn, lambda: [noise(device, 3, 4, grad=True)])


def test_a_float_that_tracing_makes_a_constant(device):
    def fn(x, slope):
        return F.leaky_relu(x * slope, slope) + 1

    with reloaded(fn, noise(device, 4, 6), 0.25, dynamic=True) as compiled:
        assert_same_call(compiled, fn, lambda: [noise(device, 4, 6), 0.25])
    assert_same_call(compiled, fn, lambda: [noise(device, 4, 6), 0.5])


def test_a_loaded_graph_draws_the_same_random_numbers(device):
    def two_steps(compiled):
        torch.manual_seed(3)
        return [(result := compiled(x), *torch.autograd.grad(result.sum(), x)) for _ in range(2)]

    fn, x = lambda x: F.dropout(x.sin(), 0.5), noise(device, 256, grad=True)
    expected = two_steps(fusecut.compile(fn))
    with reloaded(fn, x) as compiled:
        torch.testing.assert_close(two_steps(compiled), expected, rtol=0, atol=0)
    assert not torch.equal(expected[0][0], expected[1][0])


def test_a_loaded_graph_keeps_its_budget_and_its_report():
    def fn(x, w):
        for _ in range(6):
            x = (x @ w).tanh()
        return x.sum()

    args = noise("cpu", 512, 32, grad=True), noise("cpu", 32, 32, grad=True)
    free = fusecut.explain(fn, *args).graphs[0]
    stored, loaded = (
        fusecut.explain(fusecut.compile(fn, memory_budget=free.peak_bytes - 1), *args).graphs[0] for _ in range(2)
    )
    assert (stored.cache, loaded.cache) == ("stored", "loaded") and loaded.peak_bytes < free.peak_bytes
    assert dataclasses.replace(loaded, cache="stored") == stored


def test_a_loaded_graph_compiles_a_backward_for_other_tangents(device):
    fn, args = lambda x, y: (gated(x, y).sum(), (x * 3).cos()), pair(device)()
    with reloaded(fn, *args) as compiled:
        for pick in (lambda both: both[1].sum(), lambda both: both[0]):
            ours, eager = (torch.autograd.grad(pick(run(*args)), args, allow_unused=True) for run in (compiled, fn))
            torch.testing.assert_close(ours, eager)


def test_a_loaded_graph_under_compiled_autograd():
    args = pair("cpu")()
    with reloaded(gated, *args) as compiled:
        loss = compiled(*args).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([each.grad for each in args], torch.autograd.grad(gated(*args).sum(), args))


def test_an_optimizers_step_is_loaded_for_other_parameters(device):
    for expected in ("stored", "loaded"):
        torch.compiler.reset()
        ours = [noise(device, 5, grad=True) for _ in range(2)]
        eager = [each.detach().clone().requires_grad_() for each in ours]
        for mine, theirs in zip(ours, eager):
            mine.grad = theirs.grad = noise(device, 5)
        with observing() as observed:
            fusecut.compile(torch.optim.AdamW(ours, lr=0.1).step)()
        torch.optim.AdamW(eager, lr=0.1).step()
        torch.testing.assert_close(ours, eager)
        assert [graph.notes["cache"] for graph in observed.record.graphs] == [expected]


def test_a_damaged_entry_is_compiled_again(monkeypatch):
    names, write = [], cache.write
    monkeypatch.setattr(cache, "write", lambda name, content: names.append(name) or write(name, content))
    status_of(gated, pair("cpu"))
    for entry in (entry for name in names for entry in cache.folder().glob(name + "*")):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [status_of(gated, pair("cpu")) for _ in range(2)] == ["stored", "loaded"]


@pytest.mark.slow
def test_a_second_process_neither_traces_nor_runs_a_pass_nor_compiles(tmp_path):
    (script := tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import sys, torch, fusecut
        from fusecut.codegen.iree import compiler
        from fusecut.frontend import tracing
        from fusecut.pipelines import pipeline
        if sys.argv[1] == "second":
            tracing.trace = pipeline.PassRunner.__init__ = compiler.subprocess.Popen = None
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Dropout())
        fusecut.compile(model)(torch.randn(3, 4)).sum().backward()
        print(model[0].weight.grad.tolist())
        """)
    )
    env = os.environ | {"FUSECUT_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (subprocess.check_output([sys.executable, script, each], env=env) for each in ("first", "second"))
    assert first == second
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700
