"""A quick slice of each sweep, the programs on which they once failed, and the sweeps' own means of detection."""

import json
import subprocess
import sys

import pytest
import torch

from fusecut.dialects import facts
from fusecut.dialects.scalar import pointwise
from sweeps import (
    databases,
    fuzz,
    matmuls,
    models,
    mutation,
    opinfo,
    padding,
    programs,
    replays,
    rewrites,
    sizes,
    status_file,
)
from sweeps.architectures import ARCHITECTURES
from sweeps.programs import COMPILED, Program
from sweeps.runner import FAILED
from tests.shrunk_programs import SHRUNK
from tests.support import observing

pytestmark = pytest.mark.filterwarnings("ignore:fusecut runs a graph uncompiled", "ignore::UserWarning:torch")
SLICES = 100


def failures(results):
    return [result for result in results if result["status"] == FAILED]


@pytest.mark.parametrize("generate", [mutation.generate, fuzz.generate], ids=["mutation", "fuzz"])
@pytest.mark.slow_after(1)
def test_random_programs(generate, device):
    results = programs.sweep(generate, device, range(24))
    assert not failures(results)
    assert sum(result["status"] == COMPILED for result in results) >= 18


def test_random_programs_on_the_cuda_schedules():
    assert {result["status"] for result in programs.sweep(fuzz.generate, "emulated", range(24, 30))} == {COMPILED}


@pytest.mark.parametrize("name", SHRUNK)
def test_shrunk_failure(name, device):
    if (name, device) == ("uint8_image", "cuda"):
        pytest.skip("eager has no such kernel")
    program, reason = SHRUNK[name]
    reasons, launches = programs.check([program], device)
    assert reason in reasons[0] if reason else launches and not reasons


def test_a_slice_of_the_op_database(device):
    names = list(opinfo.database())[SLICES // 2 :: SLICES]
    assert not failures(opinfo.sweep(opinfo.Settings(device), names))


@pytest.fixture
def wrong_cosine(monkeypatch):
    from fusecut.codegen.kernel import kernel

    sine = facts.Fact(facts.Kind.POINTWISE, pointwise.FORMULAS[torch.ops.aten.sin.default])
    monkeypatch.setitem(facts.FACTS, torch.ops.aten.cos.default, sine)
    kernel.shared_variants.clear()
    yield
    kernel.shared_variants.clear()


def test_a_wrong_formula_is_found_and_shrunk(wrong_cosine):
    steps = ("v0 = x0 + x1", "v1 = v0.cos()", "v2 = v1 * 2")
    program = Program(("x0 = noise(0, [9], f32)", "x1 = noise(1, [9], f32)"), steps, ("v2",))
    shrunk = programs.shrink(program, lambda each: failures(programs.sweep(lambda seed: each, "cpu", [0])))
    assert shrunk == Program(program.setup[:1], ("v1 = x0.cos()",), ("v1",))


@pytest.mark.slow
def test_the_command_resumes(tmp_path):
    out = tmp_path / "results"
    out.write_text(json.dumps({"case": 8, "status": "compiled earlier"}) + "\n")
    command = [sys.executable, "-m", "sweeps.mutation", "--seeds", "8:10", "--out", out]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "2 of 2 programs ran on cpu: {'compiled earlier': 1, 'compiled': 1}" in printed


@pytest.mark.slow
def test_near_misses_of_the_rewrites(device):
    results = programs.sweep(rewrites.generate, device, range(24), forced=True)
    assert not failures(results) and sum(result["status"] == COMPILED for result in results) >= 22


def test_random_networks_with_dead_rows(device):
    with observing() as observed:
        results = programs.sweep(padding.generate, device, [0, 1, 2, 6, 47, 97], forced=True)
    assert {result["status"] for result in results} == {COMPILED} and observed.launches.count("live-rows") >= 5


def test_random_matmuls_on_the_emulator():
    with observing() as observed:
        results = programs.sweep(matmuls.generate, "emulated", range(4, 10), forced=True)
    assert {result["status"] for result in results} == {COMPILED}
    assert sum(name.startswith("fusecut_matmul") for name in observed.launches) >= 4


@pytest.mark.parametrize("name", ["gpt2", "convnext", "electra", "gemma2", "poolformer"])
@pytest.mark.slow_after(3)
def test_a_slice_of_the_models_with_the_gpus_passes(name, device):
    with observing() as observed:
        (result,) = models.sweep(device, "bfloat16", True, True, [name])
    assert result["status"] == models.COMPILED, result["detail"]
    orders = {node.arg("input").layout.order for node in observed.nodes() if node.target in facts.CONVOLUTIONS}
    assert observed.ops()["aten.mm.dtype"] or (0, 2, 3, 1) in orders


def test_every_model_has_a_status():
    assert status_file.read("models").keys() == ARCHITECTURES.keys() and len(ARCHITECTURES) >= 60


def test_an_op_that_starts_to_fall_back_fails_the_sweep(monkeypatch):
    monkeypatch.delitem(facts.FACTS, torch.ops.aten.floor.default)
    (result,) = opinfo.sweep(opinfo.Settings(), ["floor"])
    assert result["status"] == FAILED and "fused in sweeps/status/ops.csv" in result["detail"]


def test_the_replay_fuzzer_runs_without_a_gpu():
    assert replays.sweep("cpu", [0]) == [{"case": 0, "status": replays.PLAIN}]


def test_a_slice_of_the_other_databases(device):
    names = [
        "module nn.BatchNorm1d",
        "optimizer SGD",
        "hop cond.simple",
        "function NumpyCubeNotComposableAutogradFunction",
    ]
    assert {result["status"] for result in databases.sweep(device, 1, True, names)} == {databases.COMPILED}


@pytest.mark.parametrize("name", ["roberta", "llama"])
@pytest.mark.slow_after(1)
def test_varying_sizes_get_the_plan_of_fixed_ones(name):
    assert not sizes.differences(name)
