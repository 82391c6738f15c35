"""Gives each set of sizes in one step a replayer of its own, as the two texts of a contrastive loss need."""

from __future__ import annotations

from typing import Any

from fusecut.runtime.graphs.capture import Functions, describe
from fusecut.runtime.graphs.replayer import Replayer


class Lanes:
    """Backwards are taken to come in the reverse order. One that reaches the wrong replayer simply runs."""

    def __init__(self, functions: Functions) -> None:
        self.functions, self.lanes = functions, [Replayer(functions)]
        # The sizes of the forwards since the last backward, and the lanes of those that await theirs.
        self.sizes: dict[tuple, int] = {}
        self.waiting: list[int] = []

    def forward(self, args: list[Any]) -> list[Any]:
        sizes, most = describe(args, self.functions.varying), self.functions.tuning.max_lanes
        if sizes not in self.sizes and len(self.sizes) == most:  # results are dropped without a backward
            self.sizes.clear()
        lane = self.sizes.setdefault(sizes, len(self.sizes))
        if lane == len(self.lanes):
            self.lanes.append(Replayer(self.functions))
        self.waiting.append(lane)
        del self.waiting[: -self.functions.tuning.max_recorded_calls]
        return self.lanes[lane].forward(args)

    def backward(self, args: list[Any]) -> list[Any]:
        self.sizes.clear()
        return self.lanes[self.waiting.pop() if self.waiting else 0].backward(args)

    def declines(self) -> bool:
        return self.lanes[self.waiting[-1] if self.waiting else 0].declines()

    def release(self) -> None:
        for lane in self.lanes:
            lane.release()
