"""Runs a sweep's tasks in worker processes. Results go to a file as they come, so a run can be resumed."""

from __future__ import annotations

import argparse
import gc
import json
import logging
import multiprocessing
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeAlias

import torch

# At least a "case" and a "status". A failure has a "detail".
Result: TypeAlias = dict[str, Any]
# Takes some cases and returns one result for each.
Work: TypeAlias = Callable[[Sequence[Any]], list[Result]]

FAILED = "failed"
_TASK_SECONDS = 900


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--device", default="cpu")
    found.add_argument("--jobs", type=int, default=1, help="worker processes")
    found.add_argument("--out", type=Path, help="a file of results, one a line; cases that passed in it are skipped")
    found.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    return found


def read(path: str | Path) -> dict[Any, Result]:
    """The latest result of each case in a file."""
    return {result["case"]: result for result in map(json.loads, Path(path).read_text().splitlines())}


def run(work: Work, cases: Sequence[Any], batch: int, args: argparse.Namespace) -> list[Result]:
    """The result of each case that ran, in this run or an earlier one."""
    results = read(args.out) if args.out and args.out.exists() else {}
    left = [case for case in cases if case not in results]
    left += [case for case in cases if case in results and results[case]["status"] == FAILED]
    tasks = deque(left[start : start + batch] for start in range(0, len(left), batch))
    deadline = time.monotonic() + args.seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped too
    workers = [_Worker(work) for _ in range(min(args.jobs, len(tasks)))]
    try:
        while (tasks or any(worker.task for worker in workers)) and time.monotonic() < deadline:
            for worker in workers:
                if tasks and not worker.task:
                    worker.give(tasks.popleft())
            wait([worker.pipe for worker in workers if worker.task], timeout=1)
            for result in (result for worker in workers for result in worker.collect()):
                results[result["case"]] = result
                _report(result, args.out)
    finally:
        for worker in workers:
            worker.stop()
    return [results[case] for case in cases if case in results]


def _report(result: Result, out: Path | None) -> None:
    if result["status"] == FAILED:
        print(f"{result['case']} failed: {result['detail']}", flush=True)
    if out:
        with out.open("a") as file:
            print(json.dumps(result), file=file)


class _Worker:
    def __init__(self, work: Work) -> None:
        self.work = work
        self.task: Sequence[Any] = ()
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(self.work, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.pipe.close()
        self.process.join(0 if self.task else 5)
        self.process.kill()
        self.process.join()

    def give(self, task: Sequence[Any]) -> None:
        self.task, self.since = task, time.monotonic()
        self.pipe.send(task)

    def collect(self) -> list[Result]:
        if not self.task or not (self.pipe.poll() or time.monotonic() > self.since + _TASK_SECONDS):
            return []
        try:
            results = self.pipe.recv() if self.pipe.poll() else None
        except (EOFError, ConnectionError):
            results = None
        if results is None:
            self.stop()
            detail = f"its worker crashed or hung, and ended with status {self.process.exitcode}"
            results = [{"case": case, "status": FAILED, "detail": detail} for case in self.task]
            self.start()
        self.task = ()
        return results


def _serve(work: Work, pipe: Connection) -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    logging.disable(logging.ERROR)  # PyTorch logs each error input's traceback
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "the kernel for .* failed to compile")
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        results = work(task)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a failed device assertion must end this process, or every later case fails
        pipe.send(results)
        if not gc.get_freeze_count():  # the imports are done, and collections need not walk them again
            gc.freeze()
