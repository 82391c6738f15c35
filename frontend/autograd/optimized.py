"""Runs the passes on an imported graph, and again for the other forms of it that calls turn out to need."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Module, Value
from fusecut.dialects.mlir import bytecode
from fusecut.dialects.mlir.context import compiling
from fusecut.frontend import progress
from fusecut.frontend.autograd import skipping
from fusecut.frontend.cache import store
from fusecut.frontend.cache.key import key_of_ir
from fusecut.frontend.errors import NotCached
from fusecut.frontend.torch_api.tensors import FakeTensor, unset_fake_temporarily
from fusecut.pipelines.budget import BudgetError
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.min_cut import regions
from fusecut.pipelines.pipeline import AFTER_THE_CUT, UP_TO_THE_CUT, PassRunner, to_mlir
from fusecut.pipelines.tiling.finer import with_smaller_chunks


@dataclass(frozen=True)
class Optimized:
    """What the passes make of a graph, as plain data."""

    # MLIR's bytecode: the final IR; that just after the cut, if absent tangents or dead rows can change backward; and
    # the imported one, if dead rows can change forward.
    final: bytes
    cut: bytes | None
    source: bytes | None
    # What the IR refers to by number.
    objects: Sequence[Any]
    tangents: int
    # Whether a tangent may be None, and the numbers of those that `final` does without.
    omits_tangents: bool
    absent: tuple[int, ...]
    # The positions of the arguments that backward writes.
    written_late: tuple[int, ...]

    def bytecodes(self) -> dict[str, Any]:
        return {"final": self.final, "cut": self.cut, "source": self.source}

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
    return Optimized(b"", None, None, objects, len(tangents), omits_tangents, absent, written)


def optimize(prepared: Optimized, mlir_module: Any, dump: Dump) -> tuple[Optimized, Module]:
    """Call it inside `compiling()`. Where no plan meets a budget, it starts again with smaller chunks."""
    runner, smallest = PassRunner(mlir_module, dump), math.inf
    while (budget := runner.options.memory_budget) is not None:
        finer = with_smaller_chunks(runner.module)
        try:
            return _optimize(prepared, runner)
        except BudgetError as error:
            if not finer or error.smallest >= smallest:
                raise BudgetError(budget, int(min(error.smallest, smallest))) from None
            runner, smallest = PassRunner(to_mlir(finer), dump.branch()), error.smallest
    return _optimize(prepared, runner)


def _optimize(prepared: Optimized, runner: PassRunner) -> tuple[Optimized, Module]:
    mlir_module = runner.mlir_module
    source = bytecode.of(mlir_module) if skipping.may_have_gates(runner.module) else None
    progress.stage("choosing what to save")
    runner.run_at_once(UP_TO_THE_CUT)
    source = source if source and skipping.may_pay_in_forward(runner.module) else None
    varies = (prepared.omits_tangents and prepared.tangents > 1) or skipping.may_pay_in_backward(runner.module)
    cut = bytecode.of(mlir_module) if varies else None
    progress.stage("fusing")
    final = runner.run_at_once(AFTER_THE_CUT)
    return replace(prepared, final=bytecode.of(mlir_module), cut=cut, source=source), final


def other_backward(optimized: Optimized, absent: tuple[int, ...], half: str | None, dump: Dump) -> Module:
    """For other absent tangents, or as one of the halves that skip rows."""

    def make(cut: Module) -> tuple[Optimized, Module]:
        module = regions.finish({"backward": (backward := cut.functions["backward"])}, cut)
        _mark_absent(signature.tangents(backward), absent)
        backward.attrs |= {attr.LIVE_ROWS: half} if half else {}
        final = (runner := PassRunner(to_mlir(module), dump)).run_at_once(AFTER_THE_CUT)
        return replace(optimized, final=bytecode.of(runner.mlir_module), cut=None, source=None), final

    return _derived(optimized, optimized.cut, (absent, half), dump, make)[1]


def other_whole(optimized: Optimized, half: str, dump: Dump) -> tuple[Optimized, Module]:
    """One of the halves that skip rows from the start of forward."""

    def make(module: Module) -> tuple[Optimized, Module]:
        (module.functions.get("joint") or module.functions["forward"]).attrs[attr.LIVE_ROWS] = half
        return optimize(optimized, to_mlir(module), dump)

    return _derived(optimized, optimized.source, (half, optimized.omits_tangents), dump, make)


def _derived(
    optimized: Optimized,
    start: bytes | None,
    what: tuple,
    dump: Dump,
    make: Callable[[Module], tuple[Optimized, Module]],
) -> tuple[Optimized, Module]:
    """The hash of the IR from which it is made names it in the cache."""
    assert start
    key = None if dump.folder else key_of_ir(start, what)
    if key and (stored := store.read(key)):
        return replace(optimized, **stored), bytecode.parse(stored["final"])
    module = bytecode.parse(start)
    with compiling(), unset_fake_temporarily():
        made, final = make(module)
    if key:
        with suppress(NotCached):
            store.write(key, made.bytecodes())
    return made, final


def _mark_absent(tangents: Sequence[Value], absent: Collection[int]) -> None:
    for number, tangent in enumerate(tangents):
        tangent.attrs.pop(attr.ABSENT, None)
        tangent.attrs |= {attr.ABSENT: True} if number in absent else {}
