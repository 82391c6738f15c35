"""One optimized graph as the functions that AOTAutograd calls. Its other forms compile when a call first needs them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch

from fusecut.codegen.host.program import Program, build_programs
from fusecut.codegen.host.replay import Demands, replayed
from fusecut.dialects import facts
from fusecut.dialects.ir import signature
from fusecut.dialects.ir.graph import Module
from fusecut.dialects.mlir.context import compiling
from fusecut.frontend import record
from fusecut.frontend.autograd import batched, skipping, tickets
from fusecut.frontend.autograd.optimized import Optimized, other_backward, other_whole
from fusecut.frontend.torch_api.tensors import unset_fake_temporarily
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.budget import BudgetError
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import UP_TO_THE_CUT
from fusecut.pipelines.tiling.live.sets import COUNT, NAME, SKIP
from fusecut.runtime import torch_api, trace
from fusecut.runtime.graphs.replayable import Run


def _programs(final: Module, optimized: Optimized, dump: Dump) -> dict[str, Program]:
    with compiling(), unset_fake_temporarily():
        programs = build_programs(final, optimized.objects)
    for half, program in programs.items():
        dump.text(f"{half}.py", program.source)
    return programs


class Executable:
    """`forward` and `backward` take over the list of their arguments. A tangent may be None if `omits_tangents`."""

    _forward: Run
    _backward: Run
    # The split around CUDA graphs is for one set of tangents. The first backward shows which, and may need another.
    _until_backward: Options | None = None
    replays = False

    def __init__(self, optimized: Optimized, final: Module, dump: Dump) -> None:
        self.optimized, self.dump = optimized, dump
        self.tangents, self.omits_tangents = optimized.tangents, optimized.omits_tangents
        self.compiled = record.Compiled(final, programs := _programs(final, optimized, dump), {}, self._dead_rows)
        self._forward, self.options = programs["forward"].run, Options.from_attributes(final.options)
        self.skips = bool(optimized.cut) and skipping.may_pay_in_backward(final)
        can_carry = "backward" not in programs or tickets.can_carry(final.functions["forward"])
        self.ahead = _Ahead(self) if optimized.source and can_carry else None
        if "backward" in programs:
            self.specialized = {optimized.absent: programs["backward"]}
            self._half, self._counting = cache(self._other_backward), cache(self._counting_for)
            self._unreplayed = self._specialized_backward if optimized.cut else programs["backward"].run
            self._backward = self._unreplayed

    def forward(self, args: list[Any]) -> list[Any]:
        results = self.ahead.forward(args) if self.ahead else None
        return self._forward(args) if results is None else results

    def backward(self, args: list[Any]) -> list[Any]:
        if self.ahead and self.ahead.tickets and self.ahead.tickets.unpack(args):
            return self.ahead.backward(args)
        tangents = args[len(args) - self.tangents :]
        if any(map(batched.is_batched, tangents)):
            return batched.for_each_sample(self.compiled.programs["backward"], self._unreplayed, args)
        if tangents and all(tangent is None for tangent in tangents):
            # A later graph had no gradient for any result, and eager would not have come here.
            return [None] * len(self.compiled.programs["backward"].graph.outputs)
        del tangents  # backward frees each after its last use
        gradients = self._skipping_backward(args) if self.skips else None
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

    def _counting_for(self, absent: tuple[int, ...]) -> skipping.Counting:
        return skipping.Counting(self.compiled.module, self._specialized(absent), partial(self._half, absent, COUNT))

    def _skipping_backward(self, args: list[Any]) -> list[Any] | None:
        """The gradients, or None if it leaves `args` to the whole backward."""
        counting = self._counting(absent := self._absent(args))
        fits = partial(skipping.fits, self.compiled.module, budget=self.options.memory_budget)
        if (further := counting(args, partial(fits, args=args))) is None:
            return None
        if not fits((skip := self._half(absent, SKIP)).graph, [*args, *further]):
            return counting.miss()
        trace.note(NAME)
        args += further
        del further
        return skip.run(args)

    def _dead_rows(self) -> str:
        module, found = self.compiled.module, []
        if self.ahead and (counter := other_whole(self.optimized, COUNT, Dump(None))[1].functions["forward"]).outputs:
            found.append(
                skipping.described("the step" if self.tangents else "forward", counter, module.functions.values())
            )
        if self.skips:
            counter = other_backward(self.optimized, self.optimized.absent, COUNT, Dump(None)).functions["backward"]
            found.append(skipping.described("backward", counter, [module.functions["backward"]]))
        return "; ".join(found)

    def _other_backward(self, absent: tuple[int, ...], half: str | None = None) -> Program:
        dump = self.dump.branch(len(UP_TO_THE_CUT), UP_TO_THE_CUT[-1])
        return _programs(other_backward(self.optimized, absent, half, dump), self.optimized, dump)["backward"]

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
            self.replays = all(program.gpu is not None for program in self.compiled.programs.values())
            self._until_backward = options

    def _replay(self, options: Options) -> None:
        programs = self.compiled.programs
        runs = programs["forward"].run, self._unreplayed if "backward" in programs else None
        module = self.compiled.module
        demands = Demands(
            self.optimized.written_late, partial(_footprint, module), options.memory_budget, module.tuning
        )
        self._forward, backward = replayed(programs, runs, self.optimized.objects, demands)
        if backward:
            self._backward = backward


class _Ahead:
    """Counts the live rows before forward, which then skips the others too and saves less."""

    def __init__(self, dense: Executable) -> None:
        self.dense = dense
        self.tickets: tickets.Tickets | None = None
        self.peaks: dict[tuple[int, ...], int] = {}

    @cached_property
    def counting(self) -> skipping.Counting:
        compiled = self.dense.compiled
        return skipping.Counting(compiled.module, compiled.programs["forward"], self._counter, self.dense.replays)

    def _counter(self) -> Program:
        optimized, final = other_whole(self.dense.optimized, COUNT, dump := self.dense.dump.branch())
        return _programs(final, optimized, dump)["forward"]

    @cached_property
    def skip(self) -> Executable | None:
        dense, module = self.dense, self.dense.compiled.module
        try:
            made = Executable(*other_whole(dense.optimized, SKIP, dump := dense.dump.branch()), dump)
        except BudgetError:
            return None
        share = skipping.share(self.counting.counter().graph, module.functions.values())
        made.skips &= share < module.tuning.min_share_ahead
        made.replay_where_it_pays(dense.options)
        if dense.tangents:
            self.tickets = tickets.Tickets(module.functions["forward"], made.compiled.module.functions["forward"])
        return made

    def forward(self, args: list[Any]) -> list[Any] | None:
        """Hooks must get the saved tensors themselves, and a checkpoint the same ones in both of its runs."""
        if (self.dense.tangents and torch_api.saved_tensor_hooks()) or (further := self.counting(args)) is None:
            return None
        if not self.skip or not self._fits([*args, *further]):
            return self.counting.miss()
        trace.note(NAME)
        args += further
        del further
        results = self.skip.forward(args)
        return self.tickets.packed(results) if self.tickets else results

    def _fits(self, args: Sequence[Any]) -> bool:
        """Its cut is for the traced sizes, and the usual one may have been chosen for these."""
        if (budget := self.dense.options.memory_budget) is None or not self.skip:
            return True
        module = self.skip.compiled.module
        sizes = signature.sizes_given(module.functions["forward"], args)
        if (key := tuple(sizes.values())) not in self.peaks:
            self.peaks[key] = peak_memory.footprint(module, sizes).peak
        return self.peaks[key] <= budget

    def backward(self, args: list[Any]) -> list[Any]:
        assert self.skip
        return self.skip.backward(args)


def _footprint(module: Module, args: Sequence[Any]) -> int | None:
    sizes = signature.sizes_given(module.functions["forward"], args)
    knows_sizes = all(node.symbols <= sizes.keys() for function in module.functions.values() for node in function.nodes)
    return peak_memory.peak_of_a_replay(module, sizes) if knows_sizes else None
