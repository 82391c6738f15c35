"""The ways to run a function, written as `name:option=value:option=value`."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

# These also change the attention of transformers' models, which only `benchmarks.jobs` does.
ATTENTION = {"inductor-maskless": "maskless", "inductor-flex": "flex_attention"}
INDUCTOR_MODES = {"inductor": "default"} | dict.fromkeys(("inductor-graphs", *ATTENTION), "reduce-overhead")
NAMES = ("eager", *INDUCTOR_MODES, "fusecut")


def _literal_or_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


@dataclass(frozen=True)
class Contender:
    name: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        name, *settings = text.split(":")
        if name not in NAMES or not all("=" in setting for setting in settings):
            raise ValueError(f"bad contender {text!r}: expected one of {', '.join(NAMES)}, then any :option=value")
        pairs = (setting.split("=", 1) for setting in settings)
        return cls(name, {key: _literal_or_text(value) for key, value in pairs})

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.name == "eager":
            return function
        if self.name == "fusecut":
            import fusecut

            return fusecut.compile(function, **self.options)
        from torch._inductor import list_mode_options

        # torch.compile refuses a mode together with options.
        return torch.compile(function, options=list_mode_options(INDUCTOR_MODES[self.name]) | self.options)
