"""Runs AOTAutograd under the settings that make it trace as eager runs, and tells whose fault a failure is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

from torch.fx import GraphModule

from fusecut.frontend.graphs import control_flow
from fusecut.frontend.graphs.dynamo_graph import copy_of
from fusecut.frontend.graphs.joint_graph import is_tangent
from fusecut.frontend.importer.control_flow import MustInline
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.torch_api import patches
from fusecut.frontend.torch_api.aot import aot_autograd
from fusecut.frontend.torch_api.dynamo import RestartAnalysis, detect_fake_mode


def trace(gm: GraphModule, run_aot_autograd: Callable[[], Any]) -> Any:
    """If a region of `gm` cannot be a function, a second try finds them all inlined."""
    with (
        patches.keeping_unused_random_ops(),
        patches.marked_as_compiling(),
        patches.backward_without_autocast(),
        patches.tracing_control_flow() if control_flow.has_control_flow(gm) else nullcontext(),
    ):
        control_flow.inline_regions(gm, control_flow.has_separate_results)
        try:
            return run_aot_autograd()
        except MustInline:
            pass
        except RuntimeError as error:
            # As in training, if it writes a buffer.
            if "invoke_subgraph HigherOrderOperator does not" not in str(error):
                raise
        control_flow.inline_regions(gm)
        return run_aot_autograd()


class Traced(Exception):
    """AOTAutograd got as far as handing over a graph, which is the argument."""


def stop(functional: GraphModule, *args: Any, **kwargs: Any) -> NoReturn:
    """A compiler or partitioner that ends the trace."""
    raise Traced(functional)


def why_untraceable(original: GraphModule, example_inputs: Sequence[Any]) -> str | None:
    """The error that AOTAutograd gives for Dynamo's own graph, with no rewrite and no patch of ours, if any."""
    control_flow.inline_regions(gm := copy_of(original))
    try:
        aot_autograd(fw_compiler=stop, partition_fn=stop, keep_inference_input_mutations=True)(gm, example_inputs)
    except Traced:
        pass
    except RestartAnalysis:  # no failure: Dynamo will trace again, with a float as a constant
        raise
    except Exception as error:
        return f"AOTAutograd cannot trace it: {type(error).__name__}: {error}".partition("\n")[0]
    return None


def examples_of(functional: GraphModule, planned: Mapping[Any, int] | None = None) -> Examples:
    values = [node.meta.get("val") for node in functional.graph.find_nodes(op="placeholder") if not is_tangent(node)]
    return Examples(detect_fake_mode(values), values, planned)
