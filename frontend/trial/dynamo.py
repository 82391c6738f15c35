"""Runs a call through Dynamo afresh, apart from the code and the sizes that Dynamo remembers for the user."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, pgo, trace_rules, utils
from torch._dynamo.eval_frame import OptimizedModule, innermost_backend, innermost_fn

from fusecut.dialects.ir.graph import Source
from fusecut.frontend import loss_only
from fusecut.frontend.backend import backend
from fusecut.frontend.compiled_module import CompiledModule, compiled_call
from fusecut.frontend.torch_api import patches
from fusecut.pipelines.options import with_mode

_MAX_COMPILATIONS_OF_A_FRAME = 64


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    source: Source | None


@dataclass(frozen=True)
class Recompilation:
    function: str
    count: int
    guard: str
    source: Source


def guard_failures() -> dict[types.CodeType, Recompilation]:
    """What this process has compiled again so far."""
    return {
        code: Recompilation(
            code.co_name, len(reasons), _guard_in(reasons[-1]), Source(code.co_filename, code.co_firstlineno)
        )
        for code, reasons in utils.guard_failures.items()
        if reasons
    }


def _guard_in(reason: object) -> str:
    return re.sub(r"^\d+/\d+: |\s+#.*", "", str(reason).partition("\n")[0])


def is_skipped_in_place(module: Any) -> bool:
    """Whether `module.compile()` was called on one of PyTorch's own, whose `forward` Dynamo then leaves in eager."""
    is_in_place = isinstance(module, torch.nn.Module) and vars(module).get("_compiled_call_impl") is not None
    return is_in_place and trace_rules.check(module.forward)


def unwrapped(fn: Any) -> tuple[Any, dict[str, Any], bool | None]:
    """What a compiled function or module was made from, with its options and its `dynamic`."""
    fn = compiled_call(fn) if isinstance(fn, CompiledModule) else fn
    fn = getattr(fn, "stands_for", fn)
    if isinstance(fn, OptimizedModule):
        original, context = fn._orig_mod, fn.dynamo_ctx
    else:
        wrapper = getattr(fn, "_compiled_call_impl", None) or fn
        if innermost_fn(wrapper) is wrapper:
            return fn, {}, None
        original = innermost_fn(fn) if wrapper is fn else fn
        context = inspect.getclosurevars(wrapper).nonlocals.get("self")
    compiler = innermost_backend(getattr(context, "callback", None) or backend)
    if getattr(compiler, "compiler_fn", None) is not backend:
        return original, {}, None
    return original, with_mode(compiler.kwargs.get("mode"), compiler.kwargs.get("options")), compiler.dynamic


@contextmanager
def compiled_afresh(
    fn: Any, compiler: Callable[..., Any], dynamic: bool | None, in_place: bool = False
) -> Iterator[Callable[..., Any]]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # Dynamo inlines the user's code into this function unless a graph breaks.
    fresh = patches.with_own_code(call)
    isolated = (
        {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
    )
    settings = loss_only.fewer_breaks() if getattr(fn, "__module__", None) == loss_only.__name__ else {}
    with _forgetting(), torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS_OF_A_FRAME, **settings):
        yield torch.compile(fn._call_impl if in_place else fresh, backend=compiler, dynamic=dynamic, **isolated)


def count_breaks() -> int:
    return len(utils.graph_break_reasons)


def breaks_since(first: int) -> list[GraphBreak]:
    # Each caller of the function that breaks has a break of its own, with the same innermost line.
    found: dict[Any, GraphBreak] = {}
    for each in utils.graph_break_reasons[first:]:
        frames = [Source(frame.filename, frame.lineno) for frame in each.user_stack if frame.filename != __file__]
        source = frames[-1] if frames else None
        found.setdefault(source, GraphBreak(_first_lines(each.reason), source))
    return list(found.values())


def _first_lines(reason: str) -> str:
    if reason == "step_unsupported":
        return "Dynamo cannot resume after a break here, so the rest of this function is not traced"
    lines = [line.strip() for line in reason.strip().splitlines()]
    explanations = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: ")]
    return re.sub(
        r"\bHOP\b|HigherOrderOperator",
        "checkpoint, branch or loop",
        ": ".join([*lines[:1], *explanations[:1]]).removeprefix("HOP: "),
    )


def _compiled_code() -> dict[int, types.CodeType]:
    seen = filter(None, (reference() for reference in convert_frame.input_codes.seen))
    return {id(code): code for code in seen if eval_frame._debug_get_cache_entry_list(code)}


@contextmanager
def _forgetting() -> Iterator[None]:
    """What is compiled in the block must not use up the user's recompilations, nor make their sizes dynamic."""
    before, sizes = _compiled_code(), pgo._CODE_STATE
    failures = {code: list(reasons) for code, reasons in utils.guard_failures.items()}
    pgo._CODE_STATE = None
    try:
        yield
    finally:
        pgo._CODE_STATE = sizes
        utils.guard_failures.clear()
        utils.guard_failures.update(failures)
        for key, code in _compiled_code().items():
            if key not in before:
                eval_frame.reset_code(code)
