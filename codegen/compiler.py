"""Runs the IREE compiler: in subprocesses, since it may abort or hang, in parallel, and once for each source."""

from __future__ import annotations

import atexit
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from fusecut.runtime import cache as disk

TIME_LIMIT = 120.0  # seconds for one kernel; the largest take a few
_QUIET_SECONDS = 3  # before a progress bar appears


class CompileError(RuntimeError):
    """IREE failed on one source."""


def tool(name: str) -> str:
    """A program of the iree-base-compiler wheel, found without importing that package."""
    spec = find_spec("iree")
    folders = spec.submodule_search_locations if spec else None
    for folder in folders or ():
        if (path := Path(folder, "compiler", "_mlir_libs", name)).exists():
            return str(path)
    raise RuntimeError(f"fusecut cannot compile: {name} is missing. Install iree-base-compiler.")


@cache
def _host_processor() -> str:
    """Code for the host's processor is cached under the features that it may use."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return "\n".join(line for line in lines if line.startswith(("flags", "Features")))


@cache
def _versions() -> str:
    return version("iree-base-compiler")


def target_flags(backend: str, folder: Path) -> list[str]:
    if backend == "cuda":  # the driver compiles this PTX for every later architecture
        return ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"]
    # An ordinary shared library can call libm and PyTorch's OpenMP. The wheel's linker needs its flavour named.
    linker = folder / "link"
    linker.write_text(f'#!/bin/sh\nexec {shlex.quote(tool("iree-lld"))} -flavor gnu "$@"\n')
    linker.chmod(0o700)
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=host",
        "--iree-llvmcpu-link-embedded=false",
        "--iree-llvmcpu-debug-symbols=false",
        f"--iree-llvmcpu-system-linker-path={linker}",
    ]


class _Pool:
    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="fusecut-compile")
        self.lock = threading.Lock()
        self.results: dict[str, Future[bytes]] = {}
        self.running: set[subprocess.Popen[bytes]] = set()
        self.stopped = False

    def compile(self, source: str, backend: str, key: str) -> bytes:
        if (binary := disk.read(key)) is not None:
            return binary
        with tempfile.TemporaryDirectory(prefix="fusecut") as folder:
            command = [tool("iree-compile"), "-", "--compile-mode=hal-executable", "--mlir-disable-threading"]
            command += target_flags(backend, Path(folder))
            pipe = subprocess.PIPE
            with self.lock:
                if self.stopped:
                    raise CompileError("compilation was interrupted")
                environment = os.environ | {"TMPDIR": folder}
                process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
                self.running.add(process)
            try:
                binary, errors = process.communicate(source.encode(), timeout=TIME_LIMIT)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                raise CompileError(f"iree-compile took more than {TIME_LIMIT:g} s") from None
            finally:
                self.running.discard(process)
        if process.returncode:
            detail = errors.decode(errors="replace").strip()[:600]
            raise CompileError(f"iree-compile ended with status {process.returncode}: {detail}")
        disk.write(key, binary)
        return binary

    def stop(self) -> None:
        with self.lock:
            self.stopped = True
            for process in list(self.running):
                process.kill()
        self.threads.shutdown()


_pool = cache(_Pool)


def stop() -> None:
    """Kills the compilers that are running. What they were given is compiled again when it is next asked for."""
    if _pool.cache_info().currsize:
        pool = _pool()
        _pool.cache_clear()
        pool.stop()


def submit(source: str, backend: str) -> Future[bytes]:
    """Starts to compile one `hal.executable.source`."""
    if backend == "cpu" and sys.platform != "linux":
        raise RuntimeError("fusecut's CPU kernels need Linux")
    key = disk.key(source, backend, _versions(), _host_processor() if backend == "cpu" else "")
    pool = _pool()
    with pool.lock:
        if key not in pool.results:
            pool.results[key] = pool.threads.submit(pool.compile, source, backend, key)
        return pool.results[key]


def wait(source: str, backend: str) -> bytes:
    """The compiled source. Raises CompileError."""
    result = submit(source, backend)
    try:
        if not result.done() and sys.stderr.isatty():
            _show_progress(result)
        return result.result()
    except KeyboardInterrupt:
        stop()
        raise


def _show_progress(wanted: Future[bytes]) -> None:
    pending = [result for result in list(_pool().results.values()) if not result.done()]
    with tqdm(pending, "fusecut: compiling", unit="kernel", leave=False, delay=_QUIET_SECONDS) as bar:
        for result in bar:
            result.exception()
            if wanted.done():
                break


# The interpreter joins the pool's threads before it runs `atexit` hooks, so queued work must be dropped earlier.
getattr(threading, "_register_atexit", atexit.register)(stop)
os.register_at_fork(after_in_child=_pool.cache_clear)
