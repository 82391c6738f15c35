"""Traces one call whole, by Dynamo and AOTAutograd, without running it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusecut.codegen.standalone.errors import ExportError
from fusecut.dialects.ir.graph import Graph
from fusecut.dialects.target import Target
from fusecut.frontend import tracing
from fusecut.frontend.errors import Uncompilable
from fusecut.frontend.export.rules import RULES
from fusecut.frontend.graphs import control_flow
from fusecut.frontend.graphs.dynamo_graph import with_bodies
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.importer.importer import import_module
from fusecut.frontend.rewrites import hazards
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.rewrites.pipeline import rewritten
from fusecut.frontend.torch_api import patches
from fusecut.frontend.torch_api.aot import InputMutationAOTOutput, aot_module_simplified
from fusecut.frontend.torch_api.dynamo import Unsupported, UserError, config
from fusecut.frontend.torch_api.tensors import HigherOrderOperator, pytree
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options

_DYNAMO_SETTINGS = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_float": True,
    "specialize_int": True,
    "suppress_errors": False,
}
_CONTROL_FLOW = ("cond", "while_loop", "scan", "associative_scan", "map_impl")


@dataclass(eq=False)
class Captured(Exception):
    """The traced call. It is raised, so that nothing runs and Dynamo replays none of the call's side effects."""

    function: Graph
    examples: Examples
    # What Dynamo found for each of its graph's inputs.
    inputs: Sequence[Any]
    # AOTAutograd's description of each argument and each result of `function`.
    arguments: list[Any]
    results: list[Any]


@torch.compiler.allow_in_graph
def _results(*tensors: Tensor) -> None:
    """Marks the call's results in the graph, whose own outputs come in Dynamo's order."""


def capture(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    training: bool,
    options: Options,
    target: Target,
    dump: Dump,
) -> Captured:
    def call() -> None:
        _results(*[leaf for leaf in pytree.tree_leaves(fn(*args, **kwargs)) if isinstance(leaf, Tensor)])

    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., NoReturn]:
        try:
            _prepare(gm)
            with patches.without_saved_tensor_hooks():
                _import(
                    rewritten(gm, Context(options, inputs, target, has_variants=False), dump), inputs, options, target
                )
        except (Captured, ExportError) as outcome:
            outcomes.append(outcome)
        except Uncompilable as refusal:
            outcomes.append(ExportError(f"cannot export this call: {refusal}"))
        return finish

    def finish(*inputs: Any) -> NoReturn:
        raise outcomes.pop()

    outcomes: list[Exception] = []
    fresh = patches.with_own_code(call)
    with (
        config.patch(_DYNAMO_SETTINGS),
        torch.set_grad_enabled(training),
        # Both would choose ops that only PyTorch can run.
        sdpa_kernel(SDPBackend.MATH),
        _without_cudnn(),
    ):
        try:
            torch.compile(fresh, backend=backend, fullgraph=True)()
        except Captured as captured:
            return captured
        except (Unsupported, UserError) as error:
            raise ExportError(f"cannot export a call that does not trace as one graph: {error}") from None
        except torch.fx.experimental.symbolic_shapes.ConstraintViolationError as error:
            raise ExportError(f"cannot export with these dynamic shapes: {error}") from None
    raise ExportError("cannot export while torch.compile is disabled")


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """`cudnn.flags` would also reset the settings for TF32, and PyTorch's test helpers forbid assigning `enabled`."""
    was_enabled = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def _prepare(gm: fx.GraphModule) -> None:
    """Makes the graph return the call's results, each in memory of its own, and inlines its regions."""
    for node in (node for module in with_bodies(gm) for node in module.graph.nodes):
        if isinstance(node.target, HigherOrderOperator) and node.target.name() in _CONTROL_FLOW:
            source = source_of(node.stack_trace)
            raise ExportError.of(node.target.name(), source, "an exported function has no control flow")
    control_flow.inline_regions(gm)

    (marker,), (output,) = gm.graph.find_nodes(op="call_function", target=_results), gm.graph.find_nodes(op="output")
    if not marker.args:
        raise ExportError("cannot export a call that returns no tensor")
    for stored in output.all_input_nodes:
        place = source_of(stored.stack_trace) or "an input"
        warnings.warn(f"the call stores a tensor from {place} in a Python object; the export will not", stacklevel=1)
    with gm.graph.inserting_before(output):
        settings = {"memory_format": torch.contiguous_format}
        output.args = (tuple(gm.graph.call_method("clone", (result,), settings) for result in marker.args),)
    gm.graph.erase_node(marker)
    gm.recompile()


def _import(gm: fx.GraphModule, inputs: Sequence[Any], options: Options, target: Target) -> Any:
    def stop(functional: fx.GraphModule, _: Any, num_fwd_outputs: int | None = None, **unused: Any) -> NoReturn:
        placeholders = functional.graph.find_nodes(op="placeholder")
        examples = tracing.examples_of(functional)
        (function,) = import_module(functional, examples, options, target, num_fwd_outputs).functions.values()
        results = list(functional.graph.find_nodes(op="output")[0].meta["desc"])
        written = [result.mutated_input for result in results if isinstance(result, InputMutationAOTOutput)]
        hazards.check_strided_reads(gm, {each.idx for each in written if hasattr(each, "idx")})
        hazards.check_windows(function)
        raise Captured(function, examples, inputs, [node.meta["desc"] for node in placeholders], results)

    hazards.check_before_tracing(gm, inputs)
    return tracing.trace(gm, lambda: aot_module_simplified(gm, inputs, stop, partition_fn=stop, decompositions=RULES))
