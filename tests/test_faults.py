"""A compiler that crashes or hangs, Ctrl-C, threads, streams, forks and exhausted memory leave the process usable."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import fusecut
from fusecut.codegen.iree import compiler
from fusecut.codegen.kernel import kernel, launch
from fusecut.frontend.rewrites import keep_strides
from fusecut.frontend.torch_api import patches
from tests.support import assert_same_call, noise, observing

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
_factors = itertools.count(1001)


def new_function():
    """A function whose kernel no earlier test has compiled."""
    factor = next(_factors) / 1024
    return lambda x: (x * factor).sin() + 1


class FakeCompiler:
    """Runs a shell script in place of iree-compile, on an empty disk cache."""

    def __init__(self, folder, monkeypatch):
        self.script, self.pids, self.monkeypatch, self.real = (
            folder / "fake",
            folder / "pids",
            monkeypatch,
            compiler.tool,
        )

    def install(self, body):
        self.script.write_text(f"#!/bin/sh\necho $$ >> {self.pids}\n{body}\n")
        self.script.chmod(0o700)
        self.monkeypatch.setattr(compiler, "tool", lambda name: self.real(name) if "lld" in name else str(self.script))

    def hang(self):
        self.install(f"sleep 1000 &\necho $! >> {self.pids}\nwait")

    def remove(self):
        self.monkeypatch.setattr(compiler, "tool", self.real)

    def started(self):
        return self.pids.read_text().split() if self.pids.exists() else []

    def left_no_process(self):
        return eventually(lambda: not any(map(is_running, self.started()))) and self.started()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def eventually(condition):
    return any(condition() or time.sleep(0.02) for _ in range(3000))


@pytest.fixture
def fake(tmp_path, monkeypatch):
    compiler.stop()
    kernel.shared_variants.clear()
    compiler.wait(launch.parallel_for_source(), "cpu")
    monkeypatch.setenv("FUSECUT_CACHE_DIR", str(tmp_path / "cache"))
    yield FakeCompiler(tmp_path, monkeypatch)
    compiler.stop()


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_failed_kernel_warns_once_with_its_line_and_runs_in_pytorch(fault, fake, device, monkeypatch):
    if fault == "crash":
        fake.install("kill -SEGV $$")
    else:
        fake.hang()
        monkeypatch.setattr(compiler, "_watchdog", partial(compiler._watchdog, seconds=0.5))
    fn = new_function()
    compiled = fusecut.compile(fn, dynamic=True)
    with observing() as observed, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (16, 16, 32):
            assert_same_call(compiled, fn, lambda size=size: [noise(device, size)])
    (message,) = [str(each.message) for each in caught if each.category is kernel.KernelWarning]
    assert f"test_faults.py:{fn.__code__.co_firstlineno}" in message
    assert ("status -11" if fault == "crash" else f"took more than {compiler.TIME_LIMIT:g} s") in message
    assert not observed.launches and fake.left_no_process()


def test_a_compiler_that_compiles_nothing_is_an_error(fake, device):
    compiler.stop()
    fake.install("echo 'no such target' >&2; exit 1")
    with pytest.raises(RuntimeError, match=r"cannot compile any kernel.*no such target"):
        fusecut.compile(new_function())(noise(device, 16))


def test_a_missing_compiler_is_an_error(fake, device, monkeypatch):
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="Install iree-base-compiler"):
        fusecut.compile(new_function())(noise(device, 16))


def test_ctrl_c_while_compiling(fake, device, monkeypatch):
    fake.hang()
    fn, waiting, wait = new_function(), threading.Event(), compiler.wait
    monkeypatch.setattr(compiler, "wait", lambda *args: waiting.set() or wait(*args))

    def interrupt():
        eventually(lambda: waiting.is_set() and len(fake.started()) >= 2)
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    compiled, previous = fusecut.compile(fn), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled(noise(device, 16))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert fake.left_no_process()
    fake.remove()
    with observing() as observed:
        assert_same_call(compiled, fn, lambda: [noise(device, 16)])
    assert observed.launches


def test_a_call_while_another_thread_traces(device, monkeypatch):
    fn, x = new_function(), noise(device, 8)
    compiled, results = fusecut.compile(fn), []
    compiled(x)

    def create_node(tracer, *args, original=torch.fx.Tracer.create_node, **kwargs):
        if not results and torch.fx._symbolic_trace.is_fx_tracing():
            with ThreadPoolExecutor(1) as other:
                results.append(other.submit(compiled, x))
        return original(tracer, *args, **kwargs)

    monkeypatch.setattr(torch.fx.Tracer, "create_node", create_node)
    fusecut.compile(lambda x: x.cos() * 3)(x)
    torch.testing.assert_close(results[0].result(), fn(x))


def test_calls_from_several_threads(device):
    def fn(x, index):
        return (x[index].sin() * 2).softmax(-1)

    compiled = fusecut.compile(fn)
    inputs = [(noise(device, 9, 24 + 7 * n, grad=True), torch.randint(9, (5,), device=device)) for n in range(4)]

    for x, _ in inputs:  # `dynamic=True` patches a setting that all threads share in some versions of PyTorch
        torch._dynamo.maybe_mark_dynamic(x, 1)

    def run(each, args):
        out = each(*args)
        return out, torch.autograd.grad(out.square().sum(), args[0])

    with observing() as observed, ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda args: run(compiled, args), inputs * 25))
    torch.testing.assert_close(results, [run(fn, args) for args in inputs] * 25)
    assert len(observed.launches) >= 200


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_fork_while_a_kernel_compiles(fake, request):
    go, known, later, theirs = fake.script.with_name("go"), new_function(), new_function(), new_function()
    compiled, x = [fusecut.compile(fn) for fn in (known, later, theirs)], noise("cpu", 64)
    if torch.cuda.is_available():
        # Dynamo reads CUDA's generator as it traces, which a forked process cannot. So the worker may only call what
        # was compiled for its single thread.
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(1)
        compiled[2] = theirs
    compiled[0](x)
    real = fake.real("iree-compile")
    fake.install(f'while [ ! -e {go} ]; do sleep 0.05; done\nexec {real} "$@"')
    slow = compiler.submit(launch.parallel_for_source() + "\n", "cpu")
    assert eventually(fake.started)
    fake.remove()

    def collate(rows):
        return compiled[0](rows[0]), compiled[2](rows[0]), os.getpid()

    batches = iter(torch.utils.data.DataLoader([x] * 2, num_workers=1, collate_fn=collate, timeout=300))
    *results, worker = next(batches)
    go.touch()
    assert slow.result() and worker != os.getpid()
    torch.testing.assert_close([*results, compiled[1](x)], [known(x), theirs(x), later(x)])
    del batches
    assert fake.left_no_process() and eventually(lambda: not is_running(worker))


def test_running_out_of_memory(device):
    def fn(x):
        return (x[:, None, None] * x[:, None] + x).sin()

    compiled = fusecut.compile(fn, dynamic=True)
    assert_same_call(compiled, fn, lambda: [noise(device, 5)])
    with pytest.raises(RuntimeError, match="memory"):
        compiled(noise(device, 1 << 18))
    assert_same_call(compiled, fn, lambda: [noise(device, 6)])


@pytest.mark.slow
def test_memory_is_flat_over_10_000_calls(device):
    compiled = fusecut.compile(lambda x, total: (total.add_(1), (x.sin() * 2).sum())[1], dynamic=True)
    inputs, total = [noise(device, 16 + n, grad=True) for n in range(4)], noise(device, 3)

    def held_after(calls):
        for x in itertools.islice(itertools.cycle(inputs), calls):
            torch.autograd.grad(compiled(x, total), x)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return sys.getallocatedblocks(), resident, torch.cuda.memory_allocated() if device == "cuda" else 0

    before, after = held_after(200), held_after(10_000)
    assert after[0] - before[0] < 1000 and after[1] - before[1] < 2 << 20 and after[2] == before[2]


@needs_a_gpu
def test_a_side_stream_orders_its_own_work():
    fn, stream = new_function(), torch.cuda.Stream()
    compiled, x = fusecut.compile(fn), torch.zeros(1 << 16, device="cuda")
    for value in range(1, 9):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            result = compiled(x.fill_(value))
        stream.synchronize()
        torch.testing.assert_close(result, fn(x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu():
    fn = new_function()
    compiled = fusecut.compile(fn)
    with observing() as observed:
        for device in ("cuda:1", "cuda:0", "cuda:1"):
            assert_same_call(compiled, fn, lambda device=device: [noise(device, 64, grad=True)])
    assert len(observed.launches) == 6 and torch.cuda.current_device() == 0


@pytest.mark.parametrize("kills", [1, 4])
def test_killed_compilers_leave_the_process_usable(kills, fake):
    compiler.stop()
    fake.install(f'[ $(wc -l < {fake.pids}) -le {kills} ] && kill -KILL $$\nexec {fake.real("iree-compile")} "$@"')
    fn, x = new_function(), noise("cpu", 16)
    compiled = fusecut.compile(fn)
    if kills > 1:  # each is tried twice
        with pytest.raises(RuntimeError, match="cannot compile any kernel"):
            compiled(x)
    with observing() as observed:
        torch.testing.assert_close(compiled(x), fn(x))
    assert observed.launches


def test_ctrl_c_before_anything_waits_for_the_compilers(fake, monkeypatch):
    def interrupt(*args):
        assert eventually(lambda: len(fake.started()) >= 2)
        raise KeyboardInterrupt

    fake.hang()
    monkeypatch.setattr("fusecut.codegen.host.program.write_function", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fusecut.compile(new_function())(noise("cpu", 16))
    assert fake.left_no_process()


def test_a_fault_of_ours_does_not_pass_for_an_untraceable_program(monkeypatch):
    def faulty(gm, context):
        for node in gm.graph.find_nodes(op="call_method", target="sin"):
            node.args = (*node.args, "one too many")

    monkeypatch.setattr(keep_strides, "run", faulty)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="sin"):
        fusecut.compile(new_function())(noise("cpu", 16))


def test_an_untraceable_program_warns_and_runs():
    x = noise("cpu", 8, grad=True).abs()
    with pytest.warns(UserWarning, match="AOTAutograd cannot trace it"):
        torch.testing.assert_close(fusecut.compile(lambda x: x.igamma(x) + 1)(x), x.igamma(x) + 1)


def test_a_saved_tensor_that_is_written_through_an_idle_dropout_fails_only_in_backward():
    def fn(x):
        result = (y := x * 2).sin()
        torch.nn.functional.dropout(y, training=False).add_(1)
        return result

    with pytest.warns(UserWarning, match="AOTAutograd cannot trace it"):
        result = fusecut.compile(fn)(x := noise("cpu", 8, grad=True))
    torch.testing.assert_close(result, fn(x))
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_a_newer_torch_warns_once(monkeypatch):
    monkeypatch.setattr(patches, "release", lambda: (3, 0))
    patches.warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fusecut.compile(new_function(), dynamic=False)(noise("cpu", 16))
    assert sum("tested with PyTorch up to 2." in str(each.message) for each in caught) == 1


def test_odd_paths_and_a_torch_that_keeps_openmp_to_itself(tmp_path):
    (folder := tmp_path / os.fsdecode(b"my files (2) \xe9")).mkdir()
    # PyTorch itself cannot trace if the script's own path is not UTF-8.
    (folder / "model.py").write_text("def fn(x):\n    return x.sin() + 1\n")
    (tmp_path / "train.py").write_text("""
import ctypes
load, ctypes.CDLL.__init__ = ctypes.CDLL.__init__, lambda self, name, *args, **kwargs: load(self, name)
import torch
ctypes.CDLL.__init__ = load
assert not hasattr(ctypes.CDLL(None), "GOMP_parallel")
import fusecut, os, sys
sys.path.append(os.environ["TMPDIR"])
from model import fn
report = fusecut.explain(fn, torch.ones(8))
assert report.kernels[0].sources[0].file == fn.__code__.co_filename and not report.in_pytorch
str(report).encode()
fusecut.export(fn, torch.ones(8), "~/fn.vmfb", target="cpu")
""")
    settings = dict.fromkeys(["TMPDIR", "FUSECUT_CACHE_DIR", "FUSECUT_DUMP"], str(folder)) | {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, tmp_path / "train.py"], env=os.environ | settings, check=True)
    assert (tmp_path / "fn.vmfb").exists()
