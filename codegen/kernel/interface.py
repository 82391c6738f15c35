"""A kernel's parameters, and the `hal.executable.source` around its body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusecut.codegen.kernel.builder import Builder, Val
from fusecut.dialects.ir.expr import Size

ERROR_WORD = -1  # as a buffer number: one int32 where a CPU kernel reports a failed check
_LAYOUT = "layout(#layout)"


class Scalar(NamedTuple):
    """A parameter that is the value of one of the group's operands: a float64 or an int64."""

    buffer: int
    is_float: bool


@dataclass(frozen=True)
class Dispatch:
    """One launch. Its parameters are a pointer for each binding, then 64 bits for each constant."""

    name: str
    source: str
    bindings: tuple[int, ...]  # buffer numbers
    constants: tuple[Scalar | Size, ...]
    workgroups: Size
    threads: int  # in a workgroup; 0 on the CPU
    shared_bytes: int = 0  # that the kernel lays out itself, where IREE allocates none


class Workspace(NamedTuple):
    """A buffer that carries partial results from one dispatch to the next."""

    size: Size
    dtype: torch.dtype


class Interface:
    def __init__(self, builder: Builder, shared: Mapping[int, int]) -> None:
        """`shared` maps a buffer to another with the same memory. Bindings are `noalias`, so the two use one."""
        self.builder, self.shared = builder, shared
        self.bindings: dict[int, Val] = {}
        self.written: set[int] = set()
        self.constants: dict[Scalar | Size, Val] = {}

    def constant(self, meaning: Scalar | Size) -> Val:
        """A 64-bit parameter."""
        if meaning not in self.constants:
            b, first = self.builder, 2 * len(self.constants)
            words = (
                b.hoisted(f"hal.interface.constant.load {_LAYOUT} ordinal({first + k}) : i32", "i32") for k in (0, 1)
            )
            low, high = (b.hoisted(f"arith.extui {word} : i32 to i64", "i64") for word in words)
            high = b.hoisted(f"arith.shli {high}, {b.constant(32, 'i64')} : i64", "i64")
            self.constants[meaning] = b.hoisted(f"arith.ori {low}, {high} : i64", "i64")
        return self.constants[meaning]

    def bind(self, buffer: int, element: str, length: Val, written: bool) -> None:
        buffer = self.shared.get(buffer, buffer)
        if buffer not in self.bindings:
            memref = f"memref<?x{element}>"
            binding = f"binding({len(self.bindings)}) {'' if written else 'flags(ReadOnly)'}"
            text = f"hal.interface.binding.subspan {_LAYOUT} {binding} : {memref}{{{length}}}"
            self.bindings[buffer] = self.builder.effect(text, memref)
            self.written |= {buffer} if written else set()

    def memory(self, buffer: int) -> Val:
        return self.bindings[self.shared.get(buffer, buffer)]

    def dispatch(
        self, name: str, workgroups: Size, threads: int = 0, target: str = "", resident: int = 0, cluster: int = 0
    ) -> Dispatch:
        """`target` is a `#hal.executable.target` that takes the place of the compiler's.

        `resident` thread blocks must fit a multiprocessor's registers together, and `cluster` of them run together.
        """
        flags = ["" if buffer in self.written else ", ReadOnly" for buffer in self.bindings]
        bounds = f"nvvm.minctasm = {resident} : i32, " if resident else ""
        bounds += f"nvvm.cluster_dim = array<i32: {cluster}, 1, 1>, " if cluster else ""
        source = _executable(name, self.builder, flags, 2 * len(self.constants), threads, target, bounds)
        return Dispatch(name, source, tuple(self.bindings), tuple(self.constants), workgroups, threads)


def _executable(
    name: str, builder: Builder, flags: Sequence[str], words: int, threads: int, target: str, bounds: str
) -> str:
    bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer{flag}>" for flag in flags)
    shape = f"workgroup_size = [{threads}, 1, 1] subgroup_size = 32" if threads else ""
    declarations = "\n".join(builder.declarations)
    opening, closing = f"hal.executable.source public @{name} {{", "}"
    if target:
        opening = f"hal.executable public @{name} {{ hal.executable.variant public @variant target({target}) {{"
        closing = "} }"
    return f"""#layout = #hal.pipeline.layout<constants = {words}, bindings = [{bindings}]>
{opening}
hal.executable.export public @{name} ordinal(0) layout(#layout)
    count(%device: !hal.device, %workgroups: index) -> (index, index, index) {{
  %one = arith.constant 1 : index
  hal.return %workgroups, %one, %one : index, index, index
}}
builtin.module {{
{declarations}
func.func @{name}() attributes {{{bounds}translation_info = #iree_codegen.translation_info<
    pipeline = #iree_codegen.no_pipeline {shape}>}} {{
{builder.text()}
return
}}
}}
{closing}
"""
