"""Slots in shared memory that one warp fills through TMA, and that other warps read in turn."""

from __future__ import annotations

from collections.abc import Sequence

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.tiles.tma import Tma

# For each slot: a barrier for when it is full, one for when it has been read, and two words that say what it holds.
CONTROL_BYTES = 24


class Ring:
    """A turn counts the slots that have been filled, or read, modulo twice their number."""

    def __init__(self, cores: Tma, start: Val, slots: int, slot_bytes: int, control: Val) -> None:
        self.cores, self.builder, self.slots, self.slot_bytes = cores, cores.builder, slots, slot_bytes
        self.start, self.control = start, control

    def barriers(self, writers: int, warps: int) -> list[tuple[Val, int]]:
        """For `make_barriers`, given the threads that fill a slot and the warps that read it."""
        turns = map(self.cores.word, range(self.slots))
        return [pair for turn in turns for pair in ((self.full(turn), writers), (self._at(turn, 8), warps))]

    def after(self, turn: Val) -> Val:
        b = self.builder
        return b.select(b.compare("eq", turn, 2 * self.slots - 1), 0, b.arith("addi", turn, 1))

    def _round(self, turn: Val) -> Val:
        return self.builder.resize(self.builder.compare("uge", turn, self.slots), "i32", signed=False)

    def _number(self, turn: Val) -> Val:
        return self.builder.arith("minui", turn, self.builder.arith("subi", turn, self.slots))

    def _at(self, turn: Val, offset: int) -> Val:
        b = self.builder
        return b.arith(
            "addi", b.arith("addi", self.control, b.arith("muli", self._number(turn), CONTROL_BYTES)), offset
        )

    def full(self, turn: Val) -> Val:
        return self._at(turn, 0)

    def slot(self, turn: Val) -> Val:
        return self.builder.arith("addi", self.start, self.builder.arith("muli", self._number(turn), self.slot_bytes))

    def await_room(self, turn: Val) -> None:
        self.cores.wait(self._at(turn, 8), self.builder.arith("addi", self._round(turn), 1))

    def announce(self, turn: Val, words: Sequence[Val], size: int) -> None:
        """One thread calls it. The slot is full once `size` bytes have come."""
        self.cores.write_words(self._at(turn, 16), words)
        self.cores.expect(self.full(turn), size)

    def receive(self, turn: Val) -> list[Val]:
        """Waits for the slot, and gives its words."""
        self.cores.wait(self.full(turn), self._round(turn))
        return self.cores.read_words(self._at(turn, 16))

    def release(self, turn: Val) -> None:
        """Each warp that reads calls it."""
        b, cores = self.builder, self.cores
        cores.meet_warp()
        b.when(b.compare("eq", b.arith("remui", cores.number, WARP), 0), lambda: cores.arrive(self._at(turn, 8)))
