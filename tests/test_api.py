import copy
import gc
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fusecut
from fusecut.dialects.mlir import reader
from fusecut.dialects.mlir.context import compiling
from fusecut.frontend.backend import backend
from fusecut.frontend.trial.dynamo import unwrapped
from fusecut.pipelines.options import Options
from fusecut.pipelines.passes import simplify
from fusecut.pipelines.pipeline import to_mlir
from tests.support import assert_same_call, check, noise, observing


def gated(x, y):
    return x.sin() * y + 1


def test_import_loads_no_compiler():
    code = "import sys, fusecut; fusecut.BudgetError; assert not {'torch', 'torch_mlir', 'iree'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "wrap",
    [
        fusecut.compile,
        fusecut.compile(fullgraph=True, eager_random=True),
        lambda fn: torch.compile(fn, backend=backend, options={"eager_random": True}),
        fusecut.compile(mode="max-autotune", options={"eager_random": True}),
        lambda fn: torch.compile(fn, backend=backend, mode="reduce-overhead"),
    ],
    ids=["bare", "with-arguments", "backend", "pasted", "backend-with-mode"],
)
def test_ways_to_compile(wrap, device):
    with observing() as observed:
        assert_same_call(wrap(gated), gated, lambda: [noise(device, 8, 16, grad=True), noise(device, 16)])
    assert len(observed.launches) == 2


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"no option 'fast'.*memory_budget"):
        fusecut.compile(gated, fast=True)
    with pytest.raises(TypeError, match="function or a module"):
        fusecut.compile(3)
    with pytest.raises(Exception, match="no mode 'fastest'"):
        torch.compile(gated, backend=backend, mode="fastest")(torch.ones(2), torch.ones(2))
    with pytest.raises(TypeError, match="Use `memory_budget='6 GiB'` instead"):
        fusecut.compile(gated, activation_memory_budget=0.5)
    with pytest.raises(TypeError, match="Use `cuda_graphs` instead"):
        fusecut.compile(gated, options={"triton.cudagraphs": True})


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch.compile has no such parameter")
def test_newer_parameters_reach_dynamo():
    compiled = fusecut.compile(recompile_limit=1, dynamic=False)(gated)
    with observing() as observed:
        for size in (4, 5, 6):
            compiled(torch.ones(size), torch.ones(size))
    assert len(observed.launches) == 1


def test_disable_compiles_nothing():
    assert fusecut.compile(gated, disable=True) is fusecut.compile(disable=True)(gated) is gated


def test_a_mode_without_cuda_graphs():
    for compiled in (fusecut.compile, partial(torch.compile, backend=backend)):
        options = unwrapped(compiled(gated, mode="max-autotune-no-cudagraphs"))[1]
        assert options == {"autotune": True, "cuda_graphs": False}


def test_names_are_those_of_the_state_dict():
    def names(module):
        return [name for name, _ in (*module.named_parameters(), *module.named_buffers())]

    plain = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    for wrapped in (fusecut.compile(plain), torch.nn.Sequential(*map(fusecut.compile, plain))):
        assert names(wrapped) == names(plain) and set(names(wrapped)) == set(wrapped.state_dict())
        assert all(wrapped.get_parameter(name) is each for name, each in plain.named_parameters())
        zeros = {name: torch.zeros_like(each) for name, each in wrapped.named_parameters()}
        assert not torch.func.functional_call(wrapped, zeros, torch.randn(3, 2)).any() and plain[0].weight.any()


def test_a_plain_tensor_does_not_replace_a_parameter():
    with pytest.raises(TypeError, match="cannot assign"):
        fusecut.compile(nn.Linear(2, 2)).weight = torch.zeros(2, 2)


def test_an_impossible_budget_raises_its_own_error(device):
    compiled = fusecut.compile(lambda x, w: ((x @ w).sin() @ w).sum(), memory_budget=16)
    with pytest.raises(fusecut.BudgetError) as raised:
        compiled(noise(device, 64, 64, grad=True), noise(device, 64, 64, grad=True))
    assert raised.value.smallest > 16


def test_options_do_not_share_compiled_code(device):
    def fn(x):
        return x.sin()

    x = noise(device, 8)
    for fuse_single_ops in (False, True, False):
        with observing() as observed:
            fusecut.compile(fn, fuse_single_ops=fuse_single_ops)(x)
        assert len(observed.launches) == fuse_single_ops


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, device):
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)).to(device)
    with mode():
        observed = check(model, lambda: [noise(device, 4, 16)])
    assert observed.in_pytorch() == {"aten.addmm.default"}
    assert not observed.nodes("backward")


def test_autocast(device):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.LayerNorm(16)).to(device)
    with torch.autocast(device, torch.bfloat16):
        check(model, lambda: [noise(device, 4, 16, grad=True)], tolerance=3e-2)


def test_backward_ignores_an_autocast_that_was_not_traced(device):
    x, w = noise(device, 8, 8, grad=True), noise(device, 8, 8)
    out = fusecut.compile(lambda x: (x @ w).sin().sum())(x)
    with torch.autocast(device, torch.bfloat16):
        out.backward()
    torch.testing.assert_close(x.grad, (x @ w).cos() @ w.T)


def test_retain_graph_and_unused_inputs(device):
    x, w, unused = (noise(device, 8, 8, grad=True) for _ in range(3))
    out = fusecut.compile(lambda x, w, unused: (x @ w).sin().sum() + unused.detach().sum())(x, w, unused)
    first = torch.autograd.grad(out, [x, unused], retain_graph=True, allow_unused=True)
    torch.testing.assert_close(torch.autograd.grad(out, x)[0], first[0])
    assert first[1] is None


def test_saved_tensors_pass_through_hooks_that_change_their_strides(device):
    def fn(x, w):
        return (x @ w).sin() * 2

    saved = []

    def pack(tensor):
        saved.append(weakref.ref(transposed := tensor.T.contiguous()))
        return transposed

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.T):
        check(fn, lambda: [noise(device, 8, 4, grad=True), noise(device, 4, 16, grad=True)])
    assert saved and all(ref() is None for ref in saved)


def test_backward_frees_its_arguments_as_it_goes(device):
    observed = check(lambda x, w: (x @ w).sin() * 2, lambda: [noise(device, 8, 8, grad=True), noise(device, 8, 8)])
    backward = observed.record.graphs[0].programs["backward"]
    args = [torch.ones(arg.layout.sizes, device=device) for arg in backward.graph.args]
    references = [weakref.ref(arg) for arg in args]
    backward.run(args)
    assert not args and all(ref() is None for ref in references)
    assert backward.source.index("del ") < backward.source.index("aten_mm")
    assert (backward.gpu is not None) == (device == "cuda")


def test_module_buffers_and_graph_breaks(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(16)

        def forward(self, x):
            x = self.norm(x).relu()
            return x.cos() * 2 if x.sum() > 0 else x

    eager = Model().to(device)
    ours = copy.deepcopy(eager)
    with observing() as observed:
        assert_same_call(fusecut.compile(ours), eager, lambda: [noise(device, 32, 16, grad=True)])
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert len(observed.record.graphs) == 2 and not observed.copies


def test_an_error_in_a_pass_comes_out_as_itself(monkeypatch):
    def fail(module, options):
        raise ZeroDivisionError("in a pass")

    monkeypatch.setattr(simplify, "run", fail)
    with pytest.raises(Exception, match="in a pass") as raised:
        fusecut.compile(gated)(torch.ones(2), torch.ones(2))
    assert isinstance(raised.value.inner_exception, ZeroDivisionError)


def test_dump_can_be_read_back(device, tmp_path, monkeypatch):
    from torch_mlir import ir

    monkeypatch.setenv("FUSECUT_DUMP", str(tmp_path))
    check(gated, lambda: [noise(device, 8, 16, grad=True), noise(device, 16, dtype=torch.float64)], dynamic=True)
    assert len(list(tmp_path.glob("*/*ward.py"))) == 2
    dumps = sorted(tmp_path.glob("*graph*/*.mlir"))
    assert dumps[-1].name.endswith("mark-gradients.mlir") and "test_api.py" in dumps[-1].read_text()
    with compiling():
        for dump in dumps:
            parsed = ir.Module.parse(dump.read_text())
            assert str(to_mlir(reader.read(parsed.operation))) == str(parsed)


def test_user_text_never_becomes_code(device):
    @torch.library.custom_op("test_api::labelled", mutates_args=())
    def labelled(x: torch.Tensor, label: str) -> torch.Tensor:
        return x + len(label)

    labelled.register_fake(lambda x, label: torch.empty_like(x))
    observed = check(lambda x: labelled(x.sin() * 2, "'); boom('\n"), lambda: [noise(device, 8)])
    assert "boom" not in observed.record.graphs[0].programs["forward"].source


@pytest.mark.parametrize("given", ["6e+09", " 6E9 ", "6 gb", np.int64(6e9), np.float32(6e9), 6e9])
def test_ways_to_write_a_budget(given):
    assert Options.of(memory_budget=given).memory_budget == 6_000_000_000


def test_a_budget_beyond_any_float(device):
    x = noise(device, 4, grad=True)
    torch.testing.assert_close(fusecut.compile(lambda x: x.sin() * 2, memory_budget=10**400)(x), x.sin() * 2)


@pytest.mark.parametrize("given", ["0.5", ".5", "5e-1", "1.0", 0.5, np.float32(0.5)])
def test_a_fraction_is_no_budget(given):
    with pytest.raises(ValueError, match="a fraction of the activations"):
        fusecut.compile(gated, memory_budget=given)


@pytest.mark.parametrize(
    "options",
    [{}, {"double_backward": True}, {"loss_only": True}, {"memory_budget": "1 GiB", "dynamic": True}],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_a_deleted_model_is_freed(options, device):
    def train():
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 3).to(device)
        model.register_forward_hook(lambda module, args, out: {"loss": out.sum()})
        mask = torch.nn.Transformer.generate_square_subsequent_mask(8, device)
        fusecut.compile(model, **options)(x := noise(device, 2, 8, 16), mask, is_causal=False)["loss"].backward()
        return [weakref.ref(each.untyped_storage()) for each in (x, mask, *model.parameters())]

    storages = train()
    gc.collect()
    assert not any(storage() is not None for storage in storages)
