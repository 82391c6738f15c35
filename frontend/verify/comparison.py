"""Decides whether a compiled call differs from eager by more than eager's own error."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

from fusecut.frontend.verify.observation import GRADIENT, OUTPUT, WRITE, Observation, Seen

# A tensor may be this many times as far from eager's as eager's is from the truth. Errors of two runs add up.
ERROR_FACTOR = 5
# This much more if it is nothing but error, like the gradient of a bias on the keys, which is zero in theory.
_PURE_ERROR_FACTOR = 10
# Any tensor may be off by this many roundings of its dtype, if that is float32 or finer: sums run in another order.
_ROUNDINGS = 64
# Rounding changes an output by no more than this share of its norm.
_MOST_ROUNDING = 0.25


@dataclass(frozen=True)
class Difference:
    # "output", "gradient", "write" or "error", and the tensor's name.
    kind: str
    tensor: str
    # The first of the compiled calls that showed it, counted from 1.
    call: int
    detail: str


class Reference:
    """What eager gives in one scenario, with an estimate of its error for each tensor."""

    def __init__(self, eager: Observation, pairs: Iterable[tuple[Observation, Observation]], epsilon: float) -> None:
        """Each of `pairs` are two runs that should give the same but for rounding. `epsilon` is the coarsest one."""
        self.eager, self.epsilon = eager, epsilon
        self.errors = dict.fromkeys(eager.seen, 0.0)
        for pair in pairs:
            self.errors = {key: max(error, _error(key, *pair)) for key, error in self.errors.items()}
        relative: dict[str, list[float]] = {}
        for key, seen in eager.seen.items():
            if (error := self.errors[key]) and _is_inexact(seen.value) and (norm := _norm(seen.value)):
                relative.setdefault(key[0], []).append(error / norm)
        # One tensor's error can be small by luck, so that of the typical one of its kind counts too.
        self.typical = {kind: median(errors) for kind, errors in relative.items()}

    def differences(self, ours: Observation, call: int) -> Iterator[Difference]:
        for key in dict.fromkeys([*self.eager.seen, *ours.seen]):
            mine, eager = ours.seen.get(key), self.eager.seen.get(key)
            if mine is None or eager is None:
                # A library's tensors are found as the call runs, and a compiled optimizer may keep others.
                is_missing = key[0] == OUTPUT
                detail = f"only {'eager' if mine is None else 'fusecut'} returns it" if is_missing else None
            else:
                detail = self._how_it_differs(key, mine, eager)
            if detail:
                yield Difference(*key, call, detail)

    def _how_it_differs(self, key: tuple[str, str], ours: Seen, eager: Seen) -> str | None:
        if ours.value is eager.value:
            return None
        if not isinstance(ours.value, Tensor) or not isinstance(eager.value, Tensor):
            return None if self._is_same_value(ours.value, eager.value) else _told_apart(ours.value, eager.value)
        for (what, mine), (_, theirs) in zip(ours.description, eager.description):
            if mine != theirs:
                return f"its {what}: {mine}, but {theirs} in eager"
        mine, theirs = ours.value, eager.value
        if not _is_inexact(theirs):
            wrong = _distance(mine, theirs)
            return f"{wrong:.0f} of {mine.numel()} elements differ" if wrong > ERROR_FACTOR * self.errors[key] else None
        # Work that cannot matter may be skipped, so a NaN of eager's may be a number here.
        mine, theirs = _wide(mine), _wide(theirs)
        if wrong := int((~(mine.isfinite() & theirs.isfinite()) & (mine != theirs) & ~theirs.isnan()).sum()):
            return f"{wrong} of {mine.numel()} elements are infinite or NaN on one side only"
        distance, allowed = _distance(mine, theirs), self._allowed(key, eager.value)
        if distance <= allowed:
            return None
        norm = _norm(theirs) or 1
        return f"it is off by {distance / norm:.2g} of its norm, where eager's own error allows {allowed / norm:.2g}"

    def _allowed(self, key: tuple[str, str], eager: Tensor) -> float:
        norm, error = _norm(eager), self.errors[key]
        own = torch.finfo(eager.dtype).eps
        floor = own if own > torch.finfo(torch.float32).eps else _ROUNDINGS * own
        # The errors of a few elements do not average out.
        floor += 2 * self.epsilon / math.sqrt(max(eager.numel(), 1))
        factor = ERROR_FACTOR * (_PURE_ERROR_FACTOR if 2 * error > norm else 1)
        return factor * max(error, self.typical.get(key[0], 0) * norm) + floor * norm

    def _is_same_value(self, ours: Any, eager: Any) -> bool:
        if isinstance(ours, float) and isinstance(eager, float):
            return math.isclose(ours, eager, rel_tol=max(4 * self.epsilon, 1e-5)) or math.isnan(eager)
        return type(ours) is type(eager) and ours == eager


def _told_apart(ours: Any, eager: Any) -> str:
    mine, theirs = ("a tensor" if isinstance(each, Tensor) else repr(each) for each in (ours, eager))
    return f"it is {mine}, but {theirs} in eager"


def are_the_same_call(first: Observation, second: Observation) -> bool:
    """False if the outputs of two runs are further apart than rounding explains, as after other random numbers."""
    outputs = {
        key: seen.value for key, seen in first.seen.items() if key[0] == OUTPUT and isinstance(seen.value, Tensor)
    }
    return all(_error(k, first, second) <= _MOST_ROUNDING * _norm(v) for k, v in outputs.items() if _is_inexact(v))


def check_that_it_repeats(first: Observation, second: Observation) -> None:
    """Other data in each run would pass for eager's error, and then any result would do."""
    for kind in (OUTPUT, GRADIENT, WRITE):
        tensors = {key: x for key, (x, _) in first.seen.items() if key[0] == kind and isinstance(x, Tensor)}
        errors = {key: _error(key, first, second) for key, x in tensors.items() if _is_inexact(x)}
        if any(errors.values()) and sum(errors.values()) > _MOST_ROUNDING * sum(_norm(tensors[key]) for key in errors):
            raise ValueError(
                f"fusecut.verify needs a call that repeats, but two eager runs differ in the {kind}s. If it reads from "
                "a generator, a file or the clock, pass what it reads as an argument"
            )


def _error(key: tuple[str, str], first: Observation, second: Observation) -> float:
    one, other = (run.seen.get(key, Seen(None)).value for run in (first, second))
    are_alike = isinstance(one, Tensor) and isinstance(other, Tensor) and one.shape == other.shape
    return _distance(other, one) if are_alike else 0


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _norm(tensor: Tensor) -> float:
    tensor = _wide(tensor)
    return tensor.where(tensor.isfinite(), 0).norm().item()


def _distance(first: Tensor, second: Tensor) -> float:
    """The norm of the difference where both are finite. For integers, the number of elements that differ."""
    if first is second:
        return 0
    return _norm(_wide(first) - _wide(second)) if _is_inexact(second) else int((first != second).sum())
