"""Attention on Hopper: one thread block stays on each multiprocessor, where a warp loads and teams multiply.

The loader takes the next rows from a counter, reads their marks, and sends the tiles that a team needs through a ring.
So a tile crosses L2 once for all teams, and none of them waits for another. A slot's first word has two bits for each
team, which say that it needs the tile and that it is full, and above those the head. A word of 0 ends the rows' tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from fusecut.codegen.backends.attention.block import Block, Plan, Tile, lowest_bit
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.tiles.cores import PANEL_BYTES, PANEL_COLUMNS, TILE, TILE_ALIGNMENT, WARPGROUP, SharedTile
from fusecut.codegen.tiles.ring import CONTROL_BYTES, Ring
from fusecut.codegen.tiles.tma import MAP_BYTES, Tma
from fusecut.dialects.attention.problem import Problem
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size

# The registers of a team's threads and of the loader's, by the number of teams. All must fit what the launch has.
REGISTERS = {2: (232, 40), 3: (160, 32)}
# Four tensor maps, and the counter.
WORKSPACE_BYTES = 5 * MAP_BYTES
_NEEDED, _FULL, _HEAD_SHIFT = 1, 2, 8


def can_load(problem: Problem, plan: Plan) -> bool:
    """The copy engine repeats no row."""
    return all(problem.layout(name).strides[2] != 0 for name in (*plan.own, *plan.streamed))


def prepare(problem: Problem, plan: Plan, cores: Tma, workspace: int) -> None:
    """The kernel before, of one warp: it makes the tensor maps and resets the counter."""
    maps = []
    for number, name in enumerate((*plan.own, *plan.streamed)):
        layout = problem.layout(name)
        steps = [
            (size, stride) if size != 1 and stride != 0 else (1, 8)
            for size, stride in zip(layout.sizes, layout.strides)
        ]
        sizes, strides = zip(*reversed(steps))
        start = cores.address(problem.named[name], 0)
        maps.append((cores.address(workspace, number * MAP_BYTES), start, sizes, strides[1:], TILE))
    cores.make_maps(cores.shared_base(WORKSPACE_BYTES), maps)
    cores.reset_counter(cores.address(workspace, WORKSPACE_BYTES - MAP_BYTES))


class Pipeline:
    def __init__(self, problem: Problem, plan: Plan, cores: Tma, workspace: int, blocks: Size) -> None:
        self.problem, self.plan, self.cores, self.workspace, self.blocks = problem, plan, cores, workspace, blocks
        self.builder = b = cores.builder
        self.items = expr.product(plan.grid(problem).values())
        self.own_bytes, stage_bytes = plan.bytes_of(problem, plan.own), plan.stage_bytes(problem)
        control = cores.shared_base(plan.shared_bytes(problem) - TILE_ALIGNMENT)
        start = b.arith("addi", control, TILE_ALIGNMENT)
        self.owned = Ring(cores, start, plan.own_stages, plan.warpgroups * self.own_bytes, control)
        start = b.arith("addi", start, plan.own_stages * self.owned.slot_bytes)
        self.ring = Ring(
            cores, start, plan.stages, stage_bytes, b.arith("addi", control, plan.own_stages * CONTROL_BYTES)
        )
        self.team = cores.warpgroup()

    def run(self, first: Val, emit: Callable[[Block], None]) -> None:
        b, cores, teams = self.builder, self.cores, self.plan.warpgroups
        warps, writers = teams * WARPGROUP // WARP, 1 + WARP * self.plan.rows_are_keys

        def as_team() -> list[Val]:
            cores.set_registers(REGISTERS[teams][0], more=True)
            b.repeat([self.owned.receive(zero)[0], zero, zero], self._is_an_item, partial(self._take, emit))
            return []

        def load_all() -> None:
            for place in range(len(self.plan.own) + len(self.plan.streamed)):
                cores.acquire_map(cores.address(self.workspace, place * MAP_BYTES))
            number, own_turn, _ = b.repeat([first, zero, zero], self._is_an_item, self._load)
            self.owned.await_room(own_turn)
            self._by_one(lambda: self.owned.announce(own_turn, [number, zero], 0))

        def as_loader() -> list[Val]:
            cores.set_registers(REGISTERS[teams][1], more=False)
            b.when(b.compare("eq", b.arith("divui", cores.number, WARP), warps), load_all)
            return []

        def make_barriers() -> None:
            cores.make_barriers([*self.owned.barriers(1, warps), *self.ring.barriers(writers, warps)])

        zero = cores.word(0)
        b.when(b.compare("eq", cores.number, 0), make_barriers)
        cores.barrier()
        b.branch(b.compare("ult", self.team, teams), as_team, as_loader)

    def _is_an_item(self, state: Sequence[Val]) -> Val:
        """The state is the number of some rows, and a turn in each ring."""
        return self.builder.compare("ult", state[0], self.cores.word(self.items))

    def _take(self, emit: Callable[[Block], None], state: list[Val]) -> list[Val]:
        thread, self.cores.number = self.cores.number, self.cores.opaque(self.cores.number)
        emit(team := _Team(self, *state))
        self.cores.number = thread
        own_turn = self.owned.after(state[1])
        return [self.owned.receive(own_turn)[0], own_turn, team.turn]

    def _by_one(self, body: Callable[[], None]) -> None:
        self.builder.when(self.builder.compare("eq", self.builder.arith("remui", self.cores.number, WARP), 0), body)

    def _copy(self, block: Block, name: str, tile: SharedTile, head: Size, row: Val, barrier: Val) -> None:
        b, cores, layout = self.builder, self.cores, self.problem.layout(name)
        outer = zip((block.head_in(name, head), block.batch), layout.sizes[1::-1], layout.strides[1::-1])
        corner = [cores.word(position if size != 1 and stride != 0 else 0) for position, size, stride in outer]
        place = cores.address(self.workspace, (*self.plan.own, *self.plan.streamed).index(name) * MAP_BYTES)
        for panel, column in enumerate(range(0, tile.columns, PANEL_COLUMNS)):
            to = b.arith("addi", tile.address, panel * PANEL_BYTES)
            cores.copy_box(to, place, [cores.word(column), row, *corner], barrier, 1)

    def _load(self, state: list[Val]) -> list[Val]:
        (number, own_turn, turn), b, cores, plan = state, self.builder, self.cores, self.plan
        block, zero = Block(self.problem, plan, cores, cores.indices.named(number, self.items)), cores.word(0)

        def load_own() -> None:
            self.owned.announce(own_turn, [number, zero], self.owned.slot_bytes)
            for team in range(plan.warpgroups):
                block.own_tiles = b.arith("addi", self.owned.slot(own_turn), team * self.own_bytes)
                row = b.arith("muli", b.arith("addi", block.first_tile, team), TILE)
                for name in plan.own:
                    self._copy(block, name, block.own(name), block.head * block.group, row, self.owned.full(own_turn))

        self.owned.await_room(own_turn)
        self._by_one(load_own)
        steps = cores.word(block.group * block.column_tiles)
        (turn,) = b.loop((zero, steps, cores.word(WARP)), [turn], partial(self._load_steps, block, steps))
        self._send(block, turn, [zero, zero], None)
        counter = cores.address(self.workspace, WORKSPACE_BYTES - MAP_BYTES)
        taken = b.either(b.compare("eq", block.lane, 0), lambda: cores.count_up(counter), lambda: zero)
        following = b.arith("addi", cores.of_lane(taken, zero), cores.word(self.blocks))
        return [following, self.owned.after(own_turn), self.ring.after(turn)]

    def _load_steps(self, block: Block, steps: Val, first: Val, turn: list[Val]) -> list[Val]:
        """Each lane reads the marks of one of 32 steps."""
        b, cores = self.builder, self.cores
        number = b.arith("addi", first, block.lane)
        head, column = block.place(b.arith("minsi", number, b.arith("subi", steps, 1)))

        def bits_of(team: int) -> Val:
            mark, row = block.mark(team, head, column), b.arith("muli", b.arith("addi", block.first_tile, team), TILE)
            is_needed = b.both(b.compare("slt", number, steps), block.is_needed(mark), block.has_row(row))
            assert is_needed
            kind = b.select(block.is_full(mark, column), cores.word(_NEEDED | _FULL), _NEEDED)
            return b.select(is_needed, b.arith("shli", kind, 2 * team), 0)

        def send(state: list[Val]) -> list[Val]:
            left, turn = state
            words = [cores.of_lane(each, lowest_bit(b, left)) for each in own]
            self._send(block, turn, words, _tile(block, words, self.ring.slot(turn), cores.word(0)))
            return [b.arith("andi", left, b.arith("subi", left, 1)), self.ring.after(turn)]

        bits = reduce(partial(b.arith, "ori"), map(bits_of, range(self.plan.warpgroups)))
        own = b.arith("ori", bits, b.arith("shli", cores.word(head), _HEAD_SHIFT)), b.arith("muli", column, TILE)
        left = cores.ballot(b.compare("ne", bits, 0))
        return b.repeat([left, *turn], lambda state: b.compare("ne", state[0], 0), send)[1:]

    def _send(self, block: Block, turn: Val, words: Sequence[Val], tile: Tile | None) -> None:
        def start() -> None:
            self.ring.announce(turn, words, self.plan.bytes_of(self.problem, self.plan.streamed) if tile else 0)
            for name in self.plan.streamed if tile else ():
                assert tile
                self._copy(block, name, block.streamed(tile, name), tile.head, tile.first, self.ring.full(turn))

        self.ring.await_room(turn)
        self._by_one(start)
        if tile:
            block.copy_planes(tile, block.lane, WARP)
        if self.plan.rows_are_keys:
            self.cores.arrive_after_copies(self.ring.full(turn))


def _bit(block: Block, word: Val, team: Val, bit: int) -> Val:
    b = block.builder
    return b.compare("ne", b.arith("andi", word, b.arith("shli", block.word(bit), b.arith("muli", team, 2))), 0)


def _tile(block: Block, words: Sequence[Val], slot: Val, team: Val) -> Tile:
    head = block.indices.named(block.builder.arith("shrui", words[0], _HEAD_SHIFT), block.heads)
    return Tile(block.head if block.group == 1 else head, words[1], _bit(block, words[0], team, _FULL), slot)


class _Team(Block):
    def __init__(self, pipeline: Pipeline, number: Val, own_turn: Val, turn: Val) -> None:
        cores = pipeline.cores
        super().__init__(pipeline.problem, pipeline.plan, cores, cores.indices.named(number, pipeline.items))
        self.pipeline, self.own_turn, self.turn, b = pipeline, own_turn, turn, self.builder
        self.own_tiles = b.arith(
            "addi", pipeline.owned.slot(own_turn), b.arith("muli", pipeline.team, pipeline.own_bytes)
        )

    def _next(self, turn: Val) -> list[Val]:
        self.pipeline.ring.release(turn)
        following = self.pipeline.ring.after(turn)
        return [following, *self.pipeline.ring.receive(following)]

    def _seek(self, cursor: Sequence[Val]) -> list[Val]:
        """Passes over the tiles that only other teams need. A cursor is a turn and its slot's words."""
        b = self.builder

        def is_of_others(cursor: list[Val]) -> Val:
            is_own = _bit(self, cursor[1], self.pipeline.team, _NEEDED)
            return b.arith("andi", b.compare("ne", cursor[1], 0), b.arith("xori", is_own, True))

        return b.repeat(cursor, is_of_others, lambda cursor: self._next(cursor[0]))

    def stream(self, carried: Sequence[Val], step: Callable[[Tile, list[Val]], Sequence[Val]]) -> list[Val]:
        b, ring = self.builder, self.pipeline.ring

        def visit(state: list[Val]) -> list[Val]:
            values = step(_tile(self, state[1:3], ring.slot(state[0]), self.pipeline.team), state[3:])
            return [*self._seek(self._next(state[0])), *values]

        start = self._seek([self.turn, *ring.receive(self.turn)])
        turn, _, _, *results = b.repeat([*start, *carried], lambda state: b.compare("ne", state[1], 0), visit)
        ring.release(turn)
        self.pipeline.owned.release(self.own_turn)
        self.turn = ring.after(turn)
        return results
