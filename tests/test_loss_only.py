"""`loss_only=True`."""

import copy
import warnings
from collections import UserDict
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import transformers

import fusecut
from benchmarks.zoo import ZOO
from tests.support import noise, observing


@dataclass
class Fields:
    loss: object
    states: object
    name: object


class Named(NamedTuple):
    loss: object
    states: object
    name: object


@pytest.mark.parametrize("kind", [dict, Fields, Named])
def test_other_tensors_are_none_only_while_training(kind, device):
    def fn(x):
        return kind(loss=x.sin().sum(), states=(x.cos(), None), name="kept")

    compiled, x = fusecut.compile(loss_only=True, fullgraph=True)(fn), noise(device, 4, grad=True)
    field = dict.get if kind is dict else getattr
    with observing() as observed:
        result = compiled(x)
    assert type(result) is kind and [field(result, name) for name in ("states", "name")] == [None, "kept"]
    torch.testing.assert_close(torch.autograd.grad(field(result, "loss"), x)[0], x.cos())
    assert observed.launches
    with torch.no_grad():
        torch.testing.assert_close(field(compiled(x), "states")[0], x.cos())


class Halving:
    def __post_init__(self):
        object.__setattr__(self, "loss", self.loss / 2)


@dataclass
class Plain(Halving, Fields):
    pass


@dataclass(frozen=True, slots=True)
class Frozen(Halving):
    loss: object
    states: object
    name: object


@dataclass
class Output(transformers.utils.ModelOutput):
    loss: object = None
    states: object = None
    name: object = None

    def __post_init__(self):
        self.loss, self.extra = self.loss / 2, 3
        super().__post_init__()


class Items(dict):
    def __init__(self, loss, **others):
        super().__init__(loss=loss / 2, **others)


class Wrapped(UserDict):
    def __init__(self, loss, **others):
        self.data = {"loss": loss / 2, **others}


@pytest.mark.parametrize("kind", [Plain, Frozen, Output, Items, Wrapped])
def test_no_constructor_runs_twice(kind):
    def fn(x):
        return kind(loss=x.sin().sum(), states=x.cos(), name="kept")

    x = noise("cpu", 4, grad=True)
    result = fusecut.compile(fn, loss_only=True, fullgraph=True)(x)
    field = kind.get if kind in (Items, Wrapped) else getattr
    assert type(result) is kind and [field(result, name) for name in ("states", "name")] == [None, "kept"]
    torch.testing.assert_close(field(result, "loss"), x.sin().sum() / 2)
    assert kind is not Output or (list(result), result.extra) == (["loss", "name"], 3)


def test_training_without_a_loss_is_an_error():
    compiled = fusecut.compile(torch.nn.Linear(2, 2), loss_only=True)
    with pytest.raises(ValueError, match="must return a `loss` field"):
        compiled(torch.ones(2))
    assert copy.deepcopy(compiled).eval()(torch.ones(2)).shape == (2,)
    assert fusecut.compile(lambda x: x.sin().sum(), loss_only=True)(noise("cpu", 2, grad=True)).requires_grad


def test_bad_arguments():
    with pytest.raises(TypeError, match="True or False"):
        fusecut.compile(torch.sin, loss_only="yes")
    with pytest.raises(Exception, match=r"Use `fusecut.compile\(model, loss_only=True\)`"):
        torch.compile(lambda x: x + 1, backend="fusecut", options={"loss_only": True})(torch.ones(2))


def test_a_graph_break_warns():
    def fn(x):
        torch._dynamo.graph_break()
        return {"loss": x.sin().sum(), "logits": x.cos()}

    with pytest.warns(UserWarning, match="the graph breaks"):
        assert fusecut.compile(fn, loss_only=True)(noise("cpu", 2, grad=True))["logits"] is None


@pytest.mark.slow
def test_an_unedited_model_gets_no_logits(device, tune):
    tune(row_chunk_bytes=1 << 16, min_rows_per_column=0)
    model, batch = ZOO["gpt2"].build(small=True, device=device, dropout=False)
    model = transformers.GPT2LMHeadModel(model.config).to(device)
    compiled = fusecut.compile(model, loss_only=True)
    with observing() as observed, warnings.catch_warnings():
        warnings.filterwarnings("error", "the graph breaks")
        results = [compiled(**batch), model(**batch)]
    torch.testing.assert_close(*((r.loss, *torch.autograd.grad(r.loss, [*model.parameters()])) for r in results))
    assert results[0].logits is None and len(observed.record.graphs) == 1 and not observed.record.refusals
    before = copy.deepcopy(model.state_dict())
    report = fusecut.explain(compiled, **batch)
    assert not report.graph_breaks and all("128, 503" not in each.type.replace("x", ", ") for each in report.saved)
    torch.testing.assert_close(model.state_dict(), before)
