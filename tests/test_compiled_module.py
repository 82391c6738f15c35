"""A compiled module is of the plain one's class, and what is reached through it is compiled."""

import copy
import gc
import pickle
import warnings
import weakref
from types import MethodType

import pytest
import torch
from torch import nn

import fusecut
from benchmarks.zoo import ZOO
from tests.support import noise, observing


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Tanh()), nn.Linear(4, 2)

    def forward(self, x, scale=1.0):
        return self.head(self.body(x)).sin() * scale

    def features(self, x):
        return self.body(x)


def runs_kernels(call, expected):
    with observing() as observed:
        torch.testing.assert_close(call(), expected)
    return bool(observed.launches)


@pytest.fixture
def x():
    return noise("cpu", 3, 4)


def test_it_has_the_class_and_the_attributes_of_the_plain_module(x):
    compiled = fusecut.compile(model := Model())
    assert isinstance(compiled, Model) and type(compiled).__name__ == "Model" and compiled.head is model.head
    compiled.eval().note = "set through the twin"
    assert model.note and not model.training and compiled in {model: 1}
    assert type(type(compiled)()) is Model and not runs_kernels(lambda: model(x), compiled(x))


def test_each_way_in_is_compiled(x):
    compiled = fusecut.compile(model := Model())
    for name in ("__call__", "forward", "features", "body"):
        assert runs_kernels(lambda name=name: getattr(compiled, name)(x), getattr(model, name)(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_compiled_and_has_weights_of_its_own(duplicate, x):
    other = duplicate(compiled := fusecut.compile(Model()))
    assert runs_kernels(lambda: other(x), expected := compiled(x))
    nn.init.zeros_(other.head.weight)
    assert torch.equal(compiled(x), expected) and not torch.equal(other(x), expected)


def test_an_assigned_forward_runs_as_it_is_and_what_it_calls_is_compiled(x):
    compiled, seen = fusecut.compile(model := Model()), []
    expected, before = model(x), compiled.forward

    def forward(self, x, whole):
        seen.append(torch.compiler.is_compiling())
        return before(x) if whole else self.head(self.body(x)).sin()

    compiled.forward = MethodType(forward, compiled)
    assert all(runs_kernels(lambda whole=whole: compiled(x, whole), expected) for whole in (True, False))
    assert seen == [False, False]


@pytest.mark.parametrize("is_a_method", [False, True])
def test_a_forward_that_the_plain_module_was_given_is_compiled(is_a_method, x):
    model = Model()
    model.forward = MethodType(lambda self, x: self.body(x) * 2, model) if is_a_method else lambda x: x.sin() * 2
    compiled = fusecut.compile(model)
    assert runs_kernels(lambda: compiled(x), model(x)) and runs_kernels(lambda: compiled.forward(x), model(x))


def test_it_is_one_graph_with_compiled_code_around_it(x):
    compiled = fusecut.compile(model := Model())
    outer = fusecut.compile(lambda x: compiled(x).sum() + compiled.body(x).sum(), fullgraph=True)
    with observing() as observed:
        torch.testing.assert_close(outer(x), model(x).sum() + model.body(x).sum())
    assert len(observed.record.graphs) == 1


def test_a_module_with_an_assigned_forward_is_freed(x):
    compiled = fusecut.compile(Model())
    compiled.forward = MethodType(lambda self, x: self.body(x), compiled)
    compiled(x).sum().backward()
    storage = weakref.ref(compiled.body[0].weight.untyped_storage())
    del compiled
    gc.collect()
    assert storage() is None


def test_an_edited_graph_module_runs_its_new_graph(x):
    compiled = fusecut.compile(torch.fx.symbolic_trace(lambda x: x.sin().cos()))
    next(node for node in compiled.graph.nodes if node.target == "cos").target = "exp"
    compiled.recompile()
    assert runs_kernels(lambda: compiled(x), x.sin().exp())


@pytest.mark.parametrize("case", ["passed by", "only its forward, passed by", "called"])
def test_training_without_the_compiled_code_warns_once(case, x):
    model = Model()
    compiled = fusecut.compile(model.forward if "forward" in case else model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            (compiled if case == "called" else model)(x).sum().backward()
            optimizer.step()
    assert sum("has never run" in str(each.message) for each in caught) == (case != "called")


@pytest.mark.slow
def test_generate_stays_compiled_over_prompts_and_caches():
    model = ZOO["llama"].build(small=True)[0].eval()
    compiled = fusecut.compile(model)
    for cache in (None, "static"):
        for rows, length, padding in ((1, 5, 0), (1, 9, 0), (2, 7, 0), (3, 12, 1), (4, 1, 0)):
            tokens = torch.randint(5, 500, (rows, length))
            settings = {"attention_mask": (torch.arange(length) >= padding).long().repeat(rows, 1), "use_cache": True}
            settings |= {"max_new_tokens": 3, "cache_implementation": cache, "pad_token_id": 0}
            with observing() as observed:
                assert torch.equal(compiled.generate(tokens, **settings), model.generate(tokens, **settings))
            assert sum("silu" in name for name in observed.launches) == 3 * 2
