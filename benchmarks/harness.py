"""The command line that all benchmarks share, and the worker processes that it starts.

Workers run in waves. Those of a wave compile at the same time, with empty caches; once the last has finished, they
take turns to check and time their cases on an otherwise idle machine.
"""

import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from benchmarks.contenders import Contender
from benchmarks.results import Recorder, Result
from benchmarks.worker import Prepare, Task, work

CORES = os.cpu_count() or 1
# Twelve full-size models fit in 80 GB while they compile.
DEFAULT_JOBS = min(CORES, 12)
CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSECUT_CACHE_DIR", "CUDA_CACHE_PATH")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def argument_parser(description: str | None, cases: Iterable[str], contenders: str) -> ArgumentParser:
    known = list(cases)

    def case_list(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise ArgumentTypeError(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
        return [case for case in known if case in text.split(",")]

    def contender_list(text: str) -> list[str]:
        try:
            return list({item: Contender.parse(item) for item in text.split(",")})
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from error

    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", type=case_list, default=known, help=f"comma-separated, from: {', '.join(known)}")
    add("--contenders", type=contender_list, default=contenders, help="name[:option=value...],... (%(default)s)")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--small", action="store_true", help="tiny sizes, to try the benchmark out")
    add("--jobs", type=positive, default=DEFAULT_JOBS, help="workers in a wave (%(default)s)")
    add("--timeout", type=positive, default=300, help="seconds to compile a case, and to measure it (%(default)s)")
    add("--out", type=Path, help="folder for results and log (a new temporary one)")
    add("--worker", type=json.loads, help=SUPPRESS)
    return parser


def _tasks(args: Namespace, share_workers: bool) -> list[Task]:
    groups = len(args.only)
    if share_workers:
        groups = min(groups, max(1, args.jobs // len(args.contenders)))
    return [Task(args.only[group::groups], contender) for group in range(groups) for contender in args.contenders]


def _environment(folder: Path, wave: Sequence[Task]) -> dict[str, str]:
    compiling = max(1, sum(Contender.parse(task.contender).name != "eager" for task in wave))
    # Twice the fair share of cores: for most of a compilation only one thread is busy.
    threads = min(CORES, math.ceil(2 * CORES / compiling))
    caches = {variable: str(folder / variable.lower()) for variable in CACHE_VARIABLES}
    return {"TORCHINDUCTOR_COMPILE_THREADS": str(threads), **os.environ, **caches}


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _collect(task: Task, exit_code: int, output: str, recorder: Recorder) -> None:
    if output.strip():
        recorder.log(f"{','.join(task.cases)} {task.contender}: output", output)
    recorded = {result["case"] for result in recorder.read() if result["contender"] == task.contender}
    note = "a case of its worker timed out" if "Timeout (" in output else f"its worker exited with code {exit_code}"
    for case in task.cases:
        if case not in recorded:
            recorder.record(case, task.contender, {"status": "FAILED", "note": note})


def _run_wave(wave: Sequence[Task], recorder: Recorder) -> None:
    start = time.perf_counter()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # Every share is taken before any worker starts, or a quick one could be timed while the others import.
        locks = [stack.enter_context((scratch / "lock").open("w")) for _ in wave]
        for lock in locks:
            fcntl.flock(lock, fcntl.LOCK_SH)
        running = {}
        for index, (task, lock) in enumerate(zip(wave, locks, strict=True)):
            order = json.dumps([task, lock.fileno(), str(recorder.results_path), recorder.run])
            output_path = scratch / f"{index}.txt"
            with lock, output_path.open("w") as output:
                process = subprocess.Popen(
                    [sys.executable, *sys.orig_argv[1:], "--worker", order],
                    env=_environment(scratch / str(index), wave),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock.fileno()],
                    process_group=0,
                )
            running[process] = task, output_path

        def finish(process: subprocess.Popen[bytes]) -> None:
            task, output_path = running.pop(process)
            # A compiler's helper processes outlive the worker, and may share its lock.
            _kill_group(process)
            _collect(task, process.returncode, output_path.read_text(errors="replace"), recorder)
            print(f"{time.perf_counter() - start:4.0f} s  {task.contender}: {', '.join(task.cases)}", flush=True)

        try:
            while running:
                time.sleep(0.2)
                for process in [process for process in running if process.poll() is not None]:
                    finish(process)
        finally:
            for process in list(running):
                finish(process)


def run(
    name: str,
    prepare: Prepare,
    args: Namespace,
    *,
    share_workers: bool = False,
    applies: Callable[[str, Contender], bool] = lambda *_: True,
) -> list[Result]:
    """Run every case for every contender, and return the results in that order.

    A worker runs the same command line, and does not return from here. With `share_workers` it takes several cases.
    """
    if args.worker:
        task, lock, results_path, run_name = args.worker
        work(Task(*task), lock, prepare, args, Recorder(Path(results_path), run_name))
    out = args.out or Path(tempfile.mkdtemp(prefix="fusecut-benchmark-"))
    out.mkdir(parents=True, exist_ok=True)
    recorder = Recorder(out / f"{name}.jsonl", f"{time.strftime('%Y-%m-%dT%H:%M:%S')}-{os.getpid()}")
    tasks = [task for task in _tasks(args, share_workers) if applies(task.cases[0], Contender.parse(task.contender))]
    size = math.ceil(len(tasks) / math.ceil(len(tasks) / args.jobs))
    print(f"{len(tasks)} workers, {size} at a time. Results: {recorder.results_path}, {recorder.log_path}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for first in range(0, len(tasks), size):
            _run_wave(tasks[first : first + size], recorder)
    except KeyboardInterrupt:
        print("Interrupted.")
    found = {(result["case"], result["contender"]): result for result in recorder.read()}
    return [
        found.get((case, contender), {"case": case, "contender": contender, "status": "NOT RUN"})
        for case in args.only
        for contender in args.contenders
        if applies(case, Contender.parse(contender))
    ]


def exit_status(results: Iterable[Result]) -> int:
    return int(any(result["status"] != "ok" for result in results))
