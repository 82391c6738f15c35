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

    def _run(self, code: list[str], counts: list[int], operands: list[Val], initial: list[Val]) -> list[list[Val]]:
        ending = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        text = " ".join(["wgmma.fence.sync.aligned;", *code, ending])
        results = iter(self.assembly(text, ["f32"] * sum(counts), operands, initial))
        return [[next(results) for _ in range(count)] for count in counts]

    def dot(self, pairs: Sequence[tuple[SharedTile, SharedTile]]) -> list[list[Val]]:
        count, code, operands = TILE // 2, list[str](), list[Val]()
        for number, (left, right) in enumerate(pairs):
            for column in range(0, padded(left.columns), DEPTH):
                slot = count * len(pairs) + len(operands)
                offset = column // PANEL_COLUMNS * PANEL_BYTES + 2 * (column % PANEL_COLUMNS)
                operands += [self._descriptor(left.address, offset), self._descriptor(right.address, offset)]
                # Whether to add, the operands' signs, and whether either is transposed.
                flags = f"{int(column > 0)}, 1, 1, 0, 0"
                code.append(self._instruction(number * count, count, f"${slot}, ${slot + 1}, {flags}"))
        return self._run(code, [count] * len(pairs), operands, [])

    def dot_add(self, triples: Sequence[tuple[Sequence[Val], Sequence[Val], SharedTile]]) -> list[list[Val]]:
        counts, code, operands = [len(sums) for sums, _, _ in triples], list[str](), list[Val]()
        for number, (sums, packed, tile) in enumerate(triples):
            for step in range(TILE // DEPTH):
                slot = sum(counts) + len(operands)
                operands += [
                    *packed[4 * step : 4 * step + 4],
                    self._descriptor(tile.address, step * DEPTH * ROW_BYTES, PANEL_BYTES),
                ]
                given = f"{slots(slot, 4)}, ${slot + 4}, 1, 1, 1, 1"
                code.append(self._instruction(sum(counts[:number]), len(sums), given))
        return self._run(code, counts, operands, [value for sums, _, _ in triples for value in sums])
