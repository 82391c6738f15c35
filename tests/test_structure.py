"""The rules of docs/architecture.md on who may import, edit and patch what."""

import ast
import dataclasses
import gc
import graphlib
import re
from pathlib import Path

import pytest
import torch
from torch._functorch._aot_autograd import graph_compile

import fusecut
from fusecut.dialects.ir import attributes
from fusecut.dialects.tuning import Tuning
from fusecut.frontend.dispatch.checks import CHECKS
from fusecut.frontend.rewrites.pipeline import REWRITES
from fusecut.frontend.torch_api import patches
from fusecut.pipelines.pipeline import PASSES

ROOT = Path(__file__).parents[1]
# Each may import those after it.
LAYERS = ["frontend", "pipelines", "codegen", "runtime", "dialects"]
ROOMS = """verify explain export trial accelerate api compiled_module embedding_hooks idle_models loss_only module_walks
    backend dispatch autograd layers tracing rewrites cache importer decompositions graphs torch_api progress record
    errors""".split()  # noqa: SIM905
FILES = {
    ".".join(["fusecut", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path.read_text()
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*.py")
}


def imports_of(source):
    """Those inside functions and under `TYPE_CHECKING` count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fusecut"):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {name: set(imports_of(source)) for name, source in FILES.items()}


def test_imports_go_one_way():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)
    for name, imported in IMPORTS.items():
        assert all(LAYERS.index(other.split(".")[1]) >= LAYERS.index(name.split(".")[1]) for other in imported), name
        assert not re.search(r"import_module\(f?\"fusecut", FILES[name]), name


def test_imports_go_one_way_inside_the_frontend():
    rooms = {name: ROOMS.index(name.split(".")[2]) for name in FILES if name.startswith("fusecut.frontend.")}
    for name, room in rooms.items():
        assert all(rooms.get(other, room) >= room for other in IMPORTS[name]), name


def test_kernels_and_tiles_know_no_backend():
    shared = [name for name in FILES if name.startswith(("fusecut.codegen.kernel", "fusecut.codegen.tiles"))]
    assert not [other for name in shared for other in IMPORTS[name] if re.search(r"\.(backends|attention)\b", other)]


def test_few_files_name_private_parts_of_pytorch():
    """The others take what they need from `torch_api`."""
    private = r"(?<![`\w])torch(?!\.ops|\.aten)(\.\w+)*\._[a-zA-Z]|from torch\b[\w.]* import (.*, )?_"
    users = [name for name, source in FILES.items() if re.search(private, source)]
    assert len(users) <= 25, users


def test_only_its_pipeline_imports_a_pass_or_a_rewrite():
    steps = {file.__name__ for file in (*PASSES.values(), *REWRITES.values())}
    importers = {name for name, imported in IMPORTS.items() if imported & steps}
    assert importers == {"fusecut.pipelines.pipeline", "fusecut.frontend.rewrites.pipeline"}


def test_passes_edit_through_the_builder_and_read_no_setting_of_the_process():
    edits = r"(?<!self)\.(nodes|args|outputs)(\[[^]]*\])? [+|]?= "
    edits += r"|(function|node|call)\.(nodes|args)\.(append|insert|remove)"
    for name, source in FILES.items():
        if name.startswith("fusecut.pipelines.") and name != "fusecut.pipelines.dump":
            assert not re.search(edits, source), name
        if name.startswith(("fusecut.pipelines.", "fusecut.dialects.")) and name != "fusecut.pipelines.dump":
            assert not re.search(r"os\.environ|torch\.(are_|backends|get_default|is_)", source), name


def test_no_test_or_sweep_patches_a_constant():
    """What they need to vary is a field of `Tuning`."""
    patch = r"(setattr|patch\.object)\([\w.]+, \"_?[A-Z][A-Z_]+\"|patch\.multiple\("
    files = (path for folder in ("tests", "sweeps", "benchmarks") for path in (ROOT / folder).glob("*.py"))
    assert not [path.name for path in files if re.search(patch, path.read_text())]


def test_every_threshold_is_read():
    source = "".join(text for name, text in FILES.items() if name != Tuning.__module__)
    assert not [each.name for each in dataclasses.fields(Tuning) if f"tuning.{each.name}" not in source]


def test_the_manual_lists_every_attribute_rewrite_pass_and_check():
    checks = [check.__name__.rpartition(".")[2] for check in CHECKS]
    manual = (ROOT / "docs" / "architecture.md").read_text() + (ROOT / "docs" / "ir.md").read_text()
    assert not [name for name in (*attributes.DECLARED, *REWRITES, *PASSES, *checks) if f"`{name}`" not in manual]


def patched():
    hops = torch.ops.higher_order
    return (
        graph_compile.run_joint_graph_passes_on_hops,
        [patches.wrapper_builder(name) for name in patches._WRAPPER_BUILDERS],
        gc.get_threshold(),
        "gen_schema" in vars(hops.invoke_subgraph),
        [set(op.python_key_table) for op in (hops.cond, hops.while_loop)],
        torch._inductor.config.fallback_random,
        torch._functorch.config.backward_pass_autocast,
        torch.compiler.is_compiling(),
    )


def test_every_patch_of_pytorch_is_undone():
    before = patched()
    fusecut.compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))(torch.ones(4, requires_grad=True))
    assert patched() == before


def test_a_patch_that_finds_nothing_to_replace_raises(monkeypatch):
    monkeypatch.delattr(graph_compile, "run_joint_graph_passes_on_hops")
    with pytest.raises(AttributeError, match="run_joint_graph_passes_on_hops"), patches.tracing_control_flow():
        pass
