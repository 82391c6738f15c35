"""Runs the IREE compiler: in subprocesses, since it may abort or hang, in parallel, and once for each source."""

from __future__ import annotations

import atexit
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fusecut.dialects.target import Target
from fusecut.runtime import cache as disk

TIME_LIMIT = 120.0  # seconds for one kernel; the largest take a few
QUIET_SECONDS = 3  # before a progress bar appears
_WORKING_FOLDER = "/proc/self/cwd"


class CompileError(RuntimeError):
    """IREE failed on one source."""


def tool(name: str) -> str:
    """A program of the iree-base-compiler wheel, found without importing that package."""
    spec = find_spec("iree")
    folders = spec.submodule_search_locations if spec else None
    for folder in folders or ():
        if (path := Path(folder, "compiler", "_mlir_libs", name)).exists():
            return str(path.absolute())
    raise RuntimeError(f"fusecut cannot compile: {name} is missing. Install iree-base-compiler.")


@cache
def _host_processor() -> str:
    """Code for the host's processor is cached under the features that it may use."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return "\n".join(line for line in lines if line.startswith(("flags", "Features")))


@cache
def _versions() -> str:
    return version("iree-base-compiler")


def architecture(device_type: str, target: Target) -> str:
    """What the functions here compile for: `cpu`, which is this machine's, or a version of PTX such as `sm_80`."""
    return "cpu" if device_type == "cpu" else target.architecture


def target_flags(architecture: str, folder: Path) -> list[str]:
    """For a compiler that is started `working_in(folder)`."""
    if architecture != "cpu":
        return ["--iree-hal-target-device=cuda", f"--iree-cuda-target={architecture}"]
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
        f"--iree-llvmcpu-system-linker-path={_WORKING_FOLDER}/{linker.name}",
    ]


def working_in(folder: Path) -> dict[str, Any]:
    """Settings for `subprocess`. IREE hands its scratch paths to a shell unquoted, so they must not hold `folder`'s."""
    return {"cwd": folder, "env": os.environ | {"TMPDIR": _WORKING_FOLDER}}


class _Killed(CompileError):
    """A signal that we did not send ended the compiler, as the out-of-memory killer's would."""


class _Interrupted(Exception):
    """`stop` ended this compilation, which says nothing about its source."""


@contextlib.contextmanager
def _watchdog(process: subprocess.Popen[bytes], seconds: float = TIME_LIMIT) -> Iterator[threading.Event]:
    def expire() -> None:
        expired.set()
        _kill(process)

    expired, timer = threading.Event(), threading.Timer(seconds, expire)
    timer.daemon = True
    timer.start()
    try:
        yield expired
    finally:
        timer.cancel()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Ends a compiler and the linker that it may have started."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class _Pool:
    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="fusecut-compile")
        self.results: dict[str, Future[bytes]] = {}
        self.running: set[subprocess.Popen[bytes]] = set()
        self.stopped = False

    def compile(self, source: str, architecture: str, key: str) -> bytes:
        if (binary := disk.read(key)) is None:
            folder = Path(tempfile.mkdtemp(prefix="fusecut"))
            try:
                binary = self.finish(self.start(source, architecture, folder), folder)
            except _Killed:
                binary = self.finish(self.start(source, architecture, folder), folder)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
            disk.write(key, binary)
        return binary

    def start(self, source: str, architecture: str, folder: Path) -> subprocess.Popen[bytes]:
        """It talks through files, since a forked worker would hold a pipe open. Its process group is its own, so that
        a Ctrl-C meant for other code does not look like a crash."""
        (folder / "in").write_text(source, encoding="utf-8")
        command = [tool("iree-compile"), "-", "--compile-mode=hal-executable", "--mlir-disable-threading"]
        with _lock, open(folder / "in") as given, open(folder / "out", "w") as out, open(folder / "err", "w") as err:
            if self.stopped:
                raise _Interrupted
            command += target_flags(architecture, folder)
            process = subprocess.Popen(
                command, stdin=given, stdout=out, stderr=err, process_group=0, **working_in(folder)
            )
            self.running.add(process)
        return process

    def finish(self, process: subprocess.Popen[bytes], folder: Path) -> bytes:
        with _watchdog(process) as expired:
            status = process.wait()
        self.running.discard(process)
        if not status:
            return (folder / "out").read_bytes()
        if self.stopped:
            raise _Interrupted
        if expired.is_set():
            raise CompileError(f"iree-compile took more than {TIME_LIMIT:g} s")
        detail = (folder / "err").read_text(errors="replace").strip()[:600]
        raise (_Killed if status < 0 else CompileError)(f"iree-compile ended with status {status}: {detail}")


_pool = cache(_Pool)
# Also held across a fork: a child that inherits the linker's script while it is being written keeps it from running.
_lock = threading.Lock()


def stop() -> None:
    """Kills the compilers that are running. What they were given is compiled again when it is next asked for."""
    with _lock:
        if not _pool.cache_info().currsize:
            return
        pool = _pool()
        _pool.cache_clear()
        pool.stopped = True
        for process in list(pool.running):
            _kill(process)
    pool.threads.shutdown()


@contextlib.contextmanager
def stopping_on_ctrl_c() -> Iterator[None]:
    """For a block that starts compilers or waits for them."""
    try:
        yield
    except KeyboardInterrupt:
        stop()
        raise


# Each new set of sizes asks for its kernels again.
_key = lru_cache(maxsize=4096)(disk.key)


def submit(source: str, architecture: str) -> Future[bytes]:
    """Starts to compile one `hal.executable.source`."""
    if architecture == "cpu" and sys.platform != "linux":
        raise RuntimeError("fusecut's CPU kernels need Linux")
    key = _key(source, architecture, _versions(), _host_processor() if architecture == "cpu" else "")
    with _lock:
        pool = _pool()
        if key not in pool.results:
            pool.results[key] = pool.threads.submit(pool.compile, source, architecture, key)
        return pool.results[key]


def wait(source: str, architecture: str) -> bytes:
    """The compiled source. Raises CompileError."""
    try:
        with stopping_on_ctrl_c():
            result = submit(source, architecture)
            if not result.done() and sys.stderr.isatty():
                _show_progress(result)
            return result.result()
    except _Interrupted:  # by another thread
        return wait(source, architecture)


def _show_progress(wanted: Future[bytes]) -> None:
    pending = [result for result in list(_pool().results.values()) if not result.done()]
    with tqdm(pending, "fusecut: compiling", unit="kernel", leave=False, delay=QUIET_SECONDS) as bar:
        for result in bar:
            result.exception()
            if wanted.done():
                break


def _start_afresh() -> None:
    _lock.release()
    _pool.cache_clear()


# The interpreter joins the pool's threads before it runs `atexit` hooks, so queued work must be dropped earlier.
getattr(threading, "_register_atexit", atexit.register)(stop)
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_start_afresh)
