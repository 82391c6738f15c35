"""One imported graph, from the passes to the functions that AOTAutograd calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fusecut.codegen.host.program import Program, build_programs
from fusecut.codegen.host.replay import Demands, replayed
from fusecut.dialects import facts
from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Module, Value
from fusecut.dialects.mlir import bytecode
from fusecut.dialects.mlir.context import compiling
from fusecut.frontend import progress, record
from fusecut.frontend.autograd import batched, skipping
from fusecut.frontend.cache import store
from fusecut.frontend.cache.key import key_of_ir
from fusecut.frontend.errors import NotCached
from fusecut.frontend.torch_api.tensors import FakeTensor, unset_fake_temporarily
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.min_cut import regions
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import AFTER_THE_CUT, UP_TO_THE_CUT, PassRunner, to_mlir
from fusecut.pipelines.tiling.live.live import COUNT, LIVE_ROWS


@dataclass(frozen=True)
class Optimized:
    """What the passes make of a graph, as plain data."""

    # MLIR's bytecode: the final IR, and that just after the cut if absent tangents or dead rows can change backward.
    final: bytes
    cut: bytes | None
    # What the IR refers to by number.
    objects: Sequence[Any]
    tangents: int
    # Whether a tangent may be None, and the numbers of those that `final` does without.
    omits_tangents: bool
    absent: tuple[int, ...]
    # The positions of the arguments that backward writes.
    written_late: tuple[int, ...]

    def without_examples(self) -> Optimized:
        """No program reads the fake tensors that stand for opaque values."""
        return replace(self, objects=[None if isinstance(each, FakeTensor) else each for each in self.objects])


def prepare(module: Module, objects: Sequence[Any], optional: Collection[int]) -> Optimized:
    """Marks the tangents that are likely to be absent, and gives all but the passes' results.

    `optional` are the numbers of the tangents that autograd may leave out.
    """
    tangents = signature.tangents(function := module.functions.get("joint") or module.functions["forward"])
    writes = {node.args[0].root for node in function.nodes if node.target == graph.WRITE_BACK and node.is_backward}
    written = tuple(position for position, arg in enumerate(signature.given(function)) if arg in writes)
    omits_tangents = bool(optional) and all(tangents[number].layout.opaque is None for number in optional)
    # Beside a scalar, which is likely the loss, the other results are likely to get no gradient.
    has_loss = omits_tangents and any(not tangents[number].layout.rank for number in optional)
    absent = tuple(number for number in optional if has_loss and tangents[number].layout.rank)
    _mark_absent(tangents, absent)
    return Optimized(b"", None, objects, len(tangents), omits_tangents, absent, written)


def optimize(prepared: Optimized, mlir_module: Any, dump: Dump) -> tuple[Optimized, Module]:
    """Call it inside `compiling()`."""
    runner = PassRunner(mlir_module, dump)
    progress.stage("choosing what to save")
    runner.run_at_once(UP_TO_THE_CUT)
    varies = (prepared.omits_tangents and prepared.tangents > 1) or skipping.may_pay(runner.module)
    cut = bytecode.of(mlir_module) if varies else None
    progress.stage("fusing")
    final = runner.run_at_once(AFTER_THE_CUT)
    return replace(prepared, final=bytecode.of(mlir_module), cut=cut), final


class Executable:
    """`forward` and `backward` take over the list of their arguments. A tangent may be None if `omits_tangents`."""

    forward: Callable[[list[Any]], list[Any]]
    _backward: Callable[[list[Any]], list[Any]]
    # The split around CUDA graphs is for one set of tangents. The first backward shows which, and may need another.
    _until_backward: Options | None = None

    def __init__(self, optimized: Optimized, final: Module, dump: Dump) -> None:
        self.optimized, self.dump = optimized, dump
        self.tangents, self.omits_tangents = optimized.tangents, optimized.omits_tangents
        progress.stage("generating kernels")
        self.compiled = self._build(final, dump)
        record.compiled(self.compiled)
        programs = self.compiled.programs
        self.forward, self.options = programs["forward"].run, Options.from_attributes(final.options)
        self.skips = bool(optimized.cut) and skipping.may_pay(final) and LIVE_ROWS not in self.options.without
        if "backward" in programs:
            self.specialized = {optimized.absent: programs["backward"]}
            self.skipping: dict[tuple[int, ...], skipping.Skipping] = {}
            self._unreplayed = self._specialized_backward if optimized.cut else programs["backward"].run
            self._backward = self._unreplayed

    def _build(self, final: Module, dump: Dump) -> record.Compiled:
        with compiling(), unset_fake_temporarily():
            programs = build_programs(final, self.optimized.objects)
        for half, program in programs.items():
            dump.text(f"{half}.py", program.source)
        return record.Compiled(final, programs, dead_rows=self._dead_rows)

    def backward(self, args: list[Any]) -> list[Any]:
        tangents = args[len(args) - self.tangents :]
        if any(map(batched.is_batched, tangents)):
            return batched.for_each_sample(self.compiled.programs["backward"], self._unreplayed, args)
        if tangents and all(tangent is None for tangent in tangents):
            # A later graph had no gradient for any result, and eager would not have come here.
            return [None] * len(self.compiled.programs["backward"].graph.outputs)
        del tangents  # backward frees each after its last use
        gradients = self._skipping(args)(args) if self.skips else None
        gradients = self._backward(args) if gradients is None else gradients
        options, self._until_backward = self._until_backward, None
        if options and len(self.specialized) > 1:  # nothing has been captured yet
            self._replay(options)
        return gradients

    def _absent(self, args: list[Any]) -> tuple[int, ...]:
        return tuple(number for number, tangent in enumerate(args[len(args) - self.tangents :]) if tangent is None)

    def _specialized(self, absent: tuple[int, ...]) -> Program:
        if absent not in self.specialized:
            self.specialized[absent] = program = self._other_backward(absent)
            self.compiled.module.functions["backward"], self.compiled.programs["backward"] = program.graph, program
        return self.specialized[absent]

    def _specialized_backward(self, args: list[Any]) -> list[Any]:
        return self._specialized(self._absent(args)).run(args)

    def _skipping(self, args: list[Any]) -> skipping.Skipping:
        if (absent := self._absent(args)) not in self.skipping:
            halves, budget = partial(self._other_backward, absent), self.options.memory_budget
            self.skipping[absent] = skipping.Skipping(self.compiled.module, self._specialized(absent), halves, budget)
        return self.skipping[absent]

    def _dead_rows(self) -> str:
        if not self.skips:
            return ""
        counter = self._final(self.optimized.absent, COUNT, Dump(None)).functions["backward"]
        return skipping.described(self.compiled.programs["backward"].graph, counter)

    def _other_backward(self, absent: tuple[int, ...], half: str | None = None) -> Program:
        dump = self.dump.branch(len(UP_TO_THE_CUT), UP_TO_THE_CUT[-1])
        return self._build(self._final(absent, half, dump), dump).programs["backward"]

    def _final(self, absent: tuple[int, ...], half: str | None, dump: Dump) -> Module:
        """The IR of backward for other absent tangents, or of a half of it. The cut's hash names it in the cache."""
        assert self.optimized.cut
        key = None if dump.folder else key_of_ir(self.optimized.cut, (absent, half))
        if key and (stored := store.read(key)):
            return bytecode.parse(stored)
        cut = bytecode.parse(self.optimized.cut)
        with compiling(), unset_fake_temporarily():
            module = regions.finish({"backward": (backward := cut.functions["backward"])}, cut)
            _mark_absent(signature.tangents(backward), absent)
            backward.attrs |= {attr.LIVE_ROWS: half} if half else {}
            final = (runner := PassRunner(to_mlir(module), dump)).run_at_once(AFTER_THE_CUT)
            if key:
                with suppress(NotCached):
                    store.write(key, bytecode.of(runner.mlir_module))
        return final

    def drawing_devices(self) -> set[torch.device]:
        """The devices whose generators forward may advance. Any opaque call may."""
        nodes = [node for function in self.compiled.module.functions.values() for node in function.nodes]
        rng = [arg for arg in self.compiled.module.functions["forward"].args if signature.role(arg) == signature.RNG]
        values = [*rng, *(result for node in nodes if facts.why_not_repeatable(node) for result in node.results)]
        return {torch.device(value.layout.device) for value in values if value.layout}

    def replay_where_it_pays(self, options: Options) -> None:
        """Puts CUDA graphs behind `forward` and `backward`, if both only queue work on one GPU."""
        if options.cuda_graphs:
            self._replay(options)
            self._until_backward = options

    def _replay(self, options: Options) -> None:
        programs = self.compiled.programs
        runs = programs["forward"].run, self._unreplayed if "backward" in programs else None
        module = self.compiled.module
        demands = Demands(
            self.optimized.written_late, partial(_footprint, module), options.memory_budget, module.tuning
        )
        self.forward, backward = replayed(programs, runs, self.optimized.objects, demands)
        if backward:
            self._backward = backward


def _footprint(module: Module, args: Sequence[Any]) -> int | None:
    given = zip(signature.given(module.functions["forward"]), args)
    sizes = {arg.attrs[attr.SIZE]: size for arg, size in given if attr.SIZE in arg.attrs}
    knows_sizes = all(node.symbols <= sizes.keys() for function in module.functions.values() for node in function.nodes)
    return peak_memory.peak_of_a_replay(module, sizes) if knows_sizes else None


def _mark_absent(tangents: Sequence[Value], absent: Collection[int]) -> None:
    for number, tangent in enumerate(tangents):
        tangent.attrs.pop(attr.ABSENT, None)
        tangent.attrs |= {attr.ABSENT: True} if number in absent else {}
