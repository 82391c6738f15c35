"""What a replayer learns about the calls with one set of sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusecut.dialects.tuning import Tuning
from fusecut.runtime.graphs.capture import Capture
from fusecut.runtime.graphs.placements import without_repeats
from fusecut.runtime.graphs.replayable import Shape, dense_shape
from fusecut.runtime.graphs.timing import Timing


class Sized:
    """What is known about the calls with one set of sizes and library flags."""

    def __init__(self, args: Sequence[Any], varying: Sequence[int], tuning: Tuning) -> None:
        self.tuning = tuning
        self.parameters = [position for position, arg in enumerate(args) if isinstance(arg, torch.nn.Parameter)]
        # By the identity of the parameters, which tells layers apart: a capture for each such call in a step.
        self.captures: dict[tuple[int, ...], list[Capture]] = {}
        self.recordings_left = self.tuning.max_recordings
        self.misses: Counter[int] = Counter()
        self.is_stale = False
        # The calls that could have been recorded since the last recording.
        self.calls = self.calls_to_wait = 0
        # The next calls, none of which could repay a recording. They simply run, and nothing is learned from them.
        self.calls_to_rest = 0
        self.timings: list[Timing] = []
        self.addresses: dict[int, int] | None = None
        self.moving: set[int] = set()  # the arguments whose address has changed
        self.tangents: list[Shape | int | None] | None = None
        # The most calls that have awaited their backward at once.
        self.depth = 1
        self.stream = self.volume = self.replays = 0
        # The most that a backward has returned. It returns less where its matmuls add to a `.grad`.
        self.gradient_bytes = 0
        # What the process needed without graphs when the recording began, and how often it found the device busy.
        self.usual_peak = self.times_busy = 0
        # Its sizes and numbers, and whether it has learned from the calls with others.
        self.extents = [size for arg in map(args.__getitem__, varying) for size in getattr(arg, "shape", [arg])]
        self.is_one_of_many = False

    def learn_from(self, other: Sized, varying: Sequence[int], tangents: list[Shape | int | None] | None) -> None:
        """From now on the two time their calls together, so that later sizes can be recorded when they first come."""
        self.timings, self.moving, self.addresses = other.timings, other.moving, other.addresses
        self.depth, self.gradient_bytes, self.usual_peak = other.depth, other.gradient_bytes, other.usual_peak
        self.tangents, self.is_one_of_many = None if other.tangents is None else tangents, True
        self.moving.update(varying)

    def note_tangents(self, tangents: Sequence[Any]) -> None:
        """A backward that skips rows also takes their number. For another number it is recorded again."""
        earlier, self.tangents = self.tangents or [], [dense_shape(x) if isinstance(x, Tensor) else x for x in tangents]
        self.is_stale |= bool(self.captures) and any(type(a) is int and a != b for a, b in zip(earlier, self.tangents))

    def is_within(self, other: Sized) -> bool:
        """Whether it needs no more memory."""
        return all(own == size or (type(own) is int and own < size) for own, size in zip(self.extents, other.extents))

    @property
    def is_declined(self) -> bool:
        """Whether its calls neither replay nor prepare a recording."""
        return not self.captures and (self.calls_to_rest > 0 or not self.recordings_left)

    @property
    def may_gain_from_recording(self) -> bool:
        """Whether calls that are in each other's way could all replay after another recording of the step."""
        return self.depth > 1 and self.recordings_left > 1

    def forget_captures(self) -> None:
        self.captures, self.misses, self.is_stale, self.replays = {}, Counter(), False, 0
        self.calls = 0

    def give_up_captures(self) -> None:
        """It costs a recording, unless they have paid."""
        if self.replays < self.tuning.replays_that_pay * sum(map(len, self.captures.values())):
            self.recordings_left = max(self.recordings_left - 1, 0)
        self.forget_captures()

    def copied(self, args: Sequence[Any], written: Collection[int]) -> set[int]:
        """The arguments that a replay copies into its pool."""
        tensors = {position for position, arg in enumerate(args) if isinstance(arg, Tensor)}
        movable = tensors.difference(written, self.parameters)
        moving = movable & self.moving
        if self.depth > 1:
            # What all layers share, such as a mask, may not have had the time to move.
            largest = max((args[position].nbytes for position in moving), default=0)
            moving = {position for position in movable if args[position].nbytes <= largest}
        distinct = {position: without_repeats(args[position], args[position].stride()) for position in moving}
        return {position for position, tensor in distinct.items() if Shape.of(tensor) == dense_shape(tensor)}


class Grid:
    """Tells whether a collator rounds the sizes up, as to multiples of 8. There are then few, and each will be back."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self.first, self.on, self.off = tuning, list[int](), 0, 0

    def has(self, sizes: list[int]) -> bool:
        """Call it once for each set of sizes."""
        self.first = self.first or sizes
        is_on = all(size == first or size % self.tuning.size_step == 0 for size, first in zip(sizes, self.first))
        self.on, self.off = self.on + is_on, self.off + (not is_on)
        return is_on and self.on > self.tuning.min_rounded_ratio * self.off
