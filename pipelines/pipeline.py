"""The passes by their command-line names, the order in which they run, and the driver that runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from fusecut.dialects.ir.graph import Module
from fusecut.dialects.ir.verify import verify
from fusecut.dialects.mlir.reader import read
from fusecut.dialects.mlir.writer import write
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.fuse import fuse
from fusecut.pipelines.matmul import (
    accumulate_gradients,
    accumulate_matmuls,
    align_matmuls,
    copy_out_columns,
    form_matmuls,
    lower_convolutions,
    lower_matvecs,
    mark_gradients,
    merge_matmuls,
    scale_matmuls,
    widen_matmuls,
)
from fusecut.pipelines.min_cut import min_cut
from fusecut.pipelines.options import Options
from fusecut.pipelines.passes import (
    channels_last,
    choose_attention,
    drop_absent_tangents,
    exclude_views,
    follow_permutations,
    form_attention,
    gather_scatters,
    lift_rng,
    lower_complex,
    lower_depthwise,
    lower_functionalization,
    lower_pooling,
    lower_row_scatters,
    merge_reserves,
    move_fills,
    order,
    overlap_collectives,
    place_copies,
    reinplace,
    select_early,
    shield_saved,
    simplify,
    slim_gradients,
    split_biases,
    straighten,
    thread_rng,
)
from fusecut.pipelines.tiling import tile
from fusecut.pipelines.tiling.live import live_rows

_IN_ORDER = (
    choose_attention,  # first: the random ops of the form that goes must get no counter
    thread_rng,  # before anything is merged or copied: two random ops must never look equal
    merge_reserves,
    shield_saved,  # while backward still reads what eager's reads
    form_matmuls,
    move_fills,
    lower_complex,
    simplify,
    select_early,
    tile,  # while each matmul is as the user wrote it
    follow_permutations,
    gather_scatters,
    lower_row_scatters,
    lower_convolutions,
    split_biases,
    channels_last,
    lower_depthwise,  # this and the next two once the layouts are settled
    lower_pooling,
    slim_gradients,
    straighten,
    lower_matvecs,
    scale_matmuls,
    merge_matmuls,
    align_matmuls,  # after merging, which changes the sizes to align
    accumulate_matmuls,  # after the two that know only a row as a bias
    widen_matmuls,
    copy_out_columns,
    form_attention,  # once no pass will move its operands, and before the cut can think of saving scores
    live_rows,  # as late as it can, so that no pass finds gathers between the ops that it joins
    min_cut,
    drop_absent_tangents,  # after the cut, so that one forward serves every set of tangents
    simplify,
    live_rows,
    tile,
    accumulate_gradients,  # after the passes that make chunks
    lift_rng,
    fuse,
    exclude_views,
    order,
    overlap_collectives,
    place_copies,
    lower_functionalization,
    reinplace,  # after all that moves an op: its proofs hold for one grouping and one order
    mark_gradients,
)
# A pass is named after its file, and is that file's `run(module, options)`.
PIPELINE = tuple(file.__name__.rpartition(".")[2].replace("_", "-") for file in _IN_ORDER)
PASSES: dict[str, ModuleType] = dict(zip(PIPELINE, _IN_ORDER))
UP_TO_THE_CUT = PIPELINE[: PIPELINE.index("min-cut") + 1]
AFTER_THE_CUT = PIPELINE[len(UP_TO_THE_CUT) :]
_NEEDED = (
    *("choose-attention", "thread-rng", "shield-saved", "form-matmuls", "min-cut", "drop-absent-tangents", "lift-rng"),
    *("exclude-views", "place-copies", "lower-functionalization"),
)
# The passes that only make a program faster or smaller. `verify` leaves each out in turn.
OPTIONAL = tuple(name for name in PASSES if name not in _NEEDED)


def run_pass(name: str, module: Module, options: Options) -> None:
    if name == "min-cut":
        min_cut.run(module, options, lambda candidate: finished_peak(candidate, options))
    elif name not in options.without:
        PASSES[name].run(module, options)


def finished_peak(module: Module, options: Options) -> int:
    """Runs the passes that follow the cut on a candidate for it, and predicts the peak with every tangent given."""
    for name in AFTER_THE_CUT:
        if name != "drop-absent-tangents":
            run_pass(name, module, options)
    return peak_memory.footprint(module).peak


def to_mlir(module: Module) -> ir.Module:
    """A new MLIR module that holds `module`. Call it inside `compiling()`."""
    mlir_module = ir.Module.create()
    write(module, mlir_module.operation)
    return mlir_module


class PassRunner:
    """Runs passes on an MLIR module. Use it inside `compiling()`.

    Everything comes from that module: its functions, its target and its options. `overrides` replace the options.
    """

    def __init__(self, mlir_module: ir.Module, dump: Dump, **overrides: Any) -> None:
        self.mlir_module, self.dump = mlir_module, dump
        mlir_module.operation.verify()
        # The Python graph. It is written back whole, so it is never read again.
        self.module = read(mlir_module.operation)
        verify(self.module)
        self.options = Options.from_attributes(self.module.options | overrides)
        self.module.options = self.options.as_attributes()
        dump.ir(mlir_module.operation)

    def run_at_once(self, names: Sequence[str]) -> Module:
        """`run`, which unless it dumps writes and verifies only the last result. That takes half the time."""
        if self.dump.folder:
            return self.run(names)
        for name in names[:-1]:
            run_pass(name, self.module, self.options)
        return self.run(names[-1:])

    def run(self, names: Sequence[str]) -> Module:
        """Verifies the module after each pass."""
        raised: list[BaseException] = []

        def as_pass(name: str) -> Callable[[ir.Operation, Any], None]:
            def run(op: ir.Operation, running: Any) -> None:
                try:
                    run_pass(name, self.module, self.options)
                    verify(self.module)
                    write(self.module, op.operation)
                    self.dump.ir(op.operation, name)
                except BaseException as error:  # an exception must not unwind through the pass manager's C++
                    raised.append(error)
                    running.signal_pass_failure()

            return run

        manager = PassManager("builtin.module")
        for name in names:
            manager.add(as_pass(name), name=name, argument=name)
        try:
            manager.run(self.mlir_module.operation)
        except ir.MLIRError:
            if not raised:
                raise
        if raised:
            raise raised.pop()
        return self.module
