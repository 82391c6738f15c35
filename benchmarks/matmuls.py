"""Matmuls of the jobs' shapes with their epilogues, generated and as the library's call with a loop kernel after it.

The time is the profiler's for all kernels of a call. Beside it stands the cost model's, whose constants in `Tuning`
this fits. Contenders take fields of `Tuning` as options, as in `fusecut:min_root_gain=-1:matmul_band=4`.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness
from benchmarks.check import relative_error, verdict
from benchmarks.contenders import Contender
from benchmarks.measure import gpu_kernels, warm_up
from benchmarks.report import print_table
from benchmarks.results import Result
from benchmarks.worker import Measure
from fusecut.codegen.backends import registry
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.loops import cost, lowering
from fusecut.dialects.target import Target, tuned
from fusecut.frontend import record

LIBRARY, GENERATED = "fusecut:min_root_gain=1e9", "fusecut:min_root_gain=-1:min_lone_gain=-1"
EXPERTS, HEAD = 16, 64


def gelu(x: Tensor, w: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return (y := F.linear(x, w, bias)), F.gelu(y)


def gelu_gradient(x: Tensor, w: Tensor, saved: Tensor) -> tuple[Tensor, ...]:
    gradient = torch.ops.aten.gelu_backward(x @ w, saved)
    return gradient, gradient.sum(0), F.gelu(saved)


def swiglu(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    gate, up = (y := F.linear(x, w)).chunk(2, -1)
    return y, F.silu(gate) * up


def swiglu_gradient(x: Tensor, w: Tensor, saved: Tensor) -> tuple[Tensor, ...]:
    (gate, up), y = saved.chunk(2, -1), x @ w
    return torch.cat([torch.ops.aten.silu_backward(y * up, gate), y * F.silu(gate)], -1), F.silu(gate) * up


def rotary(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Of a merged QKV, with four queries for each key."""
    *turned, value = F.linear(x, w).unflatten(-1, (6, -1, HEAD)).split([4, 1, 1], 1)
    halves = (torch.cat([-each[..., HEAD // 2 :], each[..., : HEAD // 2]], -1) for each in turned)
    return *(each * cos + other * sin for each, other in zip(turned, halves)), value.clone()


def logits(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    return (y := F.linear(x, w)), y.float().logsumexp(-1)


def adapter(x: Tensor, w: Tensor, thin: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (torch.addmm(thin @ up.T, x, w.T),)


def plain(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    return (F.linear(x, w),)


def input_gradient(gradient: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    return (gradient @ w,)


def weight_gradient(gradient: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    return (gradient.T @ x,)


def experts(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    ends = torch.arange(1, EXPERTS + 1, device=x.device, dtype=torch.int32) * (len(x) // EXPERTS)
    return (F.grouped_mm(x, w.mT, offs=ends),)


def experts_swiglu(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    """With the gather of their tokens."""
    (y,) = experts(x[x[:, 0].argsort(stable=True) // 4], w)
    return y, F.silu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]


class Case(NamedTuple):
    function: Callable[..., tuple[Tensor, ...]]
    rows: int
    columns: int
    depth: int

    def shapes(self) -> list[tuple[int, ...]]:
        function, m, n, k = self
        others: dict[Any, list[tuple[int, ...]]] = {
            gelu: [(n, k), (n,)],
            gelu_gradient: [(k, n), (m, n)],
            swiglu_gradient: [(k, n), (m, 2 * n)],
            rotary: [(n, k), (m, 1, 1, HEAD), (m, 1, 1, HEAD)],
            adapter: [(n, k), (m, 16), (n, 16)],
        }
        others |= {input_gradient: [(k, n)]} | {each: [(EXPERTS, n, k)] for each in (experts, experts_swiglu)}
        return [(k, m), (k, n)] if function is weight_gradient else [(m, k), *others.get(function, [(n, k)])]


CASES = {
    f"{case.function.__name__}-{case.rows}x{case.columns}x{case.depth}": case
    for function, shapes in {
        gelu: [(16384, 3072, 768), (200704, 384, 96), (4608, 12288, 3072)],
        gelu_gradient: [(16384, 3072, 768), (12544, 1536, 384)],
        swiglu: [(8192, 3072, 576), (4096, 16384, 2048), (4096, 28672, 4096)],
        swiglu_gradient: [(8192, 1536, 576), (4096, 8192, 2048), (4096, 14336, 4096)],
        rotary: [(8192, 1152, 768), (4096, 3072, 2048)],
        logits: [(8192, 49152, 576), (4096, 128256, 2048)],
        adapter: [(4096, 512, 2048), (4096, 8192, 2048), (4096, 2048, 8192), (5003, 4096, 4096)],
        plain: [(16384, 2304, 768), (8192, 576, 1536), (4096, 3072, 2048), (4096, 4096, 14336)],
        input_gradient: [(8192, 3072, 768), (8192, 576, 960), (4096, 8192, 2048)],
        weight_gradient: [(768, 768, 8192), (512, 2048, 24000), (2304, 768, 16384), (6144, 4096, 4096)],
        experts: [(32768, 768, 512), (32768, 2048, 1024)],
        experts_swiglu: [(32768, 1024, 768)],
    }.items()
    for case in (Case(function, *shape) for shape in shapes)
}


def _estimate(node: Node, target: Target) -> float:
    if node.body and not node.root:
        return sum(map(cost.kernel_seconds, lowering.lower(node.body, target)))
    return registry.seconds(node, target)


def _thresholds(contender: Contender) -> dict[str, Any]:
    """A comma ends a contender, so it can name only one width of tiles."""
    return {name: (value,) if name == "tile_columns" else value for name, value in contender.options.items()}


def prepare(name: str, contender: Contender, args: Namespace) -> Measure:
    case = CASES[name]._replace(rows=256, columns=768) if args.small else CASES[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=args.device, dtype=torch.bfloat16) for shape in case.shapes()]
    inputs[1] *= case.depth**-0.5
    options = {"cuda_graphs": False, "dynamic": False} if contender.name == "fusecut" else {}
    call = partial(replace(contender, options=options).compile(case.function), *inputs)
    with tuned(**_thresholds(contender)), record.recording() as found:
        call()

    def measure() -> Result:
        warm_up(call)
        result = verdict(*((relative_error([a], [b]), 1e-2) for a, b in zip(call(), case.function(*inputs))))
        result["time_us"] = sum(kernel.seconds for kernel in gpu_kernels(call, calls=30)) * 1e6
        for each in found.graphs:
            nodes = (node for node in each.module.functions["forward"].nodes if not node.is_view)
            result["model_us"] = sum(_estimate(node, each.module.target) for node in nodes) * 1e6
        return result

    return measure


def main() -> int:
    args = harness.argument_parser(__doc__, CASES, f"{LIBRARY},{GENERATED},fusecut").parse_args()
    results = harness.run("matmuls", prepare, args, share_workers=True)
    print_table("Matmuls", results, "time_us", ["model_us"])
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
