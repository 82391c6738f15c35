"""Splits off the end of forward that makes large results, the start of backward that reads them, and its end.

A CUDA graph's results are copied out of its pool. A result such as a language model's logits is better made outside:
that takes a few long kernels, which the host has no trouble queueing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Graph, Node, Value, leaves, remap
from fusecut.dialects.tuning import Tuning


@dataclass(frozen=True)
class Part:
    """Some of a function's ops as a function of their own. `takes` and `gives` are values of the whole."""

    function: Graph
    takes: list[Value]
    gives: list[Any]
    originals: dict[Node, Node]


@dataclass(frozen=True)
class Split:
    """`forward[0]` gives `results` results, then `saved` values for `backward[1]`, then what `forward[1]` needs.

    `backward[1]` takes those saved values, and then what `backward[0]` gives it. `backward[2]` takes from both.
    """

    forward: tuple[Part, Part]
    backward: tuple[Part, Part, Part] | None
    results: int
    saved: int


def _work(function: Graph) -> list[Node]:
    """The ops that are not simply written out wherever they are used."""
    return [node for node in function.nodes if not node.is_view and node.target not in (graph.COUNTER, graph.CONSTANT)]


def _made(nodes: Sequence[Node]) -> set[Value]:
    return {result for node in nodes for result in node.results}


def _needed(nodes: Sequence[Node], outputs: Sequence[Any] = ()) -> list[Value]:
    """The stored values that these ops and outputs take from elsewhere."""
    made = _made(nodes)
    used = [*(operand for node in nodes for operand in node.operands), *(o for o in outputs if isinstance(o, Value))]
    roots = dict.fromkeys(value.root for value in used)
    return [v for v in roots if v not in made and not (v.node and v.node.target in (graph.COUNTER, graph.CONSTANT))]


def _part(whole: Graph, nodes: Sequence[Node], takes: list[Value], gives: list[Any], **attrs: int) -> Part:
    mapping = {
        value: Value(
            value.layout or value.kind,
            value.kind,
            value.attrs if takes is whole.args or attr.SIZE in value.attrs else {},
        )
        for value in takes
    }
    args, chosen, work, originals = list(mapping.values()), set(nodes), set(_work(whole)), {}
    for node in whole.nodes:
        if node in chosen or (node not in work and all(operand in mapping for operand in node.operands)):
            originals[node.copy(mapping)] = node
    return Part(Graph(args, list(originals), remap(gives, mapping), attrs), takes, gives, originals)


def _is_in(output: Any, values: set[Value]) -> bool:
    return isinstance(output, Value) and output.root in values


def _cost_outside(nodes: Sequence[Node], tuning: Tuning) -> int:
    """In bytes copied. While a long kernel runs, the host queues the next."""
    cost = tuning.bytes_per_queued_op
    are_long = (any(value.nbytes > 2 * cost for value in (*node.operands, *node.results)) for node in nodes)
    return sum(cost // 4 if is_long else cost for is_long in are_long)


def _end_of_forward(work: list[Node], results: Sequence[Any], tuning: Tuning) -> int:
    """How many ops stay in the graph."""
    returned = {result.root for result in results if isinstance(result, Value)}

    def gain(start: int) -> int:
        return sum(value.nbytes for value in _made(work[start:]) & returned) - _cost_outside(work[start:], tuning)

    start = max(range(len(work), max(len(work) - tuning.max_ops_outside, 0), -1), key=gain, default=0)
    while 1 < start < len(work) and len(work) - start <= tuning.max_ops_outside and _takes_over_memory(work[start:]):
        start -= 1
    largest = max((value.nbytes for value in _made(work[start:])), default=0)
    while 1 < start < len(work) and any(2 * result.nbytes > largest for result in work[start - 1].results):
        start -= 1
    return start if len(work) - start <= tuning.max_ops_outside else len(work)


def _takes_over_memory(nodes: Sequence[Node]) -> bool:
    """Whether a result of these ops may live in a temporary from elsewhere."""
    made = _made(nodes)
    for node in nodes:
        positions = [*node.attrs.get(attr.WRITES, ()), *node.attrs.get(attr.ALIASES, ())]
        operands = [leaves(node.args)[position].root for position in positions if position >= 0]
        if any(operand.node and operand not in made for operand in operands):
            return True
    return False


def _sizes(function: Graph) -> list[Value]:
    return [arg for arg in function.args if attr.SIZE in arg.attrs]


def _is_given_its_sizes(function: Graph) -> bool:
    """Whether each size symbol is an argument of its own, which every part can take."""
    given = {arg.attrs[attr.SIZE] for arg in _sizes(function)}
    return all(node.symbols <= given for node in function.nodes)


def split(forward: Graph, backward: Graph | None, tuning: Tuning) -> Split | None:
    """None if all of it is better off in the graph."""
    outputs, all_saved, _ = signature.results(forward)
    work = _work(forward)
    start = _end_of_forward(work, outputs, tuning)
    head, tail = work[:start], work[start:]
    late = _made(tail)
    if not tail or _takes_over_memory(tail) or not _is_given_its_sizes(forward):
        return None
    results, saved = ([o for o in part if not _is_in(o, late)] for part in (outputs, all_saved))
    given = set(signature.given(forward))
    carried = [value for value in _needed(tail) if value not in given]
    halves = (
        _part(forward, head, forward.args, [*results, *saved, *carried], forward_outputs=len(results), saved_tensors=0),
        _part(
            forward,
            tail,
            list(dict.fromkeys([*_sizes(forward), *_needed(tail)])),
            [output for output in forward.outputs if _is_in(output, late)],
        ),
    )
    if backward is None:
        return Split(halves, None, len(results), 0)

    if not _is_given_its_sizes(backward):
        return None
    receiver = dict(signature.saved_pairs(forward, backward))
    early = [receiver[value] for value in saved]
    work = _work(backward)

    def copied(stop: int) -> list[Value]:
        outputs = [output for output in backward.outputs if not _is_in(output, _made(work[:stop]))]
        return [value for value in _needed(work[stop:], outputs) if value not in early and attr.SIZE not in value.attrs]

    def loss(stop: int) -> int:
        return _cost_outside(work[:stop], tuning) + sum(value.nbytes for value in copied(stop))

    stop = min(range(min(len(work), tuning.max_ops_outside + 1)), key=loss, default=0)
    device = max(late, key=lambda value: value.nbytes).layout.device
    is_copyable = all(v.layout and v.layout.device == device and v.layout.is_dense for v in copied(stop))
    if (
        not is_copyable
        or not stop
        or loss(stop) > max(value.nbytes for value in late) + tuning.bytes_per_queued_op * tuning.max_ops_outside
    ):
        return None
    first, middle = (
        work[:stop],
        work[stop : _end_of_backward(work[stop:], _made(work[:stop]), backward.outputs, tuning) + stop],
    )
    last = work[stop + len(middle) :]
    outputs = [output for output in backward.outputs if not _is_in(output, _made([*first, *last]))]
    passed = [value for value in dict.fromkeys([*_needed(middle, outputs), *_sizes(backward)]) if value not in early]

    def gives(nodes: Sequence[Node]) -> list[Any]:
        return [each for each in (*backward.outputs, *_needed(last)) if _is_in(each, _made(nodes))]

    parts = (
        _part(backward, first, backward.args, [*gives(first), *passed]),
        _part(backward, middle, [*early, *passed], [*outputs, *(v for v in _needed(last) if v in _made(middle))]),
        _part(backward, last, list(dict.fromkeys([*_sizes(backward), *_needed(last)])), gives(last)),
    )
    return Split(halves, parts, len(results), len(saved))


def _end_of_backward(work: list[Node], outside: set[Value], gradients: Sequence[Any], tuning: Tuning) -> int:
    """How many of these ops stay in the graph. What the others read must not be saved, as the graph overwrites that."""
    returned = {gradient.root for gradient in gradients if isinstance(gradient, Value)}

    def gain(start: int) -> int:
        taken = [value for value in _needed(work[start:]) if attr.SIZE not in value.attrs]
        if _takes_over_memory(work[start:]) or not all(value.node and value.layout for value in taken):
            return -1
        spared = (_made(work[start:]) & returned) | (outside.intersection(taken) - set(_needed(work[:start])))
        copied = [value for value in taken if value not in outside and value not in returned]
        return (
            sum(v.nbytes for v in spared)
            - sum(v.nbytes for v in copied)
            - tuning.bytes_per_queued_op * (len(work) - start)
        )

    return max(range(len(work), max(len(work) - tuning.max_ops_outside, 0), -1), key=gain, default=len(work))
