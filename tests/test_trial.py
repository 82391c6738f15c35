"""`explain` and `verify` leave all state as they found it."""

import collections
import itertools
import random
import threading

import numpy
import pytest
import torch
from torch import nn

import fusecut
from tests.support import noise

CALLS = 0


@pytest.fixture(params=["verify", "explain"])
def tool(request):
    def run(*args):
        report = getattr(fusecut, request.param)(*args)
        assert report.graphs and (request.param == "explain" or report.ok), report

    return run


def test_what_is_done_to_a_tensor_itself(tool, device):
    model, x = nn.Linear(8, 8).to(device), noise(device, 4, 8)
    before, address, total = model.weight.detach().clone(), model.weight.data_ptr(), torch.zeros((), device=device)

    @torch.compiler.disable
    def edit():
        model.weight.data = torch.renorm(model.weight.data, 2, 0, 0.1)
        model.weight.register_hook(torch.zeros_like)
        model.bias.requires_grad_(False)

    def fn(x):
        edit()
        y = model(x.unsqueeze_(0)).tanh()
        total.add_(y.sum())
        return y

    tool(fn, x)
    assert torch.equal(model.weight, before) and model.weight.data_ptr() == address and model.bias.requires_grad
    assert x.shape == (4, 8) and total == 0 and not total.requires_grad and model.weight.grad is None
    assert torch.autograd.grad(model(x).sum(), model.weight)[0].any()


def test_a_lazy_module_stays_lazy(tool, device):
    model = nn.Sequential(nn.Dropout(), nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh()).to(device)
    tool(model, noise(device, 4, 8))
    assert model[1].has_uninitialized_params() and type(model[1]) is nn.LazyLinear
    assert model(noise(device, 4, 5)).shape == (4, 8) and type(model[1]) is nn.Linear


class Meter:
    __slots__ = ("last", "total")
    made = 0


class Trainer:
    def __init__(self):
        self.model, self.lock, self.meter = nn.Linear(8, 8), threading.Lock(), Meter()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.recent, self.counts, self.numbers = collections.deque(maxlen=2), numpy.zeros(2), itertools.count()
        self.generators = random.Random(0), numpy.random.default_rng(0), torch.Generator()
        self.meter.total = self.steps = 0

    @torch.compiler.disable
    def log(self, loss):
        global CALLS
        CALLS += 1
        Meter.made += 1
        self.meter.total, self.meter.last = self.meter.total + loss, loss
        self.recent.append(self.draw())
        self.counts += 1

    def draw(self):
        first, second, third = self.generators
        return first.random(), second.random(), torch.rand((), generator=third).item(), next(self.numbers)

    def step(self, x):
        (loss := self.model(x).square().mean()).backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        self.steps += 1
        self.log(loss.item())
        return loss.detach()


def test_plain_objects_classes_and_globals(tool):
    trainer = Trainer()
    tool(trainer.step, noise("cpu", 4, 8))
    assert (CALLS, Meter.made, trainer.steps, trainer.meter.total, trainer.scheduler.last_epoch) == (0,) * 5
    assert not (hasattr(trainer.meter, "last") or trainer.recent or trainer.counts.any() or trainer.optimizer.state)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.1 and trainer.draw() == Trainer().draw()


def test_the_callers_graph_is_left_alone(tool):
    layer, seen = nn.Linear(8, 8), []
    context = layer(noise("cpu", 4, 8)).tanh()
    context.register_hook(seen.append)
    held = [(context.exp(),)]

    def step(x):
        (x * context * held[0][0]).sin().sum().backward()
        return (x * context).cos()

    tool(step, noise("cpu", 4, 8))
    assert not seen and layer.weight.grad is None
    (context + held[0][0]).sum().backward()
    assert len(seen) == 1 and layer.weight.grad.any()
