"""The rewrites of Dynamo's graph, in order. `compile`, `export`, `explain` and `verify` all run this list.

A rewrite belongs here only if it must precede autograd: it changes the derivative, or keeps tracing from losing
something. Any other is a pass.
"""

from __future__ import annotations

from torch import fx

from fusecut.frontend import record
from fusecut.frontend.graphs.dynamo_graph import copy_of, with_bodies
from fusecut.frontend.rewrites import (
    idle_dropout,
    keep_copies,
    keep_strides,
    remove_mutations,
    rng_paths,
    tie_gradients,
    varying_factors,
)
from fusecut.frontend.rewrites.attention import attention, generate_attention
from fusecut.frontend.rewrites.context import Context
from fusecut.pipelines.dump import Dump

_IN_ORDER = (
    idle_dropout,  # first: its result is its operand, which the proofs of the others must know
    varying_factors,
    remove_mutations,
    attention,
    generate_attention,  # after the masks that the library runs faster have gone
    keep_copies,  # this and the next add ops that would hide attention
    keep_strides,
    tie_gradients,
    rng_paths,  # last: it adds arguments to the bodies of regions, branches and loops
)
# A rewrite is named after its file, and is that file's `run(gm, context)`, which edits the graph.
REWRITES = {file.__name__.rpartition(".")[2].replace("_", "-"): file for file in _IN_ORDER}
# Those that only make a program faster or smaller. `verify` leaves each out in turn.
OPTIONAL = ("generate-attention", "attention", "remove-mutations", "varying-factors")


def rewritten(original: fx.GraphModule, context: Context, dump: Dump) -> fx.GraphModule:
    """A rewritten copy. The original stays as it is, for the calls that must run uncompiled."""
    gm = copy_of(original)
    _dump(dump, "input", gm)
    for context.rewrite, rewrite in REWRITES.items():
        if context.rewrite not in context.options.without:
            rewrite.run(gm, context)
            _dump(dump, context.rewrite, gm)
    for module in with_bodies(gm):
        module.recompile()
    record.refused(context.refusals)
    return gm


def with_eagers_aliases(original: fx.GraphModule) -> fx.GraphModule:
    """A copy in which a write reaches what it reaches in eager, and which is otherwise as Dynamo made it."""
    idle_dropout.run(gm := copy_of(original))
    for module in with_bodies(gm):
        module.recompile()
    return gm


def _dump(dump: Dump, after: str, gm: fx.GraphModule) -> None:
    if dump.folder:
        dump.rewrite(after, gm.print_readable(print_output=False, include_stride=True, include_device=True))
