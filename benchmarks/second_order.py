"""Steps that differentiate a gradient, in float32. `torch.compile` cannot run them, so eager is the baseline.

A `-whole` case compiles the loss with its calls of `autograd.grad`, under Dynamo's `trace_autograd_ops`. The others
compile only the network.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import harness
from benchmarks.check import relative_error, verdict
from benchmarks.contenders import Contender
from benchmarks.measure import peak_memory, wall_time
from benchmarks.report import COSTS, print_table
from benchmarks.results import Result
from benchmarks.training import add_step_arguments, time_step
from benchmarks.worker import Measure

TOLERANCE = 1e-3
Model = Callable[..., Any]


def _slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def _penalty(critic: Model, x: Tensor) -> Tensor:
    """A Wasserstein GAN's gradient penalty."""
    return (_slope(critic(x), x).norm(dim=1) - 1).square().mean()


def _burgers(network: Model, x: Tensor) -> Tensor:
    """The residual of Burgers' equation at points of time and place."""
    u = network(x)[:, 0]
    by_time, by_place = _slope(u, x).unbind(1)
    return (by_time + u * by_place - 0.01 * _slope(by_place, x)[:, 1]).square().mean()


def _network(inputs: int, width: int, depth: int, after: Callable[[], list[nn.Module]]) -> nn.Module:
    layers = (each for layer in range(depth) for each in (nn.Linear(width if layer else inputs, width), *after()))
    return nn.Sequential(*layers, nn.Linear(width, 1))


# The network, its loss, and the shape of a batch.
CASES = {
    "penalty": (lambda: _network(784, 512, 4, lambda: [nn.LayerNorm(512), nn.SiLU()]), _penalty, (1024, 784)),
    "physics": (lambda: _network(2, 64, 6, lambda: [nn.Tanh()]), _burgers, (16384, 2)),
}
WHOLE = "-whole"


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    make, loss_of, (rows, columns) = CASES[case.removesuffix(WHOLE)]
    torch.manual_seed(0)
    with torch.device(args.device):
        model, x = make(), torch.randn(32 if args.small else rows, columns, requires_grad=True)
    parameters, eager = list(model.parameters()), partial(loss_of, model)
    torch._dynamo.config.trace_autograd_ops = case.endswith(WHOLE)
    compiled = partial(loss_of, contender.compile(model))
    if case.endswith(WHOLE):
        compiled = partial(contender.compile(loss_of), model)

    def step(loss: Model = compiled) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss(x), parameters, materialize_grads=True)

    def measure() -> Result:
        result = peak_memory(step, model) | verdict((relative_error(step(), step(eager)), TOLERANCE))
        return result | time_step(step, args) | {"first_step_s": first_step}

    first_step = wall_time(step)
    return measure


def main() -> int:
    parser = harness.argument_parser(
        __doc__, [*CASES, *(case + WHOLE for case in CASES)], "eager,fusecut:double_backward=True"
    )
    add_step_arguments(parser, has_dropout_flag=False)
    results = harness.run("second_order", prepare, parser.parse_args())
    print_table("Gradients of gradients", results, "step_ms", COSTS)
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
