"""Decides when attention's masks are read.

A mask that depends on nothing is read once. One that depends on sizes is read once for each set of sizes, and one that
depends on data before each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusecut.dialects.tuning import Tuning
from fusecut.frontend.rewrites.attention.masks import Dependence, Mask, Pattern, Reader, dependence, recipe
from fusecut.runtime.torch_api import is_in_backward, saved_tensor_hooks

Patterns = tuple[Pattern, ...]

MAX_REMEMBERED_SIZES = 4096


class ToRead(NamedTuple):
    mask: Mask | None
    has_one_query: bool
    has_dropout: bool
    keeps_eagers_kernel: bool


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class MaskReading:
    """The pattern of each attention's mask for the arguments of a call, read no more often than it can change."""

    def __init__(self, attentions: Sequence[ToRead], check_at_run_time: bool, tuning: Tuning) -> None:
        self.attentions, self.tuning = attentions, tuning
        self.numbers: dict[Dependence, list[int]] = {kind: [] for kind in Dependence}
        for number, attention in enumerate(attentions):
            if attention.mask:
                kind = dependence(recipe(attention.mask.node))
                # For a single query a mask costs less than the wait to read it.
                pays = kind is Dependence.SIZES or not attention.has_one_query
                if kind is Dependence.NOTHING or (check_at_run_time and pays):
                    self.numbers[kind].append(number)
        self.readers = {
            kind: Reader([mask for number in numbers if (mask := attentions[number].mask)], tuning)
            for kind, numbers in self.numbers.items()
        }
        self.can_change = bool(self.numbers[Dependence.SIZES] or self.numbers[Dependence.DATA])
        self.fixed: Patterns = ()
        self.by_sizes: dict[tuple[int, ...], Patterns] = {}
        self.misses = self.calls_to_skip = 0

    def _with(self, known: Patterns, kind: Dependence, args: Sequence[Any]) -> Patterns:
        patterns = list(known)
        for number, pattern in zip(self.numbers[kind], self.readers[kind].read(args)):
            patterns[number] = pattern
        return tuple(patterns)

    def read(self, args: Sequence[Any]) -> Patterns:
        # Reading waits for the device, which a capture forbids. Nor would a replay read the data again.
        if not self.fixed:
            self.fixed = (Pattern.UNKNOWN,) * len(self.attentions)
            if not is_capturing():
                self.fixed = self._with(self.fixed, Dependence.NOTHING, args)
        sizes = tuple(args[number] for number in self.readers[Dependence.SIZES].symbols)
        known = self.by_sizes.get(sizes)
        if known is None:
            if is_capturing():
                return self.fixed
            if len(self.by_sizes) >= MAX_REMEMBERED_SIZES:
                self.by_sizes.clear()
            known = self.by_sizes[sizes] = self._with(self.fixed, Dependence.SIZES, args)
        if not self.numbers[Dependence.DATA] or is_capturing():
            return known
        if self.calls_to_skip > 0 and not self._must_read():
            self.calls_to_skip -= 1
            return known
        patterns = self._with(known, Dependence.DATA, args)
        self.misses = min(self.misses + 1, self.tuning.max_calls_unread) if patterns == known else 0
        self.calls_to_skip = min(2**self.misses // 8, self.tuning.max_calls_unread)
        return patterns

    def _must_read(self) -> bool:
        """Whether the variant must follow from the arguments alone.

        An eager checkpoint repeats a call, which must then save the same tensors and draw the same numbers.
        """
        if any(attention.keeps_eagers_kernel for attention in self.attentions):
            return True
        if saved_tensor_hooks() or is_in_backward():
            return True
        return not torch.is_grad_enabled() and any(attention.has_dropout for attention in self.attentions)
