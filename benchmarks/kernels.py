"""Memory-bound kernels, beside a copy that moves the fewest bytes they need.

On a GPU: bf16, and the profiler's time for all the kernels of a call. On a CPU: float32 and wall time, forward and
also forward with backward. The case "host" is the wall time per call of one tiny kernel.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.check import relative_error, verdict
from benchmarks.contenders import Contender
from benchmarks.kernel_zoo import KERNELS, TINY_KERNEL
from benchmarks.measure import Call, gpu_kernels, wall_time, warm_up
from benchmarks.report import print_table
from benchmarks.results import Result
from benchmarks.worker import Measure

HOST = "host"
WITH_BACKWARD = "+grad"
TOLERANCE = {"cuda": 1e-2, "cpu": 1e-3}


def _time(call: Call, device: str) -> Result:
    warm_up(call)
    if device == "cpu":
        return {"time_us": wall_time(call, rounds=31) * 1e6}
    kernels = gpu_kernels(call, calls=20)
    return {"time_us": sum(k.seconds for k in kernels) * 1e6, "launches": sum(k.launches for k in kernels)}


def _copy_time(moved_bytes: int, device: str) -> float:
    source = torch.randn(moved_bytes // 8, device=device)
    return _time(partial(torch.empty_like(source).copy_, source), device)["time_us"]


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    kernel = TINY_KERNEL if case == HOST else KERNELS[case.removesuffix(WITH_BACKWARD)]
    with_backward = case.endswith(WITH_BACKWARD)
    torch.manual_seed(0)
    inputs = [tensor.requires_grad_(with_backward) for tensor in kernel.inputs(args.device, args.small)]
    compiled = contender.compile(kernel.function)

    def forward(function: Callable[..., Any]) -> tuple[Tensor, ...]:
        outputs = function(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    tangents = [torch.randn_like(output) for output in forward(kernel.function)] if with_backward else []

    def call(function: Callable[..., Any] = compiled) -> tuple[Tensor, ...]:
        outputs = forward(function)
        return outputs + torch.autograd.grad(outputs, inputs, tangents) if with_backward else outputs

    def check() -> Result:
        warm_up(call)
        # New values, so that an output left unwritten cannot hold the right answer from an earlier call.
        for tensor in inputs:
            tensor.detach().normal_()
        pairs = zip(call(), call(kernel.function), strict=True)
        return verdict(*((relative_error([ours], [eager]), TOLERANCE[args.device]) for ours, eager in pairs))

    def measure() -> Result:
        result = check()
        if case == HOST:
            return result | {"time_us": wall_time(partial(compiled, *inputs), calls=200, rounds=11) * 1e6}
        result |= _time(call, args.device)
        copy_us = _copy_time(sum(tensor.nbytes for tensor in (*inputs, *tangents, *call())), args.device)
        return result | {"copy_us": copy_us, "percent_of_copy": round(100 * copy_us / result["time_us"])}

    call()
    return measure


def main() -> int:
    # The host case comes first in its worker: the profiler slows the launches that follow it.
    args = harness.argument_parser(__doc__, [HOST, *KERNELS], "eager,inductor,fusecut").parse_args()
    backward_cases = [case + WITH_BACKWARD for case in args.only if case != HOST and args.device == "cpu"]
    args.only += backward_cases
    results = harness.run("kernels", prepare, args, share_workers=True)
    for title, cases in {"Host time": [HOST], "Forward": KERNELS, "Forward and backward": backward_cases}.items():
        selected = [result for result in results if result["case"] in cases]
        print_table(title, selected, "time_us", ["launches", "copy_us", "percent_of_copy"])
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
