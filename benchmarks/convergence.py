"""Loss curves of GPT-2 small, trained from the same weights on the same batches of Python's documentation.

Tokens are bytes. Each curve is compared with the first contender's. Dropout is off unless --eager-random is given.
"""

import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.check import verdict
from benchmarks.contenders import Contender
from benchmarks.measure import wall_time
from benchmarks.report import print_rows, print_table
from benchmarks.results import Result
from benchmarks.training import autocast
from benchmarks.worker import Measure
from benchmarks.zoo import ZOO

# Gentle enough to avoid loss spikes, which would magnify rounding into a gap between the curves.
LEARNING_RATE = 1e-4
WARM_UP_STEPS = 20


def _batches(steps: int, rows: int, length: int, device: str) -> list[Tensor]:
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    starts = torch.randint(len(text) - length, (steps, rows, 1), generator=torch.Generator().manual_seed(0))
    return [tokens.long() for tokens in text[starts + torch.arange(length)].to(device)]


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    model, example = ZOO[case].build(small=args.small, device=args.device, dropout=args.eager_random)
    if args.eager_random:
        option = "eager_random" if contender.name == "fusecut" else "fallback_random"
        contender = Contender(contender.name, contender.options | {option: True})
    compiled = contender.compile(model)
    rows, length = example["input_ids"].shape
    batches = _batches(args.steps, rows, length, args.device)

    def forward_and_backward(tokens: Tensor) -> Tensor:
        with autocast(args.device):
            loss = compiled(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss.detach().clone()

    def measure() -> Result:
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARM_UP_STEPS))
        losses: list[Tensor] = []

        def step() -> None:
            losses.append(forward_and_backward(batches[len(losses)]))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            model.zero_grad()

        torch.manual_seed(1)
        step_ms = wall_time(step, calls=args.steps) * 1e3
        return {"status": "ok", "step_ms": step_ms, "losses": torch.stack(losses).tolist()}

    forward_and_backward(batches[0])
    model.zero_grad()
    return measure


def _compare(result: Result, reference: Result, tolerance: float) -> Result:
    gaps = [abs(ours - theirs) for ours, theirs in zip(result["losses"], reference["losses"], strict=True)]
    step = max(range(len(gaps)), key=lambda index: math.inf if math.isnan(gaps[index]) else gaps[index])
    note = f"largest gap {gaps[step]:.2g} at step {step + 1}, mean {sum(gaps) / len(gaps):.2g}"
    return verdict((gaps[step], tolerance)) | {"note": note}


def _print_curves(results: Sequence[Result], steps: int, every: int) -> None:
    rows = [["step", *(result["contender"] for result in results)]]
    for step in sorted({1, *range(every, steps, every), steps}):
        rows.append([str(step), *(f"{result['losses'][step - 1]:.4f}" for result in results)])
    print()
    print_rows(rows, text_columns=len(rows[0]))


def main() -> int:
    parser = harness.argument_parser(__doc__, ["gpt2"], "eager,fusecut")
    parser.add_argument("--steps", type=harness.positive, default=200, help="(%(default)s)")
    parser.add_argument("--every", type=harness.positive, default=10, help="steps between printed losses (%(default)s)")
    parser.add_argument("--tolerance", type=float, default=0.05, help="largest gap in loss that passes (%(default)s)")
    parser.add_argument("--eager-random", action="store_true", help="turn dropout on, with eager's random numbers")
    args = parser.parse_args()
    if not args.tolerance > 0:
        parser.error("--tolerance must be positive")
    results = harness.run("convergence", prepare, args)
    if curves := [result for result in results if "losses" in result]:
        _print_curves(curves, args.steps, args.every)
        for result in curves[1:]:
            result |= _compare(result, curves[0], args.tolerance)
    print_table("Training, with the optimizer", results, "step_ms")
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
