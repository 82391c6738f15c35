"""`fusecut.explain`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusecut.frontend import record
from fusecut.frontend.backend import backend
from fusecut.frontend.explain.advice import ranked
from fusecut.frontend.explain.eager_ops import EagerOps
from fusecut.frontend.explain.findings import findings
from fusecut.frontend.explain.report import Report
from fusecut.frontend.explain.timing import Timing, timings
from fusecut.frontend.torch_api.dynamo import TracingContext
from fusecut.frontend.torch_api.tensors import disable_current_modes, tree_leaves
from fusecut.frontend.trial import dynamo, snapshot
from fusecut.pipelines.options import Options


def explain(fn_or_module: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Compiles and runs one call, undoes its effects, and reports what the compiler made of it.

    To see the effect of options, pass what `fusecut.compile` returned for them.
    """
    if not callable(fn_or_module):
        raise TypeError(f"fusecut.explain takes a function or a module, not {type(fn_or_module).__name__}")
    fn, options, _ = dynamo.unwrapped(fn_or_module)
    earlier, first = dynamo.guard_failures(), dynamo.count_breaks()
    with (
        record.recording() as recorded,
        _on_trial(fn_or_module, args, kwargs) as (call, traced, _),
        EagerOps() as eager,
    ):
        call()
    breaks, settings = dynamo.breaks_since(first), Options.of(**options)
    graphs = [findings(compiled, settings) for compiled in recorded.graphs]
    recompilations = [each for code, each in earlier.items() if code in traced]
    return Report(
        getattr(fn, "__qualname__", type(fn).__name__),
        graphs,
        breaks,
        recorded.reasons,
        recorded.refusals,
        ranked(graphs, breaks, recompilations, eager, dynamo.is_skipped_in_place(fn_or_module)),
        partial(_measure, fn_or_module, args, kwargs),
    )


@contextmanager
def _on_trial(
    given: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[Callable[[], Any], set[CodeType], snapshot.Snapshot]]:
    """The call, compiled afresh, and the code that Dynamo has traced for it. Its effects are undone afterwards."""
    fn, options, dynamic = dynamo.unwrapped(given)
    traced: set[CodeType] = set()
    args, kwargs = list(args), dict(kwargs)
    with snapshot.restoring(fn, args, kwargs) as state:

        def compiler(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
            state.keep_inputs(gm, example_inputs)
            traced.update(TracingContext.get_traced_code() or ())
            with record.recording() as recorded:
                compiled = backend(gm, example_inputs, options | {"cuda_graphs": False})

            def run(*inputs: Any) -> Any:
                with disable_current_modes():
                    return compiled(*inputs)

            return compiled if recorded.reasons else run

        state.start_run()
        with dynamo.compiled_afresh(fn, compiler, dynamic, dynamo.is_skipped_in_place(given)) as compiled:
            yield partial(compiled, *args, **kwargs), traced, state


def _measure(given: Any, args: Sequence[Any], kwargs: Mapping[str, Any], steps: int) -> list[Timing]:
    def step() -> None:
        results = [each for each in tree_leaves(call()) if isinstance(each, Tensor) and each.grad_fn is not None]
        roots = [each for each in results if each.dim() == 0] or results
        state.backward(roots, list(map(torch.ones_like, roots)))

    with _on_trial(given, args, kwargs) as (call, _, state):
        return timings(step, steps)
