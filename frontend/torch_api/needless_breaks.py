"""Lets Dynamo trace on where it would break the graph for no need.

It cannot resume inside a loop or a `try`, so one such break leaves each layer a graph of its own, and the step waiting
for the host. Like those in `dynamo_fixes.py`, these patches last, and change nothing for any other backend.
"""

from __future__ import annotations

import dis
import operator
import re
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._dynamo import graph_break
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
from torch._dynamo.variables import ConstantVariable, SkipFunctionVariable, TensorVariable, UserFunctionVariable
from torch.utils._pytree import tree_leaves

from fusecut.frontend.torch_api.dynamo_fixes import is_tracing_for_us, patch, restart

# How a draw from [0, 1) compares with a bound of at most 0.
_OUTCOMES = {operator.lt: False, operator.ge: True}
_LAYERS = (F.linear, F.conv1d, F.conv2d, F.conv3d)
# A key of a node's `meta`, and an attribute of the log that Dynamo keeps while it restarts.
_LEAF = "fusecut_leaf"
# An attribute of the frame of an optimizer's step.
_JOINS = "fusecut_joins"


def _outcome(condition: fx.Node) -> bool | None:
    """Of `torch.rand([]) < 0`, as in LayerDrop with a rate of 0. Any other user might have written a tensor."""
    if condition.target not in _OUTCOMES or condition.users:
        return None
    draw, bound = condition.args
    if not isinstance(draw, fx.Node) or draw.target is not torch.rand or "out" in draw.kwargs or len(draw.users) > 1:
        return None
    is_certain = not condition.meta["example_value"].dim() and type(bound) in (int, float) and bound <= 0
    return _OUTCOMES[condition.target] if is_certain else None


def _jump(usual: Callable[..., None], translator: Any, instruction: Any) -> None:
    if type(condition := translator.stack[-1]) is TensorVariable and is_tracing_for_us():
        outcome = _outcome(condition.as_proxy().node)
        translator.stack[-1] = condition if outcome is None else ConstantVariable.create(outcome)
    usual(translator, instruction)


def _store_attribute(usual: Callable[..., None], translator: Any, instruction: Any) -> None:
    """`x.requires_grad = True` on a new tensor is left out, in the hope that `_compile` finds that nobody can tell."""
    value, tensor = translator.stack[-2:]
    is_wanted = instruction.argval == "requires_grad" and isinstance(value, ConstantVariable) and value.value is True
    if not (is_wanted and is_tracing_for_us() and _is_new(tensor, translator)):
        return usual(translator, instruction)
    tensor.requires_grad = tensor.as_proxy().node.meta[_LEAF] = True
    del translator.stack[-2:]


def _is_new(tensor: Any, translator: Any) -> bool:
    """Whether it needs no gradient yet, and no other variable stands for it."""
    if type(tensor) is not TensorVariable or tensor.source or hasattr(translator.speculation_log, _LEAF):
        return False
    node, graph = tensor.as_proxy().node, translator.output.root_tracer.graph
    example = node.meta["example_value"]
    is_alone = [each for each in graph.nodes if each.meta.get("example_value") is example] == [node]
    return is_alone and not node.users and example.is_floating_point() and not example.requires_grad


def _is_a_trained_layer(node: fx.Node) -> bool:
    operands = (each for each in node.all_input_nodes if each.op == "placeholder")
    return node.target in _LAYERS and any(each.meta["example_value"].requires_grad for each in operands)


def _compile(usual: Callable[..., Any], output: Any, gm: fx.GraphModule, *args: Any) -> Any:
    """Nobody gets a leaf that only trained layers read, and their results need a gradient anyway."""
    leaves = [node for node in gm.graph.nodes if node.meta.pop(_LEAF, False)]
    if not all(_is_a_trained_layer(user) for leaf in leaves for user in leaf.users):
        setattr(output.root_tx.speculation_log, _LEAF, True)
        restart(output.root_tx, "a new leaf can be seen")
    return usual(output, gm, *args)


def _call(usual: Callable[..., Any], function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """transformers installs hooks, under a lock, when hidden states are first asked for. That is done at once."""
    fn = function.fn
    if fn.__name__ == "maybe_install_capturing_hooks" and fn.__module__.startswith("transformers.") and args:
        before = len(vars(model := args[0].value))
        fn(model)
        if len(vars(model)) != before:
            restart(translator, "hooks were installed")
    return usual(function, translator, args, kwargs)


def _call_skipped(usual: Callable[..., Any], function: Any, translator: Any, *given: Any) -> Any:
    """An optimizer's step breaks the graph on both sides, so that no backward is traced for it.

    After ops that need none, such as clipping, it need not. One kernel then scales a gradient and applies it.
    """
    if function.value is graph_break and translator.f_code.co_qualname.startswith("_use_grad_for_differentiable."):
        if not hasattr(translator, _JOINS):
            setattr(translator, _JOINS, _has_only_updates(translator.output))
        if getattr(translator, _JOINS):
            return ConstantVariable.create(None)
    return usual(function, translator, *given)


def _has_only_updates(output: Any) -> bool:
    """Dynamo sets the optimizer's state up from the real objects, so none of those may have changed."""
    results = [node.meta.get("example_value") for node in output.graph.nodes if node.op != "placeholder"]
    tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
    changes = any(each.source for each in output.side_effects._get_modified_vars())
    return bool(tensors) and not changes and not any(each.requires_grad for each in tensors)


@cache
def install() -> None:
    handlers = {r"POP_JUMP\w*_IF_(TRUE|FALSE)": _jump, "STORE_ATTR": _store_attribute}
    for (pattern, handler), (name, code) in product(handlers.items(), dis.opmap.items()):
        for kind in (InstructionTranslator, InliningInstructionTranslator) if re.fullmatch(pattern, name) else ():
            kind.dispatch_table[code] = partial(handler, kind.dispatch_table[code])
    patch(OutputGraph, "call_user_compiler", _compile)
    patch(UserFunctionVariable, "call_function", _call)
    patch(SkipFunctionVariable, "call_function", _call_skipped)
