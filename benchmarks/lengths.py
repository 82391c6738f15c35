"""Training over many sequence lengths: how often it compiles, and its speed beside a compilation for each length.

The contender with dynamic=False sees only the lengths that are timed. The step time is their mean.
"""

import statistics
import sys
from argparse import Namespace
from functools import partial

import torch
from torch._dynamo.utils import counters

from benchmarks import harness
from benchmarks.check import relative_error, verdict
from benchmarks.contenders import Contender
from benchmarks.measure import wall_time, warm_up
from benchmarks.report import print_table
from benchmarks.results import Result
from benchmarks.training import TOLERANCE, autocast
from benchmarks.worker import Measure
from benchmarks.zoo import ZOO

LENGTHS = 20


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    model, batch = ZOO[case].build(small=args.small, device=args.device, dropout=False)
    compiled = contender.compile(model)
    longest = batch["input_ids"].shape[1]
    lengths = [
        longest - number * (longest // (LENGTHS + 5)) - number % 2 * (not args.small) for number in range(LENGTHS)
    ]
    batches = {n: {name: tensor[:, :n].contiguous() for name, tensor in batch.items()} for n in lengths}
    # The longest, and an odd one.
    timed = lengths[0], lengths[5]

    def step(length: int, forward: torch.nn.Module = compiled) -> list[torch.Tensor]:
        model.zero_grad()
        with autocast(args.device):
            loss = forward(**batches[length]).loss
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    def measure() -> Result:
        result = verdict(*((relative_error(step(n), step(n, model)), TOLERANCE[args.device]) for n in timed))
        times = []
        for length in timed:
            warm_up(partial(step, length))
            times.append(wall_time(partial(step, length), calls=10, rounds=3) * 1e3)
        note = ", ".join(f"{time:.2f} ms at {length}" for length, time in zip(timed, times))
        return result | {"step_ms": statistics.fmean(times), "graphs": counters["stats"]["unique_graphs"], "note": note}

    for length in timed if contender.options.get("dynamic") is False else lengths:
        step(length)
    return measure


def main() -> int:
    args = harness.argument_parser(__doc__, ["gpt2", "llama"], "fusecut:dynamic=False,fusecut").parse_args()
    results = harness.run("lengths", prepare, args)
    print_table("Forward and backward", results, "step_ms", ["graphs"])
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
