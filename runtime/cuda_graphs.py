"""Decides when a compiled graph replays as a CUDA graph. Any call that a capture does not serve simply runs."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusecut.runtime.capture import Capture, Run, Shape, Uncapturable

# The first call compiles. The next ones are timed.
TIMED_CALLS = 2
# A graph pays where the host needs this share of the GPU's time to queue the work (guards, autograd and the
# user's own code take about as long again),
MIN_HOST_SHARE = 0.4
# and twice as long as a replay and the copies of its results take.
REPLAY_SECONDS = 40e-6
COPY_BYTES_PER_SECOND = 1.2e12
MAX_CAPTURES = 4
MISSES_BEFORE_RECAPTURE = 3

# Graphs may share a pool, so one replay and its copies are queued at a time.
_lock = threading.Lock()


class _Timing:
    """How long the host and the GPU take over one forward and its backward. It never waits for the GPU."""

    def __init__(self) -> None:
        self.host = 0.0
        self.copied_bytes = 0
        self.events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def run(self, run: Run, args: list[Any], outputs: int | None) -> list[Any]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        began = time.perf_counter()
        results = run(args)
        self.host += time.perf_counter() - began
        end.record()
        self.events.append((start, end))
        self.copied_bytes += sum(result.nbytes for result in results[:outputs] if isinstance(result, Tensor))
        return results

    def is_over(self) -> bool:
        return self.events[-1][1].query()

    def favours_a_graph(self, copied_bytes: int) -> bool:
        device = sum(start.elapsed_time(end) for start, end in self.events) / 1000
        replay = REPLAY_SECONDS * len(self.events) + (self.copied_bytes + copied_bytes) / COPY_BYTES_PER_SECOND
        return self.host >= MIN_HOST_SHARE * device and self.host >= 2 * replay


class Replayer:
    """`forward` and `backward` stand in for the two functions, which must only queue work on `device`."""

    def __init__(
        self, runs: tuple[Run, Run | None], outputs: int | None, saved: int, written: Collection[int], device: int
    ) -> None:
        """The caller keeps forward's first `outputs` results, or all. Backward takes the next `saved`, and tangents."""
        self.runs, self.outputs, self.saved, self.written, self.device = runs, outputs, saved, written, device
        self.capture: Capture | None = None
        self.captures_left = MAX_CAPTURES
        self.misses = 0
        self.timings: list[_Timing] = []
        self.timing: _Timing | None = None
        self.addresses: list[int] | None = None
        self.moving: set[int] = set()  # the arguments whose address has changed
        self.tangents: list[Shape | None] | None = None

    def _may_replay(self) -> bool:
        return torch._C._cuda_getDevice() == self.device and not torch._C._cuda_isCurrentStreamCapturing()

    def forward(self, args: list[Any]) -> list[Any]:
        run, self.timing = self.runs[0], None
        if not (self.capture or self.captures_left) or not self._may_replay():
            return run(args)
        # Hooks would take the saved tensors away from where the backward graph reads them.
        if self.runs[1] and torch._C._autograd._top_saved_tensors_default_hooks(True):
            return run(args)
        with _lock:
            if capture := self._capture_for(args):
                return capture.run_forward(args)
        return self.timing.run(run, args, self.outputs) if self.timing else run(args)

    def backward(self, args: list[Any]) -> list[Any]:
        run, capture = self.runs[1], self.capture
        assert run is not None
        # The graph reuses the saved tensors' memory as it goes, so they cannot be retained.
        may_replay = self._may_replay() and not torch._C._autograd._get_current_graph_task_keep_graph()
        if capture and capture.backward and may_replay and self._is_on_stream(capture) and capture.serves(args):
            with _lock:
                return capture.backward.replay(args)
        if self.captures_left:
            tangents = args[self.saved :]
            self.tangents = [
                None if each is None else Shape.of(torch.empty_like(each, device="meta")) for each in tangents
            ]
        timing, self.timing = self.timing, None
        return timing.run(run, args, None) if timing and self._may_replay() else run(args)

    def _is_on_stream(self, capture: Capture) -> bool:
        return torch._C._cuda_getCurrentRawStream(self.device) == capture.stream

    def _capture_for(self, args: Sequence[Any]) -> Capture | None:
        if self.capture:
            if self.capture.is_lent or not self._is_on_stream(self.capture):
                return None
            moved = self.capture.forward.moved(args)
            self.misses = self.misses + 1 if moved else 0
            if not moved:
                return self.capture
            if self.misses < MISSES_BEFORE_RECAPTURE:
                return None
            self.capture, self.misses = None, 0
            self.moving.update(moved)
        elif not self._is_ready(args):
            return None
        if self.captures_left:
            self.capture = self._record(args)
        return self.capture

    def _is_ready(self, args: Sequence[Any]) -> bool:
        addresses, earlier = [arg.data_ptr() for arg in args], self.addresses
        self.addresses = addresses
        if earlier is None:
            return False
        self.moving.update(position for position, (a, b) in enumerate(zip(addresses, earlier)) if a != b)
        if len(self.timings) < TIMED_CALLS:
            self.timings.append(timing := _Timing())
            self.timing = timing
            return False
        self.timings = [timing for timing in self.timings if timing.events]  # a call may have raised
        has_backward = self.runs[1] is None or self.tangents is not None
        return len(self.timings) == TIMED_CALLS and has_backward and all(t.is_over() for t in self.timings)

    def _record(self, args: Sequence[Any]) -> Capture | None:
        copied = {n for n in self.moving - set(self.written) if not isinstance(args[n], torch.nn.Parameter)}
        copied = {n for n in copied if Shape.of(args[n]) == Shape.of(torch.empty_like(args[n], device="meta"))}
        copied_bytes = sum(args[position].nbytes for position in copied)
        left, self.captures_left = self.captures_left, 0
        if not all(timing.favours_a_graph(copied_bytes) for timing in self.timings):
            return None
        try:
            capture = Capture(self.runs, args, copied, self.outputs, self.saved, self.tangents or (), self.device)
        except (Uncapturable, torch.OutOfMemoryError):
            return None
        except RuntimeError as error:
            warnings.warn(f"fusecut runs a graph without CUDA graphs, as its capture failed: {error}", stacklevel=1)
            return None
        self.captures_left = left - 1
        return capture
