"""Clipping and one AdamW step, over the parameters of a job's model.

The options of an eager contender go to AdamW. The others compile a function that clips, and steps
AdamW(foreach=True).
"""

import sys
from argparse import Namespace
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from benchmarks import harness, workloads
from benchmarks.check import relative_error, verdict
from benchmarks.contenders import Contender
from benchmarks.measure import WARM_UP_CALLS, gpu_kernels, profile_table, wall_time, warm_up
from benchmarks.report import print_table
from benchmarks.results import Result
from benchmarks.worker import Measure
from benchmarks.zoo import ZOO

# In bfloat16 an update is a few units in the last place, and the fused kernel rounds less often than eager.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def _billion(small: bool, device: str) -> nn.Module:
    with torch.device(device):
        return workloads.transformer(transformers.LlamaForCausalLM, small, **workloads.BILLION).bfloat16()


MODELS = {"gpt2": lambda small, device: ZOO["gpt2"].build(small=small, device=device)[0], "billion": _billion}


def update(optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter]) -> None:
    nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
    optimizer.step()


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    model = MODELS[case](args.small, args.device)
    initial = [parameter.detach() for parameter in model.parameters()]
    gradients = [torch.randn_like(tensor) for tensor in initial]

    def new_parameters() -> list[nn.Parameter]:
        parameters = [nn.Parameter(tensor.clone()) for tensor in initial]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        return parameters

    def updates(parameters: list[nn.Parameter]) -> list[Tensor]:
        return [parameter.detach() - start for parameter, start in zip(parameters, initial, strict=True)]

    parameters = new_parameters()
    optimizer = torch.optim.AdamW(parameters, **(contender.options if contender.name == "eager" else {"foreach": True}))
    step = partial(contender.compile(update), optimizer, parameters)

    def check() -> Result:
        expected = new_parameters()
        reference = torch.optim.AdamW(expected, foreach=False)
        for _ in range(1 + WARM_UP_CALLS):
            update(reference, expected)
        return verdict((relative_error(updates(parameters), updates(expected)), TOLERANCES[initial[0].dtype]))

    def measure() -> Result:
        result = check() | {"step_ms": wall_time(step, calls=10, rounds=5) * 1e3, "first_step_s": first_step}
        if args.device == "cuda":
            kernels = gpu_kernels(step, calls=3)
            result["kernel_ms"] = sum(kernel.seconds for kernel in kernels) * 1e3
            result["launches"] = sum(kernel.launches for kernel in kernels)
            if args.profile:
                result["profile"] = profile_table(step)
        return result

    first_step = wall_time(step)
    warm_up(step)
    return measure


def main() -> int:
    parser = harness.argument_parser(__doc__, MODELS, "eager:fused=True,eager:foreach=True,inductor,fusecut")
    parser.add_argument("--profile", action="store_true", help="log the GPU kernels of each step, by time")
    results = harness.run("optimizer", prepare, parser.parse_args())
    print_table("Clipping and AdamW", results, "step_ms", ["kernel_ms", "launches", "first_step_s"])
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
