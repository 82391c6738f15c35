"""lift-rng: replaces each placeholder for RNG state by an argument, which the caller takes from PyTorch's generator.

    func.func @forward(%x) {                    ->      func.func @forward(%x, %state: !fusecut.rng) {
      %state = "fusecut.rng_state"()

Backward has no placeholder: where it replays a draw, the cut has saved the state for it.
"""

from __future__ import annotations

from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Module
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with Builder(function) as builder:
            for node in builder:
                if node.target == graph.RNG_STATE:
                    builder.add_argument(node.result).attrs = {attr.ROLE: signature.RNG}
                    builder.erase(node)
