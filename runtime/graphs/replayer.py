"""Decides when a compiled graph replays as a CUDA graph. Any call that a capture does not serve simply runs."""

from __future__ import annotations

import math
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence, Set
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusecut.runtime import library_flags, torch_api
from fusecut.runtime.graphs import allocator, stream_capture, timing
from fusecut.runtime.graphs.capture import Capture, Functions, describe
from fusecut.runtime.graphs.gradient_blocks import GradientWatch
from fusecut.runtime.graphs.pool import Pool
from fusecut.runtime.graphs.replayable import Run, Uncapturable, empty
from fusecut.runtime.graphs.sized import Grid, Sized
from fusecut.runtime.graphs.timing import Timing, bytes_of

# cuBLAS's workspaces for a capture.
WORKSPACE_BYTES = 128 << 20

# Graphs may share a pool, so one replay and its copies are queued at a time.
_lock = threading.Lock()
# Another thread's wait for the device, or its draw, would fail during a capture. So none starts once two have called.
_threads: set[int] = set()
_capturers: weakref.WeakSet[Replayer] = weakref.WeakSet()


def _release_all(device: int) -> None:
    for replayer in [each for each in _capturers if each.device == device]:
        replayer.release()


@cache
def _stateless_pool(device: int, stream: int) -> Pool:
    """Graphs whose results are all copied leave nothing in their pool, so those that replay on one stream share it."""
    return Pool()


class Replayer:
    """`forward` and `backward` stand in for the two functions, which must only queue work on their device."""

    def __init__(self, functions: Functions) -> None:
        self.functions, self.device, self.tuning, self.pool = functions, functions.device, functions.tuning, Pool()
        self.by_sizes: dict[tuple, Sized] = {}
        # The latest calls, if they all had the same sizes and there was no room for those.
        self.unserved: Counter[tuple] = Counter()
        # The forwards since the last backward, by their sizes. Its tangents are theirs, if they agree.
        self.waiting: Counter[Sized | None] = Counter()
        # The sizes of the backwards since the last forward, and how many there were.
        self.unwinding: Sized | None = None
        self.backwards = 0
        # The replayed forwards that may still get a backward, oldest first.
        self.replayed: list[Capture] = []
        self.timing: Timing | None = None
        self.gradients = GradientWatch()
        # Until then it may record inside a backward, as the derivatives of `double_backward` have to.
        self.was_called_outside_backward = False
        # Whether a capture leaves its gradients in the pool, and whether all should go once nothing is lent.
        self.gives = self.must_release = False
        self.largest_volume = -1
        # The latest sizes that others may learn from, and whether a call has run since the last recording.
        self.teacher: Sized | None = None
        self.has_run = True
        self.grid = Grid(self.tuning) if functions.backward else None
        self.has_declined = False

    def declines(self) -> bool:
        """Whether the backward of the latest forward simply runs, so that its sizes need not repeat."""
        return self.has_declined

    def _may_replay(self) -> bool:
        return not torch_api.is_capturing()

    def _stream(self) -> int:
        return torch_api.current_stream(self.device)

    def forward(self, args: list[Any]) -> list[Any]:
        previous = torch_api.exchange_device(self.device)
        try:
            return self._forward(args)
        finally:
            torch_api.restore_device(previous)

    def backward(self, args: list[Any]) -> list[Any]:
        previous = torch_api.exchange_device(self.device)
        try:
            return self._backward(args)
        finally:
            torch_api.restore_device(previous)

    def _forward(self, args: list[Any]) -> list[Any]:
        functions, self.timing = self.functions, None
        sizes = describe(args, functions.varying), library_flags.current()
        if self.replayed and self.replayed[-1].token is None:
            self.replayed.pop()  # nothing marks its saved tensors, so this call's could be taken for them
        self.waiting[sized := self._sized(sizes, args)] += 1
        if not torch_api.is_in_backward():
            self.was_called_outside_backward = True
            if len(_threads) < 2:
                _threads.add(threading.get_ident())
        if self.gradients.latest:
            self.gradients.before_forward()
        if self.must_release:
            self.release()
        self.has_declined = not sized or sized.is_declined
        if sized and self.has_declined:
            sized.calls_to_rest -= sized.calls_to_rest > 0
        elif sized and self._may_replay() and not (functions.backward and _hooks_move_saved_tensors()):
            with _lock:
                lent = self.pool.borrowers()
                self.replayed = [capture for capture in self.replayed if capture.number in lent]
                if capture := self._capture_for(sized, args, lent):
                    self.replayed.append(capture)
                    sized.replays += 1
                    return capture.run_forward(args)
            self.has_declined = sized.is_declined
        timed, self.has_run = self.timing, True
        return timed.run(functions.forward, args, functions.outputs) if timed else functions.forward(args)

    def _sized(self, sizes: tuple, args: Sequence[Any]) -> Sized | None:
        if sized := self.by_sizes.get(sizes):
            self.unserved.clear()
            return sized
        self._make_room_for(args)
        varying, teacher = self.functions.varying, self.teacher
        is_rounded = bool(self.grid and self.grid.has([n for at in varying for n in getattr(args[at], "shape", ())]))
        if len(self.by_sizes) >= (self.tuning.max_rounded_sizes if is_rounded else self.tuning.max_replayed_sizes):
            self.unserved = Counter({sizes: self.unserved[sizes] + 1})
            with _lock:
                if self.unserved[sizes] < self.tuning.calls_to_displace or self.pool.borrowers():
                    return None
                del self.by_sizes[next(iter(self.by_sizes))]
        self.by_sizes[sizes] = sized = Sized(args, varying, self.tuning)
        if is_rounded and teacher and teacher.recordings_left and teacher.extents != sized.extents:
            sized.learn_from(teacher, varying, self.functions.tangents(args))
        self.teacher = sized if is_rounded else teacher
        return sized

    def _volume(self, args: Sequence[Any]) -> int:
        return sum(args[n].numel() for n in self.functions.varying if isinstance(args[n], Tensor))

    def _make_room_for(self, args: Sequence[Any]) -> None:
        """A call that is larger than any before may need the memory that pools hold."""
        if (volume := self._volume(args)) > self.largest_volume:
            self.largest_volume = volume
            if _capturers and self._may_replay() and not self._fits_beside_pools(self.functions.footprint(args) or 0):
                _release_all(self.device)

    def _fits_beside_pools(self, nbytes: int) -> bool:
        return allocator.has_room(self.device, allocator.usual_peak(self.device) + self.tuning.fragmentation * nbytes)

    def release(self) -> None:
        """Gives up all captures, now or as soon as that is safe. The allocator frees a pool when it needs to."""
        self.must_release = True
        if self._may_replay() and _lock.acquire(blocking=False):
            try:
                if not self.pool.borrowers():
                    for sized in self.by_sizes.values():
                        sized.give_up_captures()
                    self._leave_the_pool()
            finally:
                _lock.release()

    def _leave_the_pool(self) -> None:
        for sized in self.by_sizes.values():
            sized.forget_captures()
        self.pool, self.replayed, self.gives, self.must_release, self.has_run = Pool(), [], False, False, True
        _capturers.discard(self)

    def _backward(self, args: list[Any]) -> list[Any]:
        run = self.functions.backward
        assert run is not None
        # The graph reuses the saved tensors' memory as it goes, so they cannot be retained.
        is_last = not torch_api.keeps_graph()
        if self.waiting:
            self.unwinding, self.backwards = next(iter(self.waiting)) if len(self.waiting) == 1 else None, 0
            self.waiting.clear()
        self.backwards += is_last
        if sized := self.unwinding:
            sized.depth = max(sized.depth, self.backwards)
        if self.replayed and is_last and self._may_replay():
            with _lock:
                if self.replayed[-1].stream == self._stream() and self.replayed[-1].serves(args):
                    return self.replayed.pop().run_backward(args)
        sized = sized if sized and sized.recordings_left and not self.has_declined else None
        if sized:
            sized.note_tangents(args[len(self.functions.saved) :])
        timed, self.timing = self.timing, None
        results = timed.run(run, args, 0) if timed and self._may_replay() else run(args)
        if sized and not sized.captures:
            sized.gradient_bytes = max(sized.gradient_bytes, bytes_of(results))
            if self.gradients.are_dropped:
                self.gradients.after_backward(results)
        return results

    def _gives_gradients(self, sized: Sized) -> bool:
        """Each capture that does keeps their memory to itself, so only one does."""
        is_the_only_one = len(self.by_sizes) == 1 and sized.depth == 1 and not sized.captures
        return is_the_only_one and self.gradients.are_dropped

    def _capture_for(self, sized: Sized, args: Sequence[Any], lent: Set[int]) -> Capture | None:
        if sized.is_stale and not lent:
            sized.give_up_captures()
            self.pool.held.clear()
            if self.gives:
                self._leave_the_pool()
        layer = tuple([id(args[position]) for position in sized.parameters])
        captures = sized.captures.get(layer, [])
        if not sized.captures:
            if lent or not self._is_ready(sized, args) or not self._start_recording(sized, args):
                return None
        elif sized.stream != self._stream():
            return None
        elif capture := next((each for each in captures if each.number not in lent), None):
            if not self._fits(sized, capture, args, lent):
                return None
            if not capture.blocks or capture.blocks.claim():
                return capture
            del capture
        elif not self._has_room(sized, captures, lent):
            return None
        del captures
        if self.gives:  # a gradient is still in use, or another capture needs the pool: from now on they are copied
            self.gradients.are_dropped = False
            if lent:
                self.must_release = True
                return None
            self._leave_the_pool()
            return self._capture_for(sized, args, lent)
        if capture := self._record(sized, args):
            sized.captures.setdefault(layer, []).append(capture)
        return capture

    def _fits(self, sized: Sized, capture: Capture, args: Sequence[Any], lent: Set[int]) -> bool:
        moved = capture.forward.placements.moved(args)
        if not moved and lent <= capture.spared:
            sized.misses.pop(capture.number, None)
            return True
        if moved or sized.may_gain_from_recording:
            sized.misses[capture.number] += 1
        if sized.misses[capture.number] >= self.tuning.misses_before_recapture:
            sized.moving.update(moved)
            sized.is_stale = True
        return False

    def _has_room(self, sized: Sized, captures: Sequence[Capture], lent: Set[int]) -> bool:
        """Whether one more call of the step can be recorded, beside the `captures` of its layer."""
        if not sized.recordings_left or len(captures) >= sized.depth:
            return False
        if not lent <= self.pool.held.keys():
            sized.is_stale |= sized.may_gain_from_recording
            return False
        return sum(map(len, sized.captures.values())) < self.tuning.max_recorded_calls and self._is_alone(sized)

    def _is_ready(self, sized: Sized, args: Sequence[Any]) -> bool:
        earlier = sized.addresses
        sized.addresses = {position: arg.data_ptr() for position, arg in enumerate(args) if isinstance(arg, Tensor)}
        if earlier is None or not sized.recordings_left:
            return False
        sized.moving.update(position for position, _ in sized.addresses.items() - earlier.items())
        sized.timings[:] = [each for each in sized.timings if each.events]  # a call may have raised
        if len(sized.timings) < self.tuning.timed_calls:
            self.timing = Timing()
            sized.timings.append(self.timing)
            return False
        has_backward = self.functions.backward is None or sized.tangents is not None
        # Calls replay in the order of their recording, which must therefore start with a step's first.
        is_first = sized.depth == 1 or self.waiting.total() == 1
        return has_backward and is_first and all(each.is_over() for each in sized.timings)

    def _is_alone(self, sized: Sized) -> bool:
        """Whether no other thread would suffer from a capture, and it would not wait for any stream."""
        if len(_threads) > 1:
            sized.recordings_left = 0
        elif sized.calls_to_wait:
            sized.calls_to_wait -= 1
        elif not (self.was_called_outside_backward and torch_api.is_in_backward()):  # a checkpoint's second run
            if thread := stream_capture.thread_in_the_way():
                _warn_of_thread(thread)
                sized.calls_to_wait = self.tuning.calls_before_retry
                return False
            # A device that stays busy is waited for ever more rarely.
            is_patient = sized.times_busy & (sized.times_busy - 1) == 0
            if stream_capture.becomes_idle(self.device, self.tuning.patience_seconds if is_patient else 0):
                return True
            sized.times_busy += 1
        return False

    def _start_recording(self, sized: Sized, args: Sequence[Any]) -> bool:
        functions = self.functions
        copied_bytes = sum(args[position].nbytes for position in sized.copied(args, functions.written))
        gradient_bytes = 0 if self._gives_gradients(sized) else sized.gradient_bytes
        if not timing.favour_a_graph(sized.timings, copied_bytes, gradient_bytes, self.tuning):
            if sized.is_one_of_many:  # its own calls may yet wait for the host, so from now on each size is timed
                self.grid, sized.is_one_of_many, sized.timings = None, False, []
            else:
                sized.recordings_left = 0
            return False
        if not self._repays(sized, args) or not self._is_alone(sized):
            return False
        others = [other for other in self.by_sizes.values() if other.captures]
        if not self._adds_nothing(sized) and not self._makes_room(sized, args, copied_bytes):
            return False
        # A smaller call fits into the blocks of a larger one, but a larger one would add its own to the pool.
        sized.volume = self._volume(args)
        if not sized.is_one_of_many and all(other.volume < sized.volume for other in others):
            for other in others:
                other.forget_captures()
        sized.stream = self._stream()
        if any(other.captures and other.stream != sized.stream for other in others):
            sized.recordings_left = 0
        return sized.recordings_left > 0

    def _repays(self, sized: Sized, args: Sequence[Any]) -> bool:
        """With many sizes, recordings that gain little would take more time than a short run gets back."""
        if len(self.by_sizes) == 1 or not (busy := self.functions.busy_seconds(args)):
            return True
        sized.calls += 1
        needed = timing.calls_to_repay(sized.timings, busy, self.tuning)
        # Beside larger calls that simply run, a pool is memory on top, which a rare size is not worth.
        is_on_top = any(other.calls_to_rest and sized.is_within(other) for other in self.by_sizes.values())
        if needed <= max(sized.calls, 0 if is_on_top else self.tuning.max_calls_to_repay):
            return True
        # The call before a recording must show its tangents.
        sized.calls_to_rest = max(math.ceil(min(needed - sized.calls - 2, self.tuning.calls_before_retry)), 0)
        sized.calls += sized.calls_to_rest
        return False

    def _adds_nothing(self, sized: Sized) -> bool:
        """Whether the pool has held a call that is at least as large."""
        others = (other for other in self.by_sizes.values() if other.captures and other is not sized)
        return sized.is_one_of_many and any(map(sized.is_within, others))

    def _makes_room(self, sized: Sized, args: Sequence[Any], copied_bytes: int) -> bool:
        needed, budget = self.functions.footprint(args), self.functions.budget
        if budget is not None and (needed is None or needed + copied_bytes > budget):
            sized.recordings_left = 0
            return False
        # The optimizer and any call that is not replayed cannot use the pool, so it comes on top of the usual peak.
        if not self._fits_beside_pools(sized.depth * ((needed or 0) + copied_bytes) + WORKSPACE_BYTES):
            sized.calls_to_wait = self.tuning.calls_before_retry
            return False
        sized.usual_peak = allocator.usual_peak(self.device)
        return True

    def _record(self, sized: Sized, args: Sequence[Any]) -> Capture | None:
        functions, adds_nothing = self.functions, self._adds_nothing(sized)
        pool = _stateless_pool(self.device, sized.stream) if functions.outputs is None else self.pool
        copied = sized.copied(args, functions.written)
        if sized.is_one_of_many and (lacking := sized.depth * functions.saved_bytes(args) - pool.nbytes) > 0:
            functions = functions._replace(forward=partial(_in_one_segment, lacking, functions.forward))
        if self.has_run:
            torch.cuda.empty_cache()  # what those calls held would lie idle beside the pool
        self.has_run = False
        try:
            holds, gives = sized.depth > 1, self._gives_gradients(sized)
            capture = Capture(functions, args, copied, sized.tangents or (), pool, holds, gives)
            if adds_nothing or allocator.has_room(self.device, sized.usual_peak):
                self._keep(capture, [args[position] for position in sized.parameters[:1]])
                return capture
            self.must_release = True
        except torch.OutOfMemoryError:
            self.must_release = True
        except Uncapturable:
            pass
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            warnings.warn(f"fusecut runs a graph without CUDA graphs, as its capture failed: {cause}", stacklevel=1)
        sized.recordings_left = 0
        return None

    def _keep(self, capture: Capture, parameters: Sequence[Tensor]) -> None:
        """Until memory runs out, or the model is deleted."""
        self.gives = capture.blocks is not None
        _capturers.add(self)
        allocator.on_running_out(_release_all)
        release = weakref.WeakMethod(self.release)
        capture.watches = [
            weakref.ref(each.untyped_storage(), lambda _: (method := release()) and method()) for each in parameters
        ]


def _in_one_segment(nbytes: int, run: Run, args: list[Any]) -> list[Any]:
    """The allocator cuts tensors of any size from a free segment. Segments of their own would serve no larger call."""
    empty((nbytes,), (1,), torch.uint8)
    return run(args)


def _hooks_move_saved_tensors() -> bool:
    """The backward graph reads them where forward left them. A checkpoint drops them, or passes them on as they are."""
    hooks = torch_api.saved_tensor_hooks()
    return bool(hooks) and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"


@cache
def _warn_of_thread(name: str) -> None:
    message = f"fusecut captures no CUDA graph while the thread {name!r} runs, since its use of the GPU could then fail"
    warnings.warn(message, stacklevel=1)
