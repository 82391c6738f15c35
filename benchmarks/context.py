"""Time and memory of the `lora` job on one long row.

Each contender without a `memory_budget` gets gradient checkpointing. Eager's logits would not fit at these lengths, so
the check is against eager with its loss in chunks.
"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks import harness, workloads
from benchmarks.contenders import Contender
from benchmarks.report import COSTS, print_table
from benchmarks.results import Result, read_results
from benchmarks.training import add_step_arguments, prepare_steps
from benchmarks.worker import Measure

LENGTHS = ("4096", "8192", "16384", "32768", "65536")
CONTENDERS = "eager,inductor,fusecut:loss_only=True,fusecut:loss_only=True:offload=True:memory_budget=3GiB"
REFERENCE_ROWS = 2048


def _checkpoint_layers(model: Any) -> None:
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # its hook would break the graph, and only reentrant checkpoints need it


def _loss_in_chunks(model: Any, tokens: Tensor) -> Tensor:
    def total(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    was_checkpointed = model.is_gradient_checkpointing
    _checkpoint_layers(model)
    hidden = model.get_base_model().model(input_ids=tokens).last_hidden_state
    if not was_checkpointed:
        model.gradient_checkpointing_disable()
    chunks = zip(hidden[0, :-1].split(REFERENCE_ROWS), tokens[0, 1:].split(REFERENCE_ROWS), strict=True)
    return sum(checkpoint(total, *each, use_reentrant=False) for each in chunks) / (tokens.shape[1] - 1)


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    model = workloads.build("lora", args.small, args.device).model
    tokens = torch.randint(model.config.vocab_size, (1, int(case) // (64 if args.small else 1)), device=args.device)
    if "memory_budget" not in contender.options:
        _checkpoint_layers(model)
    compiled = contender.compile(model)

    def loss_of(forward: Any, step: int) -> Tensor:
        is_timed = forward is compiled
        return forward(input_ids=tokens, labels=tokens).loss if is_timed else _loss_in_chunks(forward, tokens)

    return prepare_steps(model, compiled, loss_of, args)


def plot(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    for contender in dict.fromkeys(result["contender"] for result in results):
        own = (result for result in results if result["contender"] == contender)
        points = sorted((int(each["case"]), each.get("reserved_gib", each["allocated_gib"])) for each in own)
        panel.plot([gib for _, gib in points], [length for length, _ in points], "o-", label=contender)
    panel.set(xlabel="peak memory (GiB)", ylabel="tokens in the row", title=results[-1]["machine"])
    panel.legend(fontsize="small")
    figure.savefig(path)


def main() -> int:
    parser = harness.argument_parser(__doc__, LENGTHS, CONTENDERS)
    add_step_arguments(parser, has_dropout_flag=False)
    parser.add_argument("--plot", nargs=2, type=Path, metavar=("RESULTS", "IMAGE"), help="only draw earlier results")
    parser.set_defaults(jobs=1, steps=1, timeout=900)
    args = parser.parse_args()
    if args.plot:
        plot([result for result in read_results(args.plot[0]) if result["status"] == "ok"], args.plot[1])
        return 0
    results = harness.run("context", prepare, args)
    print_table("One long row", results, "step_ms", COSTS)
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
