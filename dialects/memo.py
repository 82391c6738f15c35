"""A bounded cache for results whose key is a structure, and not the arguments that they are computed from."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def _empty(key: Hashable) -> list[Any]:
    return []


class Memo(Generic[T]):
    """Keeps the results of the `size` keys that were asked for last."""

    def __init__(self, size: int) -> None:
        self._slot = lru_cache(size)(_empty)
        self.clear = self._slot.cache_clear

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if not (slot := self._slot(key)):
            slot.append(make())
        return slot[0]
