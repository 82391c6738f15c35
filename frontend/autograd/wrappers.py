"""AOTAutograd's run-time wrappers, as data from which they are built again without tracing.

They put back writes to inputs, rebuild results that are views, and tie the two programs into autograd.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fusecut.frontend.autograd import stub_graphs
from fusecut.frontend.autograd.executable import Executable
from fusecut.frontend.errors import NotCached
from fusecut.frontend.torch_api import patches
from fusecut.frontend.torch_api.aot import CachedAutogradLazyBackwardCompileInfo

# The settings that only tracing reads.
_OF_TRACING = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn", "aot_autograd_arg_pos_to_source")


@dataclasses.dataclass
class Wrappers:
    # The function of AOTAutograd's that builds them, and those of its arguments that are data.
    builder: str = ""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    backward: stub_graphs.Outline | None = None
    why_not: str = "AOTAutograd did not build its wrappers"

    def note(self, builder: str, arguments: dict[str, Any]) -> None:
        self.builder, self.why_not = builder, ""
        if arguments["fw_metadata"].tokens:
            self.why_not = "it has ops whose effects PyTorch orders with tokens"
        if lazy := arguments.get("lazy_backward_info"):
            self.backward = stub_graphs.outline(lazy.bw_module)
            self.why_not = self.why_not if self.backward else "AOTAutograd has edited its backward"
        settings = arguments["aot_config"]
        unset = {field.name: None for field in dataclasses.fields(settings) if field.name in _OF_TRACING}
        self.arguments = {name: None if "compile" in name else each for name, each in arguments.items()}
        self.arguments["aot_config"] = dataclasses.replace(settings, **unset)
        if self.backward:
            self.arguments |= {"lazy_backward_info": None, "flat_args": [None] * len(arguments["flat_args"])}

    def checked(self) -> Wrappers:
        if self.why_not:
            raise NotCached(self.why_not)
        return self

    def around(self, executable: Executable, state: Sequence[torch.Tensor]) -> Callable[..., Any]:
        forward = stub_graphs.boxed(lambda args: executable.forward(args))
        programs: dict[str, Any] = {"compiled_fw": forward}
        if outline := self.backward:
            backward = stub_graphs.boxed(torch.compiler.disable(lambda args: executable.backward(args)))
            # Compiled autograd asks for backward's graph.
            lazy = CachedAutogradLazyBackwardCompileInfo(lambda: stub_graphs.from_outline(backward, outline))
            programs = {"compiled_fw_func": forward, "compiled_bw_func": backward, "lazy_backward_info": lazy}
        wrapped, _ = patches.wrapper_builder(self.builder)(**self.arguments | programs)
        return torch.compiler.disable(lambda *args: wrapped([*state, *args]))


@contextmanager
def noting() -> Iterator[Wrappers]:
    with patches.watching_wrapper_builders((wrappers := Wrappers()).note):
        yield wrappers
