"""Hopper's copy engine, the barriers and clusters that go with it, and a `dot` that is not waited for.

A kernel makes its own tensor maps. So its parameters are plain pointers, which cost the host nothing to encode and
which a CUDA graph can redirect.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.tiles.cores import DEPTH, PANEL_BYTES, PANEL_COLUMNS, ROW_BYTES, WARPGROUP, slots
from fusecut.codegen.tiles.wgmma import Wgmma
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.scalar import indexing

MAP_BYTES = 128
# 16-bit elements, in the 128-byte swizzle. What lies outside the tensor is read as zeros.
_FIXED_FIELDS = {"elemtype": 1, "interleave_layout": 0, "swizzle_mode": 3, "fill_mode": 0}
_REPLACE = "tensormap.replace.tile.{}.shared::cta.b1024.b{} [$0], {};"


class Tma(Wgmma):
    # Before PTX 8.6, assemblers disagree on the unit of a tensor map's strides.
    target = Wgmma.target.replace("+ptx80", "+ptx86")

    def _run_code(self, code: str, *operands: Val) -> None:
        self.assembly(code, [], operands)

    def warpgroup(self) -> Val:
        """This thread's, in a way that tells the assembler that all lanes of a warp agree."""
        return self.of_lane(self.builder.arith("divui", self.number, WARPGROUP), self.word(0))

    def of_lane(self, word: Val, lane: Val) -> Val:
        return self.assembly("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", ["i32"], [word, lane])[0]

    def write_words(self, address: Val, words: Sequence[Val]) -> None:
        """Two, to shared memory."""
        self._run_code("st.shared.v2.b32 [$0], {$1, $2};", address, *words)

    def read_words(self, address: Val) -> list[Val]:
        return self.assembly("ld.shared.v2.b32 {$0, $1}, [$2];", ["i32"] * 2, [address])

    def reset_counter(self, address: Val) -> None:
        self._run_code("st.global.u32 [$0], 0;", address)

    def count_up(self, address: Val) -> Val:
        """Gives the value that a counter in global memory had."""
        return self.assembly("atom.global.add.u32 $0, [$1], 1;", ["i32"], [address])[0]

    def set_registers(self, count: int, more: bool) -> None:
        self._run_code(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")

    def meet_cluster(self) -> None:
        self._run_code("barrier.cluster.arrive; barrier.cluster.wait;")

    def meet_team(self, barrier: Val, threads: int, waits: bool) -> None:
        self._run_code(f"bar.{'sync' if waits else 'arrive'} $0, {threads};", barrier)

    def make_barriers(self, barriers: Sequence[tuple[Val, int]]) -> None:
        """Each with the arrivals that complete a phase."""
        for address, count in barriers:
            self._run_code(f"mbarrier.init.shared::cta.b64 [$0], {count};", address)
        self._run_code("fence.mbarrier_init.release.cluster;")

    def wait(self, barrier: Val, phase: Val) -> None:
        """Until the phase with this parity is complete. The one before the first counts as complete."""
        code = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra again; }"
        self._run_code(code, barrier, self.builder.arith("andi", phase, 1))

    def expect(self, barrier: Val, size: int) -> None:
        """Arrives, and lets the phase wait for this many bytes from the copy engine."""
        self._run_code(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", barrier)

    def show_copies(self) -> None:
        """Lets `start_dots` read what threads have copied."""
        self._run_code("fence.proxy.async.shared::cta;")

    def fail(self, error: int) -> None:
        """With a call in it, such as an assertion's, the assembler would not move registers between warpgroups."""
        if error != indexing.ZERO_DIVISION:
            self._run_code("trap;")

    def arrive_after_copies(self, barrier: Val) -> None:
        """Once all that this thread has started with `copy` is there."""
        self._run_code("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)

    def arrive(self, barrier: Val, rank: Val | None = None) -> None:
        """At its own barrier, or at that of the cluster's thread block with this rank."""
        if rank is None:
            return self._run_code("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)
        code = "{ .reg .b32 far; mapa.shared::cluster.u32 far, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
        self._run_code(code, barrier, rank)

    def make_maps(self, scratch: Val, maps: Sequence[tuple[Val, Val, Sequence[Size], Sequence[Size], int]]) -> None:
        """One whole warp calls it. Each map has its place in global memory, the tensor's address, its sizes from the
        innermost, the strides of the outer ones, and the rows of a box, which is one panel wide."""
        b, lane = self.builder, self.builder.arith("remui", self.number, WARP)
        drafts = [b.arith("addi", scratch, number * MAP_BYTES) for number in range(len(maps))]

        def fill() -> None:
            for draft, (_, start, sizes, strides, rows) in zip(drafts, maps):
                fields = {"rank": len(sizes) - 1} | _FIXED_FIELDS
                fixed = [_REPLACE.format(name, 32, value) for name, value in fields.items()]
                for dim, size in enumerate((PANEL_COLUMNS, rows, *[1] * (len(sizes) - 2))):
                    fixed += [_REPLACE.format("box_dim", 32, f"{dim}, {size}")]
                    fixed += [_REPLACE.format("element_stride", 32, f"{dim}, 1")]
                self._run_code(" ".join([*fixed, _REPLACE.format("global_address", 64, "$1")]), draft, start)
                for dim, length in enumerate(sizes):
                    self._run_code(_REPLACE.format("global_dim", 32, f"{dim}, $1"), draft, self.word(length))
                for dim, stride in enumerate(strides):
                    distance = b.arith("muli", b.resize(self.indices.value(stride), "i64"), self.dtype.itemsize)
                    self._run_code(_REPLACE.format("global_stride", 64, f"{dim}, $1"), draft, distance)

        for draft in drafts:
            self._run_code("st.shared.b32 [$0], 0;", b.arith("addi", draft, b.arith("muli", lane, 4)))
        self.meet_warp()
        b.when(b.compare("eq", lane, 0), fill)
        self.meet_warp()
        publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        for draft, (place, *_) in zip(drafts, maps):
            self._run_code(f"{publish} [$0], [$1], {MAP_BYTES};", place, draft)
        for place, *_ in maps:
            self.acquire_map(place)
        self._run_code("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")

    def acquire_map(self, place: Val) -> None:
        """The copy engine may still know an earlier map at this place."""
        self._run_code(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};", place)

    def copy_box(self, to: Val, tensor_map: Val, corner: Sequence[Val], barrier: Val, blocks: int) -> None:
        """To the same place in this many of the cluster's thread blocks, each of which counts it at its barrier."""
        code = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = f"[$0], [$1, {slots(2, len(corner))}], [${2 + len(corner)}]"
        if blocks > 1:
            code = f"{{ .reg .b16 all; mov.b16 all, {(1 << blocks) - 1}; {code}.multicast::cluster {operands}, all; }}"
        self._run_code(code if blocks > 1 else f"{code} {operands};", to, tensor_map, *corner, barrier)

    def start_dots(
        self, sums: Sequence[Val], slabs: int, left: Val, right: Val, transposed: Sequence[bool]
    ) -> list[Val]:
        """Starts to add 64 terms to the sums of each slab of rows. They must not be read before `await_dots`."""
        count, code, operands = len(sums) // slabs, list[str](), list[Val]()

        def descriptor(address: Val, offset: int, depth: int, is_transposed: bool) -> Val:
            if is_transposed:
                return self._descriptor(address, offset + depth * ROW_BYTES, PANEL_BYTES)
            return self._descriptor(address, offset + 2 * depth)

        for depth in range(0, PANEL_COLUMNS, DEPTH):
            for slab in range(slabs):
                slot = len(sums) + len(operands)
                operands += [descriptor(left, slab * PANEL_BYTES, depth, transposed[0])]
                operands += [descriptor(right, 0, depth, transposed[1])]
                given = f"${slot}, ${slot + 1}, 1, 1, 1, {int(transposed[0])}, {int(transposed[1])}"
                code.append(self._instruction(slab * count, count, given))
        text = " ".join(["wgmma.fence.sync.aligned;", *code, "wgmma.commit_group.sync.aligned;"])
        return self.assembly(text, ["f32"] * len(sums), operands, sums)

    def await_dots(self, pending: int, sums: Sequence[Val] = ()) -> list[Val]:
        """Until only the last `pending` calls of `start_dots` are under way."""
        return self.assembly(f"wgmma.wait_group.sync.aligned {pending};", ["f32"] * len(sums), [], sums)
