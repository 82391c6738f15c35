"""One imported graph, from the passes to the functions that AOTAutograd calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fusecut.codegen.host import Program, build_programs
from fusecut.dialects import graph
from fusecut.dialects.context import compiling
from fusecut.dialects.graph import Graph, Module, Value, leaves
from fusecut.frontend import record
from fusecut.pipelines import absent_tangents
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import AFTER_THE_CUT, PIPELINE, run_passes, to_mlir
from fusecut.runtime.cuda_graphs import Replayer


class Executable:
    """`forward` and `backward` take over the list of their arguments. A tangent may be None if `omits_tangents`."""

    forward: Callable[[list[Any]], list[Any]]
    backward: Callable[[list[Any]], list[Any]]

    def __init__(self, name: str, function: Graph, objects: Sequence[Any], options: Options, plain: bool) -> None:
        """`plain` says that autograd's tangents reach backward one for one, so that it can do without some."""
        self.objects, self.options, self.dump = objects, options, Dump.from_environment()
        tangents = [arg for arg in function.args if arg.attrs.get("role") == "tangent"]
        self.tangents = len(tangents)
        self.omits_tangents = plain and len(tangents) > 1 and all(map(absent_tangents.can_fill, tangents))
        # Beside a scalar, which is likely the loss, the other results are likely to get no gradient.
        has_loss = self.omits_tangents and any(not tangent.layout.rank for tangent in tangents)
        expected = tuple(number for number, tangent in enumerate(tangents) if has_loss and tangent.layout.rank)

        def specialize(module: Module) -> None:
            if self.omits_tangents:
                self.general = module.functions["backward"]
                module.functions["backward"] = absent_tangents.without_tangents(self.general, expected)

        self.compiled = self._lower(Module({name: function}), PIPELINE, specialize)
        record.compiled(self.compiled)
        programs = self.compiled.programs
        self.forward = programs["forward"].run
        if "backward" in programs:
            self.specialized = {expected: programs["backward"]}
            self.backward = self._specialized_backward if self.omits_tangents else programs["backward"].run

    def _lower(self, module: Module, passes: Sequence[str], after_cut: Any = None) -> record.Compiled:
        with compiling(), unset_fake_temporarily():
            module = run_passes(to_mlir(module), passes, self.options, self.dump, after_cut)
            programs = build_programs(module, self.objects)
        for half, program in programs.items():
            self.dump.text(f"{half}.py", program.source)
        return record.Compiled(module, programs)

    def _specialized_backward(self, args: list[Any]) -> list[Any]:
        absent = tuple(number for number, tangent in enumerate(args[-self.tangents :]) if tangent is None)
        if absent not in self.specialized:
            module = Module({"backward": absent_tangents.without_tangents(self.general, absent)})
            self.specialized[absent] = program = self._lower(module, AFTER_THE_CUT).programs["backward"]
            self.compiled.module.functions["backward"], self.compiled.programs["backward"] = program.graph, program
        return self.specialized[absent].run(args)

    def replay_where_it_pays(self) -> None:
        """Puts CUDA graphs behind `forward` and `backward`, if both only queue work on one GPU."""
        programs = self.compiled.programs
        devices = {program.gpu for program in programs.values()}
        if self.options.cuda_graphs and len(devices) == 1 and (device := devices.pop()) is not None:
            runs = self.forward, self.backward if "backward" in programs else None
            outputs = programs["forward"].graph.attrs.get("forward_outputs")
            replayer = Replayer(runs, outputs, self.tangents, _written(programs["forward"]), device)
            self.forward, self.backward = replayer.forward, replayer.backward


def _written(program: Program) -> set[int]:
    """The positions of the arguments that a program writes."""
    written: set[Value] = set()
    for node in program.graph.nodes:
        operands = leaves(node.args)
        positions = [0] if node.target == graph.WRITE_BACK else node.attrs.get("writes", ())
        written.update(operands[position].root for position in positions if position >= 0)
    return {position for position, arg in enumerate(program.graph.args) if arg in written}


def omitting_tangents(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Tells autograd to pass None, not zeros, for each result of `compiled` that gets no gradient."""

    def run(*args: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        results = compiled(*args)
        for result in results:
            node = getattr(result, "grad_fn", None)
            if isinstance(node, torch.autograd.function.BackwardCFunction) and node._sequence_nr() >= first:
                node.set_materialize_grads(False)
                break
        return results

    return run
