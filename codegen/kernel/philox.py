"""Philox4x32 on scalars or vectors of 32-bit words."""

from __future__ import annotations

from collections.abc import Sequence

from fusecut.codegen.kernel.builder import Builder, Val
from fusecut.dialects.philox import KEY_STEPS, MULTIPLIERS, ROUNDS


def halves(b: Builder, wide: Val) -> list[Val]:
    """The low and high words of a 64-bit integer."""
    return [b.resize(wide, "i32"), b.resize(b.arith("shrui", wide, 32), "i32")]


def stream_counter(b: Builder, number: Val, base: Val, stream: int) -> list[Val]:
    """The counter of a draw's block with this number. A draw that needs several words an element uses more streams."""
    low, high = halves(b, b.resize(number, "i64", signed=False))
    return [low, b.arith("ori", high, stream << 24), *halves(b, base)]


def eager_counter(b: Builder, number: Val, offset: Val, threads: int, width: int) -> list[Val]:
    """The counter in PyTorch's CUDA dropout: the thread's own count of blocks past the offset, and then the thread."""
    blocks = width // 4
    vector, within = b.arith("divui", number, blocks), b.arith("remui", number, blocks)
    count = b.arith("addi", b.arith("muli", b.arith("divui", vector, threads), blocks), within)
    place = b.arith("addi", b.arith("shrui", offset, 2), b.resize(count, "i64", signed=False))
    return [*halves(b, place), b.resize(b.arith("remui", vector, threads), "i32"), b.constant(0, "i32")]


def block(b: Builder, key: Sequence[Val], counter: Sequence[Val], rounds: int = ROUNDS) -> list[Val]:
    """The four random words for a key of two words and a counter of four."""
    words = list(counter)
    for _ in range(rounds):
        (low0, high0), (low1, high1) = (
            halves(b, b.arith("muli", b.resize(word, "i64", signed=False), multiplier))
            for word, multiplier in zip(words[::2], MULTIPLIERS)
        )
        words = [
            b.arith("xori", b.arith("xori", high1, words[1]), key[0]),
            low1,
            b.arith("xori", b.arith("xori", high0, words[3]), key[1]),
            low0,
        ]
        key = [b.arith("addi", word, step) for word, step in zip(key, KEY_STEPS)]
    return words
