"""Step time against peak memory, as each contender trades one for the other.

Three contender options belong to this benchmark: eager:checkpoint=True checkpoints every layer, inductor:budget=F
sets activation_memory_budget, and fusecut:budget=F sets memory_budget to that fraction of the bytes that eager saves
for backward. An impossible budget is replaced by the smallest possible one.
"""

import sys
from argparse import Namespace
from pathlib import Path

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks import harness
from benchmarks.contenders import Contender
from benchmarks.measure import release_memory
from benchmarks.report import COSTS, print_table
from benchmarks.results import read_results
from benchmarks.training import add_step_arguments, autocast, prepare_training
from benchmarks.worker import Measure
from benchmarks.zoo import ZOO, Batch


def eager_saved_bytes(model: nn.Module, batch: Batch, device: str) -> int:
    """Counted without keeping the tensors, so that many workers can do it at once."""
    sizes = {}

    def count(tensor: Tensor) -> None:
        sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved), autocast(device):
        model(**batch)
    release_memory()
    given = {StorageWeakRef(tensor.untyped_storage()) for tensor in (*model.parameters(), *batch.values())}
    return sum(size for storage, size in sizes.items() if storage not in given)


def _prepare_within(budget: int, contender: Contender, model: nn.Module, batch: Batch, args: Namespace) -> Measure:
    import fusecut

    def attempt(size: int, note: str) -> Measure:
        compiled = Contender(contender.name, contender.options | {"memory_budget": size}).compile(model)
        measure = prepare_training(model, compiled, batch, args)
        return lambda: measure() | {"budget_gib": size / 2**30, "note": note}

    try:
        return attempt(budget, "")
    except fusecut.BudgetError as error:
        smallest = error.smallest
    torch.compiler.reset()
    return attempt(smallest, "smallest possible budget")


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    model, batch = ZOO[case].build(small=args.small, device=args.device, dropout=args.dropout)
    options = dict(contender.options)
    if options.pop("checkpoint", False):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    fraction = options.pop("budget", None)
    contender = Contender(contender.name, options)
    if fraction is not None and contender.name == "fusecut":
        budget = max(1, int(fraction * eager_saved_bytes(model, batch, args.device)))
        return _prepare_within(budget, contender, model, batch, args)
    if fraction is not None:
        torch._functorch.config.activation_memory_budget = float(fraction)
    return prepare_training(model, contender.compile(model), batch, args)


def fractions(text: str) -> list[float]:
    return [float(item) for item in text.split(",") if item]


def _sweep(text: str, args: Namespace) -> list[str]:
    contender = Contender.parse(text)
    if contender.options.keys() & {"checkpoint", "budget", "memory_budget"}:
        return [text]
    if contender.name == "eager":
        return [text, f"{text}:checkpoint=True"]
    budgets = args.fractions if contender.name == "fusecut" else args.inductor_budgets
    return [text, *(f"{text}:budget={budget}" for budget in budgets)]


def main() -> int:
    parser = harness.argument_parser(__doc__, ["gpt2", "llama"], "eager,inductor,fusecut")
    add_step_arguments(parser)
    parser.add_argument("--inductor-budgets", type=fractions, default="0.7,0.4,0.1", help="(%(default)s)")
    parser.add_argument("--fractions", type=fractions, default="0.42,0.33,0.27,0.01", help="fusecut's (%(default)s)")
    parser.add_argument("--plot", nargs=2, type=Path, metavar=("RESULTS", "IMAGE"), help="only draw earlier results")
    args = parser.parse_args()
    if args.plot:
        from benchmarks.budget_plot import plot

        passed = [result for result in read_results(args.plot[0]) if result["status"] == "ok"]
        if not passed:
            parser.error(f"no results in {args.plot[0]}")
        plot(passed, args.plot[1])
        return 0
    args.contenders = list(dict.fromkeys(point for text in args.contenders for point in _sweep(text, args)))
    results = harness.run("budget", prepare, args)
    for case in args.only:
        selected = [result for result in results if result["case"] == case]
        print_table("Forward and backward", selected, "step_ms", ["budget_gib", *COSTS])
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
