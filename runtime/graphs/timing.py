"""Times the first calls of a graph, to learn whether a CUDA graph would pay."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusecut.dialects.tuning import Tuning
from fusecut.runtime.graphs.replayable import Run


def bytes_of(values: Sequence[Any]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


class Timing:
    """How long the host and the GPU take over one forward and its backward. It never waits for the GPU."""

    def __init__(self) -> None:
        self.host = 0.0
        self.result_bytes = 0
        self.events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def run(self, run: Run, args: list[Any], outputs: int | None) -> list[Any]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        began = time.perf_counter()
        results = run(args)
        self.host += time.perf_counter() - began
        end.record()
        self.result_bytes += bytes_of(results[:outputs])
        self.events.append((start, end))
        return results

    def is_over(self) -> bool:
        return self.events[-1][1].query()

    @property
    def device(self) -> float:
        return sum(start.elapsed_time(end) for start, end in self.events) / 1000


def _least(timings: Sequence[Timing]) -> tuple[float, float]:
    """Of the host and the GPU. An early call may be held up by loading, or by another process on the GPU."""
    alike = [timing for timing in timings if len(timing.events) == len(timings[-1].events)]
    return min(timing.host for timing in alike), min(timing.device for timing in alike)


def calls_to_repay(timings: Sequence[Timing], busy_seconds: float, tuning: Tuning) -> float:
    """The replays that save as much time as their recording takes, given how long the GPU has work to do."""
    host = _least(timings)[0]
    saved = host + min(host, tuning.max_other_seconds) - busy_seconds
    return tuning.recording_slowdown * host / saved if saved > 0 else math.inf


def favour_a_graph(timings: Sequence[Timing], argument_bytes: int, gradient_bytes: int, tuning: Tuning) -> bool:
    last, (host, device) = timings[-1], _least(timings)
    copied_bytes = last.result_bytes + gradient_bytes
    replay = tuning.replay_seconds * len(last.events) + (copied_bytes + argument_bytes) / tuning.copy_bytes_per_second
    other = host if copied_bytes < tuning.large_copy_bytes else min(host, tuning.max_other_seconds)
    other = other if last.result_bytes < tuning.large_copy_bytes else 0
    return host + other >= tuning.min_host_share * device and host >= 2 * replay
