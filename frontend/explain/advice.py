"""Ranks what slows a call down, and says what to do about each. Costs are estimates, good only for ranking."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fusecut.dialects.attention.ops import STEPS
from fusecut.dialects.ir.graph import Source
from fusecut.frontend.explain import tables
from fusecut.frontend.explain.eager_ops import EagerOps
from fusecut.frontend.explain.findings import Decision, GraphReport
from fusecut.frontend.trial.dynamo import GraphBreak, Recompilation

MAX_ADVICE = 6
_STEPS = frozenset(map(str, STEPS))
# In bytes of memory traffic: about what an H100 moves while the host makes one eager call, or enters a graph.
_CALL, _GRAPH = 1 << 24, 1 << 27
_REMEDIES = {
    "side effect": "To run it only once, set `torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint`",
    "requires_grad_": "With transformers and non-reentrant checkpoints, call `model.disable_input_require_grads()`",
    "logging": "Remove the cause of the message, or list the method in `torch._dynamo.config.ignore_logger_methods`",
    "data-dependent": "Use `torch.where` or `torch.cond` instead of a Python branch",
}


@dataclass(frozen=True)
class Advice:
    problem: str
    remedy: str
    source: Source | None
    cost: int


def ranked(
    graphs: Sequence[GraphReport],
    breaks: Sequence[GraphBreak],
    recompilations: Sequence[Recompilation],
    eager: EagerOps,
    is_skipped: bool,
) -> list[Advice]:
    found = [*_in_eager(eager, is_skipped), *map(_of_break, breaks), *map(_of_recompilation, recompilations)]
    for number, graph in enumerate(graphs, 1):
        if graph.why_not_replayed:
            problem = f"Graph {number} is not replayed as a CUDA graph: {graph.why_not_replayed}"
            found.append(
                Advice(problem, "This matters if the GPU waits for the host", None, len(graph.memory) * _CALL // 2)
            )
    found += _of_fallbacks(each for graph in graphs for each in graph.in_pytorch)
    return sorted(found, key=lambda advice: -advice.cost)[:MAX_ADVICE]


def _in_eager(eager: EagerOps, is_skipped: bool) -> Iterator[Advice]:
    if count := eager.counts.total():
        remedy = (
            "Remove the graph breaks or the causes of uncompiled graphs. A break in a loop leaves all of it in eager"
        )
        if is_skipped:
            remedy = "`module.compile()` skips PyTorch's own modules. Use `fusecut.compile(module)`"
        problem = f"{count} op{'s run' if count > 1 else ' runs'} in eager, moving {tables.size(eager.bytes.total())}"
        yield Advice(problem, remedy, eager.bytes.most_common(1)[0][0], eager.bytes.total() + count * _CALL)


def _of_break(each: GraphBreak) -> Advice:
    remedies = (remedy for words, remedy in _REMEDIES.items() if words in each.reason.lower())
    remedy = next(remedies, "Rewrite this line, or move it out of the compiled code")
    return Advice(f"The graph breaks: {each.reason.partition(': ')[0]}", remedy, each.source, _GRAPH)


def _of_recompilation(each: Recompilation) -> Advice:
    problem = f"`{each.function}` was compiled again {each.count} time{'s' * (each.count > 1)}, last for `{each.guard}`"
    remedy = "Keep that value fixed or make it a tensor. For sizes, pass `dynamic=True`"
    return Advice(problem, remedy, each.source, each.count * _GRAPH)


def _of_fallbacks(decisions: Iterable[Decision]) -> Iterator[Advice]:
    groups = defaultdict(list)
    for each in decisions:
        if not each.is_as_fast:
            groups[each.op, each.reason].append(each)
    for (op, reason), calls in groups.items():
        size, largest = sum(each.bytes for each in calls), max(calls, key=lambda each: each.bytes)
        problem = f"`{tables.short(op)}` runs in PyTorch ({len(calls)} x, {tables.size(size)} written): {reason}"
        remedy = "Keep the score function to elementwise ops" if op in _STEPS else "It takes as long as in eager"
        yield Advice(problem, remedy, largest.source, 2 * size)
