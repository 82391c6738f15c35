"""The memory model against the allocator, and the time that planning for a budget takes.

`peak` runs a step of each model and prints the predicted and measured peak, gradients included, beside eager's.
`planning` times min-cut on Llamas of growing depth, at a budget that is halfway to the smallest possible one.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

import fusecut
from benchmarks.measure import cpu_peak_bytes
from benchmarks.training import autocast
from benchmarks.zoo import ZOO, Batch
from fusecut.dialects.ir.graph import Graph, Module
from fusecut.dialects.mlir.context import compiling
from fusecut.dialects.target import tuned
from fusecut.frontend import record
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.fuse import grouping
from fusecut.pipelines.min_cut import min_cut
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import finished_peak, run_pass

MODELS = ["gpt2", "llama", "bert", "t5", "vit", "resnet"]


def allocated_peak(call: Callable[[], Any], device: str) -> int:
    """The most bytes that `call` holds at once, beyond what was allocated before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    return cpu_peak_bytes(call)


class Loss(nn.Module):
    """Returns only the loss, so that every result of the graph gets a gradient."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.model(**batch).loss


def step_peak(forward: Callable[[Batch], torch.Tensor], model: nn.Module, batch: Batch, device: str) -> int:
    def step() -> None:
        with autocast(device):
            loss = forward(batch)
        loss.backward()
        model.zero_grad()

    step()  # compiles, and lets the libraries make their lasting workspaces
    return allocated_peak(step, device)


def predicted_and_measured(
    model: nn.Module, batch: Batch, device: str, **options: Any
) -> tuple[peak_memory.Footprint, int]:
    # The prediction is for all rows, and a forward that skips some needs less.
    with record.recording() as recorded, tuned(min_dropped_ratio=1 << 30):
        measured = step_peak(fusecut.compile(Loss(model), fullgraph=True, **options), model, batch, device)
    return peak_memory.footprint(recorded.graphs[-1].module), measured


def compare_peaks(args: argparse.Namespace) -> None:
    print(f"{'MiB':8}{'predicted':>12}{'measured':>12}{'error':>9}{'eager':>12}")
    for name in args.only.split(","):
        model, batch = ZOO[name].build(small=args.small, device=args.device)
        footprint, measured = predicted_and_measured(model, batch, args.device, memory_budget=args.memory_budget)
        predicted, eager = footprint.peak_with_gradients, step_peak(Loss(model), model, batch, args.device)
        error = predicted / measured - 1
        print(f"{name:8}{predicted / 2**20:12.2f}{measured / 2**20:12.2f}{error:9.1%}{eager / 2**20:12.2f}", flush=True)
        torch.compiler.reset()


class _Captured(BaseException):
    """Carries the input of min-cut out of the compiler, so that no kernel is compiled or run."""


def _joint_of_llama(layers: int, device: str) -> Graph:
    def capture(module: Module, *settings: object) -> None:
        raise _Captured(module.functions["joint"])

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "vocab_size": 2048}
    with torch.device(device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
        tokens = torch.randint(2048, (16, 1024))
    run, min_cut.run = min_cut.run, capture
    try:
        with torch.autocast(device, torch.bfloat16):
            fusecut.compile(Loss(model), fullgraph=True)({"input_ids": tokens, "labels": tokens, "use_cache": False})
    except _Captured as captured:
        return captured.args[0]
    finally:
        min_cut.run = run
        torch.compiler.reset()
    raise RuntimeError("the model was not compiled")


def _cut(joint: Graph, budget: int | None) -> tuple[Module | int, float]:
    """The split module or the smallest possible budget, and the seconds that finding it took from a cold cache."""
    grouping.estimates.clear()
    module, start = Module({"joint": joint.copy()}), time.process_time()
    try:
        run_pass("min-cut", module, Options(memory_budget=budget))
    except fusecut.BudgetError as error:
        return error.smallest, time.process_time() - start
    return module, time.process_time() - start


def time_planning(args: argparse.Namespace) -> None:
    print(f"{'layers':>6}{'ops':>8}{'no budget':>12}{'halfway':>10}{'impossible':>12}   (seconds)")
    for layers in map(int, args.layers.split(",")):
        joint = _joint_of_llama(layers, args.device)
        with compiling():
            (module, free), (smallest, impossible) = _cut(joint, None), _cut(joint, 0)
            assert isinstance(module, Module) and isinstance(smallest, int)
            _, halfway = _cut(joint, (finished_peak(module, Options()) + smallest) // 2)
        print(f"{layers:6}{len(joint.nodes):8}{free:12.2f}{halfway:10.2f}{impossible:12.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["peak", "planning"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", default=",".join(MODELS), help="peak: the models (%(default)s)")
    parser.add_argument("--small", action="store_true", help="peak: two narrow layers")
    parser.add_argument("--memory-budget", help="peak: for example 2GiB")
    parser.add_argument("--layers", default="3,10,30,32", help="planning: the depths (%(default)s)")
    args = parser.parse_args()
    (compare_peaks if args.what == "peak" else time_planning)(args)


if __name__ == "__main__":
    main()
