"""The guards that fusecut adds to Dynamo's for each graph."""

from __future__ import annotations

from collections.abc import Sequence

from torch._dynamo.guards import GuardBuilder, _get_closure_vars
from torch._dynamo.source import GlobalStateSource
from torch._guards import Source, TracingContext

from fusecut.frontend.torch_compat import release


def guard_dual_level() -> None:
    """Makes Dynamo compile this graph again for a call inside another level of forward-mode AD."""
    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def guard_module_hooks() -> None:
    """Makes Dynamo compile this graph again once a module in it gains a hook. By default it would ignore the hook."""
    if context := TracingContext.try_get():
        guards = context.guards_context.dynamo_guards
        is_of_hooks = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
        tables = [guard.originating_source for guard in guards if guard.create_fn is is_of_hooks]
        if release() < (2, 13):  # where these take next to no time in a call
            for table in tables:
                guards.add(table.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif tables:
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
