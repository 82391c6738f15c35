"""Runs the variant of a graph that fits what attention's masks hold. Each is compiled when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusecut.frontend.dispatch.compilation import Compilation
from fusecut.frontend.dispatch.late import Compiled, LateCompiler
from fusecut.frontend.rewrites.attention.reading import MaskReading, Patterns
from fusecut.frontend.torch_api import patches


def around(compiled: Compiled, compilation: Compilation) -> Compiled:
    context, masks = compilation.context, compilation.context.masks
    if not masks or not masks.can_change or compiled is compilation.uncompiled:
        return compiled
    with patches.without_saved_tensor_hooks():
        late = LateCompiler(compilation.gm, compilation.uncompiled, context.inputs)
    return _Variants(late, masks, {context.patterns: compiled}, partial(compilation.late_variant, masks))


class _Variants:
    def __init__(
        self,
        late: LateCompiler,
        masks: MaskReading,
        first: dict[Patterns, Compiled],
        compile_variant: Callable[[Patterns, Sequence[Any]], Compiled],
    ) -> None:
        self.late, self.masks, self.compiled, self.compile_variant = late, masks, first, compile_variant

    def __call__(self, *args: Any) -> Any:
        patterns = self.masks.read(args)
        return (self.compiled.get(patterns) or self._add(patterns))(*args)

    def _add(self, patterns: Patterns) -> Compiled:
        with self.late.lock:
            if len(self.compiled) >= self.masks.tuning.max_mask_variants:
                patterns = self.masks.fixed
            if patterns not in self.compiled:
                self.compiled[patterns] = self.late.compile(partial(self.compile_variant, patterns))
            return self.compiled[patterns]
