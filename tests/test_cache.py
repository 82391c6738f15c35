"""The disk cache of compiled kernels."""

import os
import subprocess
import sys

import pytest

from fusecut.codegen.iree import compiler
from fusecut.codegen.kernel import launch
from fusecut.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    compiler.stop()
    monkeypatch.setenv("FUSECUT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compile_afresh():
    compiler.stop()
    return compiler.wait(launch.parallel_for_source(), "cpu")


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[::-1]])
def test_a_damaged_entry_is_compiled_again(damage, folder):
    compile_afresh()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read(entry.stem) is None
    assert compile_afresh() == cache.read(entry.stem)


def test_a_folder_that_cannot_be_written_warns_once(folder):
    folder.touch()  # permissions would not stop root
    with pytest.warns(UserWarning, match="cannot write its cache") as caught:
        assert compile_afresh() and compile_afresh()
    assert len(caught) == 1


def test_the_least_recently_used_entries_go_first(folder):
    for number in range(30):
        cache.write(f"entry{number}", bytes(1000))
        if number:
            os.truncate(folder / f"entry{number}.kernel", cache.MAX_BYTES // 10)  # it takes no room on the disk
        os.utime(folder / f"entry{number}.kernel", (number, number))
    assert cache.read("entry0") and cache.write("large", bytes(cache.MAX_BYTES // 16))
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= cache.MAX_BYTES
    assert {entry.stem for entry in folder.iterdir()} == {"large", "entry0", *(f"entry{n}" for n in range(22, 30))}


def test_what_a_killed_writer_left_is_evicted(folder):
    code = "import os, pathlib; from fusecut.runtime import cache; pathlib.Path.replace = lambda *_: os._exit(0); "
    subprocess.run([sys.executable, "-c", code + "cache.write('lost', bytes(1000))"], check=True)
    (left,) = folder.iterdir()
    (busy := left.with_stem("tmp_in_use")).mkdir()
    (users := folder / "tmp_of_the_user").mkdir()
    for old in (left, users):
        os.utime(old, (0, 0))
    cache.write("entry", b"")
    assert set(folder.iterdir()) == {busy, users, folder / "entry.kernel"}


@pytest.mark.slow
def test_a_warm_start_runs_no_compiler(device):
    code = f"""
import sys, torch, fusecut
from fusecut.codegen.iree import compiler
from fusecut.runtime import trace
if sys.argv[1] == "warm":
    compiler.tool = None
x, w = (torch.randn(9, 40, device="{device}", requires_grad=True) for _ in range(2))
with trace.recording() as launches:
    fusecut.compile(lambda x, w: ((x * w).softmax(1).sum(0), x.T.sin() + 1), dynamic=True)(x, w)[0].sum().backward()
assert launches
"""
    for hash_seed, start in enumerate(("cold", "warm"), 1):
        subprocess.run(
            [sys.executable, "-c", code, start], check=True, env=os.environ | {"PYTHONHASHSEED": f"{hash_seed}"}
        )
