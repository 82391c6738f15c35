"""move-fills: makes a filled CPU tensor on the GPU that reads it.

    %c = torch.aten.full [], 5 : cpu                %c = torch.aten.full [], 5 : cuda
    %r = torch.aten.copy %x, %c : cuda      ->      %r = torch.aten.copy %x, %c : cuda

`x[0] = 5` and `torch.tensor(5, device=...)` are traced like this. The transfer would make the host wait, and keep the
function out of a CUDA graph; the fill fuses. A number that is computed from such fills alone, as a scale by
`torch.tensor(64.0).sqrt()` is, is worked out here by PyTorch's own CPU kernels.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.analysis import constants
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if not any(value.layout and value.layout.is_cuda for value in function.values()):
            continue
        numbers: dict[Value, torch.Tensor] = {}
        with Builder(function) as builder:
            for node in builder:
                if (number := _number(node, numbers)) is not None:
                    numbers[node.result] = number
                elif facts.kind_of(node) in (Kind.POINTWISE, Kind.SCATTER) and node.result.layout.is_cuda:
                    for operand in dict.fromkeys(node.operands):
                        if fill := _on_device_of(node, operand, numbers):
                            builder.replace(operand, builder.insert(fill, node).result, [node])


def _on_device_of(reader: Node, operand: Value, numbers: Mapping[Value, torch.Tensor]) -> Node | None:
    fill, old, device = operand.root.node, operand.layout, reader.result.layout.device
    is_filled = fill is not None and fill.target == aten.full.default
    if not (is_filled or operand.root in numbers) or old.device != "cpu" or old.opaque is not None:
        return None
    value = fill.arg("fill_value") if fill and is_filled else numbers[operand.root].item()
    args = [list(old.sizes), value, old.dtype, None, torch.device(device), None]
    return reader.derive(aten.full.default, args, Layout.contiguous(old.sizes, old.dtype, device))


def _number(node: Node, numbers: Mapping[Value, torch.Tensor]) -> torch.Tensor | None:
    """The result of an op on the CPU, if it is one finite number that follows from constants."""
    if facts.kind_of(node) is not Kind.POINTWISE or facts.why_not_fusable(node) or node.symbols:
        return None
    if (
        node.result.layout.rank
        or node.result.layout.device != "cpu"
        or not all(each in numbers for each in node.operands)
    ):
        return None
    with suppress(RuntimeError):  # it then raises when the program runs
        return found if (found := constants.result_of(node, numbers)).isfinite() else None
    return None
