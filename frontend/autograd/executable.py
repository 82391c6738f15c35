"""One optimized graph as the functions that AOTAutograd calls. Its other forms compile when a call first needs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from fusecut.codegen.host.program import Program, build_programs
from fusecut.codegen.host.replay import Demands, Runs, replayed
from fusecut.dialects import facts
from fusecut.dialects.ir import attributes as attr, signature
from fusecut.dialects.ir.graph import Graph, Module
from fusecut.dialects.mlir.context import compiling
from fusecut.frontend import record
from fusecut.frontend.autograd import batched, skipping, tickets
from fusecut.frontend.autograd.counting import Counting
from fusecut.frontend.autograd.optimized import Optimized, other_backward, other_whole
from fusecut.frontend.torch_api.tensors import unset_fake_temporarily
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.budget import BudgetError
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import UP_TO_THE_CUT
from fusecut.pipelines.tiling.live.sets import COUNT, NAME, SKIP
from fusecut.runtime import torch_api, trace


def _programs(final: Module, optimized: Optimized, dump: Dump) -> dict[str, Program]:
    with compiling(), unset_fake_temporarily():
        programs = build_programs(final, optimized.objects)
    for half, program in programs.items():
        dump.text(f"{half}.py", program.source)
    return programs


class Executable:
    """`forward` and `backward` take over the list of their arguments. A tangent may be None if `omits_tangents`."""

    # The split around CUDA graphs is for one set of tangents. The first backward shows which, and may need another.
    _awaits_backward = replays = False

    def __init__(self, optimized: Optimized, final: Module, dump: Dump) -> None:
        self.optimized, self.dump = optimized, dump
        self.tangents, self.omits_tangents = optimized.tangents, optimized.omits_tangents
        self.compiled = record.Compiled(final, programs := _programs(final, optimized, dump), {}, self._dead_rows)
        self.options, self._plain = Options.from_attributes(final.options), Runs(programs["forward"].run, None)
        self.skips = bool(optimized.cut) and skipping.may_pay_in_backward(final)
        can_carry = "backward" not in programs or tickets.can_carry(final.functions["forward"])
        self.ahead = _Ahead(self) if optimized.source and can_carry else None
        if "backward" in programs:
            self.specialized = {optimized.absent: programs["backward"]}
            self._plain = self._plain._replace(
                backward=self._specialized_backward if optimized.cut else programs["backward"].run
            )
        self._runs = self._plain
        # By the absent tangents, and the latest.
        self._behinds: dict[tuple[int, ...], _Behind] = {}
        self._behind: _Behind | None = None

    def forward(self, args: list[Any]) -> list[Any]:
        if self.ahead and (results := self.ahead.forward(args)) is not None:
            return results
        return (self._behind.runs if self._behind and self._behind.leads(args) else self._runs).forward(args)

    def backward(self, args: list[Any]) -> list[Any]:
        if self.ahead and self.ahead.tickets and self.ahead.tickets.unpack(args):
            return self.ahead.backward(args)
        tangents = args[len(args) - self.tangents :]
        if any(map(batched.is_batched, tangents)):
            return batched.for_each_sample(self.compiled.programs["backward"], self._plain.backward, args)
        if tangents and all(tangent is None for tangent in tangents):
            # A later graph had no gradient for any result, and eager would not have come here.
            return [None] * len(self.compiled.programs["backward"].graph.outputs)
        del tangents  # backward frees each after its last use
        gradients = self._skipping_backward(args) if self.skips else None
        gradients = self._runs.backward(args) if gradients is None else gradients
        is_first, self._awaits_backward = self._awaits_backward, False
        if is_first and len(self.specialized) > 1:  # nothing has been captured yet
            self._runs = self.replayed(self.compiled.programs, self._plain)
        return gradients

    def _absent(self, args: list[Any]) -> tuple[int, ...]:
        return tuple(number for number, tangent in enumerate(args[len(args) - self.tangents :]) if tangent is None)

    def specialized_for(self, absent: tuple[int, ...]) -> Program:
        if absent not in self.specialized:
            self.specialized[absent] = program = self.other_backward_program(absent)
            self.compiled.module.functions["backward"], self.compiled.programs["backward"] = program.graph, program
        return self.specialized[absent]

    def _specialized_backward(self, args: list[Any]) -> list[Any]:
        return self.specialized_for(self._absent(args)).run(args)

    def _skipping_backward(self, args: list[Any]) -> list[Any] | None:
        """The gradients, or None if it leaves `args` to the whole backward."""
        if (absent := self._absent(args)) not in self._behinds:
            self._behinds[absent] = _Behind(self, absent)
        self._behind = behind = self._behinds[absent]
        led, gradients = behind.counting.patience, behind.backward(args)
        if bool(led) != bool(behind.counting.patience):
            (behind.runs if led else self._runs).release()
        return gradients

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

    def other_backward_program(self, absent: tuple[int, ...], half: str | None = None) -> Program:
        dump = self.dump.branch(len(UP_TO_THE_CUT), UP_TO_THE_CUT[-1])
        return _programs(other_backward(self.optimized, absent, half, dump), self.optimized, dump)["backward"]

    def drawing_devices(self) -> set[torch.device]:
        """The devices whose generators forward may advance. Any opaque call may."""
        nodes = [node for function in self.compiled.module.functions.values() for node in function.nodes]
        rng = [arg for arg in self.compiled.module.functions["forward"].args if signature.role(arg) == signature.RNG]
        values = [*rng, *(result for node in nodes if facts.why_not_repeatable(node) for result in node.results)]
        return {torch.device(value.layout.device) for value in values if value.layout}

    def replay_where_it_pays(self) -> None:
        """Puts CUDA graphs behind `forward` and `backward`, if both only queue work on one GPU."""
        if self.options.cuda_graphs:
            self._runs, self._awaits_backward = self.replayed(self.compiled.programs, self._plain), True
            self.replays = all(program.gpu is not None for program in self.compiled.programs.values())

    def replayed(self, programs: Mapping[str, Program], runs: Runs, **further: Any) -> Runs:
        module, budget = self.compiled.module, self.options.memory_budget
        busy = skipping.timer([each.graph for each in programs.values()], module.target)
        demands = Demands(
            self.optimized.written_late, partial(_footprint, module), budget, module.tuning, busy, **further
        )
        return replayed(programs, runs, self.optimized.objects, demands)


class _Behind:
    """Counts the live rows before the backward for one set of tangents.

    A backward's CUDA graph is recorded with its forward's, so forward must know which backward will follow.
    """

    def __init__(self, dense: Executable, absent: tuple[int, ...]) -> None:
        self.dense, self.absent, self.forward = dense, absent, dense.compiled.programs["forward"]
        counter = partial(dense.other_backward_program, absent, COUNT)
        self.counting = Counting(dense.compiled.module, dense.specialized_for(absent), counter, dense.replays)
        self.symbols = signature.size_positions(self.forward.graph)

    @cached_property
    def skip(self) -> Program:
        return self.dense.other_backward_program(self.absent, SKIP)

    @cached_property
    def runs(self) -> Runs:
        programs, runs = {"forward": self.forward, "backward": self.skip}, Runs(self.forward.run, self.skip.run)
        return self.dense.replayed(programs, runs, later_sizes=self._expected)

    def _expected(self, sizes: Mapping[str, int]) -> dict[str, int]:
        units = self.counting.expected(sizes)
        return {arg.attrs[attr.SIZE]: count for arg, count in zip(self.skip.graph.args[-len(units) :], units)}

    def leads(self, args: Sequence[Any]) -> bool:
        """Whether the forward with these arguments goes through `runs`."""
        if not self.counting.patience:
            return False
        sizes = {name: args[position] for name, position in self.symbols.items()}
        return sizes.keys() >= self.counting.symbols.keys() and self.counting.will_skip(sizes)

    def backward(self, args: list[Any]) -> list[Any] | None:
        """It begins with the expected number of rows, and begins again if the count asks for another."""
        was_led = self.counting.will_skip(self.counting.sizes_in(args))
        is_exact = was_led and self.runs.declines()
        begin, begun = self.runs.begin if was_led and not is_exact else None, {}

        def meanwhile(further: list[Any]) -> None:
            assert begin
            begun[_units(further)] = begin([*args, *further])

        further = self.counting(args, self._fits, meanwhile if begin else None, is_exact)
        finish = begun.get(_units(further or ()))
        begun.clear()
        if further is None:
            return self.dense.specialized_for(self.absent).run(args) if was_led else None
        trace.note(NAME)
        args += further
        del further
        if finish:
            args.clear()
            return finish()
        return self.runs.backward(args) if was_led else self.skip.run(args)

    def _fits(self, counter: Graph | None, args: Sequence[Any]) -> bool:
        dense = self.dense
        return skipping.fits(dense.compiled.module, counter or self.skip.graph, args, dense.options.memory_budget)


class _Ahead:
    """Counts the live rows before forward, which then skips the others too and saves less."""

    def __init__(self, dense: Executable) -> None:
        self.dense = dense
        self.tickets: tickets.Tickets | None = None
        self.peaks: dict[tuple[int, ...], int] = {}

    @cached_property
    def counting(self) -> Counting:
        compiled = self.dense.compiled
        return Counting(compiled.module, compiled.programs["forward"], self._counter, self.dense.replays)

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
        made.replay_where_it_pays()
        if dense.tangents:
            self.tickets = tickets.Tickets(module.functions["forward"], made.compiled.module.functions["forward"])
        return made

    def forward(self, args: list[Any]) -> list[Any] | None:
        """Hooks must get the saved tensors themselves, and a checkpoint the same ones in both of its runs."""
        if (self.dense.tangents and torch_api.saved_tensor_hooks()) or (
            further := self.counting(args, self._fits)
        ) is None:
            return None
        assert self.skip
        trace.note(NAME)
        args += further
        del further
        results = self.skip.forward(args)
        return self.tickets.packed(results) if self.tickets else results

    def _fits(self, counter: Graph | None, args: Sequence[Any]) -> bool:
        """Its cut is for the traced sizes, and the usual one may have been chosen for these."""
        if counter or not self.skip or (budget := self.dense.options.memory_budget) is None:
            return bool(counter or self.skip)
        module = self.skip.compiled.module
        sizes = signature.sizes_given(module.functions["forward"], args)
        if (key := tuple(sizes.values())) not in self.peaks:
            self.peaks[key] = peak_memory.footprint(module, sizes).peak
        return self.peaks[key] <= budget

    def backward(self, args: list[Any]) -> list[Any]:
        assert self.skip
        return self.skip.backward(args)


def _units(further: Sequence[Any]) -> tuple[int, ...]:
    return tuple(each for each in further if isinstance(each, int))


def _footprint(module: Module, args: Sequence[Any]) -> int | None:
    sizes = signature.sizes_given(module.functions["forward"], args)
    knows_sizes = all(node.symbols <= sizes.keys() for function in module.functions.values() for node in function.nodes)
    return peak_memory.peak_of_a_replay(module, sizes) if knows_sizes else None
