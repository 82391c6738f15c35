"""Turns a compiled variant into a Python function of a kernel's arguments, for one set of sizes."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

import torch

from fusecut.codegen.iree import compiler
from fusecut.codegen.kernel.cuda_threads import ALIGNMENT
from fusecut.codegen.kernel.interface import ERROR_WORD, Dispatch, Scalar
from fusecut.codegen.kernel.variant import Variant
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.scalar import indexing
from fusecut.runtime import cpu, cuda, host_support

# As in ATen, a CPU kernel on fewer elements than this stays on the calling thread.
MIN_PARALLEL_ELEMENTS = 1 << 15
_JUMPS = {"x86_64": "jmp *%rcx", "aarch64": "br x3"}
ERRORS = {
    indexing.INDEX_ERROR: (IndexError, "index out of range"),
    indexing.INDEX_RUNTIME_ERROR: (RuntimeError, "index is out of bounds"),
    indexing.ZERO_DIVISION: (RuntimeError, "ZeroDivisionError"),
}
# Takes the values of the size symbols and skews, and the place that errors name. Its result takes the group's operands
# and results. That does nothing, and returns False, if a buffer that is not listed as misaligned is so.
Binder: TypeAlias = Callable[[Mapping[str, int], str], Callable[..., bool]]


@cache
def parallel_for_source() -> str:
    if platform.machine() not in _JUMPS:
        raise RuntimeError(f"fusecut's CPU kernels need one of {', '.join(_JUMPS)}, not {platform.machine()}")
    source = files("fusecut.codegen.backends.loops").joinpath("parallel_for.mlir").read_text(encoding="utf-8")
    return source.replace("JUMP_TO_FOURTH_ARGUMENT", _JUMPS[platform.machine()])


def _launcher(dispatch: Dispatch, device: torch.device, architecture: str) -> Callable[..., None]:
    floats = (isinstance(constant, Scalar) and constant.is_float for constant in dispatch.constants)
    codes = "Q" * len(dispatch.bindings) + "".join("d" if is_float else "q" for is_float in floats)
    executable = compiler.wait(dispatch.source, architecture)
    if device.type == "cuda":
        return cuda.launcher(
            executable, dispatch.name, device.index or 0, dispatch.threads, codes, dispatch.shared_bytes
        )
    return cpu.launcher(executable, compiler.wait(parallel_for_source(), "cpu"), codes)


def _raise(code: int, where: str) -> None:
    error, message = ERRORS[code]
    raise error(f"{message} {where}")


def binder(
    variant: Variant, device: torch.device, architecture: str, arity: int, elements: Size, misaligned: Collection[int]
) -> Binder:
    """The code is written once here, as a job with varying lengths binds every kernel again at each step."""
    scope: dict[str, Any] = {"empty": host_support.NAMESPACE[f"empty_{device.type}"], "Word": ctypes.c_int32}
    scope |= {"address_of": ctypes.addressof, "fail": _raise, "threads": torch.get_num_threads}
    bound = dict.fromkeys(buffer for dispatch in variant.dispatches for buffer in dispatch.bindings)
    tensors = [buffer for buffer in bound if 0 <= buffer < arity]
    sizes: dict[Size, str] = {}

    def constant(value: object) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    def size(value: Size) -> str:
        return sizes.setdefault(value, f"n{len(sizes)}")

    lines = [f"p{b} = a{b}.data_ptr()" + (f" & {-ALIGNMENT}" if b in misaligned else "") for b in tensors]
    if variant.generator.is_gpu:
        lines.append(f"if ({' | '.join(f'p{buffer}' for buffer in tensors)}) & {ALIGNMENT - 1}: return False")
    for buffer, workspace in enumerate(variant.workspaces, arity):
        lines.append(f"a{buffer} = empty(({size(workspace.size)},), (1,), {constant(workspace.dtype)})")
        lines.append(f"p{buffer} = a{buffer}.data_ptr()")
    if ERROR_WORD in bound:
        lines.append("error = Word()")
    for dispatch in variant.dispatches:
        arguments = [workgroups := size(dispatch.workgroups)]
        if variant.generator.emulates_blocks:
            arguments = [constant(dispatch.threads)] * 2
        elif device.type == "cpu":
            arguments.append(f"threads() if {size(elements)} >= {MIN_PARALLEL_ELEMENTS} and {workgroups} > 1 else 1")
        arguments += ["address_of(error)" if buffer == ERROR_WORD else f"p{buffer}" for buffer in dispatch.bindings]
        arguments += [
            f"{'float' if each.is_float else 'int'}(a{each.buffer})" if isinstance(each, Scalar) else size(each)
            for each in dispatch.constants
        ]
        lines.append(f"if {workgroups}: {constant(_launcher(dispatch, device, architecture))}({', '.join(arguments)})")
    if ERROR_WORD in bound:
        lines.append("if error.value: fail(error.value, where)")
    parameters = "".join(f"a{number}, " for number in range(arity))
    run = "\n        ".join([f"def run({parameters}*sizes):", *lines, "return True"])
    text = f"def bind(where, {', '.join(sizes.values())}):\n    {run}\n    return run"
    exec(compile(text, "<fusecut launch>", "exec"), scope)
    evaluate = expr.evaluator(sizes)
    return lambda values, where: scope["bind"](where, *evaluate(variant.symbol_values(values)))
