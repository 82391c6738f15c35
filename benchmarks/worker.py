"""One process that runs some cases for one contender: prepare beside the other workers, then measure alone."""

import faulthandler
import fcntl
import os
import platform
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import NamedTuple, NoReturn

import torch

from benchmarks.contenders import Contender
from benchmarks.measure import release_memory, synchronize
from benchmarks.results import Recorder, Result

Measure = Callable[[], Result]
# Builds and compiles a case, and returns the function that checks and times it.
Prepare = Callable[[str, Contender, Namespace], Measure]


class Task(NamedTuple):
    cases: list[str]
    contender: str


def _machine(device: str) -> str:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        name = torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else ""
        hardware = f"{name or platform.machine()}, {torch.get_num_threads()} threads"
    return f"{hardware}; torch {torch.__version__}; transformers {version('transformers')}"


def _is_out_of_memory(error: Exception) -> bool:
    # By its text, since compilers wrap the original exception in their own.
    return any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED"))


def work(task: Task, lock: int, prepare: Prepare, args: Namespace, recorder: Recorder) -> NoReturn:
    """`lock` arrives held shared, so no worker gets it exclusively until all have prepared."""
    os.set_inheritable(lock, False)
    faulthandler.enable()
    contender = Contender.parse(task.contender)

    @contextmanager
    def reporting_failure(case: str) -> Iterator[None]:
        # faulthandler's watchdog also ends a hang in native code, and prints where it was.
        faulthandler.dump_traceback_later(args.timeout, exit=True)
        try:
            yield
        except Exception as error:
            recorder.log(f"{case} {task.contender}: traceback", traceback.format_exc())
            summary = " ".join(f"{type(error).__name__}: {error}".split())
            recorder.record(case, task.contender, {"status": "FAILED", "note": summary[:160]})
        finally:
            faulthandler.cancel_dump_traceback_later()

    def prepare_again(case: str) -> Measure:
        return lambda: prepare(case, contender, args)() | {"first_step_s": None, "note": "ran out of memory; retried"}

    measures = {}
    for case in task.cases:
        with reporting_failure(case):
            try:
                measures[case] = prepare(case, contender, args)
                synchronize()
            except Exception as error:
                if not _is_out_of_memory(error):
                    raise
                measures[case] = prepare_again(case)
        release_memory()

    if measures:
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
    for case in list(measures):
        with reporting_failure(case):
            result = measures.pop(case)()
            if profile := result.pop("profile", None):
                recorder.log(f"{case} {task.contender}: profile", profile)
            recorder.record(case, task.contender, result | {"machine": _machine(args.device)})
    sys.stdout.flush()
    # An orderly shutdown takes seconds, during which the lock would stay held.
    os._exit(0)
