"""Checking and measuring a model's forward and backward step: bf16 autocast on a GPU, float32 on a CPU."""

import copy
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.check import relative_error, verdict
from benchmarks.harness import positive
from benchmarks.measure import Call, peak_memory, profile_table, release_memory, wall_time
from benchmarks.results import Result
from benchmarks.worker import Measure
from benchmarks.zoo import Batch

# Calls a model, compiled or not, on the batch of the given step.
LossOf = Callable[[Callable[..., Any], int], Tensor]

TOLERANCE = {"cuda": 2e-2, "cpu": 1e-4}
# Two draws of dropout differ by nearly the same norm every time in the gradients, but not in the one-number loss.
GRADIENT_NOISE_MARGIN = 1.3
LOSS_NOISE_MARGIN = 0.2


def add_step_arguments(parser: ArgumentParser, has_dropout_flag: bool = True) -> None:
    parser.add_argument("--steps", type=positive, help="steps in each of three timed rounds (10; on a CPU 1)")
    if has_dropout_flag:
        parser.add_argument("--no-dropout", dest="dropout", action="store_false", help="makes the check much tighter")
    parser.add_argument("--profile", action="store_true", help="log the GPU kernels of each step, by time")


def autocast(device: str, enabled: bool = True) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=enabled and device == "cuda")


def time_step(step: Call, args: Namespace, batches: int = 1) -> Result:
    """A round takes each of the `batches` equally often."""
    # The check has left the allocator's cache in another state.
    step()
    steps = args.steps or (math.ceil(10 / batches) * batches if args.device == "cuda" else 1)
    result: Result = {"step_ms": wall_time(step, calls=steps, rounds=3) * 1e3}
    if args.profile and args.device == "cuda":
        result["profile"] = profile_table(step)
    return result


def prepare_training(model: nn.Module, compiled: Callable[..., Any], batch: Batch, args: Namespace) -> Measure:
    return prepare_steps(model, compiled, lambda forward, _: forward(**batch).loss, args)


def prepare_steps(
    model: nn.Module, compiled: Callable[..., Any], loss_of: LossOf, args: Namespace, batches: int = 1
) -> Measure:
    """`loss_of` cycles through that many `batches`, and each is warmed up."""
    steps = count()

    def step(forward: Callable[..., Any] = compiled, mixed_precision: bool = True, number: int | None = None) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        with autocast(args.device, mixed_precision):
            loss = loss_of(forward, next(steps) if number is None else number)
        loss.backward()
        return loss.detach()

    def loss_and_gradients(
        forward: Callable[..., Any], seed: int, mixed_precision: bool = True, owner: nn.Module = model
    ) -> tuple[list[Tensor], list[Tensor]]:
        torch.manual_seed(seed)
        # Copies, because a CUDA graph's next replay overwrites its results.
        loss = step(forward, mixed_precision, 1).float().clone()
        pairs = zip(owner.parameters(), model.parameters(), strict=True)
        return [loss], [own.grad.to(like.dtype, copy=True) for own, like in pairs if own.grad is not None]

    def check() -> Result:
        actual = loss_and_gradients(compiled, seed=1)
        release_memory()
        expected = loss_and_gradients(model, seed=1)
        loss_error, gradient_error = map(relative_error, actual, expected)
        is_half = any(parameter.itemsize == 2 for parameter in model.parameters())
        tolerance, noise = TOLERANCE["cuda" if is_half else args.device], 0.0
        if max(loss_error, gradient_error) > tolerance:
            # The yardstick is what other dropout masks and other rounding do to eager's own gradients.
            release_memory()
            other = copy.deepcopy(model).float() if is_half else model
            noise = relative_error(loss_and_gradients(other, 2, is_half, other)[1], expected[1])
        result = verdict(
            (loss_error, tolerance + LOSS_NOISE_MARGIN * noise),
            (gradient_error, tolerance + GRADIENT_NOISE_MARGIN * noise),
        )
        return result | {"loss_error": loss_error, "gradient_error": gradient_error, "eager_noise": noise}

    def measure() -> Result:
        memory = peak_memory(lambda: [step() for _ in range(batches)], model)
        return memory | check() | time_step(step, args, batches) | {"first_step_s": first_step}

    first_step = wall_time(step)
    step()  # another size compiles again, which should overlap the other workers' compilation
    model.zero_grad()
    return measure
