"""The `torch.compile` backend: from one graph that Dynamo captured to a callable."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from fusecut.codegen.iree import compiler
from fusecut.frontend.dispatch import inner_gradients, pending_inputs
from fusecut.frontend.dispatch.checks import checked
from fusecut.frontend.dispatch.compilation import FIRST_ORDER, Compilation
from fusecut.frontend.graphs import control_flow
from fusecut.frontend.graphs.data_assignments import restore_data_assignments
from fusecut.frontend.graphs.dynamo_graph import copy_of, with_bodies
from fusecut.frontend.graphs.equal_sizes import guard_equal_sizes
from fusecut.frontend.rewrites import tracing_limits
from fusecut.frontend.torch_api import dynamo_fixes, guards, needless_breaks, patches
from fusecut.pipelines.options import Options, with_mode

# A language model traces to about 100 ops a layer. Compiling takes some milliseconds an op, and memory to match.
MAX_GRAPH_OPS = 100_000

dynamo_fixes.install()
needless_breaks.install()


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    return compile_graph(gm, example_inputs, Options.of(**with_mode(mode, options)))


@compiler.stopping_on_ctrl_c()
def compile_graph(gm: GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    patches.warn_if_untested()
    guards.guard_tensors_in_dicts()
    guards.guard_module_hooks()
    guards.defer_to_older_graphs_in_checkpoints()
    _check_size(gm)
    guard_equal_sizes(gm)
    restore_data_assignments(gm)
    tracing_limits.warn_of_writes_in_checkpoints(gm)
    if inner_gradients.calls(gm):
        inner_gradients.check(gm)
        control_flow.inline_regions(gm := copy_of(gm))
        options = replace(options, without=(*options.without, *FIRST_ORDER))
    inputs, pending = pending_inputs.unwrapped(example_inputs)
    compilation = Compilation(gm, inputs, pending, options, partial(compile_graph, options=options))
    with patches.without_saved_tensor_hooks():
        compiled = compilation.variant(compilation.context, compilation.dump)
    compiled = checked(compiled, compilation)
    compilation.context.inputs = ()
    return compiled


def _check_size(gm: GraphModule) -> None:
    count = sum(len(module.graph.nodes) for module in with_bodies(gm))
    if count > MAX_GRAPH_OPS:
        raise ValueError(
            f"this graph has {count:,} ops, and fusecut compiles at most {MAX_GRAPH_OPS:,}. "
            "Python loops are unrolled: compile the body of a long loop rather than the loop."
        )
