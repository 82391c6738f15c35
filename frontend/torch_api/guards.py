"""The guards that fusecut adds to Dynamo's for each graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.guards import GuardBuilder, _get_closure_vars
from torch._dynamo.source import GlobalStateSource, TypeSource
from torch._guards import Guard, Source, TracingContext

from fusecut.frontend.torch_api.patches import release


def guard_dual_level() -> None:
    """Makes Dynamo compile this graph again for a call inside another level of forward-mode AD."""
    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def guard_tensors_in_dicts() -> None:
    """Makes Dynamo check each tensor of this graph in every call.

    Torch 2.11 skips one that lies in an unchanged dict, as parameters do, and so misses `requires_grad_` and an
    assignment to `.data`. It does not skip one of which it has to look at a part, so it is asked to look at the type.
    """
    if release() < (2, 13) and (context := TracingContext.try_get()):
        guards = context.guards_context.dynamo_guards
        for guard in [each for each in guards if each.inner_create_fn() is GuardBuilder.TENSOR_MATCH]:
            guards.add(TypeSource(guard.originating_source).make_guard(_visit))


def _visit(builder: GuardBuilder, guard: Guard) -> None:
    builder.get_guard_manager(guard)


def defer_to_older_graphs_in_checkpoints() -> None:
    """Under saved-tensor hooks, a call takes the oldest graph that fits it, where Dynamo would take the latest.

    An eager checkpoint repeats a call, which must then save the same tensors and draw the same numbers. Meanwhile a
    second length may have added a graph for all lengths, which need not.
    """

    def add(builder: GuardBuilder, _: Guard) -> None:
        managers = (entry.guard_manager for entry in _debug_get_cache_entry_list(builder.f_code))
        # One that fits this very call belongs to another backend, or is no longer valid.
        older = [each.root for each in managers if hasattr(each, "root") and not each.root.check(builder.scope["L"])]

        def is_oldest(scope: dict[str, object]) -> bool:
            has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
            return not has_hooks or not any(root.check(scope) for root in older)

        if older:
            reasons = ["no older graph fits a call inside a checkpoint"]
            # By the epilogue Dynamo has turned `__torch_function__` off, and no graph would fit.
            builder.add_python_lambda_leaf_guard_to_root(["is_oldest(L)"], reasons, {"is_oldest": is_oldest}, False)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(add))


def guard_module_hooks() -> None:
    """Makes Dynamo compile this graph again once a module in it gains a hook. By default it would ignore the hook."""
    if context := TracingContext.try_get():
        guards = context.guards_context.dynamo_guards
        is_of_hooks = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
        tables = [guard.originating_source for guard in guards if guard.create_fn is is_of_hooks]
        if tables:
            guards.add(GlobalStateSource().make_guard(lambda builder, _: _guard_all_empty(builder, tables)))


def _guard_all_empty(builder: GuardBuilder, tables: Sequence[Source]) -> None:
    """One function checks them all. A guard for each would double the time that a model's guards take to build."""
    variables: dict[str, str] = {}
    lines = ["def are_empty(L, G):"]

    def expression(source: Source) -> str:
        base = getattr(source, "base", None)
        if base is None or not source.name.startswith(base.name):
            return source.name
        if source.name == base.name:
            return expression(base)
        if base.name not in variables:
            value = expression(base)
            lines.append(f"{variables.setdefault(base.name, f'v{len(variables)}')} = {value}")
        return variables[base.name] + source.name.removeprefix(base.name)

    unique = {table.name: table for table in tables}
    for table in unique.values():
        lines.append(f"if {expression(table)}: return False")
    exec("\n    ".join([*lines, "return True"]), scope := dict(_get_closure_vars()))
    reasons = [f"not {name}" for name in unique]
    builder.add_python_lambda_leaf_guard_to_root(["are_empty(L, G)"], reasons, {"are_empty": scope["are_empty"]})
