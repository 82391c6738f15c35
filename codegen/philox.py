"""Philox4x32-10 (Salmon et al., 2011), on scalars or vectors of 32-bit words."""

from __future__ import annotations

from collections.abc import Sequence

from fusecut.codegen.builder import Builder, Val

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def halves(b: Builder, wide: Val) -> list[Val]:
    """The low and high words of a 64-bit integer."""
    return [b.resize(wide, "i32"), b.resize(b.arith("shrui", wide, 32), "i32")]


def block(b: Builder, key: Sequence[Val], counter: Sequence[Val]) -> list[Val]:
    """The four random words for a key of two words and a counter of four."""
    words = list(counter)
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = (
            halves(b, b.arith("muli", b.resize(word, "i64", signed=False), multiplier))
            for word, multiplier in zip(words[::2], _MULTIPLIERS)
        )
        words = [
            b.arith("xori", b.arith("xori", high1, words[1]), key[0]),
            low1,
            b.arith("xori", b.arith("xori", high0, words[3]), key[1]),
            low0,
        ]
        key = [b.arith("addi", word, step) for word, step in zip(key, _KEY_STEPS)]
    return words
