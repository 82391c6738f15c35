"""What the compiler asks of whatever runs an op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from fusecut.dialects.attention.either import Call
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Target


class Launchable(Protocol):
    """Generated code for one op. It takes the operands, the allocated results, and the value of each of `symbols`."""

    name: str
    symbols: Sequence[str]

    @property
    def has_failed(self) -> bool:
        """Whether it did not compile, so that its stand-in runs."""

    def prepare(self) -> None:
        """Starts to compile, in the background, what the traced sizes need."""

    def __call__(self, *args: Any) -> None: ...


class Backend:
    def roots(self, target: Target, device: str) -> Sequence[Any]:
        """Those of `graph.ROOTS` that it may take as the root of a fusion group."""
        return ()

    def obstacle(self, group: Node, target: Target) -> str | None:
        """What keeps it from taking a group's root, if the user could change that."""
        return None

    def can_run(self, node: Node, target: Target) -> bool:
        raise NotImplementedError

    def seconds(self, node: Node, target: Target) -> float:
        """Its offer, an estimate. No op is faster than its launch and one pass over its operands and results."""
        processor = target.processor(next((value.layout.device for value in node.results if value.layout), "cpu"))
        moved = sum(value.nbytes for value in (*node.operands, *node.results))
        return processor.launch_seconds + max(moved / processor.bytes_per_second, self.busy_seconds(node, target))

    def choices(self, node: Node, target: Target) -> Sequence[dict[str, Any]]:
        """The attributes that name each of its schedules that is worth timing."""
        return [{}]

    def busy_seconds(self, node: Node, target: Target) -> float:
        """The time of its arithmetic, where that can exceed the time of its memory traffic."""
        return 0

    def attention_seconds(self, call: Call, like: Layout, target: Target) -> float:
        """Its offer for the forward of an attention whose form is yet to be chosen. Backward's is in proportion."""
        return math.inf

    def workspace(self, node: Node, target: Target) -> int:
        """Bytes that the op holds only while it runs, where that is known."""
        return 0

    def can_capture(self, node: Node) -> bool:
        """Whether it only queues work on the GPU, the same for equal sizes, so that a CUDA graph can hold it."""
        return True

    def generate(self, node: Node, target: Target, fallback: Callable[[], Callable[..., Any]]) -> Launchable | None:
        """The op's kernel, or None if the host program calls it directly. `fallback` makes a stand-in for a kernel."""
        return None
