"""Plans each model of `sweeps.models` for an H100, with fixed and with varying sizes. It needs no GPU.

A model fails if an op falls to PyTorch in only one of the two, or if their traffic or peak differ by over a tenth.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn
from unittest import mock

import torch

import fusecut
from fusecut.dialects import facts
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr
from fusecut.dialects.ir.graph import Module, Value
from fusecut.dialects.target import H100, Target, assuming
from fusecut.frontend.autograd.optimized import prepare
from fusecut.frontend.autograd.session import Session
from fusecut.frontend.errors import Uncompilable
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.pipeline import PIPELINE, run_pass
from sweeps import runner
from sweeps.architectures import ARCHITECTURES
from sweeps.runner import FAILED, Result

TOLERANCE = 0.1
_GPU = "cuda:0"
_NO_WORK = (Kind.VIEW, Kind.HOST, Kind.ALLOCATION)


@dataclass
class Plans:
    """Of all the graphs of one call."""

    traffic: int = 0
    peak: int = 0
    # With the reason for each. Library calls, and ops that PyTorch runs as fast, do not count.
    in_pytorch: dict[str, str] = field(default_factory=dict)

    def add(self, module: Module) -> None:
        self.peak += peak_memory.footprint(module).peak
        for node in (node for function in module.functions.values() for node in function.nodes):
            if facts.kind_of(node) in _NO_WORK or attr.ALIASES in node.attrs:
                continue
            self.traffic += sum(map(_bytes, (*node.operands, *node.results)))
            reason = node.attrs.get(attr.REASON)
            if reason not in (None, facts.LIBRARY_CALL, facts.NOTHING_TO_FUSE) and not isinstance(node.target, str):
                self.in_pytorch[node.name] = reason


def _bytes(value: Value) -> int:
    return min(value.nbytes, expr.example(value.layout.numel) * value.layout.dtype.itemsize) if value.layout else 0


def _moved(arg: Any) -> Any:
    return list(map(_moved, arg)) if type(arg) is list else torch.device(_GPU) if isinstance(arg, torch.device) else arg


def planned(model: torch.nn.Module, batch: dict[str, Any], varies: bool) -> Plans:
    """Each graph is traced on the CPU, moved to a GPU and planned, and then runs uncompiled."""
    plans = Plans()

    def plan(session: Session, module: Module, objects: Sequence[Any], optional: Sequence[int]) -> NoReturn:
        prepare(module, objects, optional)
        for function in module.functions.values():
            for value in (each for each in function.values() if each.layout):
                value.layout = replace(value.layout, device=_GPU)
            for node in function.nodes:
                node.args = _moved(node.args)
        for name in PIPELINE:
            run_pass(name, module, session.options)
        plans.add(module)
        raise Uncompilable("it is only planned")

    torch.compiler.reset()
    batch = {name: tensor.clone() for name, tensor in batch.items()}
    for tensor in batch.values() if varies else ():
        for dim in range(1 if tensor.is_floating_point() else tensor.dim()):  # an image's size is the model's
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
    with (
        mock.patch.object(Session, "optimized", plan),
        assuming(Target(cpu=H100)),
        torch.autocast("cpu", torch.bfloat16),
    ):
        fusecut.compile(model, fuse_single_ops=True)(**batch)
    return plans


def differences(name: str) -> list[str]:
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name]()
    # Traced on the CPU, the library's attention with dropout would store its scores. Checkpoints need training mode.
    model.train(getattr(model, "is_gradient_checkpointing", False))
    fixed, varying = (planned(model, batch, varies) for varies in (False, True))
    found = [
        f"only with {sizes} sizes `{op}` runs in PyTorch: {reason}"
        for sizes, one, other in (("varying", varying, fixed), ("fixed", fixed, varying))
        for op, reason in one.in_pytorch.items()
        if op not in other.in_pytorch
    ]
    ratios = {
        each: getattr(varying, each) / max(getattr(fixed, each), 1) for each in ("traffic", "peak") if fixed.traffic
    }
    return found + [
        f"varying sizes have {x:.2f} times the {each}" for each, x in ratios.items() if abs(x - 1) > TOLERANCE
    ]


def sweep(names: Sequence[str]) -> list[Result]:
    results = []
    for name in names:
        try:
            found = differences(name)
        except Exception as error:
            found = [f"{type(error).__name__}: {error}"[:500]]
        results.append({"case": name, "status": FAILED if found else "alike", "detail": "; ".join(found)})
    return results


def main() -> int:
    parser = runner.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, metavar="NAME", help="only these")
    parser.add_argument("--slice", default="0/1", help="k/n: every n-th model, from the k-th on")
    args = parser.parse_args()
    first, step = map(int, args.slice.split("/"))
    names = (args.models or list(ARCHITECTURES))[first::step]
    results = runner.run(sweep, names, 1, args)
    print(f"{len(results)} of {len(names)} models:", dict(Counter(result["status"] for result in results)))
    return int(len(results) < len(names) or any(result["status"] == FAILED for result in results))


if __name__ == "__main__":
    sys.exit(main())
