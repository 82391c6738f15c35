import copy
import importlib.util
import inspect
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusecut
from benchmarks.zoo import ZOO
from tests.support import noise, observing

ODD = "<img src=x onerror='alert(1)'>\"&"


def mlp(x, up, down):
    hidden = F.gelu(x @ up) * 2
    return (hidden @ down).sort().values


def line_of(fn, offset):
    return __file__, inspect.getsourcelines(fn)[1] + offset


def mlp_args(device):
    return [noise(device, *shape, grad=True) for shape in ((64, 8), (8, 32), (32, 8))]


def test_kernels_saved_values_and_ops_in_pytorch(device):
    report = fusecut.explain(mlp, *mlp_args(device))
    (kernel,) = [each for each in report.kernels if each.function == "forward"]
    assert "aten.gelu.default" in kernel.ops and "gelu" in kernel.name
    assert (kernel.bytes_read, kernel.bytes_written, kernel.sources) == (64 * 32 * 4, 64 * 32 * 4, (line_of(mlp, 1),))

    (matmul,) = [each for each in report.saved if each.op == "aten.mm.default"]
    assert (matmul.type, matmul.bytes, matmul.source) == ("float32[64, 32]", 64 * 32 * 4, line_of(mlp, 1))
    assert matmul.reason == "the result of a library call"
    assert {each.op: each.reason for each in report.recomputed}["aten.gelu.default"].startswith("cheaper to recompute")
    left = {each.op: (each.reason, each.source) for each in report.in_pytorch}
    assert left["aten.sort.default"] == ("no kernel is known for it", line_of(mlp, 2))
    assert left["aten.mm.default"][0] == "a library call"

    (graph,) = report.graphs
    assert {step.function for step in graph.memory} == {"forward", "backward"}
    assert graph.peak_bytes > graph.saved_bytes >= matmul.bytes
    assert all(text in str(report) for text in (kernel.name, "8.0 KiB", "test_explain.py:", "Left to PyTorch"))


def test_checkpoints_copies_and_graph_breaks(device):
    def fn(x, weight, rows):
        y = checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=False)
        torch._dynamo.graph_break()
        return y.index_put((rows,), y[:2].cos()) + 1

    report = fusecut.explain(
        fn, noise(device, 8, 8), noise(device, 8, 8, grad=True), rows=torch.arange(2, device=device)
    )
    assert len(report.graphs) == 2
    assert [each.source for each in report.graph_breaks] == [line_of(fn, 2)]
    assert "graph_break" in report.graph_breaks[0].reason
    assert ("aten.mm.default", "it is in a checkpointed region") in {(e.op, e.reason) for e in report.recomputed}
    assert any("is an input" in each.reason and each.source == line_of(fn, 3) for each in report.copies)


def test_a_repeated_region_is_reported_once(device):
    layer = torch.compiler.nested_compile_region(lambda x, weight: (x @ weight).tanh() * 2)
    args = noise(device, 8, 8, grad=True), noise(device, 8, 8, grad=True)
    report = fusecut.explain(lambda x, weight: layer(layer(layer(x, weight), weight), weight), *args)
    assert len([each for each in report.kernels if "tanh" in each.name and "forward" in each.function]) == 1
    assert {each.op for each in report.in_pytorch if each.function != "backward"} == {"aten.mm.default"}
    assert any(each.op == "fusecut.invoke" for each in report.saved)


def test_changes_no_state(device):
    class Counting(nn.BatchNorm1d):
        calls = 0

        def forward(self, x, log):
            self.calls += 1
            log.append(x.mul_(2))
            self.last = F.dropout(super().forward(x))
            return self.last

    model, x, log = Counting(8, device=device), noise(device, 4, 8), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)

    def step(x):
        model(x, log).square().sum().backward()
        optimizer.step()

    def state():
        return [model.state_dict(), x, x._version, torch.get_device_module(device).get_rng_state() if x.is_cuda else 0]

    before, generator = copy.deepcopy(state()), torch.get_rng_state()
    assert fusecut.explain(model, x, log).kernels and fusecut.explain(step, x).kernels
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (model.calls, log, hasattr(model, "last"), model.weight.grad, len(optimizer.state)) == (
        0,
        [],
        False,
        None,
        0,
    )


@pytest.mark.parametrize("kind", ["function", "module"])
def test_takes_the_options_of_compiled_code_and_keeps_that_code(kind, device):
    class Negated(nn.Module):
        def forward(self, x):
            return -x

    plain = Negated() if kind == "module" else lambda x: -x
    compiled = fusecut.compile(plain, fuse_single_ops=True)
    compiled(noise(device, 4))
    assert not fusecut.explain(plain, noise(device, 4)).kernels
    for size in range(2, 12):
        assert len(fusecut.explain(compiled, noise(device, size)).kernels) == 1
    with observing() as observed:
        compiled(noise(device, 4))
        assert not observed.record.graphs
        compiled(noise(device, 4, dtype=torch.float64))
    assert len(observed.launches) == 2 and not observed.nodes()[0].symbols


def test_kernels_have_their_names_in_the_profiler(device):
    compiled, args = fusecut.compile(mlp), mlp_args(device)
    compiled(*args)
    with torch.profiler.profile() as profile:
        compiled(*args).sum().item()
    name = fusecut.explain(mlp, *args).kernels[0].name
    assert name in {event.name for event in profile.events()}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        assert not {"src", "href", "onerror"} & dict(attrs).keys()
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_page_of_a_deep_model_with_odd_names(tmp_path):
    code = "import torch\nclass Layer(torch.nn.Linear):\n"
    code += f"  def forward(self, x): return super().forward(x).tanh() + x  # {ODD}"
    (file := tmp_path / f"{ODD}.py").write_text(code)
    spec = importlib.util.spec_from_file_location("layers", file)
    spec.loader.exec_module(layers := importlib.util.module_from_spec(spec))
    model = type(ODD, (nn.Sequential,), {})(*(layers.Layer(16, 16) for _ in range(24)))
    report = fusecut.explain(model, noise("cpu", 8, 16))
    report.write_html(path := tmp_path / "report.html")

    text = path.read_text()
    if browser := shutil.which("chromium"):
        flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path / 'p'}"]
        text = subprocess.run([browser, *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True).stdout
    page = Page(text)
    assert not {"img", "script"} & set(page.tags)
    assert f"{ODD}.py:3" in page.text and f"# {ODD}" in page.text and f"{ODD} - fusecut" in page.text
    assert page.tags.count("rect") >= 2 * len(report.graphs[0].memory) > 24
    assert page.tags.count("tr") < 48 <= len(report.kernels)


def test_a_rewrite_that_almost_applies_gives_its_reason():
    def attend(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, q[0, 0, :, :8].tanh())

    report = fusecut.explain(attend, *(torch.randn(1, 2, 8, 16) for _ in range(3)))
    rewrite, reason, source = report.refusals[0]
    assert (rewrite, source[1]) == ("attention", attend.__code__.co_firstlineno + 1) and "`tanh`" in reason
    assert reason in " ".join(str(report).split()) and "tanh" in report.html().partition("almost applied")[2]


@pytest.mark.slow
def test_the_text_of_a_model_is_short_unless_all_rows_are_asked_for(monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    model, batch = ZOO["llama"].build(small=True)
    report = fusecut.explain(model, **batch)
    assert len(str(report).splitlines()) <= 50 < len(report.text(rows=None).splitlines())


def test_it_opens_with_what_costs_most(device, monkeypatch):
    def layers(x, weight):
        x = x.sin().cos()
        for _ in range(20):
            x = (x @ weight).tanh()
            torch._dynamo.graph_break()
        return x

    def fn(x, weight):
        return (layers(x, weight) @ weight).cummax(1).values * 2

    monkeypatch.setenv("COLUMNS", "80")
    report = fusecut.explain(fn, noise(device, 8, 8, grad=True), noise(device, 8, 8))
    in_eager, *rest = report.advice
    assert "ops run in eager" in in_eager.problem and in_eager.source == line_of(layers, 3)
    assert rest[0].problem.startswith("The graph breaks") and rest[-1].problem.startswith("`cummax` runs in PyTorch")
    text = str(report)
    assert max(map(len, text.splitlines())) <= 80 and text.index("What costs most") < text.index("Graph 1")
    assert " mm " not in text.rpartition("Left to PyTorch")[2].partition("Library calls")[0]
    assert "What costs most" in report.html()


def test_nothing_to_advise(device):
    assert not fusecut.explain(
        lambda x, w: (x @ w).sin() * 2, noise(device, 8, 8, grad=True), noise(device, 8, 8)
    ).advice


def test_recompilations_with_their_guard():
    def fn(x, name):
        return x.sin() * len(name)

    compiled = fusecut.compile(fn)
    for name in ("a", "bb"):
        compiled(torch.ones(4), name)
    for _ in range(2):
        (advice,) = fusecut.explain(compiled, torch.ones(4), "a").advice
        assert "compiled again 1 time," in advice.problem and "name" in advice.problem


def test_a_module_that_dynamo_skips_has_no_kernels():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Tanh())
    model.compile(backend="fusecut")
    with observing() as observed:
        model(torch.ones(2, 4))
    report = fusecut.explain(model, torch.ones(2, 4))
    assert bool(report.kernels) == bool(observed.launches)
    assert report.kernels or "`fusecut.compile(module)`" in report.advice[0].remedy


def test_one_module_that_dynamo_gives_up_on_leaves_others_compiled():
    fusecut.compile(nn.LSTM(4, 4))(torch.ones(2, 3, 4))
    with observing() as observed:
        fusecut.compile(nn.Sequential(nn.GELU(), nn.Tanh()))(torch.ones(4))
    assert observed.launches


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_why_a_graph_is_not_replayed():
    report = fusecut.explain(lambda x: (x.sin().cpu() + 1).cuda(), noise("cuda", 4))
    assert "tensors on the CPU" in report.graphs[0].why_not_replayed


def test_measuring_times_each_kernel_and_changes_nothing(device):
    args = mlp_args(device)
    report = fusecut.explain(mlp, *args)
    times = {each.name: each for each in report.measure(2)}
    assert all(times[kernel.name].calls == 1 and times[kernel.name].microseconds > 0 for kernel in report.kernels)
    assert device == "cuda" or times["aten::mm"].calls == 6
    assert all(each.grad is None for each in args)
