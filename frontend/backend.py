"""The `torch.compile` backend: from one graph that Dynamo captured to a callable."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fusecut.frontend import hazards, record
from fusecut.frontend.aot import Session
from fusecut.pipelines.options import Options


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise ValueError(f"fusecut has no mode {mode!r}: pass its settings as `options`")
    return compile_graph(gm, example_inputs, Options.of(**(options or {})))


def compile_graph(gm: GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    session = Session(gm, example_inputs, options)
    try:
        compiled = session.compile()
    except hazards.Uncompilable as refusal:
        record.uncompiled(str(refusal))
        return gm.forward
    return hazards.guarded_against_overlap(compiled, gm, example_inputs, session.written)
