"""`dot` on Hopper, where one instruction serves a warpgroup and reads shared memory by itself."""

from __future__ import annotations

from collections.abc import Sequence

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.cores import (
    DEPTH,
    PANEL_BYTES,
    PANEL_COLUMNS,
    ROW_BYTES,
    TILE,
    TILE_ALIGNMENT,
    SharedTile,
    TensorCores,
    padded,
    slots,
)

_SWIZZLE_128 = 1 << 62


class Wgmma(TensorCores):
    rivals_the_library = True
    # IREE's flags cannot name this architecture. Its PTX runs on Hopper alone.
    target = (
        '#hal.executable.target<"cuda", "cuda-nvptx-fb", {iree_codegen.target_info = #iree_gpu.target<arch = "sm_90a", '
        'features = "+ptx80", wgp = <compute = fp32|fp16|int32, storage = b64|b32|b16|b8, '
        "subgroup = shuffle|arithmetic, subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 1024], "
        "max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = 232448, "
        "max_workgroup_counts = [2147483647, 65535, 65535]>>}>"
    )

    def finish_copies(self) -> None:
        self.assembly("cp.async.wait_all; fence.proxy.async.shared::cta;", [], [])

    def _descriptor(self, tile: Val, offset: int, between_panels: int = 16) -> Val:
        """Addresses and distances are in units of 16 bytes."""
        b = self.builder
        start = b.resize(b.arith("shrui", b.arith("andi", tile, 0x3FFFF), 4), "i64", signed=False)
        return b.arith(
            "addi", start, _SWIZZLE_128 | TILE_ALIGNMENT >> 4 << 32 | between_panels >> 4 << 16 | offset >> 4
        )

    def _instruction(self, first: int, count: int, operands: str) -> str:
        shape = f"m{TILE}n{2 * count}k{DEPTH}.f32.{self.half}.{self.half}"
        return f"wgmma.mma_async.sync.aligned.{shape} {slots(first, count)}, {operands};"

    def _start(self, code: Sequence[str], count: int, operands: Sequence[Val], initial: Sequence[Val]) -> list[Val]:
        text = " ".join(["wgmma.fence.sync.aligned;", *code, "wgmma.commit_group.sync.aligned;"])
        return self.assembly(text, ["f32"] * count, operands, initial)

    def await_dots(self, pending: int, sums: Sequence[Val] = ()) -> list[Val]:
        return self.assembly(f"wgmma.wait_group.sync.aligned {pending};", ["f32"] * len(sums), [], sums)

    def dot(self, left: SharedTile | Sequence[Val], right: SharedTile) -> list[Val]:
        count, code, operands = TILE // 2, list[str](), list[Val]()
        for step, column in enumerate(range(0, padded(right.columns), DEPTH)):
            slot, offset = count + len(operands), column // PANEL_COLUMNS * PANEL_BYTES + 2 * (column % PANEL_COLUMNS)
            # After the factors: whether to add, their signs, and whether those in shared memory are transposed.
            if isinstance(left, SharedTile):
                operands += [self._descriptor(left.address, offset), self._descriptor(right.address, offset)]
                given = f"${slot}, ${slot + 1}, {int(step > 0)}, 1, 1, 0, 0"
            else:
                operands += [*left[4 * step :][:4], self._descriptor(right.address, offset)]
                given = f"{slots(slot, 4)}, ${slot + 4}, {int(step > 0)}, 1, 1, 0"
            code.append(self._instruction(0, count, given))
        return self._start(code, count, operands, [])

    def dot_add(self, sums: Sequence[Val], packed: Sequence[Val], tile: SharedTile) -> list[Val]:
        code, operands = list[str](), list[Val]()
        for step in range(TILE // DEPTH):
            slot = len(sums) + len(operands)
            operands += [*packed[4 * step :][:4], self._descriptor(tile.address, step * DEPTH * ROW_BYTES, PANEL_BYTES)]
            code.append(self._instruction(0, len(sums), f"{slots(slot, 4)}, ${slot + 4}, 1, 1, 1, 1"))
        return self._start(code, len(sums), operands, sums)
