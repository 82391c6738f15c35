"""Compiles another form of a graph during a call, after Dynamo has finished with it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from fusecut.frontend.rewrites.attention.masks import size_symbols
from fusecut.frontend.torch_api import patches
from fusecut.frontend.torch_api.dynamo import CompileContext, RestartAnalysis, TracingContext, compile_context, tracing

Compiled = Callable[..., Any]


class LateCompiler:
    """Make it while Dynamo compiles the graph."""

    def __init__(self, original: fx.GraphModule, uncompiled: Compiled, inputs: Sequence[Any]) -> None:
        self.original = uncompiled
        self.context, self.compile_context = TracingContext.get(), CompileContext.try_get()
        # Fake inputs keep the symbolic sizes that Dynamo chose, and keep no batch alive.
        self.inputs = [self._fake(value) for value in inputs]
        self.symbols = size_symbols(original.graph)
        self.shape_env = self.context.fake_mode.shape_env
        self.guards_of_dynamo = len(self.shape_env.guards)
        self.lock = threading.Lock()

    def _fake(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        symbolic = self.context.tensor_to_context.get(value)
        source = symbolic.tensor_source if symbolic else None
        return self.context.fake_mode.from_tensor(
            value, static_shapes=symbolic is None, symbolic_context=symbolic, source=source
        )

    def compile(self, make: Callable[[Sequence[Any]], Compiled]) -> Compiled:
        """Dynamo's guards are final by now, so whatever more this form assumes about sizes is checked here."""
        was_frozen, self.shape_env.frozen = self.shape_env.frozen, False
        try:
            with (
                compile_context(self.compile_context),
                tracing(self.context),
                patches.without_saved_tensor_hooks(),
            ):
                compiled = make(self.inputs)
        except RestartAnalysis:
            return self._uncompiled
        finally:
            self.shape_env.frozen = was_frozen
        guards = [guard.expr for guard in self.shape_env.guards[self.guards_of_dynamo :]]
        if not guards:
            return compiled
        holds: dict[tuple[int, ...], bool] = {}

        def guarded(*args: Any) -> Any:
            sizes = tuple(args[number] for number in self.symbols)
            if sizes not in holds:
                values = dict(zip(self.symbols.values(), sizes))
                holds[sizes] = all(guard.subs(values) == True for guard in guards)  # noqa: E712  (may stay symbolic)
            return compiled(*args) if holds[sizes] else self._uncompiled(*args)

        return guarded

    def _uncompiled(self, *args: Any) -> Any:
        warnings.warn(
            "fusecut: a graph runs in PyTorch for this mask or these sizes, because the code for them would assume "
            "more about sizes or numbers than was traced. Compiling with dynamic=False avoids this.",
            stacklevel=2,
        )
        return self.original(*args)
