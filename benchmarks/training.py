"""Checking and measuring a model's forward and backward step: bf16 autocast on a GPU, float32 on a CPU."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.check import relative_error, verdict
from benchmarks.harness import positive
from benchmarks.measure import Call, peak_memory, profile_table, release_memory, wall_time
from benchmarks.results import Result
from benchmarks.worker import Measure
from benchmarks.zoo import Batch

TOLERANCE = {"cuda": 2e-2, "cpu": 1e-4}
# Two draws of dropout differ by nearly the same norm every time in the gradients, but not in the one-number loss.
GRADIENT_NOISE_MARGIN = 1.3
LOSS_NOISE_MARGIN = 0.2


def add_step_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, help="steps in each of three timed rounds (10; on a CPU 1)")
    parser.add_argument("--no-dropout", dest="dropout", action="store_false", help="makes the check much tighter")
    parser.add_argument("--profile", action="store_true", help="log the GPU kernels of each step, by time")


def autocast(device: str, enabled: bool = True) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=enabled and device == "cuda")


def time_step(step: Call, args: Namespace) -> Result:
    # The check has left the allocator's cache in another state.
    step()
    steps = args.steps or (10 if args.device == "cuda" else 1)
    result: Result = {"step_ms": wall_time(step, calls=steps, rounds=3) * 1e3}
    if args.profile and args.device == "cuda":
        result["profile"] = profile_table(step)
    return result


def prepare_training(model: nn.Module, compiled: Callable[..., Any], batch: Batch, args: Namespace) -> Measure:
    def step(forward: Callable[..., Any] = compiled, mixed_precision: bool = True) -> Tensor:
        model.zero_grad()
        with autocast(args.device, mixed_precision):
            loss: Tensor = forward(**batch).loss
        loss.backward()
        return loss.detach()

    def loss_and_gradients(
        forward: Callable[..., Any], seed: int, mixed_precision: bool = True
    ) -> tuple[list[Tensor], list[Tensor]]:
        torch.manual_seed(seed)
        # Copies, because a CUDA graph's next replay overwrites its results.
        loss = step(forward, mixed_precision).float().clone()
        return [loss], [parameter.grad.clone() for parameter in model.parameters() if parameter.grad is not None]

    def check() -> Result:
        actual = loss_and_gradients(compiled, seed=1)
        release_memory()
        expected = loss_and_gradients(model, seed=1)
        loss_error, gradient_error = map(relative_error, actual, expected)
        tolerance, noise = TOLERANCE[args.device], 0.0
        if max(loss_error, gradient_error) > tolerance:
            # The yardstick is what other dropout masks and other rounding do to eager's own gradients.
            release_memory()
            noise = relative_error(loss_and_gradients(model, seed=2, mixed_precision=False)[1], expected[1])
        result = verdict(
            (loss_error, tolerance + LOSS_NOISE_MARGIN * noise),
            (gradient_error, tolerance + GRADIENT_NOISE_MARGIN * noise),
        )
        return result | {"loss_error": loss_error, "gradient_error": gradient_error, "eager_noise": noise}

    first_step = wall_time(step)
    model.zero_grad()
    return lambda: peak_memory(step, model) | check() | time_step(step, args) | {"first_step_s": first_step}
