"""A compiled module is walked, and changes its mode, exactly as the plain one."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn

import fusecut


class Usual(nn.Module):
    def forward(self, x):
        return x


class KeepsAChildFrozen(Usual):
    def train(self, mode=True, but=1):
        super().train(mode)
        for child in list(self.children())[:but]:
            child.eval()
        self.modes = [*getattr(self, "modes", []), mode]
        return self


class HidesItsChildren(Usual):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield prefix, self

    def named_children(self):
        return iter(())


class NotesAssignments(Usual):
    def __setattr__(self, name, value):
        vars(self).setdefault("modes", []).append(name)
        super().__setattr__(name, value)


class AlwaysTrains(Usual):
    training = property(lambda self: True, lambda self, mode: vars(self).setdefault("modes", []).append(mode))


class RenamesItsParameters(Usual):
    def named_parameters(self, *args, **kwargs):
        return ((name.upper(), each) for name, each in super().named_parameters(*args, **kwargs))


KINDS = [Usual] * 6 + [KeepsAChildFrozen, HidesItsChildren, NotesAssignments, AlwaysTrains, RenamesItsParameters]


def unchanged(module, *args):
    return module


def tree(seed):
    """With shared and absent modules and parameters, and methods that were assigned to a module."""
    draw, modules, parameters = random.Random(seed), [], [None]
    for number in range(25):
        module = draw.choice(KINDS)()
        module.number = number
        for name in "abc"[: draw.randrange(4)]:
            module.add_module(name, draw.choice([None, *modules[-5:]]))
        for name in "uv"[: draw.randrange(3)]:
            parameters.append(nn.Parameter(torch.tensor(float(len(parameters)))))
            module.register_parameter(name, draw.choice(parameters[-3:]))
        if number < 24 and draw.random() < 0.2:
            name = draw.choice(["train", "children", "named_modules"])
            setattr(module, name, partial(unchanged, module if name == "train" else ()))
        modules.append(module)
    return modules


@pytest.mark.parametrize("seed", range(60))
def test_walks_and_modes_are_the_plain_modules(seed):
    expected, found = tree(seed), tree(seed)
    plain, compiled = expected[-1], fusecut.compile(found[-1])

    def listed(root, **settings):
        modules = [(name, each.number) for name, each in root.named_modules(**settings)]
        return modules, [(name, each.item()) for name, each in root.named_parameters(**settings)]

    for settings in ({}, {"prefix": "p"}, {"remove_duplicate": False}):
        assert listed(compiled, **settings) == listed(plain, **settings)
    assert dict(compiled.named_parameters(recurse=False)) == dict(plain.named_parameters(recurse=False))
    for mode in (False, True):
        assert compiled.train(mode) is compiled and plain.train(mode) is plain
        for one, other in zip(expected, found):
            assert (one.training, vars(one).get("modes")) == (other.training, vars(other).get("modes"))
            assert vars(one).keys() == vars(other).keys()


def test_a_walk_enters_what_is_added_during_it():
    def grown(root):
        for name, module in root.named_modules():
            if isinstance(module, nn.Linear):
                module.added = nn.Sequential(nn.Tanh())
            yield name

    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1))
    assert list(grown(fusecut.compile(copy.deepcopy(model)))) == list(grown(model))


def test_a_class_that_is_patched_between_walks_is_asked(monkeypatch):
    compiled = fusecut.compile(nn.Sequential(nn.Sequential(norm := nn.BatchNorm1d(1)))).eval()
    monkeypatch.setattr(nn.BatchNorm1d, "train", unchanged)
    assert compiled.train().training and not norm.training


def test_a_bad_mode_raises_and_leaves_nothing_behind():
    compiled = fusecut.compile(nn.Sequential(layer := nn.Linear(1, 1)))
    with pytest.raises(ValueError, match="boolean"):
        compiled.train("yes")
    assert "train" not in vars(layer)


def test_scripted_and_compiled_children_change_their_mode():
    wrappers = getattr(torch.jit, "script", None), torch.compile, fusecut.compile  # newer releases have no `script`
    children = [wrap(nn.Sequential(nn.Dropout())) for wrap in wrappers if wrap]
    compiled = fusecut.compile(model := nn.Sequential(nn.Sequential(*children)))
    assert [name for name, _ in compiled.named_modules()] == [name for name, _ in model.named_modules()]
    assert not any(module.training for module in compiled.eval().modules())
